"""What several test modules share."""

import copy
import subprocess
import sys

import numpy as np

import gradfuse as gf

X = np.array([0.5, -1.5, 2.0])


def close(found, expected, rtol=1e-10):
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=1e-12)


def differences(fn, x, *rest, step=1e-6):
    """Central differences in each element of `x`."""
    rows = np.eye(x.size).reshape(-1, *x.shape) * step
    slopes = [fn(x + d, *copy.deepcopy(rest)) - fn(x - d, *copy.deepcopy(rest)) for d in rows]
    return np.reshape(slopes, x.shape) / (2 * step)


def agrees(fn, x, *rest):
    """Hold the eager, unoptimised and optimised results against plain NumPy and central differences."""
    value, slope = fn(x.copy("K"), *copy.deepcopy(rest)), differences(fn, x, *rest)
    compiled = [gf.compile(fn, x, *rest, optimize=flag) for flag in (False, True)]
    for run in (gf.eager.value_and_grad(fn), *(f.value_and_grad for f in compiled)):
        before = copy.deepcopy((x, *rest))
        found, gradient = run(x, *rest)
        close(found, value)
        np.testing.assert_allclose(gradient, slope, rtol=1e-6, atol=1e-7)
        np.testing.assert_equal((x, *rest), before)
    return compiled[1]


def python(code, cwd, blocked=()):
    """Run code in a new interpreter in which the `blocked` packages cannot be imported; return what it prints."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)!r}))\n"
    done = subprocess.run([sys.executable, "-c", prelude + code], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
