"""What a native function is made of: statements in loop nests, regions of nests, plain C, loops and branches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.places import Affine, Buffer, Element, typical
from gradfuse.compiler.backends.c.support import PORTABLE
from gradfuse.compiler.ir import UNTAGGED, DType, Graph, Tag, Type
from gradfuse.compiler.ir.sizes import Dim, Shape
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import PART, Data
from gradfuse.compiler.ops.c_forms import SAME, Form
from gradfuse.compiler.ops.elementwise import ADD, Elementwise

_WIDTHS = {"f64": 4, "f32": 8, "": 1}  # they only steer choices


@dataclass(frozen=True)
class Number:
    data: Data

    @property
    def dtype(self) -> DType:
        return self.data.key[0]


@dataclass(frozen=True)
class Position:
    """An index or a size, as a value."""

    value: Affine
    dtype = np.dtype(np.int64)


@dataclass(frozen=True)
class Apply:
    form: Form
    operands: tuple[Value, ...]
    dtype: DType
    name: str = field(default="", compare=False)
    tag: Tag = field(default=UNTAGGED, compare=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.form, self.operands, self.dtype))

    def __hash__(self) -> int:
        return self._hash


Value: TypeAlias = "Element | Number | Position | Apply"


def parts(value: Value) -> Iterator[Value]:
    """A value, and all that it is computed from."""
    yield value
    if isinstance(value, Apply):
        for operand in value.operands:
            yield from parts(operand)
    elif isinstance(value, Element):
        yield from value.sources()


def elements(value: Value) -> list[Element]:
    return [part for part in parts(value) if isinstance(part, Element)]


def _lanes(value: Value) -> set[str]:
    """The float types that a value needs vectors of, with "" if it cannot be computed in vectors."""
    if isinstance(value, Number) or (isinstance(value, Element) and not value.loops()):
        return set()
    if isinstance(value, Position):
        return {""} if value.value.terms else set()
    operands = value.operands if isinstance(value, Apply) else ()
    found = {c.type_name(x.dtype) if x.dtype.kind == "f" else "" for x in (value, *operands) if x.dtype.kind != "b"}
    return found.union([""] * (isinstance(value, Apply) and not value.form.vectors), *map(_lanes, operands))


@dataclass(eq=False)
class Store:
    """`target = value` at each point of a nest; or, with `combine`, `target = combine(target, value)`.

    A reduction has `first`, the value that its target starts from.
    """

    target: Element
    value: Value
    tag: Tag
    combine: Elementwise | None = None
    first: Number | None = None

    @property
    def adds(self) -> bool:
        """Whether it adds to what its target held, so that it commutes with others that do."""
        return self.combine is ADD and self.first is None

    @functools.cached_property
    def read(self) -> list[Element]:
        return list(dict.fromkeys([*elements(self.value), *self.target.sources()]))

    @functools.cached_property
    def buffers(self) -> set[Buffer]:
        return {element.buffer for element in (self.target, *self.read)}

    @functools.cached_property
    def lanes(self) -> str:
        """The float type of the vectors that it can work on, or "" if it needs a plain loop."""
        kind = self.target.dtype.kind
        if PORTABLE.get() or (kind != "f" and (kind != "b" or self.combine)):
            return ""
        found = _lanes(self.value) | ({c.type_name(self.target.dtype)} if kind == "f" else set())
        return found.pop() if len(found) == 1 else ""

    @functools.cached_property
    def cost(self) -> int:
        return 1 + sum(part.form.cost if isinstance(part, Apply) else 1 for part in set(parts(self.value)))


class Step:
    reads: set[Buffer]
    writes: set[Buffer]
    fixed = False  # nothing may move past it
    scratch = 0  # bytes that it takes while it runs

    @property
    def buffers(self) -> set[Buffer]:
        return self.reads | self.writes

    def depends(self, other: Step) -> bool:
        """Whether the order of the two matters."""
        return not (
            self.writes.isdisjoint(other.writes)
            and self.writes.isdisjoint(other.reads)
            and self.reads.isdisjoint(other.writes)
        )


class MatrixProduct(NamedTuple):
    absorbing: tuple[bool, bool]  # for each operand, whether its zeros silence an inf or NaN in the other
    blas: bool  # whether it may be large enough for BLAS
    symmetric: bool


class Nest(Step):
    """Statements in one set of loops. A target that is not among `writes` is read only here, and is not stored.

    With `product`, it is one matrix product.
    """

    def __init__(self, space: Shape, statements: Sequence[Store], product: MatrixProduct | None = None) -> None:
        self.space, self.statements, self.product = space, list(statements), product
        self.reads = {element.buffer for statement in statements for element in statement.read}
        self.writes = {statement.target.buffer for statement in statements}
        self.cuts: dict[int, dict[Buffer, object] | None] = {}  # for each loop, once `cuts_of` has been asked

    @property
    def is_product(self) -> bool:
        return self.product is not None

    @property
    def is_call(self) -> bool:
        """Whether a routine does its work, so that its statements say only what is read and written."""
        return self.is_product

    @property
    def lanes(self) -> str:
        return self.statements[0].lanes

    @property
    def width(self) -> int:
        return _WIDTHS[self.lanes]

    @functools.cached_property
    def cost(self) -> int:
        """Of one point, in additions."""
        return sum(statement.cost for statement in self.statements)

    @functools.cached_property
    def points(self) -> int:
        return math.prod(map(typical, self.space))

    def takes_value(self, buffer: Buffer) -> bool:
        """Whether its C function is given a scalar itself, and not its address."""
        return not (buffer.shape or buffer.is_complex or buffer in self.writes or self.is_call)

    def accesses(self) -> list[Element]:
        return [element for statement in self.statements for element in (*statement.read, statement.target)]

    def seconds(self) -> float:
        cost = 0.7 if self.is_product else self.cost
        return self.points * cost / tuning.C_OPS_PER_SECOND / self.width


class Mapped(Nest):
    """A routine on each of the numbers, lines or matrices that `space` counts. Its elements are the starts of those.

    `call(count, addresses, strides)` does `count` of them, and is true if it fails. It gets the inputs first.
    `cost` is that of one, in additions. One that is `alone` uses threads of its own.
    """

    is_call = True
    lanes = ""

    def __init__(
        self,
        space: Shape,
        inputs: Sequence[Element],
        results: Sequence[Element],
        call: Callable[[c.Expr, Sequence[c.Expr], Sequence[c.Expr]], c.Expr],
        cost: int,
        tag: Tag,
        alone: bool = False,
    ) -> None:
        super().__init__(space, [Store(x, Apply(SAME, tuple(inputs), x.dtype), tag) for x in results])
        self.operands, self.call, self.cost, self.alone = [*inputs, *results], call, cost, alone


class Region(Step):
    """Nests that run block by block along one loop each, so that what passes between them stays in cache.

    Blocks are independent but for `sums`, so threads share them out. `sums` says whether each starts from zero.
    """

    def __init__(self, members: dict[Nest, int], size: Dim, step: int, sums: dict[Buffer, bool]) -> None:
        self.members, self.size, self.step, self.sums = members, size, step, sums
        self.reads = set().union(*(nest.reads for nest in members))
        self.writes = set().union(*(nest.writes for nest in members))
        self.grain = self.sums_grain = self.most_tasks = 1  # see `Blocks` in `runtime.h`
        self.direct: set[Buffer] = set()  # the sums that its only task adds to in place
        self.alternates = False  # neighbouring tasks add to the same elements, and must not run together

    @property
    def copied(self) -> dict[Buffer, bool]:
        """The sums of which each task has a copy."""
        return {buffer: fresh for buffer, fresh in self.sums.items() if buffer not in self.direct}

    @property
    def is_even(self) -> bool:
        """Whether the last block is as long as the others."""
        return type(self.size) is int and self.size % self.step == 0


@dataclass(frozen=True, slots=True)
class Address(c.Expr):
    """This and the next two stand in `Code` for what has no variable until the function is written."""

    buffer: Buffer


@dataclass(frozen=True, slots=True)
class Contents(c.Expr):
    element: Element


@dataclass(frozen=True, slots=True)
class Extent(c.Expr):
    size: Dim


class Code(Step):
    """Plain C. `title` is its name in a drawing."""

    repeats = 1.0  # if it is the head of a loop, how often that typically runs

    def __init__(
        self, *trees: c.Tree, writes: Sequence[Buffer] = (), tag: Tag = UNTAGGED, fixed: bool = True, title: str = ""
    ) -> None:
        self.trees, self.tag, self.fixed, self.title = trees, tag, fixed, title
        places = [x for x in c.walk(trees) if isinstance(x, Address | Contents)]
        self.reads = {x.buffer if isinstance(x, Address) else x.element.buffer for x in places}
        self.writes = set(writes)


class Callback(Step):
    """A graph that runs in NumPy, on copies of its inputs. `found` are the sizes that it decides."""

    fixed = True

    def __init__(self, graph: Graph, inputs: list[Buffer], outputs: list[Buffer], found: list[str]) -> None:
        self.graph, self.inputs, self.outputs, self.found = graph, inputs, outputs, found
        self.reads, self.writes = set(inputs), set(outputs)

    @property
    def given(self) -> list[str]:
        """The sizes that it is told."""
        return sorted(self.graph.free_sizes.difference(self.found))

    @property
    def ops(self) -> list[str]:
        nodes = (node for node in self.graph.nodes if node.inputs and node.op is not PART)
        nodes = (node for node in nodes if not (node.op.rare or node.params.get("rare")))
        return list(dict.fromkeys(node.op.describe(**node.params) for node in nodes))


class Control(Step):
    """A loop or a branch. `head` holds its test, or the three parts of a `for`."""

    fixed = True

    def __init__(self, head: Code, *bodies: list[Step]) -> None:
        self.head, self.bodies = head, bodies
        self.reads = head.reads.union(*(step.reads for body in bodies for step in body))
        self.writes = head.writes.union(*(step.writes for body in bodies for step in body))

    def mapped(self, change: Callable[[list[Step]], list[Step]]) -> Control:
        return type(self)(self.head, *map(change, self.bodies))


class Repeat(Control):
    pass


class Branch(Control):
    pass


class Switch(Control):
    """Runs the body whose number its head gives."""


def counter(name: str) -> Contents:
    return Contents(Element(Buffer(Type((), np.dtype(np.int64)), name)))


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step that holds no others."""
    for step in steps:
        if isinstance(step, Control):
            yield step.head
            for body in step.bodies:
                yield from walk(body)
        else:
            yield step
