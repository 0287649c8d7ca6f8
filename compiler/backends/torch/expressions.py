"""Nodes as expressions on tensors.

Sizes, loop indices and what follows from them alone are Python numbers. Every other value is a tensor, even a scalar.
An op with no tensor form is written as the NumPy back end writes it, between a move to the host and one back.
"""

from __future__ import annotations

import functools

import numpy as np

from gradfuse.compiler.backends.numpy import scalars
from gradfuse.compiler.backends.numpy.buffers import BufferPlan
from gradfuse.compiler.backends.numpy.expressions import Expressions, Scope
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.torch import elements, forms, indexing, kernels
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE, Data, value_of
from gradfuse.compiler.ops.control.boxes import BOX, UNBOX
from gradfuse.compiler.ops.elementwise import ADD, CAST, DIVIDE, MULTIPLY, POWER, SUBTRACT, Elementwise
from gradfuse.compiler.ops.indexing import SCATTER
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.tracing.flow.staging import Note

_BARE = tuple(map(np.dtype, ("uint16", "uint32", "uint64")))  # PyTorch holds these, but computes little with them


class Number(syntax.Expr):
    """The text of a Python number, by which a body knows that an input is one."""


def _is_bare(node: Node) -> bool:
    return not node.op.view and any(x.dtype in _BARE for x in (node, *node.inputs))


def _element_form(node: Node) -> elements.Form | None:
    return elements.form_of(node) if isinstance(node.op, Elementwise) and not _is_bare(node) else None


class TensorPlan(BufferPlan):
    def _numpy_would_cast(self, node: Node) -> bool:
        return super()._numpy_would_cast(node) and self.users[node][0].op is not SUBTRACT  # which refuses a mask

    def _candidates(self, node: Node) -> list[Node]:
        if node.op.updates:
            return super()._candidates(node)
        form = _element_form(node)
        if form is None or not (form.in_place or node.op in (ADD, MULTIPLY, SUBTRACT, DIVIDE)):
            return []
        alone = (
            x
            for x in super()._candidates(node)
            if all(y is x or self.root.get(y) is not self.root[x] for y in node.inputs)
        )
        return [x for x in alone if x is node.inputs[0] or node.op.commutative]


class TensorScope(Scope):
    def __init__(self, prelude: Prelude, graph: Graph | None = None, frugal: bool = False) -> None:
        super().__init__(prelude, None, frugal)
        self.floats = True
        self.on_host: dict[str, None] = {}
        self.waits: dict[Note, None] = {}

    def expressions(self, graph: Graph, owned: frozenset[Node] = frozenset()) -> TensorExpressions:
        return TensorExpressions(self, TensorPlan(graph, owned))

    def literal(self, value: object) -> str:
        text = super().literal(value)
        return syntax.call(self.function(kernels.for_host), text) if isinstance(value, Graph) else text

    def note_on_host(self, node: Node) -> None:
        self.on_host[node.op.name] = None
        self.waits[Note(node.origin.label, f"{node.op.name} runs on the host")] = None

    def to_device(self, text: str) -> str:
        return syntax.call(self.function(kernels.to_device), text)

    def to_host(self, text: str) -> str:
        return syntax.call(self.function(kernels.to_host), text)


