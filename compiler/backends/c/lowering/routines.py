"""Which routine of the support code, or which of NumPy's and SciPy's own loops, does a node's work."""

from __future__ import annotations

import functools
import importlib.util
import sys

import numpy as np

from gradfuse.compiler.backends.c import support
from gradfuse.compiler.ir import DType, Node, sizes
from gradfuse.compiler.ops.c_forms import Routine, Ufunc
from gradfuse.compiler.ops.c_syntax import type_name
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.kernel import Kernel


@functools.cache
def has_scipy() -> bool:
    try:
        return importlib.util.find_spec("scipy") is not None
    except ValueError:  # it is blocked
        return False


def portable_name(routine: Routine, dtype: DType) -> str:
    """Exported C has one routine for each job, which takes matrices of any size and needs no LAPACK."""
    return f"{routine.name.removeprefix('small_').removeprefix('scipy_')}_{type_name(dtype)}"


def _fits(routine: Routine, node: Node, core: tuple[int, ...]) -> bool:
    first, last = node.inputs[0], node.inputs[-1]
    if support.PORTABLE.get():
        if not support.is_defined(portable_name(routine, first.dtype)):
            return False
        routine = routine._replace(small=0, lapack=False)
    if routine.extents:
        return first.dtype.kind == "f" and routine.extents(node) is not None
    wanted = [first.dtype] * (len(node.inputs) - routine.indexed) + [np.dtype(np.int64)] * routine.indexed
    if first.dtype.char not in routine.types or [x.dtype for x in node.inputs] != wanted:
        return False
    if routine.lapack and not has_scipy():
        return False
    if routine.only:
        return routine.only(node)
    settings = {key for key, value in node.params.items() if (key, value) != ("axis", -1)}
    if settings - {flag.partition("=")[0] for flag in routine.flags}:
        return False
    if core[0] < 2:
        return True
    if any(x.shape[: x.ndim - n] != first.shape[:-2] for x, n in zip(node.inputs, core)) or first.ndim < 2:
        return False
    rows, columns = first.shape[-2:], last.shape[last.ndim - core[-1] :]
    if rows[0] != rows[1] or columns[:1] not in ((), rows[:1]):
        return False
    return not routine.small or (sizes.is_static(rows + columns) and max(rows + columns) <= routine.small)


def routine_of(node: Node) -> Routine | None:
    op = node.op
    return next((x for x in op.routines if _fits(x, node, op.core)), None) if isinstance(op, Kernel) else None


def ufunc_of(node: Node) -> Ufunc | None:
    """Loops over integers are left out, as some of them raise."""
    if not isinstance(node.op, Elementwise) or node.params or not any(x.type.inexact for x in node.inputs):
        return None
    function = node.op.function
    if not isinstance(function, np.ufunc) or support.PORTABLE.get():
        return None
    homes = (m for m in ("numpy", "scipy.special") if getattr(sys.modules.get(m), function.__name__, None) is function)
    module, types = next(homes, ""), Ufunc.types_of([x.dtype for x in node.inputs], [node.dtype])
    return Ufunc(module, function.__name__, types) if module and types in function.types else None
