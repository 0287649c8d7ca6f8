"""Buffers, and the index expressions that say where in one an element lies."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple, TypeAlias

import numpy as np

from gradfuse.compiler.ir import DType, Type, now, sizes
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops.shape import reshape_groups

_REMEMBERED = 1024


class Role(enum.Enum):
    TEMPORARY = enum.auto()
    GIVEN = enum.auto()  # an argument or a constant, or part of an array that a loop reads
    RESULT = enum.auto()  # a result, or part of an array that a loop fills


@dataclass(eq=False)
class Buffer:
    """An array in C order. A temporary with no axes is a C variable."""

    type: Type
    name: str = ""
    role: Role = Role.TEMPORARY
    window: tuple[int, int] | None = None  # (axis, length), if only the current block along that axis is held
    serial: int = field(default_factory=now)  # which keeps the generated text the same from run to run
    owns = 0  # bytes that it points to

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def item(self) -> DType:
        """What C sees: a complex number is two real ones."""
        return np.finfo(self.type.dtype).dtype if self.is_complex else self.type.dtype

    @property
    def is_complex(self) -> bool:
        return self.type.dtype.kind == "c"

    @property
    def held(self) -> Type:
        if self.window is None:
            return self.type
        axis, length = self.window
        return Type((*self.shape[:axis], length, *self.shape[axis + 1 :]), self.type.dtype)


def typical(size: Dim) -> int:
    """For estimates. A size such as `n - 2000` is not always empty, though it is at a typical `n`."""
    return max(sizes.typical(size), 1)


def times(a: Dim, b: Dim) -> Dim:
    """The product of two sizes, without SymPy where that can be avoided."""
    return 0 if a == 0 or b == 0 else b if a == 1 else a if b == 1 else a * b


def plus(a: Dim, b: Dim) -> Dim:
    return b if a == 0 else a if b == 0 else a + b


def product(shape: Sequence[Dim]) -> Dim:
    total: Dim = 1
    for size in shape:
        total = times(total, size)
    return total


class Affine(NamedTuple):
    """`constant` plus a multiple of each term. A term is a loop's number, a `Wrap`, a `Lookup` or `START`."""

    constant: Dim = 0
    terms: tuple[tuple[AffineTerm, Dim], ...] = ()

    @staticmethod
    def of(term: AffineTerm) -> Affine:
        return Affine(0, ((term, 1),))

    def scaled(self, factor: Dim) -> Affine:
        return Affine(times(self.constant, factor), tuple((term, times(k, factor)) for term, k in self.terms))

    def shifted(self, amount: Dim) -> Affine:
        return Affine(plus(self.constant, amount), self.terms)

    def added(self, other: Affine) -> Affine:
        merged = dict(self.terms)
        for term, factor in other.terms:
            merged[term] = plus(merged.get(term, 0), factor)
        ordered = sorted(merged.items(), key=lambda pair: pair[0] if type(pair[0]) is int else -1)
        return Affine(plus(self.constant, other.constant), tuple(pair for pair in ordered if pair[1] != 0))

    def factor(self, term: AffineTerm) -> Dim:
        return dict(self.terms).get(term, 0)

    def indirect(self) -> list[Wrap | Lookup]:
        return [term for term, _ in self.terms if isinstance(term, Wrap | Lookup)]

    def loops(self) -> frozenset[int]:
        """The loops that the value depends on."""
        direct = frozenset(term for term, _ in self.terms if type(term) is int)
        return direct.union(*(term.loops() for term in self.indirect()))


Index: TypeAlias = "tuple[Affine, ...]"
START: Final = None  # the term for the first position of the current block
AffineTerm: TypeAlias = "int | Wrap | Lookup | None"


@dataclass(frozen=True)
class Wrap:
    """A position modulo `size`, as in `np.roll`."""

    position: Affine
    size: Dim

    def loops(self) -> frozenset[int]:
        return self.position.loops()


@dataclass(frozen=True)
class Lookup:
    """An index that is read from memory, and checked against `size` each time: another thread could change it."""

    source: Element
    size: Dim | None  # None if it is known to be in range

    def loops(self) -> frozenset[int]:
        return self.source.loops()