class TensorExpressions(Expressions):
    scope: TensorScope

    @functools.cached_property
    def _numbers(self) -> set[Node]:
        found = {node for node in self.plan.graph.inputs if isinstance(self.variables.get(node), Number)}
        for node in filter(scalars.is_plain, self.plan.graph.nodes):
            is_arithmetic = isinstance(node.op, Elementwise) and found.issuperset(node.inputs)
            if node.op in (CONSTANT, SIZE) or (is_arithmetic and scalars.form_of(node)):
                found.add(node)
        return found

    def is_python(self, node: Node) -> bool:
        return node in self._numbers

    def is_carried(self, node: Node) -> bool:
        return node not in self._numbers

    def _constant(self, data: Data) -> str:
        prelude, array = self.scope.prelude, data.array
        if not array.ndim and array.dtype == np.float64:  # torch.compile would start again for each that has no axis
            return syntax.subscript(self._constant(Data(np.reshape(array, 1))), "0")
        source = prelude.constant(data) if array.ndim else syntax.call(f"np.{array.dtype.name}", syntax.number(array))
        return prelude.define("TENSOR", data, lambda: self.scope.to_device(source))

    def _filled(self, shape: str, value: str, node: Node) -> str:
        return syntax.call("torch.full", shape, value, dtype=forms.dtype_name(node.dtype), device="_DEVICE")

    def read(self, node: Node, weak: bool = False) -> str:
        if node.op is CONSTANT and (node.ndim or not weak):
            return self._constant(node.params["data"])
        if not self.is_python(node):
            return super().read(node, weak)
        text = super().read(node, weak=True)
        return Number(text, getattr(text, "precedence", syntax.ATOM)) if weak else self._filled("()", text, node)

    def for_host(self, node: Node) -> str:
        if node.dtype == object:
            return self.read(node)
        if node.op is CONSTANT or self.is_python(node):
            return super().read(node)
        return self.scope.to_host(self.read(node))

    def decided(self, node: Node, by: Node, why: str) -> str:
        if not self.is_python(node):
            self.scope.waits[Note(by.origin.label, why)] = None
        return super().decided(node, by, why)

    def compute(self, node: Node) -> str:
        if self.is_python(node):
            return super().compute(node)
        if node.op is BOX and node.inputs and node not in self.plan.uncopied:
            return self.copy(self.read(node.inputs[0]), node.inputs[0])
        if node.op is BOX or node.op is UNBOX:
            return self.read(node.inputs[0]) if node.inputs else "None"
        if node.op is CAST and self.is_python(node.inputs[0]) and node.dtype.kind == "f":
            return self._filled("()", self.read(node.inputs[0], weak=True), node)
        if element := _element_form(node):
            return self._element(node, element)
        if (form := None if _is_bare(node) else forms.form_of(node)) is None:
            return self._on_host(node)
        # The plan takes a scalar for a value that no later write can change.
        is_copied = node in self.plan.copied or (node.op.view and not node.ndim)
        return self.copy(form(self, node), node) if is_copied else form(self, node)

    def _on_host(self, node: Node) -> str:
        text = node.op.render(self.scope, node, *map(self.for_host, node.inputs))
        text = syntax.method(text, "copy") if node in self.plan.copied else text
        if node.dtype == object and not node.type.parts:  # boxes, which hold tensors
            return text
        self.scope.note_on_host(node)
        return self.scope.to_device(text)

    def inputs(self, node: Node) -> list[str]:
        """A Python number will do beside a tensor, but for a dividend or a base, where PyTorch would round twice."""
        form = _element_form(node)
        is_operator = form is not None and form.how == getattr(node.op, "symbol", None)
        weak = [is_operator and (x.op is CONSTANT or self.is_python(x)) and not x.ndim for x in node.inputs]
        weak[0] = weak[0] and not all(weak) and node.op not in (DIVIDE, POWER)
        return list(map(self.read, node.inputs, weak))

    def _element(self, node: Node, form: elements.Form) -> str:
        how, inputs = form.how, self.inputs(node)
        if how is kernels.whole_division:
            return syntax.call(self.scope.function(how), f"torch.{node.op.name}", *inputs)
        if callable(how):
            return syntax.call(self.scope.function(how), *inputs, **{key: str(x) for key, x in node.params.items()})
        if how.isidentifier():
            return syntax.call(f"torch.{how}", *inputs) if inputs[1:] else syntax.method(inputs[0], how)
        return how.format(*inputs) if "{" in how else node.op.render(self.scope, node, *inputs)

    def into(self, node: Node, target: str) -> str:
        form, others = _element_form(node), self.inputs(node)
        assert form is not None
        del others[node.inputs[0] is not self.plan.overwrites[node]]
        return syntax.method(target, f"{form.how if form.in_place else node.op.name}_", *others)

    def update(self, node: Node, target: str, shared: list[bool]) -> list[str]:
        if node.dtype == object:
            return node.op.render_update(self.scope, node, target, *map(self.for_host, node.inputs[1:]))
        if _is_bare(node) or (node.op is SCATTER and any(shared[1:])):
            return self._updated_on_host(node, target)
        value = self.owned(node.inputs[1]) if shared[0] else self.read(node.inputs[1])
        return (indexing.scatter if node.op is SCATTER else indexing.write_slice)(self, node, target, value)

    def _updated_on_host(self, node: Node, target: str) -> list[str]:
        self.scope.note_on_host(node)
        lines = node.op.render_update(self.scope, node, "_part", *map(self.for_host, node.inputs[1:]))
        return [
            f"_part = {self.scope.to_host(target)}.copy()",
            *lines,
            f"{target}.copy_({self.scope.to_device('_part')})",
        ]

    def copy(self, text: str, node: Node) -> str:
        return syntax.method(text, "copy" if node.dtype == object else "clone")

    def owned(self, node: Node) -> str:
        is_filled = node.op is BROADCAST and node not in self.variables and node.dtype != object
        if is_filled and (value := value_of(node.inputs[0])) is not None and not value.ndim:
            return self._filled(self.scope.literal(node.shape), syntax.number(value), node)
        return self.copy(self.read(node), node)

    def empty(self, node: Node) -> str:
        if node.dtype == object:
            return super().empty(node)
        return syntax.call(
            "torch.empty", self.scope.literal(node.shape), dtype=forms.dtype_name(node.dtype), device="_DEVICE"
        )

    def from_list(self, name: str, node: Node) -> str:
        if node.dtype == object:
            return super().from_list(name, node)
        return syntax.call(
            self.scope.function(kernels.stacked), name, self.scope.literal(node.shape), forms.dtype_name(node.dtype)
        )

    def counter(self, name: str) -> str:
        return Number(name, syntax.ATOM)

    def rows(self, array: Node, row: Node, reverse: bool, is_position: bool) -> str:
        text = self.read(array)
        if array.dtype != object:
            text = syntax.method(text if row.ndim else self.copy(text, array), "unbind")
        return syntax.subscript(text, "::-1") if reverse else text

    def result(self, node: Node, text: str, again: bool) -> str:
        """A scalar result must share its memory with nothing either."""
        is_shared = again or node.op in (INPUT, CONSTANT, PART, UNBOX)
        return self.copy(text, node) if is_shared and not node.ndim and node.dtype != object else text
