"""Nodes as expressions over the variables of a function."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.names import Names
from gradfuse.compiler.backends.numpy import blas, scalars
from gradfuse.compiler.backends.numpy.buffers import BufferPlan
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.titles import Titles
from gradfuse.compiler.ir import Array, Graph, Node, Type, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import CONSTANT, SIZE
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.elementwise import (
    ADD,
    CAST,
    DIVIDE,
    MAXIMUM,
    MINIMUM,
    MULTIPLY,
    SQUARE,
    SUBTRACT,
    Elementwise,
)
from gradfuse.compiler.ops.moving import SLICE_AT
from gradfuse.compiler.ops.shape import BROADCAST, STACK


class Scope:
    """The names of one generated function, and the `Writer` that ops render themselves with."""

    def __init__(self, prelude: Prelude, graph: Graph | None = None, frugal: bool = False) -> None:
        self.prelude, self.names = prelude, Names()
        self.titles = Titles(self.names)
        self.frugal = frugal  # under a budget, every array is freed as soon as it is dead
        self.floats = graph is not None and scalars.worthwhile(graph)
        self.matmul: Callable[..., Array] | None = blas.scipy_matmul if graph and blas.uses_scipy(graph) else None
        self.sizes: dict[str, str] = {}
        self.sizes_read: set[str] = set()
        self.depth = 0  # of the loop that is being written
        self.bodies: dict[Graph, str] = {}  # the local functions that the statement being written is given

    def expressions(self, graph: Graph, owned: frozenset[Node] = frozenset()) -> Expressions:
        return Expressions(self, BufferPlan(graph, owned))

    def to_device(self, text: str) -> str:
        return text

    def to_host(self, text: str) -> str:
        return text

    def size(self, name: str) -> str:
        if name not in self.sizes:
            self.sizes[name] = self.names.take(name)
        return self.sizes[name]

    def length(self, size: sizes.Dim) -> str:
        """A size, as an operand."""
        text = self.literal(size)
        return text if text.isidentifier() or text.isdigit() else syntax.Expr(text, syntax.SUM)

    def literal(self, value: object) -> str:
        if isinstance(value, sizes.Size):
            self.sizes_read.update(value.names)
            return value.source(self.size)
        if isinstance(value, Graph):
            return self.bodies[value]
        if isinstance(value, tuple):
            return syntax.tuple_of([self.literal(item) for item in value])
        if isinstance(value, np.dtype):
            return syntax.dtype_name(value)
        if isinstance(value, str):
            return syntax.string(value) if len(value) < 40 else self.prelude.message(value)
        if value is None or isinstance(value, int | float | complex | np.number | np.bool_):
            return "None" if value is None else syntax.number(value)
        self.prelude.unsavable.append(f"it passes a {type(value).__name__}, which has no literal, to a call-back")
        return self.prelude.stand_in("OBJECT", value, "None")

    def function(self, function: Callable[..., object]) -> str:
        return self.prelude.function(function)


class Expressions:
    """All that statements and loops need to know of NumPy. The PyTorch back end puts its own in this one's place."""

    def __init__(self, scope: Scope, plan: BufferPlan) -> None:
        self.scope, self.plan = scope, plan
        self.variables: dict[Node, str] = {}

    def is_python(self, node: Node) -> bool:
        return self.scope.floats and scalars.is_plain(node)

    def read(self, node: Node, weak: bool = False) -> str:
        """A node's value. With `weak`, a Python number will do in place of a NumPy scalar."""
        if node.op is CONSTANT and node.ndim:
            return self.scope.prelude.constant(node.params["data"])
        if node.op is CONSTANT:
            text = syntax.number(node.params["data"].array)
            return text if weak else syntax.call(f"np.{node.dtype.name}", text)
        if node.op is SIZE and weak:
            return syntax.Expr(self.scope.literal(node.params["size"]), syntax.SUM)
        if node in self.plan.implicit:
            return self.read(node.inputs[0])
        text = self.variables.get(node) or self.compute(node)
        return syntax.call(f"np.{node.dtype.name}", text) if not weak and self.is_python(node) else text

    def is_carried(self, node: Node) -> bool:
        """Whether a value's own variable holds it as a carry or an arm's result must be held."""
        return True

    def carried(self, node: Node) -> str:
        return self.read(node, weak=self.is_python(node) and self.is_carried(node))

    def for_host(self, node: Node) -> str:
        return self.read(node)

    def decided(self, node: Node, by: Node, why: str) -> str:
        """A value that Python must have before it can go on."""
        return self.read(node, weak=self.is_python(node))

    def inputs(self, node: Node) -> list[str]:
        """Python numbers stand wherever the dtype is settled by something else."""
        if node.op.updates or node.op is SLICE_AT or node.op is RANGE:
            return [self.read(source, weak=i > 0 or node.op is RANGE) for i, source in enumerate(node.inputs)]
        if node.op is STACK:
            return [self.read(source, weak=node.dtype == np.float64) for source in node.inputs]
        if not isinstance(node.op, Elementwise):
            return [self.read(source) for source in node.inputs]
        if node.op is CAST:
            plain = node.inputs[0].op is SIZE or self.is_python(node.inputs[0])
            return [self.read(node.inputs[0], weak=plain and node.dtype.kind == "f" and not node.ndim)]
        if (
            node.op in (MAXIMUM, MINIMUM)
            and node.type.nbytes >= tuning.ROW_OPERAND_BYTES
            and sizes.is_static(node.shape[-1:])
        ):
            return [self._as_row(source, node) for source in node.inputs]
        firm = {x.dtype for x in node.inputs if x.ndim or not (x.op in (CONSTANT, SIZE) or self.is_python(x))}
        return [self.read(source, weak=source.dtype in firm) for source in node.inputs]

    def _as_row(self, source: Node, node: Node) -> str:
        """np.maximum has vector code for two arrays, and none for an array and a scalar."""
        if source.ndim or node.ndim < 2:
            return self.read(source, weak=not source.ndim)
        row = Node(BROADCAST, (source,), {}, Type(node.shape[-1:], node.dtype), node)
        return BROADCAST.render_owned(self.scope, row, self.read(source, weak=True))

    def compute(self, node: Node) -> str:
        """The expression that makes a node's value from its inputs."""
        if self.is_python(node):
            if form := scalars.form_of(node):
                return form(self.scope, node, *(self.read(source, weak=True) for source in node.inputs))
            return syntax.call(scalars.TYPES[node.dtype], node.op.render(self.scope, node, *self.inputs(node)))
        inputs = self.inputs(node)
        if node in self.plan.uncopied:
            return inputs[0]
        if node.op is SQUARE and node.dtype.kind == "f":
            return syntax.binary(inputs[0], "**", "2")
        text = node.op.render(self.scope, node, *inputs)
        return syntax.method(text, "copy") if node in self.plan.copied else text

    def owned(self, node: Node) -> str:
        """A node's value as a new array."""
        if node.op is BROADCAST and node in self.plan.inline and node not in self.variables:
            return BROADCAST.render_owned(self.scope, node, self.read(node.inputs[0], weak=True))
        return syntax.method(self.read(node), "copy")

    def copy(self, text: str, node: Node) -> str:
        return syntax.method(text, "copy")

    def empty(self, node: Node) -> str:
        return syntax.call("np.empty", self.scope.literal(node.shape), syntax.dtype_name(node.dtype))

    def from_list(self, name: str, node: Node) -> str:
        dtype = syntax.dtype_name(node.dtype)
        if node.ndim == 1:
            return syntax.call("np.fromiter", name, dtype, self.scope.literal(node.shape[0]))
        return syntax.method(syntax.call("np.array", name, dtype), "reshape", self.scope.literal(node.shape))

    def counter(self, name: str) -> str:
        """A loop's variable that runs through a `range`."""
        return name

    def rows(self, array: Node, row: Node, reverse: bool, is_position: bool) -> str:
        """What a loop iterates over."""
        text, frugal = syntax.subscript(self.read(array), "::-1") if reverse else self.read(array), self.scope.frugal
        if self.is_python(row) and frugal:
            return syntax.call("map", scalars.TYPES[row.dtype], text)
        is_listed = self.is_python(row) or (is_position and not row.ndim and not frugal)
        return syntax.method(text, "tolist") if is_listed else text

    def update(self, node: Node, target: str, shared: list[bool]) -> list[str]:
        """`shared` says which of the inputs after the first lie in the target's memory."""
        inputs = (self.owned(x) if copy else self.read(x, True) for x, copy in zip(node.inputs[1:], shared))
        return node.op.render_update(self.scope, node, target, *inputs)

    def augmented(self, node: Node, target: str) -> str | None:
        """An overwriting node as `target += ...`, if it can be written so."""
        first = node.inputs[0] is self.plan.overwrites[node]
        if isinstance(node.op, Elementwise) and (
            node.op in (ADD, MULTIPLY) or (first and node.op in (SUBTRACT, DIVIDE))
        ):
            return f"{target} {node.op.symbol}= {self.inputs(node)[first]}"
        return None

    def into(self, node: Node, target: str) -> str:
        assert isinstance(node.op, Elementwise)
        return syntax.call(self.scope.function(node.op.function), *self.inputs(node), out=target)
