"""`export_c`, built as users build it, and held against the Python module."""

import ctypes.util
import os
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
from exported import COMPILERS, STRICT, Library, StatusError, build
from scipy import integrate, optimize, special

import gradfuse as gf
from gradfuse import cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "embedded"
RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.9, 6)


def rosenbrock(x):
    return np.sum(100.0 * (x[1:] - x[:-1] ** 2) ** 2 + (1.0 - x[:-1]) ** 2)


@pytest.fixture(scope="module")
def reservoirs():
    return runpy.run_path(str(EXAMPLE / "reservoirs.py"))


@pytest.mark.parametrize("way", [*COMPILERS, "address,undefined", "thread"])
def test_the_example_agrees_with_python(way, reservoirs, tmp_path):
    command = COMPILERS.get(way, ["gcc", "-g", f"-fsanitize={way}", "-fno-sanitize-recover=all"])
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    reservoirs["compiled"]().export_c(tmp_path / "out", name="reservoirs")
    build([*command, *STRICT, "-O2", "-c", "out/reservoirs.c"], cwd=tmp_path)
    build(
        [*command, *STRICT, "-Iout", EXAMPLE / "main.c", "-x", "none", "reservoirs.o", "-lm", "-o", "fit"], cwd=tmp_path
    )
    day = np.arange(365)
    rain = day * 7 % 11 * (day % 5 == 0) * 1.0
    fixed = ["setarch", "-R"] * (way == "thread")  # gcc's ThreadSanitizer does not know newer kernels' address layouts
    lines = build([*fixed, tmp_path / "fit"]).splitlines()
    assert len(lines) == 2
    for line in lines:
        numbers = np.array(re.findall(r"-?\d[\d.e+-]*", line), float)
        value, gradient = gf.eager.value_and_grad(reservoirs["misfit"])(numbers[:4], rain, 0.8 + 0.1 * rain)
        np.testing.assert_allclose(numbers[4:], [value, *gradient], rtol=1e-8, atol=1e-12)
    if way == "gcc":  # nothing that can be written to, and nothing from beyond the C library
        symbols = [line.split()[-2:] for line in build(["nm", "reservoirs.o"], cwd=tmp_path).splitlines()]
        assert not [name for kind, name in symbols if kind in "bBCD" or (kind == "d" and "texts" not in name)]


@pytest.mark.parametrize("size", [10, "n"])
def test_it_holds_only_what_it_uses(size, tmp_path):
    text = gf.compile(rosenbrock, gf.spec(size)).export_c(tmp_path).read_text()
    assert len(text.splitlines()) < 300 and max(map(len, text.splitlines())) <= 120
    assert not re.search(r"Py[A-Z_]|Python\.h|product_f|__attribute__", text)


def until_small(x):
    while np.sum(x * x) > 1e-3:
        x = 0.9 * np.sin(x)
    return np.sum(x)


def ragged(a):
    low = np.zeros((4, 4))
    for i in range(4):
        for j in range(i + 1):
            rest = a[i, j] + 4 * (i == j) - np.sum(np.tanh(low[i, :j] * low[j, :j]))
            low[i, j] = np.sqrt(rest) if i == j else rest / low[j, j]
    return np.sum(low**2 * a)


def factorisations(a):
    s, b = a @ a.mT + np.eye(a.shape[-1]), np.cos(a[..., :2])
    w, v = np.linalg.eigh(s)
    parts = [np.linalg.solve(a, b), np.linalg.inv(s), np.linalg.det(a / 3), np.linalg.slogdet(a)[1], w, v**2]
    parts += [np.linalg.cholesky(s), *np.linalg.qr(a[..., :3]), *np.linalg.qr(a[..., :3, :]), scipy.linalg.expm(a / 4)]
    for part in a[..., :3], a[..., :3, :]:
        u, values, vh = np.linalg.svd(part, full_matrices=False)
        parts += [values, u @ vh, np.linalg.pinv(part)]
    return sum(np.sum(np.sin(part)) for part in parts)


def banded(a):
    x = scipy.linalg.solve_banded((2, 1), a[:4], a[:, :2])
    return np.sum(x * scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), a[:, 2:4]))


def transforms(x):
    parts = [np.fft.irfft(np.fft.rfft(x[:n]) ** 2, n) for n in (1, 5, 6)] + [np.abs(np.fft.ifft(np.fft.fft(x, 8) ** 2))]
    parts += [np.sort(x) * np.cumsum(x), scipy.signal.lfilter(x[:2], [1, 0.3], x), np.interp(x, [0, 0.5, 1], x[:3])]
    return sum(np.sum(np.sin(part)) for part in parts)


def specials(x):
    parts = [
        f(9 * x - 2) for f in (special.gammaln, special.psi, special.gamma, special.log_ndtr, special.i0, special.expit)
    ]
    parts += [special.ndtri(x), special.ndtri(x**90), special.logit(x), special.erfcinv(x), special.entr(x), x % 0.3]
    parts += [f(x, x[::-1]) for f in (special.xlogy, special.betaln, special.rel_entr, special.kl_div, np.logaddexp2)]
    return sum(np.sum(np.sin(part)) for part in parts)


