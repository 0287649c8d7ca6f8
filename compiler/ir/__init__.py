"""The intermediate representation: typed nodes in a DAG, and the interface of a primitive."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import context, sizes
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.syntax import Writer
from gradfuse.compiler.origin import NOWHERE, Origin

CALL_SECONDS, BYTES_PER_SECOND, FLOPS_PER_SECOND = 5e-7, 3e10, 3e11  # FLOPS is for one byte: divide by the item size

Array: TypeAlias = Any  # a NumPy array or scalar, or a traced one
Labels: TypeAlias = "tuple[int | None, ...]"


class Type(NamedTuple):
    """An array's shape and dtype. A node with several results has `parts` instead."""

    shape: Shape
    dtype: np.dtype[Any]
    parts: tuple[Type, ...] = ()

    @staticmethod
    def several(parts: Iterable[Type]) -> Type:
        return Type((), np.dtype("V0"), tuple(parts))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def inexact(self) -> bool:
        return self.dtype.kind in "fc" or any(part.inexact for part in self.parts)

    @property
    def elements(self) -> int:
        """The number of elements, with a typical value for each named size."""
        total = 1
        for size in self.shape:
            total *= size if type(size) is int else size.typical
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


_serials = itertools.count()


def now() -> int:
    """A serial number that is later than every node's so far."""
    return next(_serials)


class Node:
    """One application of a primitive. Only `name`, the user's variable for it, is set after it is made."""

    __slots__ = ("__weakref__", "inputs", "name", "op", "origin", "params", "serial", "type")

    def __init__(
        self, op: Op, inputs: tuple[Node, ...], params: dict[str, Any], type: Type, origin: Origin, name: str = ""
    ) -> None:
        self.op, self.inputs, self.params, self.type = op, inputs, params, type
        self.origin, self.name, self.serial = origin, name, next(_serials)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def on(self, inputs: tuple[Node, ...]) -> Node:
        """This node over other inputs of the same types."""
        return self if inputs == self.inputs else Node(self.op, inputs, self.params, self.type, self.origin, self.name)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type}>"


