"""Linear systems, and the factorisations that serve to solve them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import scipy.linalg

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.numpy_._matrices import solved, square
from gradfuse.compiler.ops.linalg.common import adjoint
from gradfuse.compiler.ops.linalg.triangular import SOLVE_TRIANGULAR
from gradfuse.compiler.tracing.define import cast, implements, promote


def floats(*values: Any) -> list[Array]:
    """The values in the dtype that SciPy picks for LAPACK, where short integers go to single precision."""
    arrays = [promote(value)[0] for value in values]
    dtype = np.result_type(*[np.promote_types(x.dtype, np.float32) for x in arrays])
    return [cast(x, dtype) for x in arrays]


def _transposition(trans: Any, function: str) -> int:
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise unhandled(function, f"trans={trans!r}")
    return "NTC".index(trans) if isinstance(trans, str) else int(trans)


@implements(scipy.linalg.solve_triangular)
def solve_triangular(
    a: Array,
    b: Array,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    a, b = floats(a, b)
    a, trans = square(a), _transposition(trans, "scipy.linalg.solve_triangular")
    options = {"lower": bool(lower) != bool(trans), **({"unit": True} if unit_diagonal else {})}
    return solved(functools.partial(SOLVE_TRIANGULAR, **options), adjoint(a) if trans == 2 else a.mT if trans else a, b)
