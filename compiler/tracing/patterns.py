"""A sparse matrix among a function's results. Its values are a leaf, and its pattern is part of the nesting."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.ops.basic import Data
from gradfuse.compiler.tracing import table


def sparse_result(data: Array, indices: Array, starts: Array, shape: tuple[int, int], kind: str) -> Any:
    import scipy.sparse

    rows = scipy.sparse.csr_array((data, indices.copy(), starts.copy()), shape)
    return rows if kind == "csr_array" else getattr(scipy.sparse, kind)(rows)


@dataclass(frozen=True)
class Pattern:
    """By rows. `kind` names the class in `scipy.sparse`."""

    indices: Data
    starts: Data
    shape: tuple[int, int]
    kind: str = "csr_array"

    __name__ = "sparse"

    def holding(self, data: Array) -> Any:
        if not isinstance(data, context.Symbolic):
            return sparse_result(data, self.indices.array, self.starts.array, self.shape, self.kind)
        import scipy.sparse

        rows = table.call(scipy.sparse.csr_array, (data, self.indices.array, self.starts.array), self.shape)
        return rows if self.kind == "csr_array" else table.call(getattr(scipy.sparse, self.kind), rows)

    def __str__(self) -> str:
        return f"{self.kind}[{self.shape[0]},{self.shape[1]}] of {len(self.indices.array):,} entries"


class Entries:
    """What such a matrix is, on its way out of a trace."""

    def __init__(self, data: Array, pattern: Pattern) -> None:
        self.data, self.pattern = data, pattern