def solvers(p):
    path = integrate.solve_ivp(lambda t, y: -p[:2] * y[::-1], (0, 1), p[2:4], rtol=1e-10, atol=1e-12).y[0, -1]
    return path * optimize.brentq(lambda x: x**3 - p[4], 0, 2, xtol=1e-13)


def with_c_words(new, workspace, template, exp, I):  # noqa: E741
    this = allocate = np.exp(new * exp) + workspace  # */ #error
    return np.sum(this * allocate[template] * I)


MODELS = {
    "open loop": (until_small, X),
    "ragged loops": (ragged, RNG.uniform(0, 1, (4, 4))),
    "stack": (factorisations, RNG.normal(size=(2, 4, 4))),
    "one matrix": (factorisations, RNG.normal(size=(15, 15))),
    "banded": (banded, RNG.normal(size=(6, 6))),
    "singular": (np.linalg.det, np.arange(9.0).reshape(3, 3) * [1, 0, 1]),
    "transforms": (transforms, X),
    "specials": (specials, X),
    "solvers": (solvers, X),
    "names": (with_c_words, X, 2.0, np.arange(6)[::-1], np.float32(0.5), X > 0.5),
    "complex": (lambda z: np.abs(np.sum(np.exp(z) * z)), X + 1j * X[::-1]),
    "empty parts": (lambda x: np.sum(np.concatenate([x[:0], x]) ** 2) + x[3:3].sum(), X),
}


@pytest.mark.filterwarnings("ignore:in exported C these vectors")
@pytest.mark.parametrize("name", MODELS)
def test_models(name, tmp_path):
    fn, *args = MODELS[name]
    f = gf.compile(fn, *args)
    library = Library(f, tmp_path, "g++" if len(name) % 2 else "gcc", ["-O0"])
    for workspace in "enough", None:
        library.assert_agrees(f, *args, tolerance=1e-6 if name in ("solvers", "names") else 1e-9, workspace=workspace)
    assert max(map(len, (library.source + library.header).splitlines())) <= 120
    assert ("an allowance" in library.header) == (name in ("open loop", "solvers"))


def test_any_size_with_one_build(tmp_path):
    def loss(a, b):
        return np.sum(np.linalg.solve(a, np.tanh(b))[1:] ** 2) + np.sum(np.cumsum(b, 1))

    f = gf.compile(loss, gf.spec(("n", "n")), gf.spec(("n", "k")), argnums=(1, 0), max_sizes={"k": 50})
    library = Library(f, tmp_path)
    for n, k in (1, 1), (3, 50), (40, 7):
        library.assert_agrees(f, RNG.normal(size=(n, n)), RNG.normal(size=(n, k)), sizes=(k, n))
    for sizes in (51, 1), (1, -1):
        with pytest.raises(StatusError, match="BAD_ARGUMENT"):
            library.call("value", (np.ones((1, 1)), np.ones((1, 51))), 0.0, sizes)
    assert library.workspace_bytes(50, 2**60) == 2**64 - 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_threads_and_blas_are_macros(dtype, tmp_path):
    def loss(params, x):
        hidden = np.maximum(x @ params[0], 0)
        return np.mean(np.tanh(hidden @ params[1]) ** 2) + np.sum(np.sin(params[0].T @ x.T @ x))

    params = [RNG.normal(0, 0.1, shape).astype(dtype) for shape in ((70, 150), (150, 33))]
    x, tolerance = RNG.normal(0, 0.1, (3001, 70)).astype(dtype), 3e4 * np.finfo(dtype).eps
    f = gf.compile(loss, params, gf.spec(("n", 70), dtype))
    ways = [
        [],
        ["-DMODEL_THREADS=3", "-fopenmp"],
        *[["-DMODEL_BLAS", "-l:libblas.so.3"]] * bool(ctypes.util.find_library("blas")),
    ]
    assert len(ways) == 3 or not os.environ.get("GRADFUSE_REQUIRE_BLAS")
    results = []
    for flags in ways:
        # OpenMP's threads would outlive the test, in a process that others fork.
        if (child := os.fork() if flags[:1] == ways[1][:1] else -1) <= 0:
            library = Library(f, tmp_path, flags=["-O2", *flags])
            results.append(library.call("value_and_grad", (params, x), f.value_and_grad(params, x), [len(x)]))
            if not child:
                os._exit(not all(map(np.array_equal, *results)))
            library.assert_agrees(f, params, x, sizes=[len(x)], tolerance=tolerance)
        else:
            assert os.waitpid(child, 0)[1] == 0


