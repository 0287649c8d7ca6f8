"""The types of values in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from gradfuse.compiler.ir.sizes import Shape

DType: TypeAlias = np.dtype[Any]
# A NumPy array or scalar, or a traced one. NumPy's stubs cannot say that its functions give back what they are given.
Array: TypeAlias = Any
Params: TypeAlias = dict[str, Any]  # each op has its own
AxisLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]  # as users give them
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Labels: TypeAlias = tuple[int | None, ...]


class Type(NamedTuple):
    """An array's shape and dtype. A node with several results has `parts` instead."""

    shape: Shape
    dtype: DType
    parts: tuple[Type, ...] = ()

    @staticmethod
    def several(parts: Iterable[Type]) -> Type:
        return Type((), np.dtype("V0"), tuple(parts))

    @property
    def several_results(self) -> bool:
        """True also of a node with none, which runs only for what it may raise."""
        return self.dtype.kind == "V"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def inexact(self) -> bool:
        return any(part.inexact for part in self.parts) if self.parts else self.dtype.kind in "fc"

    @property
    def elements(self) -> int:
        """The number of elements, with a typical value for each named size."""
        total = 1
        for size in self.shape:
            total *= size if type(size) is int else size.typical  # type: ignore[union-attr]
        return total

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts) if self.parts else self.elements * self.dtype.itemsize

    def __str__(self) -> str:
        if self.parts:
            return f"({', '.join(map(str, self.parts))})"
        kind = "bool" if self.dtype.kind == "b" else f"{self.dtype.kind}{8 * self.dtype.itemsize}"
        return f"{kind}[{','.join(map(str, self.shape))}]"


class Axes(NamedTuple):
    """How an op's axes correspond, as in an einsum: axes with one label can be cut into blocks together.

    None marks an axis that is needed whole. A label that the result lacks is summed over.
    """

    inputs: tuple[Labels, ...]
    result: Labels
