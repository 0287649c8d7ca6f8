"""SciPy's own sparse matrices, when they meet traced values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix, is_number
from gradfuse.compiler.library.scipy_.sparse.pattern import FORMATS, ITEMWISE, Plain, class_of
from gradfuse.compiler.library.scipy_.sparse.stored import is_sparse
from gradfuse.compiler.ops.linalg.sparse import SPARSE_PRODUCT
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, cast, is_traced
from gradfuse.compiler.tracing.flow.staging import Prepare
from gradfuse.compiler.tracing.python import exposing, hooks
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_READING = (
    "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __matmul__ __rmatmul__ __truediv__ __pow__ __getitem__ dot "
    "multiply power maximum minimum get getrow getcol"
).split()


def _methods(name: str) -> list[Any]:
    found = (getattr(class_of(format, legacy), name, None) for format in FORMATS for legacy in (False, True))
    return [method for method in dict.fromkeys(found) if method is not None]


def _product(matrix: Plain, x: Array, transposed: bool) -> Array:
    """matrix @ x, or matrix.T @ x, by a routine that runs along the rows of a constant."""
    x, rows = cast(x, np.result_type(matrix.dtype, x.dtype)), matrix.tocsr()
    index = scipy.sparse.get_index_dtype(maxval=max(rows.nnz, *rows.shape))
    arrays = rows.data.astype(x.dtype), rows.indices.astype(index), rows.indptr.astype(index)
    shape = tuple(map(int, matrix.shape))
    result = SPARSE_PRODUCT(*arrays, x if x.ndim == 2 else x[:, None], shape=shape, transposed=transposed)
    return result if x.ndim == 2 else result[:, 0]


def _read(name: str, matrix: Plain, /, *args: Any, **kwargs: object) -> Any:
    hooks.note_arguments(matrix)
    products = ("dot", "__matmul__", "__rmatmul__", *["__mul__", "__rmul__"] * scipy.sparse.isspmatrix(matrix))
    if name in products and matrix.ndim == 2 and args and isinstance(x := args[0], Tracer) and x.ndim in (1, 2):
        left = name.startswith("__r")
        if sizes.agree(matrix.shape[not left], x.shape[-left]):
            return _product(matrix, asarray(x).T, True).T if left else _product(matrix, asarray(x), False)
    return getattr(SparseMatrix.of(matrix), name)(*args, **kwargs)


def _over_its_data(matrix: object) -> SparseMatrix | None:
    """A stand-in that shares the shadow of `matrix.data`, and so sees later writes."""
    if not scipy.sparse.issparse(matrix) or matrix.format in ITEMWISE:  # type: ignore[attr-defined]
        return None
    others = [value for name, value in vars(matrix).items() if name != "data"]
    return None if is_traced(others) else SparseMatrix.of(matrix)


def _replaced(matrix: Plain) -> SparseMatrix:
    """The stand-in that takes a matrix's place from now on, so that traced values can be written to it."""
    trace = current()
    if isinstance(found := exposing.replacement(matrix), SparseMatrix):
        return found
    if not trace.shadows.covers(getattr(matrix, "data", None)):
        hooks.note_arguments(matrix)  # while its arrays still hold their values
    if matrix.format not in ITEMWISE and matrix.data.size:
        trace.shadows.promote(matrix.data)  # which its transpose and the user may hold too

    def change() -> Callable[[], object]:
        trace.shadows.objects[id(matrix)] = matrix, SparseMatrix.of(matrix)
        return lambda: trace.shadows.objects.pop(id(matrix))

    if trace.journal is not None and trace.journal.is_old(matrix):
        raise Prepare(matrix, change)
    change()
    return _replaced(matrix)


def _written(matrix: object, *operands: object) -> SparseMatrix | None:
    """What a write goes to, unless SciPy can do it. A loop or an arm could not undo what SciPy does."""
    if isinstance(matrix, SparseMatrix) or not scipy.sparse.issparse(matrix):
        return matrix if isinstance(matrix, SparseMatrix) else None
    shadows = current().shadows
    filled = bool(shadows) and (id(matrix) in shadows.objects or shadows.covers(getattr(matrix, "data", None)))
    return _replaced(matrix) if filled or is_traced(operands) or current().journal is not None else None


def _setdiag(matrix: Plain, values: Array, k: int = 0) -> None:
    target = _written(matrix, values)
    (matrix if target is None else target).setdiag(values, k)


def _in_place(name: str, matrix: Plain, other: object) -> object:
    changes = is_number(other) if name in ("__imul__", "__itruediv__") else matrix.format == "lil" and is_sparse(other)
    return getattr(_replaced(matrix), name)(other) if changes else NotImplemented


exposing.STAND_INS.append(_over_its_data)
exposing.WRITTEN.append(_written)
exposing.WRITERS.add("setdiag")
for _method in _methods("setdiag"):
    table.register(_method, _setdiag)
    table.EAGER.add(id(_method))
for _handler, _names in (_read, _READING), (_in_place, ["__imul__", "__itruediv__", "__iadd__", "__isub__"]):
    for _name in _names:
        for _method in _methods(_name):
            table.register(_method, functools.partial(_handler, _name))
