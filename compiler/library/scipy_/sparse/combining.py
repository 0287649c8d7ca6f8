"""The functions that make one sparse matrix of others, and norms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_.sparse.entries import picked
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix
from gradfuse.compiler.library.scipy_.sparse.pattern import Pattern, Plain, class_of
from gradfuse.compiler.library.scipy_.sparse.stored import as_dense, is_sparse
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import as_axes, asarray, implements
from gradfuse.compiler.tracing.python import hooks


def _blocks(*blocks: object) -> list[SparseMatrix]:
    """A dense block has no say in whether the result is of an array class or a matrix class."""
    legacy = all(SparseMatrix.of(block).legacy for block in blocks if is_sparse(block))
    make = functools.partial(table.call, class_of("coo", legacy))
    return [SparseMatrix.of(block) if is_sparse(block) else make(np.atleast_2d(as_dense(block))) for block in blocks]


def _joined(function: Callable[..., Plain], depth: int) -> Callable[..., SparseMatrix]:
    """The form of a function whose first argument is a list of blocks, or with a `depth` of 2 a list of those."""

    def join(blocks: Any, format: str | None = None, dtype: npt.DTypeLike | None = None) -> SparseMatrix:
        grid = [list(hooks.latest(row)) for row in (blocks if depth == 2 else [blocks])]

        def arranged(*numbered: Plain) -> Plain:
            parts = iter(numbered)
            rows = [[None if block is None else next(parts) for block in row] for row in grid]
            return function(rows if depth == 2 else rows[0], format=format)

        given = _blocks(*(block for row in grid for block in row if block is not None))
        result: SparseMatrix = SparseMatrix.rearranged(arranged, *given)
        return result if dtype is None else result.astype(dtype)

    return join


_block_diag = _joined(scipy.sparse.block_diag, 1)
table.register(scipy.sparse.block_diag, lambda mats, format=None, dtype=None: _block_diag(mats, format, dtype))
for _name, _depth in {"bmat": 2, "block_array": 2, "hstack": 1, "vstack": 1}.items():
    table.register(_function := getattr(scipy.sparse, _name), _joined(_function, _depth))


def _moved(function: Callable[..., Plain], A: object, *args: object, **kwargs: object) -> Any:
    return SparseMatrix.rearranged(lambda matrix: function(matrix, *args, **kwargs), *_blocks(A))


for _name in "tril", "triu", "expand_dims", "permute_dims", "swapaxes":
    table.register(_function := getattr(scipy.sparse, _name), functools.partial(_moved, _function))


@implements(scipy.sparse.kron)
def kron(A: Any, B: Any, format: str | None = None) -> SparseMatrix:
    a, b = (block.distinct() for block in _blocks(A, B))
    pattern, left = Pattern.split(scipy.sparse.kron(a.pattern.numbered(), b.pattern.ones(), format))
    _, right = Pattern.split(scipy.sparse.kron(a.pattern.ones(), b.pattern.numbered(), format))
    left, right = (np.where(left * right > 0, numbers, 0).astype(np.intp) - 1 for numbers in (left, right))
    return SparseMatrix(pattern, picked(a._values, left) * picked(b._values, right))


@implements(scipy.sparse.kronsum)
def kronsum(A: Any, B: Any, format: str | None = None) -> SparseMatrix:
    a, b = _blocks(A, B)
    if any(x.shape[0] != x.shape[1] for x in (a, b)):
        raise ValueError("the matrices of a Kronecker sum must be square")
    eye = scipy.sparse.eye if a.legacy and b.legacy else scipy.sparse.eye_array
    first, second = (eye(x.shape[0], dtype=x.dtype) for x in (a, b))
    total: SparseMatrix = kron(second, a, "coo") + kron(b, first, "coo")
    return total.asformat(format)


@implements(scipy.sparse.find)
def find(A: Any) -> tuple[Array, ...]:
    matrix = SparseMatrix.of(A).tocsr(copy=True)
    matrix.sum_duplicates()
    return *matrix.nonzero(), matrix.data[matrix.data != 0]


@implements(scipy.sparse.linalg.matrix_power)
def matrix_power(A: Any, power: int) -> SparseMatrix:
    return SparseMatrix.of(A).matrix_power(power)


@implements(scipy.sparse.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None) -> Array:
    if not is_sparse(x):
        raise TypeError("input is not sparse. use numpy.linalg.norm")
    matrix, axes = SparseMatrix.of(x).distinct(), as_axes(axis, x.ndim)
    if len(axes) == matrix.ndim and ord in (None, "fro", "f"):
        return np.linalg.norm(matrix.entries()[0])
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = as_dense(abs(matrix).sum(axes[abs(ord) != 1]))
        return sums.max() if ord > 0 else sums.min()
    if len(axes) == 2 or ord == 0:
        raise unhandled("scipy.sparse.linalg.norm", f"ord={ord!r}")
    if ord in (np.inf, -np.inf):
        found = (abs(matrix).max if ord > 0 else abs(matrix).min)(axes[0])
        return found.toarray().ravel() if is_sparse(found) else found
    power = 2 if ord is None else ord
    return as_dense(abs(matrix).power(power).sum(axes[0])).ravel() ** (1 / power)


@implements(scipy.sparse.csgraph.laplacian)
def laplacian(csgraph: Any, normed: bool = False, return_diag: bool = False, use_out_degree: bool = False) -> Any:
    matrix = SparseMatrix.of(csgraph).distinct()
    (values, rows, columns), steps = matrix.entries(), np.arange(matrix.shape[0])
    apart = np.flatnonzero(rows != columns)
    values, rows, columns = picked(values, apart), rows[apart], columns[apart]
    edges = SparseMatrix.from_entries(values, (rows, columns), matrix.shape, "coo", False)
    diagonal = degrees = edges.sum(int(use_out_degree))
    if normed:
        diagonal = asarray(degrees != 0, degrees.dtype)
        degrees = np.sqrt(np.where(degrees == 0, 1, degrees))
        values = values / (degrees[rows] * degrees[columns])
    at = np.append(rows, steps), np.append(columns, steps)
    result = SparseMatrix.from_entries(np.append(-values, diagonal), at, matrix.shape, "coo", matrix.legacy)
    found = result if is_sparse(csgraph) else result.toarray()
    return (found, degrees) if return_diag else found
