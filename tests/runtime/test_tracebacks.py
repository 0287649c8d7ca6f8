"""An error shows the user's frames, and names the function that their line called."""

import pickle
import traceback

import numpy as np
import pytest
import scipy.special
import scipy.stats

import gradfuse as gf

X = np.array([1.0, 2.0, 3.0])


def refused(x):
    return np.sum(x, nonsense=1)


def mistaken(x):
    return undefined(x)  # noqa: F821


def files_shown(error):
    return {line.split('"')[1] for line in "".join(traceback.format_exception(error)).splitlines() if "  File " in line}


ENTRIES = {
    "compile": lambda fn: gf.compile(fn, X),
    "grad": lambda fn: gf.grad(fn)(X),
    "nested": lambda fn: gf.hessian(gf.vmap(gf.checkpoint(fn)))(X[None]),
    "jvp": lambda fn: gf.jvp(fn, (X,), (X,)),
    "vjp": lambda fn: gf.vjp(fn, X),
    "eager": lambda fn: gf.eager.value_and_grad(fn)(X),
    "check": lambda fn: gf.check(fn, X),
    "assert_gradients": lambda fn: gf.testing.assert_gradients(fn, X),
    "diagnose": lambda fn: gf.diagnose(fn, X),
    "profile": lambda fn: gf.profile(fn, X),
    "new path": lambda fn: gf.compile(lambda x: fn(x) if x[0] > 0 else x[0], -X).value_and_grad(X),
}


@pytest.mark.parametrize("fn", [refused, mistaken])
@pytest.mark.parametrize("entry", ENTRIES.values(), ids=ENTRIES)
def test_only_the_users_frames_are_shown(entry, fn):
    with pytest.raises(gf.GradfuseError) as caught:
        entry(lambda x: fn(x))
    assert len({file for file in files_shown(caught.value) if file[0] != "<"} - {__file__}) <= (entry is ENTRIES["jvp"])
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][-2:] == ["<lambda>", fn.__name__]


def test_generated_code_keeps_its_frame():
    with pytest.raises(IndexError) as caught:
        gf.grad(lambda x, i: x[i].sum())(X, np.array([3]))
    assert {file[:9] for file in files_shown(caught.value) - {__file__}} == {"<gradfuse"}


def test_our_frames_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("GRADFUSE_TRACEBACK", "1")
    with pytest.raises(gf.GradfuseError) as caught:
        gf.grad(refused)(X)
    assert len(files_shown(caught.value)) > 5


def test_a_bug_of_ours_keeps_its_frames(monkeypatch):
    monkeypatch.setattr("gradfuse.runtime.variant.summarise", None)
    with pytest.raises(TypeError) as caught:
        gf.compile(np.sum, X)
    assert caught.traceback[-1].path.name == "variant.py"


CALLS = {
    "numpy.sum": refused,
    "numpy.ndarray.sum": lambda x: x.sum(nonsense=1),
    "numpy.add.reduce": lambda x: np.add.reduce(x, axis=2),
    "numpy.ptp": lambda x: np.ptp(x[:0]),
    "numpy.inner": lambda x: np.inner(x, x[:2]),
    "numpy.cov": lambda x: np.cov(x, x[:2]),
    "numpy.linalg.norm": lambda x: np.linalg.norm(x, axis="a"),
    "numpy.vstack": lambda x: np.apply_along_axis(lambda row: np.vstack([row, row[:2]]), 0, x),
    "scipy.special.erf": lambda x: scipy.special.erf(x, nonsense=1),
    "scipy.special.logsumexp": lambda x: scipy.special.logsumexp(x, axis=3),
    "scipy.stats.norm.logpdf": lambda x: scipy.stats.norm.logpdf(x, nonsense=1),
    "gradfuse.nn.softmax": lambda x: gf.nn.softmax(x, axis=4),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_error_names_the_public_function(name):
    with pytest.raises(gf.GradfuseError) as caught:
        gf.compile(CALLS[name], X)
    cause = str(caught.value).splitlines()[0].split(": ", 1)[1]
    assert cause.startswith(name) and not any(inner in cause for inner in ("ufunc.", "dot:", "_parse_args"))


def test_the_name_is_kept_on_the_tape_and_in_a_pickle():
    with pytest.raises(gf.GradfuseError, match="numpy.cov: ") as caught:
        np.cov(gf.eager.Tensor(X), X[:2])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
