"""Complex numbers and Fourier transforms in C, against NumPy."""

import itertools

import numpy as np
import pytest
import scipy.fft
from native_helpers import agrees_in_c, assert_alike, native, value_in_c

import gradfuse as gf

RNG = np.random.default_rng(0)
COMPLEX = pytest.mark.parametrize("dtype", [np.complex128, np.complex64])
FUNCTIONS = np.exp, np.log, np.sqrt, np.sin, np.cos, np.sinh, np.cosh, np.tanh, np.abs, np.reciprocal, np.arcsin


def normal(*shape):
    return RNG.standard_normal(shape) + 1j * RNG.standard_normal(shape)


def grid(values, dtype):
    z = np.empty(len(values) ** 2, dtype)
    z.real, z.imag = zip(*itertools.product(values, repeat=2))
    return z


@COMPLEX
def test_functions_over_the_whole_range_and_on_their_cuts(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal * 8, 1e-20, 1e-5, 0.6, 0.8, 1, 1 + 1e-5, 4, 60, np.log(info.max) + 0.2, 1e30]
    z = grid([sign * float(size) for size in (*sizes, info.max / 1.5) for sign in (1, -1)], dtype)
    with np.errstate(all="ignore"):
        for function, found in zip(FUNCTIONS, value_in_c(lambda z: [f(z) for f in FUNCTIONS], z)):
            expected = function(z)
            finite = np.isfinite(expected) & np.isfinite(abs(expected))
            bound = 8 * info.eps * abs(expected[finite]) + 8 * info.smallest_subnormal
            assert np.all(abs(found[finite] - expected[finite]) <= bound), function
            assert not np.isfinite(found[~np.isfinite(expected)]).any(), function


def test_zeros_keep_the_signs_that_choose_a_side_of_a_cut():
    def fn(x, z):
        return np.sqrt(x + 0j), np.sqrt(x * z), np.log(-z), np.log(np.conj(-z)), np.sqrt(x / z), np.angle(-z * 1)

    args = np.array([-4.0, -1.0, 2.0, -9.0]), np.array([1, complex(1, -0.0), -1, complex(-1, -0.0)])
    assert_alike(value_in_c(fn, *args), fn(*args), 1e-15)


def test_quotients_neither_overflow_nor_lose_infinities():
    a, b = (x.ravel() for x in np.meshgrid(*[grid([0, 1e-200, -3, 1e200, np.inf], complex)] * 2))
    a, b = (x[np.isfinite(a) | (b != 0)] for x in (a, b))
    with np.errstate(all="ignore"):
        for part in np.real, np.imag:
            np.testing.assert_allclose(part(value_in_c(np.divide, a, b)), part(a / b), rtol=1e-15)


@COMPLEX
def test_loops_branches_and_updates_carry_pairs(dtype):
    def fn(x, mixing, z):
        state, rows = z.copy(), []
        for step in x:
            state = mixing @ state * np.exp(1j * step) / 3
            if abs(state[0]) > 0.5:
                state[1:3] += np.conj(state[0]) ** -2
            rows.append(state[[2, 0, 2]].sum())
        return np.sum(abs(np.cumsum(np.array(rows))) ** 2), state

    real = np.finfo(dtype).dtype
    args = RNG.standard_normal(12).astype(real), normal(4, 4).astype(dtype), normal(4).astype(dtype)
    f = agrees_in_c(fn, *args, has_aux=True, tolerance=1e4 * np.finfo(dtype).eps)
    assert not f.stats.numpy_calls and not f.stats.unrolled


def test_a_complex_loop_under_a_budget():
    def fn(k, u):
        for _ in range(300):
            u = u * np.exp(0.01j * k * abs(u))
        return np.sum(u.real)

    f = agrees_in_c(fn, RNG.standard_normal(500), normal(500), memory_budget="600kB")
    assert not f.stats.numpy_calls and f.stats.recomputed


@COMPLEX
def test_transforms_and_their_gradients(dtype):
    def fn(x, long, z):
        spectra = [np.fft.fft2(x * z), np.fft.ifft(z, 11, 0, "ortho") * x[0], np.fft.rfft(x, norm="forward")]
        spectra += [np.fft.irfft(z * x, 9), np.fft.rfft(long), np.fft.irfft(long[:2101] * (1 + 2j)), np.fft.ifft(long)]
        spectra += [f(x, kind) for f in (scipy.fft.dct, scipy.fft.dst) for kind in (2, 3)]
        return sum(np.mean(np.sin(abs(s) / 50)) for s in spectra), spectra

    x, long = (RNG.standard_normal(shape).astype(np.finfo(dtype).dtype) for shape in [(6, 7), 4200])
    options = {"argnums": (0, 1), "has_aux": True, "tolerance": 100 * np.finfo(dtype).eps}
    assert not agrees_in_c(fn, x, long, normal(6, 7).astype(dtype), **options).stats.numpy_calls


def test_transforms_of_named_lengths_on_threads():
    def fn(x):
        return np.fft.irfft(np.fft.rfft(x) ** 2, x.shape[1]), np.fft.fft(x, axis=0)

    f = native(fn, gf.spec(("m", "n")), argnums=None)
    for shape in (300, 128), (5, 9), (1, 2):
        x = RNG.standard_normal(shape)
        assert_alike(f(x), fn(x))
    assert not f.stats.numpy_calls