class Op:
    """A primitive: its type rule, value, derivative and NumPy form, in one place.

    Parameters are hashable, and may hold symbolic sizes inside tuples.
    """

    registry: ClassVar[dict[str, Op]] = {}

    view = False  # the result may share memory with the first input
    updates = False  # rendered as statements that change a copy of the first input: see `render_update`
    slowness = 1.0  # its time, relative to that of moving its inputs and result
    discards = False  # its cotangents have exact zeros that stand for values that it dropped

    def __init__(self, name: str) -> None:
        self.name = name
        Op.registry[name] = self

    def infer(self, *inputs: Any, **params: Any) -> Type:
        """The result's type, from the inputs' types."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any, **params: Any) -> Any:
        """The result, from NumPy values. Changes none of them."""
        raise NotImplementedError

    def vjp(self, *args: Any, **params: Any) -> Array | None:
        """`vjp(i, g, out, *inputs, **params)`: the cotangent of input `i`, in NumPy on traced arrays.

        The driver undoes broadcasting and restores the dtype. None means zero. Complex rules transpose
        without conjugating, as JAX's do. With several results, `g` and `out` are tuples, and an unused
        result's `g` is None.
        """
        raise GradfuseError(
            f"gradfuse has no derivative for {self.describe(**params)}",
            "Wrap the call in gf.custom_vjp to give one, or its argument in gf.stop_gradient if none is wanted.",
        )

    def vjps(self, *args: Any, **params: Any) -> list[Array | None] | None:
        """`vjps(g, out, *inputs, **params)`: every input's cotangent at once, for ops that cannot give them singly."""
        return None

    def render(self, *args: Any, **unused: Any) -> str:
        """`render(writer, node, *inputs)`: a NumPy expression for the result."""
        raise NotImplementedError

    def render_update(self, writer: Writer, node: Node, target: str, *inputs: str) -> list[str]:
        """Statements that turn `target`, which holds the first input, into the result."""
        raise NotImplementedError

    def axes(self, node: Node) -> Axes | None:
        return None

    def batch(self, node: Node, size: Any, *inputs: Array) -> Array | None:
        """`node` for each of `size` rows, in NumPy on traced arrays. None means that it is done in a loop.

        The rows lie along a new first axis of the result, and of each input that has more axes than `node`'s.
        """
        return None

    def differentiable(self, node: Node, i: int) -> bool:
        """Whether a gradient can pass from the result to input `i`."""
        return node.type.inexact

    def pinned(self, node: Node) -> bool:
        """Whether the node must run, in its place, though nothing reads it."""
        return False

    def cost(self, node: Node) -> float:
        """Rough seconds on one core. Only ratios matter: they decide what is worth computing twice."""
        if not node.inputs:
            return 0.0
        moved = 0 if self.view else sum(x.type.nbytes for x in (node, *node.inputs))
        return CALL_SECONDS + self.slowness * moved / BYTES_PER_SECOND

    def scratch(self, node: Node) -> int:
        """Bytes that its NumPy form needs for a moment, beyond its inputs and result."""
        return 0

    def describe(self, **params: Any) -> str:
        return self.name

    def node(self, *inputs: Node, origin: Origin = NOWHERE, **params: Any) -> Node:
        return Node(self, inputs, params, self.infer(*[i.type for i in inputs], **params), origin)

    def __call__(self, *operands: Array, **params: Any) -> Array:
        """Apply to traced arrays or, if none is traced, to NumPy values."""
        for value in operands:
            if isinstance(value, context.Symbolic):
                return value._recorder().apply(self, operands, params)
        recorder = context.ACTIVE.get()
        if recorder is not None and sizes.names_in(tuple(params.values())):
            return recorder.apply(self, operands, params)
        return self.evaluate(*operands, **params)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. `nodes` includes the inputs."""

    inputs: tuple[Node, ...]
    nodes: Sequence[Node]
    outputs: tuple[Node, ...]

    @staticmethod
    def reaching(inputs: Iterable[Node], outputs: Iterable[Node], pinned: Iterable[Node] = ()) -> Graph:
        """All that the outputs and the pinned nodes need, back to the inputs, in the order of creation."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        seen, stack = set(inputs), [*outputs, *pinned]
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                stack.extend(node.inputs)
        return Graph(inputs, sorted(seen, key=lambda node: node.serial), outputs)

    @staticmethod
    def since(start: Node, outputs: Iterable[Node], ends: Container[Node] = ()) -> tuple[list[Node], list[Node]]:
        """The nodes made from `start` on that the outputs need, in order, and the older ones that those read."""
        new: set[Node] = set()
        older: set[Node] = set()
        stack = list(outputs)
        while stack:
            node = stack.pop()
            if node.serial < start.serial:
                older.add(node)
            elif node not in new:
                new.add(node)
                stack.extend(() if node in ends else node.inputs)
        return sorted(new, key=lambda node: node.serial), sorted(older, key=lambda node: node.serial)

    def users(self) -> dict[Node, list[Node]]:
        """Each node's readers in order, once for each time that they read it."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                found[source].append(node)
        return found

    def seconds(self) -> float:
        """The estimated time of one run."""
        return sum(node.op.cost(node) for node in self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def __str__(self) -> str:
        labels = {node: f"%{i}" for i, node in enumerate(self.nodes)}
        lines = [f"graph({', '.join(labels[node] for node in self.inputs)}):"]
        for node in self.nodes:
            bodies = [value for value in node.params.values() if isinstance(value, Graph)]
            words = [labels[source] for source in node.inputs]
            words += [f"{key}={value}" for key, value in node.params.items() if not isinstance(value, Graph)]
            place = node.origin.role + node.origin.label if node.origin.file else ""
            note = ", ".join(filter(None, (node.name, place)))
            text = f"  {labels[node]}: {node.type} = {node.op.name}({', '.join(words)})"
            lines.append(f"{text}  # {note}" if note else text)
            lines += [f"    {line}" for body in bodies for line in str(body).splitlines()]
        return "\n".join([*lines, f"  return {', '.join(labels[node] for node in self.outputs)}"])

    __repr__ = __str__
