"""Direct solvers. All are one op, which keeps its factors for later solves and for the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import linalg

from gradfuse.compiler.errors import ShapeError
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_._stand_in import StandIn
from gradfuse.compiler.library.scipy_.sparse.entries import picked
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix
from gradfuse.compiler.library.scipy_.sparse.pattern import Plain
from gradfuse.compiler.library.scipy_.sparse.stored import as_dense, is_sparse
from gradfuse.compiler.ops.linalg.common import conjugate
from gradfuse.compiler.ops.linalg.sparse import SPARSE_PIVOTS, SPARSE_SINGULAR, SPARSE_SOLVE, Options
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, cast, implements
from gradfuse.compiler.tracing.flow import branches, errors

_NO_PIVOTING: Options = ("diag_pivot_thresh", 0.0), ("permc_spec", "NATURAL")  # so a triangle gets no fill


def square(matrix: object) -> SparseMatrix:
    found = SparseMatrix.of(matrix)
    if found.ndim != 2 or found.shape[0] != found.shape[1]:
        raise ShapeError(f"a square matrix is needed here, not one of shape {found.shape}")
    return found


def _raise_if(condition: Array, kind: type[Exception], message: str) -> None:
    def fail() -> None:
        raise errors.raising(kind(message))

    branches.branch(condition, fail, None)


class _Triangle(StandIn):
    """A factor. Its pattern depends on the values, but its diagonal gives the determinant."""

    __slots__ = ("diagonal",)
    _noun, _advice = "an LU factor", "Only its diagonal() can be traced."

    def __init__(self, diagonal: Callable[[], Array]) -> None:
        self.diagonal = diagonal


class Factors(StandIn):
    """What `splu` gives. It holds the matrix, which the op knows its factors by."""

    __slots__ = ("_at", "_options", "_values", "shape")
    _noun, _advice = "an LU factorisation", "Use its solve method."

    def __init__(self, matrix: SparseMatrix, options: Options = ()) -> None:
        values, *coords = matrix.entries()
        index = scipy.sparse.get_index_dtype(maxval=matrix.shape[0])
        self._values = values.astype(np.promote_types(values.dtype, np.float32))
        self._at, self._options, self.shape = [asarray(axis.astype(index)) for axis in coords], options, matrix.shape

    def _is(self, cls: type) -> bool:
        return issubclass(linalg.SuperLU, cls)

    @property
    def L(self) -> _Triangle:
        return _Triangle(lambda: np.ones(self.shape[0], self._values.dtype))

    @property
    def U(self) -> _Triangle:
        return _Triangle(lambda: SPARSE_PIVOTS(self._values, *self._at, size=self.shape[0], options=self._options))

    def is_singular(self) -> Array:
        return SPARSE_SINGULAR(self._values, *self._at, size=self.shape[0], options=self._options)

    def solved(self, b: Array, transposed: bool = False, warns: bool = False) -> Array:
        if b.ndim not in (1, 2) or not sizes.agree(self.shape[0], b.shape[0]):
            raise ShapeError(f"a system of shape {self.shape} cannot have a right-hand side of shape {b.shape}")
        b = cast(b, np.result_type(self._values.dtype, b.dtype))
        columns, params = b if b.ndim == 2 else b[:, None], {"options": self._options, "warns": warns}
        x = SPARSE_SOLVE(cast(self._values, b.dtype), *self._at, columns, transposed=transposed, **params)
        return x if b.ndim == 2 else x[:, 0]

    def solve(self, rhs: Array, trans: str = "N") -> Array:
        if trans not in ("N", "T", "H"):
            raise ValueError("trans must be N, T, or H")
        b = as_dense(rhs).astype(self._values.dtype, casting="safe")
        return conjugate(self.solved(conjugate(b), True)) if trans == "H" else self.solved(b, trans == "T")


@implements(linalg.spsolve)
def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    matrix = square(A)
    options: Options = (("permc_spec", permc_spec),) if permc_spec else ()
    x = Factors(matrix, options).solved(SparseMatrix.of(b).toarray() if is_sparse(b) else as_dense(b), warns=True)
    if x.shape[1:] in ((), (1,)):
        return x.ravel()
    if not is_sparse(b):
        return x
    format = "csr" if matrix.format == "csr" else "csc"
    return SparseMatrix.filled(x, format, matrix.legacy and matrix.format == format)


@implements(linalg.inv)
def inv(A: Any) -> Any:
    return spsolve(A, scipy.sparse.eye_array(A.shape[0], dtype=A.dtype))


@implements(linalg.splu)
def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: dict[str, object] | None = None,
) -> Factors:
    given = {"permc_spec": permc_spec, "diag_pivot_thresh": diag_pivot_thresh, "relax": relax, "panel_size": panel_size}
    chosen = given | {"options": tuple(options.items()) if options else None}
    factors = Factors(square(A), tuple((name, value) for name, value in chosen.items() if value is not None))
    _raise_if(factors.is_singular(), RuntimeError, "Factor is exactly singular")
    return factors


@implements(linalg.factorized)
def factorized(A: Any) -> Callable[[Array], Array]:
    return splu(A).solve


def _triangle(matrix: object, lower: bool, unit_diagonal: bool = False) -> SparseMatrix:
    whole = square(matrix)
    (rows, columns), steps = whole.pattern.coords, np.arange(whole.shape[0] * unit_diagonal)
    kept = np.flatnonzero((rows - columns if lower else columns - rows) >= unit_diagonal)
    values = np.concatenate([picked(whole.entries()[0], kept), np.ones(len(steps), whole.dtype)])
    at = np.append(rows[kept], steps), np.append(columns[kept], steps)
    return SparseMatrix.from_entries(values, at, whole.shape, "coo", False)


@implements(linalg.spsolve_triangular)
def spsolve_triangular(
    A: Any,
    b: Array,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    triangle = _triangle(A, lower, unit_diagonal)
    if not unit_diagonal:
        _raise_if(np.any(triangle.diagonal() == 0), np.linalg.LinAlgError, "A is singular: zero entry on diagonal.")
    return Factors(triangle, _NO_PIVOTING).solved(b)


def _solve_with(factors: Plain, rhs: Array, trans: str = "N") -> Array:
    """Factors that SciPy has made of a constant, complete or not. A module can hold only their triangles."""
    lower, upper = (Factors(SparseMatrix.of(x), _NO_PIVOTING) for x in (factors.L, factors.U))
    if trans == "N":
        return upper.solve(lower.solve(asarray(rhs)[np.argsort(factors.perm_r)]))[factors.perm_c]
    return lower.solve(upper.solve(asarray(rhs)[np.argsort(factors.perm_c)], trans), trans)[factors.perm_r]


table.register(linalg.SuperLU.solve, _solve_with)