def test_a_memory_budget_bounds_the_workspace(tmp_path):
    def marched(u):
        for _ in range(3000):
            u = u + 0.01 * np.sin(np.roll(u, 1) - u)
        return np.sum(u**2)

    u = RNG.normal(size=200)
    f = gf.compile(marched, u, memory_budget="200kB")
    library = Library(f, tmp_path)
    library.assert_agrees(f, u)
    assert library.workspace_bytes() < 400_000


def test_a_sparse_result_comes_with_its_pattern(tmp_path):
    f = gf.jacobian(lambda x: np.diff(x) ** 2, sparse=True).compile(X)
    library, expected = Library(f, tmp_path), f(X)
    assert "value_and_grad" not in library.header
    np.testing.assert_allclose(library.call("value", [X], expected.data)[0], expected.data)
    for name, places in ("row_starts", expected.indptr), ("columns", expected.indices):
        assert list((ctypes.c_int64 * len(places)).in_dll(library.library, f"model_pattern_{name}")) == list(places)


def test_errors_are_status_codes(tmp_path):
    def fragile(a, at):
        if a[0, 0] < 0:
            raise ValueError("negative")
        kept = a[0, :1] if a[1, 1] > 0 else a[0]
        return np.linalg.solve(a, a[0])[at] + np.sum(np.exp(kept))

    eye, first = np.eye(2), np.int64(0)
    library = Library(gf.compile(fragile, eye, first), tmp_path)
    assert library.call("value", (eye, first), 0.0) == [1 + np.e]
    cases = {"RAISED": (-eye, first), "OTHER_PATH": (eye * [1, -1], first), "BAD_MATRIX": (eye * 0 + 1, first)}
    for status, args in (cases | {"BAD_INDEX": (eye, np.int64(2))}).items():
        for workspace in "enough", None:
            with pytest.raises(StatusError, match=status):
                library.call("value_and_grad", args, (0.0, eye), workspace=workspace)
    with pytest.raises(StatusError, match="NO_ROOM"):
        library.call("value", (eye, first), 0.0, workspace=40)
    assert library.statuses[library.library.model_value(None, ctypes.c_int64(0), None, None, 0)] == "BAD_ARGUMENT"


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: np.sum(special.jv(2.5, x)), "needs jv, which has no form in exported C"),
        (lambda x: np.sum(np.abs(np.linalg.eigvals(x.reshape(2, 3)[:, :2] * 1j))), "eig"),
        (lambda x: x[x > 0.5], "size of this result depends on values"),
    ],
)
def test_what_has_no_c_form_is_refused_at_its_line(fn, cause, tmp_path):
    with pytest.raises(gf.GradfuseError, match=cause) as caught:
        gf.compile(fn, X).export_c(tmp_path / "out")
    assert caught.value.origin.line == fn.__code__.co_firstlineno and not list(tmp_path.iterdir())


def test_signs_of_vectors_get_a_warning(tmp_path):
    gf.compile(lambda a: np.sum(np.linalg.svd(a, compute_uv=False)), np.eye(2)).export_c(tmp_path)
    with pytest.warns(RuntimeWarning, match="other signs"):
        gf.compile(lambda a: np.sum(np.linalg.eigh(a)[1]), np.eye(2)).export_c(tmp_path)


@pytest.mark.parametrize("export", ["export_c", "export_wheel"])
@pytest.mark.parametrize("name", ["", "2d", "my-model", "../model", "a b", "modèle", "class", "model\n", "math", None])
def test_bad_names_are_refused(export, name, tmp_path):
    with pytest.raises(gf.GradfuseError, match="not a valid identifier|would hide"):
        getattr(gf.compile(np.sum, X), export)(tmp_path / "out", name=name)
    assert not list(tmp_path.iterdir())


def test_it_replaces_only_its_own_files_and_all_or_none(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    first, second = gf.compile(rosenbrock, X), gf.compile(until_small, X)
    second.export_c(tmp_path), first.export_c(tmp_path)
    before, replace, calls = contents(), os.replace, []

    def fails_second(*paths):
        calls.append(paths)
        return replace(*paths) if len(calls) == 1 else open(tmp_path / "no" / "such")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "replace", fails_second)
        second.export_c(tmp_path)
    assert contents() == before and len(calls) == 2
    for text in b"int mine;\n", b"/* edited */\n" + before["model.h"]:
        (tmp_path / "model.h").write_bytes(text)
        with pytest.raises(gf.GradfuseError, match="model.h is not a file that gradfuse exported"):
            second.export_c(tmp_path)
        assert contents() == before | {"model.h": text}


def test_command_line(tmp_path, capsys):
    target = ["export", f"{__file__}:rosenbrock", "--arg", "f64[n]", "-o", str(tmp_path)]
    assert cli.main([*target, "--to", "c", "--name", "valley"]) == 0
    assert "int valley_value_and_grad(int64_t n, const double *x," in (tmp_path / "valley.h").read_text()
    assert cli.main([*target, "--to", "wheel", "--name", "a-b"]) == 1
    assert "not a valid identifier" in capsys.readouterr().err
