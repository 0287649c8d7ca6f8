"""NumPy functions that both frameworks are given."""

import numpy as np


def pendulum(state, damping, steps=20):
    angle, speed = state
    path = []
    for _ in range(steps):
        speed = speed - 0.1 * (np.sin(angle) + damping * speed)
        angle = angle + 0.1 * speed
        if angle < -0.2:
            speed = -0.5 * speed
        path.append(angle)
    return np.array(path)


def nested(params, x, scale):
    hidden = np.tanh(x @ params["w"] + params["b"]) * scale
    return {"loss": np.sum(hidden**2), "best": np.argmax(hidden), "rows": [hidden.sum(1)]}


def spectrum(z):
    return np.fft.fft(z * z) * np.abs(z)


def by_shape(x):
    """A decision that is left to Python, since its arms cannot be merged."""
    kept = x[:2] if x[0] > 0 else x[:3]
    return np.sum(kept**3)


def checked_root(x):
    if np.any(x < 0):
        raise ValueError("x must not be negative")
    return np.sqrt(x)
