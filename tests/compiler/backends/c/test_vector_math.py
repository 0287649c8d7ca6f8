"""The C vector math, built by the system's compiler and held against wider arithmetic."""

import ctypes
import functools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import special

import gradfuse
from gradfuse.compiler.backends.c.building.toolchain import python_includes

HEADERS = ["vectors.h", "elementary.h", "trigonometric.h", "error_function.h", "special.h"]
FLAGS = "-O2 -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv -Wall -Werror -shared -fPIC".split()
TYPES = {"f64": np.float64, "f32": np.float32}
UNARY = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "erfc"]
UNARY += ["tan", "sinh", "cosh", "arctan", "arcsin", "arccos", "log2", "log10"]
SPECIAL = {
    "gammaln": lambda x: mpmath.re(mpmath.loggamma(x)),
    "psi": mpmath.digamma,
    "trigamma": lambda x: mpmath.psi(1, x) if x > 0 else (mpmath.pi / mpmath.sinpi(x)) ** 2 - mpmath.psi(1, 1 - x),
    "erfcx": lambda x: mpmath.exp(x * x) * mpmath.erfc(x),
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)),
    "i0e": lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)),
    "i1e": lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)),
    "i0": lambda x: mpmath.besseli(0, x),
    "i1": lambda x: mpmath.besseli(1, x),
}
LOOP = """
void run_{name}_{kind}({kind} *out, long n, const {kind} *x, const {kind} *y) {{
    enum {{ W = WIDTH_{kind} }};
    for (long i = 0; i < n; i += W) store_{kind}(out + i, W, {name}_v{kind}({arguments}));
}}
"""
LIMIT = 4
TARGETS = {"native": ["-march=native"], "portable": ["-march=native", "-DGRADFUSE_PORTABLE"], "baseline": []}
TARGETS["widest"] = ["-march=native", "-DWIDEST_VECTORS"]
# Reads a function's number, a length and two arrays, and writes the results, until its input ends.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    void (*functions[])(void *, long, void *, void *) = {%s};
    for (long head[3]; fread(head, 8, 3, stdin) == 3;) {
        long n = head[1], bytes = n * head[2];
        char *x = malloc(3 * bytes);
        if (fread(x, bytes, 2, stdin) != 2) return 1;
        functions[head[0]](x + 2 * bytes, n, x, x + bytes);
        fwrite(x + 2 * bytes, bytes, 1, stdout);
    }
}
"""
ARM = "aarch64-linux-gnu-gcc"
needs_arm = pytest.mark.skipif(
    not (shutil.which(ARM) and shutil.which("qemu-aarch64")) and not os.environ.get("GRADFUSE_REQUIRE_ARM"),
    reason="needs a cross compiler for aarch64, and qemu",
)

pytestmark = [
    pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
every_type = pytest.mark.parametrize("kind", TYPES)


def loops():
    """The headers, and a loop over each function."""
    templates = Path(gradfuse.__file__).parent / "templates" / "c"
    source = "".join((templates / header).read_text() for header in HEADERS)
    for kind in TYPES:
        for name in (*UNARY, *SPECIAL):
            source += LOOP.format(name=name, kind=kind, arguments=f"load_{kind}(x + i, W)")
        for name in "pow", "hypot", "arctan2":
            source += LOOP.format(name=name, kind=kind, arguments=f"load_{kind}(x + i, W), load_{kind}(y + i, W)")
    return source


def build(folder, command):
    """Compile the headers, and return call(name, *arrays)."""
    (folder / "math.c").write_text(loops())
    subprocess.run([*command, *FLAGS, "math.c", "-o", "math.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "math.so"))

    def call(name, *arrays):
        size = arrays[0].size
        padded = [np.pad(array, (0, -size % 16)) for array in arrays]
        out = np.empty_like(padded[0])
        function = getattr(library, f"run_{name}_f{8 * out.itemsize}")
        function(out.ctypes, ctypes.c_long(out.size), padded[0].ctypes, padded[-1].ctypes)
        return out[:size]

    return call


@pytest.fixture(scope="module", params=TARGETS.values(), ids=TARGETS)
def call(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("math"), ["cc", *request.param])


def specials(dtype):
    info = np.finfo(dtype)
    values = np.array([0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, 1e9], dtype)
    bits = values[2:3].view(f"u{values.itemsize}")
    payloads = np.concatenate([bits + 1, bits + 12345, bits | (bits - 1)]).view(dtype)
    return np.concatenate([values, payloads, -values, -payloads])


def nearest_to_right_angles(digits):
    """In each binade, floats that all but equal a multiple of pi/2: by continued fractions."""
    found = []
    with mpmath.workprec(300):
        for exponent in range(1, 34):
            unit = mpmath.ldexp(1, exponent - digits)
            rest, before, numerator = mpmath.pi / 2 / unit, 0, 1
            while numerator < 2**digits:
                found.append(float(numerator * unit))
                before, numerator = numerator, int(rest) * numerator + before
                rest = 1 / mpmath.frac(rest)
    return found


def landmarks(name, dtype):
    """Where a function branches, clamps, overflows or changes its reduction."""
    info = np.finfo(dtype)
    if name.startswith("log"):
        powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
        return np.concatenate([powers, powers * np.sqrt(2)]) - (name == "log1p")
    if name in ("sin", "cos", "tan"):
        quarters = np.concatenate([np.arange(3000), np.geomspace(3000, 2.0**32, 3000).round()])
        return np.concatenate([quarters * np.pi / 4, 2.0 ** np.arange(40), nearest_to_right_angles(info.nmant + 1)])
    if name in ("erf", "erfc"):
        steps = np.sqrt(np.arange(0.5, 1100, 7) * np.log(2) + np.log(2 / np.sqrt(np.pi)))
        return np.concatenate([steps, [0.5, 1, 4, 6, 10.25, 27.25]])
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


def exact_error_function(name, x):
    """By mpmath, as the sum of two floats. It is scaled meanwhile, to keep the digits of subnormal results."""
    with mpmath.workprec(80):
        values = [getattr(mpmath, name)(v) * 2**200 if v == v else v for v in np.clip(x, -40, 40).tolist()]
        pairs = np.array([(float(v), float(v - float(v))) for v in values], np.longdouble)
    total = np.ldexp(pairs.sum(axis=1), -200)
    return np.copysign(total, x) if name == "erf" else total


def truth(name, *arrays):
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).eps == np.finfo(arrays[0].dtype).eps:
        pytest.skip("long double is no wider than double here")
    if name.startswith("erf") and wide is np.longdouble:
        return exact_error_function(name, *arrays)
    function = getattr(special if name.startswith("erf") else np, name)
    return function(*[array.astype(wide) for array in arrays])


@functools.cache
def case(name, kind):
    by_mpmath = kind == "f64" and name.startswith("erf")
    x = samples(name, TYPES[kind], 300 if by_mpmath else 10_000)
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
    alone = call(name, np.repeat(x, 16))[::16]
    order = np.random.default_rng(1).permutation(x.size)
    assert_same_bits(call(name, x[order]), alone[order])


@every_type
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(call, name, kind):
    x, _ = case(name, kind)
    assert np.nanmax(np.abs(call(name, x))) == 1


@every_type
@pytest.mark.parametrize("name", ["hypot", "arctan2"])
def test_functions_of_a_point(call, name, kind):
    rng, edges = np.random.default_rng(0), specials(TYPES[kind]) * 1
    x = case("log", kind)[0] * 1
    pairs = [(x, rng.permutation(x)), (x, x * rng.uniform(-3, 3, x.size)), map(np.ravel, np.meshgrid(edges, edges))]
    a, b = (np.concatenate(side, dtype=x.dtype) for side in zip(*pairs))
    assert ulps(call(name, a, b), truth(name, a, b)).max() <= LIMIT


@every_type
def test_logarithms_of_whole_powers_are_exact(call, kind):
    powers = np.arange(10, dtype=TYPES[kind])
    assert_same_bits(call("log10", (10 ** np.arange(10)).astype(powers.dtype)), powers)
    assert_same_bits(call("log2", 2**-powers), 0 - powers)


@functools.cache
def special_case(name):
    rng = np.random.default_rng(0)
    marks = np.array([1, 2, 1.4616321449683622, 10, 16, 30, 30 * np.sqrt(2)])[:, None] * [1 - 1e-9, 1, 1 + 1e-9]
    x = np.concatenate([np.exp(rng.uniform(-40, 30, 40)), rng.uniform(0, 3, 40), rng.uniform(0, 45, 60), marks.ravel()])
    x = np.concatenate([x[x < 700] if name in ("i0", "i1", "log_ndtr") else x, -x[(x < 26) & (x % 1 > 0)]])
    with mpmath.workprec(200):
        return x, np.array([float(SPECIAL[name](mpmath.mpf(v))) for v in x])


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions(call, name):
    x, exact = special_case(name)
    floor = np.where(x < 0, 1.0, 0) * (name in ("gammaln", "psi"))  # near their negative roots
    error = abs(call(name, x) - exact) / np.spacing(np.maximum(abs(exact), floor))
    assert error.max() <= 16, f"{name}({x[error.argmax()]!r})"
    theirs = (lambda x: special.zeta(2, x)) if name == "trigamma" else getattr(special, name)
    for dtype in TYPES.values():
        edges = np.array([0, -0.0, -1, -7, 0.3, 55, np.inf, -np.inf, np.nan, 1e30, -1e30], dtype)
        np.testing.assert_allclose(call(name, edges), theirs(edges.astype(float)).astype(dtype), rtol=1e-6)


def power_samples(dtype, count, seed=0):
    """Results over the whole range and past it, from bases of every size; then every pair of special values."""
    rng = np.random.default_rng(seed)
    reach = -np.log(float(np.finfo(dtype).smallest_subnormal))
    logarithms = [rng.uniform(-top, top, count) for top in (1e-5, 0.4, 3, reach)]
    x = np.exp(np.concatenate(logarithms)).astype(dtype)
    y = rng.uniform(-1.02 * reach, 1.02 * reach, x.size) / np.log(x)
    special_values = np.concatenate([specials(dtype), [0.5, 2, 3, -0.5, -2, -3]])
    bases, powers = np.meshgrid(special_values, special_values)
    return (
        np.concatenate([x, x, -x, bases.ravel()], dtype=dtype),
        np.concatenate([y, rng.uniform(-4, 4, x.size), y.round(), powers.ravel()], dtype=dtype),
    )


@every_type
def test_pow(call, kind):
    # Libraries differ on signalling NaNs; multiplying by 1 quietens them.
    x, y = (array * 1 for array in power_samples(TYPES[kind], 5000))
    got = call("pow", x, y)
    error = ulps(got, truth("power", x, y))
    assert error.max() <= LIMIT, f"pow({x[error.argmax()]!r}, {y[error.argmax()]!r})"
    order = np.random.default_rng(1).permutation(x.size)
    assert_same_bits(call("pow", x[order], y[order]), got[order])


@every_type
def test_powers_that_are_floats_are_exact(call, kind):
    dtype = TYPES[kind]
    x = np.abs(case("log", kind)[0])
    assert_same_bits(call("pow", x, np.ones_like(x)), x)
    whole = np.arange(1, 256, dtype=dtype)
    assert_same_bits(call("pow", whole, np.full_like(whole, 3)), whole * whole * whole)
    assert_same_bits(call("pow", whole * whole, np.full_like(whole, 0.5)), whole)


@needs_arm
def test_accuracy_on_aarch64(tmp_path):
    jobs = {(name, kind): (case(name, kind)[0][::7],) * 2 for kind in TYPES for name in UNARY}
    jobs |= {("pow", kind): [array * 1 for array in power_samples(TYPES[kind], 200)] for kind in TYPES}
    names = ", ".join(f"(void *)run_{name}_{kind}" for name, kind in jobs)
    (tmp_path / "math.c").write_text(loops() + MAIN % names)
    flags = [flag for flag in FLAGS if flag != "-shared"]
    subprocess.run([ARM, *flags, "-static", "math.c", "-o", "math", "-lm"], cwd=tmp_path, check=True)
    given = b""
    for number, (x, y) in enumerate(jobs.values()):
        padded = np.pad([x, y], [(0, 0), (0, -x.size % 8)])
        given += np.array([number, padded.shape[1], x.itemsize], np.int64).tobytes() + padded.tobytes()
    found = subprocess.run(["qemu-aarch64", tmp_path / "math"], input=given, stdout=subprocess.PIPE, check=True).stdout
    for (name, kind), (x, y) in jobs.items():
        got, found = np.frombuffer(found, x.dtype, x.size), found[(x.size + -x.size % 8) * x.itemsize :]
        exact = truth("power", x, y) if name == "pow" else case(name, kind)[1][::7]
        assert ulps(got, exact).max() <= LIMIT, (name, kind)


@needs_arm
@pytest.mark.parametrize("part", ["functions", "runtime"])
def test_a_module_compiles_for_aarch64(tmp_path, part):
    def fn(w, x):
        return np.sum(np.sqrt(np.where(x > 0, x, 1) @ np.exp(w))) + np.max(x.astype(np.float32))

    f = gradfuse.compile(fn, np.ones((40, 30)), np.ones((50, 40)), backend="native")
    (tmp_path / "module.c").write_text(f.c_source)
    # This machine's headers of Python stand in for the other's, as both are 64-bit and little-endian.
    (tmp_path / "aarch64-linux-gnu").symlink_to(f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}")
    runtime = ["-DGRADFUSE_SUPPORT", "-DGRADFUSE_RUNTIME", "-I.", *python_includes()] if part == "runtime" else []
    flags = ["-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types", *runtime]
    subprocess.run([ARM, "-shared", "-fPIC", *flags, "module.c", "-o", "module.so"], cwd=tmp_path, check=True)
    assert (tmp_path / "module.so").read_bytes()[18] == 183  # ELF's number for aarch64
