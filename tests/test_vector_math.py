"""The C vector math, built by the system's compiler and held against wider arithmetic."""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import gradfuse

HEADERS = ["vectors.h", "elementary.h"]
FLAGS = "-O2 -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv -Wall -Werror -shared -fPIC".split()
TYPES = {"f64": np.float64, "f32": np.float32}
UNARY = ["exp", "expm1", "log", "log1p", "tanh"]
LOOP = """
void run_{name}_{kind}({kind} *out, long n, const {kind} *x, const {kind} *y) {{
    enum {{ W = WIDTH_{kind} }};
    for (long i = 0; i < n; i += W) store_{kind}(out + i, W, {name}_v{kind}({arguments}));
}}
"""
LIMIT = 4

pytestmark = [
    pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
every_type = pytest.mark.parametrize("kind", TYPES)


def build(folder, command):
    """Compile the headers, and return call(name, *arrays)."""
    templates = Path(gradfuse.__file__).parent / "templates" / "c"
    source = "".join((templates / header).read_text() for header in HEADERS)
    for kind in TYPES:
        for name in UNARY:
            source += LOOP.format(name=name, kind=kind, arguments=f"load_{kind}(x + i, W)")
    (folder / "math.c").write_text(source)
    subprocess.run([*command, *FLAGS, "math.c", "-o", "math.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "math.so"))

    def call(name, *arrays):
        size = arrays[0].size
        padded = [np.pad(array, (0, -size % 8)) for array in arrays]
        out = np.empty_like(padded[0])
        function = getattr(library, f"run_{name}_f{8 * out.itemsize}")
        function(out.ctypes, ctypes.c_long(out.size), padded[0].ctypes, padded[-1].ctypes)
        return out[:size]

    return call


@pytest.fixture(scope="module", params=[["-march=native"], []], ids=["native", "baseline"])
def call(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("math"), ["cc", *request.param])


def specials(dtype):
    info = np.finfo(dtype)
    values = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 1e9], dtype)
    bits = values[2:3].view(f"u{values.itemsize}")
    payloads = np.concatenate([bits + 1, bits + 12345, bits | (bits - 1)]).view(dtype)
    return np.concatenate([values, payloads, -values, -payloads])


def landmarks(name, dtype):
    """Where a function branches, clamps, overflows or changes its reduction."""
    info = np.finfo(dtype)
    if name in ("log", "log1p"):
        powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
        return np.concatenate([powers, powers * np.sqrt(2)]) - (name == "log1p")
    ends = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.float64))
    steps = np.arange(2200) * np.log(2) / (4 if name == "tanh" else 2)
    return np.concatenate([ends, steps, [20, 40, 50, 87, 89, 104, 708, 710, 746]])


def samples(name, dtype, count, seed=0):
    rng = np.random.default_rng(seed)
    size = np.dtype(dtype).itemsize
    every_binade = np.frombuffer(rng.bytes(count * size), dtype)
    moderate = np.exp(rng.uniform(-20, 16, count))
    dense = [rng.uniform(0, top, count) for top in (1, 4, 30, 110 if size == 4 else 750)]
    marks = landmarks(name, dtype).astype(dtype)
    near = (marks.view(f"i{size}")[:, None] + np.arange(-2, 3, dtype=f"i{size}")).view(dtype).ravel()
    values = np.concatenate([every_binade, moderate, *dense, near], dtype=dtype)
    return np.concatenate([specials(dtype), values, -values])


def truth(name, *arrays):
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).eps == np.finfo(arrays[0].dtype).eps:
        pytest.skip("long double is no wider than double here")
    return getattr(np, name)(*[array.astype(wide) for array in arrays])


@functools.cache
def case(name, kind):
    x = samples(name, TYPES[kind], 10_000)
    return x, truth(name, x)


def ulps(got, exact):
    """The error in units of the last place; inf for a wrong sign, NaN or infinity."""
    info = np.finfo(got.dtype)
    rounded = exact.astype(got.dtype)
    _, exponent = np.frexp(np.maximum(np.abs(exact), info.tiny))
    error = np.abs(got - exact) / np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)
    error = np.where(np.isfinite(rounded), error, np.where(got == rounded, 0, np.inf))
    error = np.where(np.isnan(error) | (np.signbit(got) != np.signbit(rounded)), np.inf, error)
    return np.where(np.isnan(got) & np.isnan(exact), 0, error)


def assert_same_bits(a, b):
    np.testing.assert_array_equal(a, b)
    assert np.all((np.signbit(a) == np.signbit(b)) | np.isnan(a))


@every_type
@pytest.mark.parametrize("name", UNARY)
def test_accuracy(call, name, kind):
    x, exact = case(name, kind)
    error = ulps(call(name, x), exact)
    assert error.max() <= LIMIT, f"{name}({x[error.argmax()]!r})"


@every_type
@pytest.mark.parametrize("name", UNARY)
def test_exact_values_are_exact(call, name, kind):
    x = specials(TYPES[kind])
    expected = truth(name, x).astype(x.dtype)
    exact = np.isin(np.abs(expected), [0, 1, 2, np.inf]) | np.isnan(expected)
    assert_same_bits(call(name, x)[exact], expected[exact])


@every_type
@pytest.mark.parametrize("name", UNARY)
def test_a_lane_ignores_its_neighbours(call, name, kind):
    x, _ = case(name, kind)
    alone = call(name, np.repeat(x, 8))[::8]
    order = np.random.default_rng(1).permutation(x.size)
    assert_same_bits(call(name, x[order]), alone[order])


@every_type
@pytest.mark.parametrize("name", ["tanh"])
def test_bounded_functions_stay_within_one(call, name, kind):
    x, _ = case(name, kind)
    assert np.nanmax(np.abs(call(name, x))) == 1
