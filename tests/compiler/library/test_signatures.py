"""Each traced form takes its arguments in the order, under the names and with the defaults of the real function."""

import importlib
import inspect
import pkgutil
from inspect import Parameter

import numpy as np
import pytest
import scipy

import gradfuse  # noqa: F401
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import public_name

STARRED = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
# Defaults that mean the same as the real ones.
SPELT_OTHERWISE = {
    ("integ", "k"),
    ("shares_memory", "max_work"),
    ("may_share_memory", "max_work"),
}


def same_default(theirs, ours):
    if theirs is Parameter.empty:  # another version may have a default
        return True
    if theirs is np._NoValue or type(theirs) is object:  # it stands for an argument that was not given
        return ours is not Parameter.empty
    if isinstance(theirs, list | tuple):
        return isinstance(ours, list | tuple) and list(theirs) == list(ours)
    return theirs is ours or theirs == ours


def differences(function, form):
    """A form may lack parameters, since a call that gives one is refused."""
    try:
        theirs, ours = (inspect.signature(f).parameters for f in (function, form))
    except (TypeError, ValueError):
        return
    their_order, our_order = ([p for p in ps.values() if p.kind < Parameter.VAR_POSITIONAL] for ps in (theirs, ours))
    for position, (their, our) in enumerate(zip(their_order, our_order)):
        nameless = Parameter.POSITIONAL_ONLY in (their.kind, our.kind) or their.name in ("self", "cls")
        if their.name != our.name and (not nameless or our.name in theirs):
            yield f"argument {position} is {their.name}, not {our.name}"
        elif their.name != our.name and their.default is not Parameter.empty:
            ours = {**ours, their.name: our}
    for name, their in theirs.items():
        if name not in ours or ours[name].kind in STARRED or (function.__name__, name) in SPELT_OTHERWISE:
            continue
        if not same_default(their.default, ours[name].default):
            yield f"{name} defaults to {their.default!r}, not {ours[name].default!r}"


def assert_none(pairs):
    found = [f"{public_name(function)}: {text}" for function, form in pairs for text in differences(function, form)]
    assert not found, "\n".join(found)


def test_functions():
    for name in set(table.PENDING) & {f"scipy.{name}" for name in scipy.__all__}:
        importlib.import_module(name)
    table.load_pending()
    forms = [entry for entry in table.ENTRIES.values() if callable(entry[0]) and entry[0] is not np.ufunc]
    assert len(forms) > 800
    assert_none(forms)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("scipy_.spatial.rotation.TracedRotation", "scipy.spatial.transform.Rotation"),
        ("scipy_.sparse.matrix.SparseMatrix", "scipy.sparse.csr_array"),
        ("scipy_.interpolate.piecewise.Piecewise", "scipy.interpolate.PPoly"),
        ("numpy_.series.TracedSeries", "numpy.polynomial.Polynomial"),
        ("numpy_.polynomials.TracedPoly1d", "numpy.poly1d"),
    ],
)
def test_methods_of_the_objects_that_stand_in(ours, theirs):
    ours, theirs = pkgutil.resolve_name(f"gradfuse.compiler.library.{ours}"), pkgutil.resolve_name(theirs)
    shared = [name for name in dir(ours) if (name[0] != "_" or name == "__call__") and hasattr(theirs, name)]
    pairs = [(getattr(theirs, name), getattr(ours, name)) for name in shared]
    methods = [pair for pair in pairs if all(map(inspect.isroutine, pair))]
    assert methods
    assert_none(methods)


def test_a_difference_is_found():
    assert [*differences(np.roll, lambda a, axis, shift: None)][0] == "argument 1 is shift, not axis"
    assert [*differences(np.diff, lambda a, n=1, axis=0: None)] == ["axis defaults to -1, not 0"]
