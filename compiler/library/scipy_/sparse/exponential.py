"""The action of a matrix exponential, by Taylor's series over steps that are short for the matrix's norm."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import linalg

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, sizes
from gradfuse.compiler.library.scipy_.sparse.direct import square
from gradfuse.compiler.library.scipy_.sparse.entries import totals
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix
from gradfuse.compiler.library.scipy_.sparse.stored import as_dense, is_sparse
from gradfuse.compiler.solvers.functions import held
from gradfuse.compiler.tracing.define import asarray, cast, implements
from gradfuse.compiler.tracing.flow import loops
from gradfuse.compiler.tracing.flow.sources import Header
from gradfuse.compiler.tracing.python import hooks

# 3.5 ** 31 / 31! is 9e-18. The series is never cut short, since its derivative may need terms that its value does not.
_TERMS, _LONGEST_STEP = 30, 3.5


def _advanced(product: Callable[[Array], Array], shift: Array, norm: Array, time: Array, x: Array) -> Array:
    """exp(time * (shift + B)) @ x, where `product` applies B, which has that `norm`."""
    reach = np.abs(held(time)) * norm / _LONGEST_STEP
    steps = np.where(np.isfinite(reach), reach, 0).astype(np.int64) + 1
    length = cast(time / steps, norm.dtype)
    growth = np.exp(length * shift)

    def step(_: Array) -> None:
        nonlocal x
        term = total = x

        def add_term(order: Array) -> None:
            nonlocal term, total
            term = product(term) * (length / order)
            total = total + term

        loops.each(range(1, _TERMS + 1), add_term)  # type: ignore[arg-type]
        x = growth * total

    loops.each(Header(range, (steps,), {}), step)  # type: ignore[arg-type]
    return x


def _sampled(advance: Callable[[Array, Array], Array], x: Array, interval: Array, count: int) -> Array:
    found = [x]

    def sample(_: Array) -> None:
        nonlocal x
        x = advance(interval, x)
        hooks.latest(found).append(x)

    loops.each(range(count - 1), sample)  # type: ignore[arg-type]
    return asarray(found)


@implements(linalg.expm_multiply)
def expm_multiply(
    A: Any,
    B: Any,
    start: Array | None = None,
    stop: Array | None = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: object = None,
) -> Any:
    if isinstance(A, linalg.LinearOperator):
        raise unhandled("scipy.sparse.linalg.expm_multiply", "a LinearOperator")
    matrix, x = square(A), SparseMatrix.of(B).toarray() if is_sparse(B) else as_dense(B)
    if x.ndim not in (1, 2) or not sizes.agree(n := matrix.shape[0], x.shape[0]):
        raise ShapeError(f"shapes of matrices A {matrix.shape} and B {x.shape} are incompatible")
    x = cast(x, np.result_type(matrix.dtype, x.dtype, float))
    matrix = matrix.astype(np.promote_types(matrix.dtype, float))
    shift = held(matrix.trace() / n)  # any shift gives the same result, and this one a small norm
    rest = matrix - SparseMatrix.of(scipy.sparse.eye_array(n)) * shift
    values, _, columns = rest.entries()
    norm = totals(n, np.abs(held(values)), columns).max()
    product = rest.for_products() if x.ndim == 1 else rest.dot

    def advance(time: Array, x: Array) -> Array:
        return _advanced(product, shift, norm, as_dense(time), x)

    if start is stop is num is endpoint is None:
        x = advance(1.0, x)
        return (
            SparseMatrix.filled(x, "csr" if B.format == "csr" else "csc", SparseMatrix.of(B).legacy)
            if is_sparse(B)
            else x
        )
    count = 50 if num is None else int(num)
    if start is None or stop is None or count < 2:
        raise ValueError("a start, a stop and at least two time points are required")
    return _sampled(advance, advance(start, x), (stop - start) / (count - (endpoint is None or bool(endpoint))), count)
