"""The `np.matrix` that SciPy's sparse matrix classes give for a dense result."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.library.scipy_._stand_in import StandIn, intercept
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import operand


def _as_for_arrays(name: str) -> Callable[[DenseMatrix, object], DenseMatrix]:
    def method(self: DenseMatrix, other: object) -> DenseMatrix:
        if hasattr(other, "tocsr"):
            return NotImplemented  # type: ignore[no-any-return]
        plain = other.A if isinstance(other, DenseMatrix | np.matrix) else other
        return DenseMatrix(getattr(self.A, f"__{name}__")(plain))

    return method


class DenseMatrix(StandIn):
    """It cannot pass for an array, whose operators differ."""

    __slots__ = ("A",)
    _noun, _advice = "an np.matrix", "Convert it with np.asarray() first."

    def __init__(self, array: Array) -> None:
        self.A = array

    def _is(self, cls: type) -> bool:
        return issubclass(np.matrix, cls)

    def ravel(self) -> DenseMatrix:
        return DenseMatrix(self.A.reshape(1, -1))

    def flatten(self) -> DenseMatrix:
        return DenseMatrix(self.A.flatten()[None])

    def sum(self, axis: int | None = None) -> Array:
        return self.A.sum() if axis is None else DenseMatrix(self.A.sum(axis, keepdims=True))

    def __getitem__(self, key: object) -> Array:
        if (item := self.A[key]).ndim:
            raise self._refused("an index that picks more than one element")
        return item

    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: DenseMatrix(self.A.T))
    shape = property(lambda self: self.A.shape)
    __add__, __radd__, __sub__, __rsub__, __truediv__, __rtruediv__ = map(
        _as_for_arrays, "add radd sub rsub truediv rtruediv".split()
    )
    __matmul__ = __rmatmul__ = StandIn._no_operator

    def __mul__(self, other: object) -> DenseMatrix:
        if isinstance(other, StandIn) or hasattr(other, "tocsr"):
            return NotImplemented
        if operand(other).ndim:
            raise self._refused("* with an array")
        return DenseMatrix(self.A * other)

    __rmul__ = __mul__

    def __neg__(self) -> DenseMatrix:
        return DenseMatrix(-self.A)


for _function in np.asarray, np.array, np.ravel:
    intercept(_function, DenseMatrix, lambda m, *args, _f=_function, **kwargs: table.call(_f, m.A, *args, **kwargs))
intercept(np.sum, DenseMatrix, DenseMatrix.sum)
