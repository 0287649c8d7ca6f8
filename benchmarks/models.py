"""Deep models in plain NumPy, whose activations dominate the memory of a gradient.

Each is `build(...) -> (layer, params, x)`: the loss is the mean square of `x` after `layer(p, x)` for each `p`.
"""

import numpy as np

_RNG = np.random.default_rng(0)


def _normal(*shape):
    """Weights if there are two axes, else data."""
    return (_RNG.standard_normal(shape) / np.sqrt(shape[0] if len(shape) == 2 else 1)).astype(np.float32)


def _norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def chain(depth=64, batch=4096, width=128):
    return lambda w, x: np.tanh(x @ w), [_normal(width, width) for _ in range(depth)], _normal(batch, 1, width)[:, 0]


def residual(depth=32, batch=4096, width=64):
    """Blocks of uneven width."""

    def layer(p, x):
        return x + np.maximum(_norm(x) @ p[0], 0) @ p[1]

    hidden = [width * (1 + i % 3) for i in range(depth)]
    return layer, [(_normal(width, h), 0.3 * _normal(h, width)) for h in hidden], _normal(batch, 1, width)[:, 0]


def transformer(depth=12, batch=8, tokens=128, width=64, heads=4):
    mask = np.triu(np.full((tokens, tokens), -1e9, np.float32), 1)

    def layer(p, x):
        h = _norm(x)
        q, k, v = ((h @ p[name]).reshape(batch, tokens, heads, -1).swapaxes(1, 2) for name in "qkv")
        scores = q @ k.mT * (width // heads) ** -0.5 + mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        x = x + mixed.swapaxes(1, 2).reshape(x.shape) @ p["o"]
        u = _norm(x) @ p["up"]
        return x + 0.5 * u * (1 + np.tanh(0.7978845608 * (u + 0.044715 * u * u * u))) @ p["down"]

    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    return (
        layer,
        [{name: _normal(*shape) for name, shape in shapes.items()} for _ in range(depth)],
        _normal(batch, tokens, width),
    )


def loss_of(layer, group=0, checkpoint=None):
    """With `group`, each run of that many layers but the last is wrapped in `checkpoint`."""

    def run(params, x):
        for p in params:
            x = layer(p, x)
        return x

    def loss(params, x):
        step = group or len(params)
        for start in range(0, len(params), step):
            x = (checkpoint(run) if start + step < len(params) else run)(params[start : start + step], x)
        return np.mean(x * x)

    return loss


MODELS = {"chain": chain, "residual": residual, "transformer": transformer}