@dataclass(frozen=True)
class Element:
    """It is asked the same things very often, and so keeps the answers."""

    buffer: Buffer
    index: Index = ()
    part: int | None = None  # of a complex number: 0 for the real one, and 1 for the imaginary
    _loops: frozenset[int] = field(init=False, compare=False)
    _indirect: tuple[Wrap | Lookup, ...] = field(init=False, compare=False)
    _hash: int = field(init=False, compare=False)

    @property
    def dtype(self) -> DType:
        return self.buffer.type.dtype if self.part is None else self.buffer.item

    def __post_init__(self) -> None:
        loops, indirect, index = _facts_of(self.index)
        vars(self).update(_loops=loops, _indirect=indirect, _hash=hash((self.buffer, index, self.part)))

    def __hash__(self) -> int:
        return self._hash

    def loops(self) -> frozenset[int]:
        return self._loops

    def indirect(self) -> list[Wrap | Lookup]:
        return list(self._indirect)

    def sources(self) -> Iterator[Element]:
        """The elements that are read to find this one."""
        pending = self.indirect()
        while pending:
            term = pending.pop()
            if isinstance(term, Wrap):
                pending += term.position.indirect()
            else:
                yield term.source
                pending += term.source.indirect()

    def offset(self) -> Affine:
        """The distance from the start of the buffer's memory, in its items."""
        window = self.buffer.window
        found = _offset(self.index, self.buffer.held.shape, window and window[0])
        return found.scaled(2).shifted(self.part or 0) if self.buffer.is_complex else found


@functools.lru_cache(_REMEMBERED)
def _facts_of(index: Index) -> tuple[frozenset[int], tuple[Wrap | Lookup, ...], int]:
    indirect = tuple(term for part in index for term in part.indirect())
    return frozenset().union(*(part.loops() for part in index)), indirect, hash(index)


@functools.lru_cache(_REMEMBERED)
def _offset(index: Index, shape: Shape, blocked: int | None) -> Affine:
    within = Affine.of(START).scaled(-1)
    return _flattened([part.added(within) if axis == blocked else part for axis, part in enumerate(index)], shape)


def _flattened(index: Sequence[Affine], shape: Shape) -> Affine:
    total = Affine()
    stride: Dim = 1
    for axis in reversed(range(len(shape))):
        total = total.added(index[axis].scaled(stride))
        stride = times(stride, shape[axis]) if axis else 0
    return total


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    groups = reshape_groups(old, new)  # which goes by typical sizes
    if all(product([old[a] for a in first]) == product([new[a] for a in second]) for first, second in groups):
        return groups
    return [(list(range(len(old))), list(range(len(new))))]


def merges(old: Shape, new: Shape) -> bool:
    """Whether a reshape joins axes, so that finding an element's old index would take a division."""
    return any(len(first) > 1 for first, _ in _groups(old, new))


def reindexed(index: Index, new: Shape, old: Shape) -> Index:
    """An index into shape `new`, for the same element in shape `old`.

    Where axes of `old` are joined, the last takes the whole distance. That is right for an array in memory only.
    """
    if old == new:
        return index
    found = [Affine()] * len(old)
    for first, second in _groups(old, new):
        if first:
            found[first[-1]] = _flattened([index[axis] for axis in second], tuple(new[axis] for axis in second))
    return tuple(found)


@functools.lru_cache(_REMEMBERED)
def spanning(shape: Shape) -> tuple[Shape, Index]:
    """The loops that go over a shape, and the index that they give. Axes of length 1 need no loop."""
    space = tuple(size for size in shape if size != 1)
    numbers = iter(range(len(space)))
    return space, tuple(Affine() if size == 1 else Affine.of(next(numbers)) for size in shape)


def reach(part: Affine, space: Shape) -> tuple[int, int] | None:
    """The least and the greatest value, if they are known now."""
    terms = [(factor, space[loop]) for loop, factor in part.terms if isinstance(loop, int)]
    if part.indirect() or not isinstance(part.constant, int) or sizes.names_in(tuple(terms)):
        return None
    moves = [factor * (length - 1) for factor, length in terms]
    return part.constant + sum(min(m, 0) for m in moves), part.constant + sum(max(m, 0) for m in moves)


def apart(a: Element, b: Element, space: Shape) -> bool:
    """Whether two accesses to one buffer never meet, anywhere in these loops."""
    if {a.part, b.part} == {0, 1}:
        return True
    separate = False
    for first, second, size in zip(a.index, b.index, a.buffer.shape):
        if first == second and first.terms:
            continue
        x, y = reach(first, space), reach(second, space)
        if x is None or y is None or type(size) is not int or max(x[1], y[1]) >= size:
            return False
        separate = separate or x[1] < y[0] or y[1] < x[0]
    return separate
