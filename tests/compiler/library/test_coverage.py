"""Every function that NumPy lets an array override is either traced, or listed here as having no derivative."""

import numpy as np
from numpy.testing import overrides

import gradfuse  # noqa: F401
from gradfuse.compiler.ops.elementwise import BY_UFUNC
from gradfuse.compiler.tracing import table

TEXT = "array2string array_repr array_str"
DATES = "busday_count busday_offset datetime_as_string is_busday"
FILES = "frombuffer fromfile fromstring genfromtxt loadtxt save savetxt savez savez_compressed"
BITS = "min_scalar_type packbits unpackbits"
NO_DERIVATIVE = set(f"{TEXT} {DATES} {FILES} {BITS}".split())


def test_functions():
    # By name, because `like=` dispatches through twins of the public functions.
    names = {f.__name__ for f in overrides.get_overridable_numpy_array_functions() if f.__module__ == "numpy"}
    assert len(names) > 200
    assert {name for name in names if table.lookup(getattr(np, name)) is None} <= NO_DERIVATIVE


def test_ufuncs():
    ufuncs = {u for u in vars(np).values() if isinstance(u, np.ufunc) and any("d" in t.split("->")[1] for t in u.types)}
    assert [u for u in ufuncs if table.lookup(u) is None and not (u in BY_UFUNC and BY_UFUNC[u].rules)] == []


def test_methods():
    raw_memory = {"byteswap", "dump", "dumps", "getfield", "setfield", "setflags", "tobytes", "tofile", "tostring"}
    methods = {name: member for name, member in vars(np.ndarray).items() if name[0] != "_" and callable(member)}
    assert {name for name, method in methods.items() if table.lookup(method) is None} <= raw_memory
