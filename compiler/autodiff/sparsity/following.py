"""A graph's pattern: it is run on the numbers of its elements, and on those values that every call has in common."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.autodiff.sparsity import rules
from gradfuse.compiler.autodiff.sparsity.dependence import NOTHING, Dependence, Matrix
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Type, interpret, sizes
from gradfuse.compiler.ops.basic import CONSTANT, DERIVED_AS, PART, Identity
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.deferred import DEFERRED
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.tracing.trace import current

_NONE = np.int64(NOTHING)


class _Value(NamedTuple):
    elements: Array | None = None  # their numbers, if any depends on a source
    known: Array | None = None
    origins: frozenset[Node] = frozenset()  # the inputs that `known` comes from, which a call might change
    parts: Sequence[_Value] = ()


_UNKNOWN = _Value()


class _Follower:
    def __init__(self, elements: Dependence) -> None:
        self.elements, self.relied = elements, set[Node]()
        self._sizes: dict[str, int] = {}
        self._last: dict[Graph, dict[Node, Node | None]] = {}

    def _shape(self, type: Type) -> tuple[int, ...]:
        return tuple(sizes.substitute(n, self._sizes) if self._is_sure(n) else 1 for n in type.shape)

    def _is_sure(self, value: object) -> bool:
        return sizes.names_in(value) <= self._sizes.keys()

    def _numbers(self, value: _Value, type: Type) -> Array:
        if value.elements is not None:
            return value.elements
        return np.broadcast_to(_NONE, self._shape(type)) if type.shape else _NONE

    def _known(self, value: _Value) -> Array | None:
        self.relied |= value.origins
        return value.known

    def _zeros(self, value: _Value) -> Array | None:
        """An argument's zeros may be there by chance, but not those of a captured array that has little else."""
        if value.known is None:
            return None
        zeros = np.asarray(value.known == 0)
        lasting = all(origin.name and origin in current().arguments for origin in value.origins)
        return (
            self._known(value._replace(known=zeros)) if not value.origins or (lasting and zeros.mean() > 0.5) else None
        )

    def run(self, graph: Graph, inputs: Sequence[_Value], owned: Collection[int] = ()) -> list[_Value]:
        """The numbers of the `owned` inputs may be changed in place, and so may those of the results."""
        if (last := self._last.get(graph)) is None:
            last = self._last[graph] = {x: node for node in graph.nodes for x in node.inputs} | dict.fromkeys(
                graph.outputs
            )
        values, own = dict(zip(graph.inputs, inputs, strict=True)), {graph.inputs[i] for i in owned}
        for node in graph.nodes:
            if node in values:
                continue
            given = [values[x] for x in node.inputs]
            spare = {i for i, x in enumerate(node.inputs) if x in own and last[x] is node and node.inputs.count(x) == 1}
            if node.op is PART:
                values[node] = given[0].parts[node.params["index"]]
            elif node.op is SCAN or node.op is COND:
                values[node] = _Value(parts=(self._loop if node.op is SCAN else self._branch)(node, given, spare))
            else:
                values[node] = self._step(node, given, spare)
            own.add(node)
        results = []
        for node in graph.outputs:
            results.append(values[node] if node in own else _private(values[node]))
            own.discard(node)
        return results

    def _evaluated(self, node: Node, given: list[_Value], sure: bool) -> _Value:
        found = node.found_sizes() if node.pinned else ()
        for name in found:
            self._sizes.pop(name, None)
        if (
            all(x.known is not None for x in given)
            and (found or (sure and not node.pinned))
            and node.op is not DEFERRED
        ):
            with contextlib.suppress(IndexError, ValueError, KeyError):  # it is for the call to raise
                value = interpret.step(node, [x.known for x in given], self._sizes)
                origins = frozenset[Node]().union(*(x.origins for x in given))
                self.relied |= origins if found else set()
                parts = [_Value(None, x, origins) for x in value] if node.type.parts else ()
                return _Value(None, value, origins, parts)
        return _Value(parts=[_UNKNOWN] * len(node.type.parts))

    def _step(self, node: Node, given: list[_Value], spare: Collection[int]) -> _Value:
        op = node.op
        if op is CONSTANT:
            return _Value(None, node.params["data"].array)
        moving = [x if op.differentiable(node, i) else x._replace(elements=None) for i, x in enumerate(given)]
        is_plain = isinstance(op, Elementwise) and not node.shape
        sure = is_plain or self._is_sure((node.type, *(x.type for x in node.inputs), *node.params.values()))
        if all(x.elements is None for x in moving):
            return self._evaluated(node, given, sure)
        if isinstance(op, Identity):
            return _private(_Value(moving[op is DERIVED_AS].elements))
        for name in node.found_sizes() if node.pinned else ():
            self._sizes.pop(name, None)
        inputs = [self._numbers(x, source.type) for x, source in zip(moving, node.inputs)]
        if op.updates and not (0 in spare and moving[0].elements is not None):
            inputs[0] = np.array(inputs[0])
        params = (
            {key: sizes.substitute(x, self._sizes) for key, x in node.params.items()}
            if sure and self._sizes
            else node.params
        )

        def followed(type: Type) -> _Value:
            known, zeros = (lambda i: self._known(given[i])), (lambda i: self._zeros(given[i]))
            step, found = rules.Step(self.elements, node, params, self._shape(type), inputs, known, zeros), None
            if sure and (rule := rules.rule_of(op)):
                with contextlib.suppress(IndexError):  # in an arm that no call can take
                    found = rule(step)
            if found is not inputs[0] or not op.updates:
                found = np.array(rules.roughly(step) if found is None else found)[()]
            return _Value(found if type.inexact else None)

        return _Value(parts=list(map(followed, node.type.parts))) if node.type.parts else followed(node.type)

    def _united(self, a: _Value, b: _Value, type: Type) -> _Value:
        same = a.known is not None and b.known is not None and np.array_equal(a.known, b.known)
        if a.elements is None and b.elements is None:
            return _Value(None, a.known, a.origins | b.origins) if same else _UNKNOWN
        return _Value(self.elements.united(self._numbers(a, type), self._numbers(b, type)))

    def _test(self, value: _Value) -> bool | None:
        return None if value.known is None or value.origins else bool(value.known)

    def _branch(self, node: Node, given: list[_Value], spare: Collection[int]) -> list[_Value]:
        owned = [i - 1 for i in spare if i]
        if (test := self._test(given[0])) is not None:
            return self.run(node.bodies[not test], given[1:], owned)
        then, otherwise = self.run(node.bodies[0], given[1:]), self.run(node.bodies[1], given[1:], owned)
        return list(map(self._united, then, otherwise, node.type.parts))

    def _loop(self, node: Node, given: list[_Value], spare: Collection[int]) -> list[_Value]:
        body, count, sequences = node.bodies[0], node.params["carries"], node.params["sequences"]
        if all(x.elements is None for x in given) and (whole := self._evaluated(node, given, True)).known is not None:
            return list(whole.parts)
        state = [x if i in spare else _private(x) for i, x in enumerate(given[:count])]
        rows, rest, kept = given[count : count + sequences], given[count + sequences :], []
        name, length = node.params.get("count"), node.params.get("length")
        steps = range(sys.maxsize if name else sizes.substitute(length, self._sizes) if self._is_sure(length) else 0)
        for i in reversed(steps) if node.params["reverse"] else steps:
            if name and not (state[0].known is not None and self._known(state[0])):
                break
            results = self.run(body, [*state, *(_row(x, i) for x in rows), *rest], range(count))
            state = results[:count]
            kept.append(results[count:])
        if state[0].known is None if name else not self._is_sure(length):
            self._sizes.pop(name or "", None)
            return self._unbounded(node, state, [_Value(_row(x, 0).elements) for x in rows], rest, kept)
        self._sizes |= {name: len(kept)} if name else {}
        columns = list(zip(*kept[:: -1 if node.params["reverse"] else 1])) or [()] * len(body.outputs[count:])
        return state + [self._stacked(column, x.type) for column, x in zip(columns, body.outputs[count:])]

    def _stacked(self, rows: Sequence[_Value], type: Type) -> _Value:
        if any(row.elements is not None for row in rows):
            return _Value(np.array([self._numbers(row, type) for row in rows]))
        if not rows or any(row.known is None for row in rows) or type.dtype == object:
            return _UNKNOWN
        return _Value(None, np.array([row.known for row in rows]), frozenset[Node]().union(*(x.origins for x in rows)))

    def _unbounded(
        self, node: Node, state: list[_Value], rows: list[_Value], rest: list[_Value], kept: list[list[_Value]]
    ) -> list[_Value]:
        """Any number of further steps: each carry depends on its first value, and on its own next one."""
        body, count = node.bodies[0], len(state)
        carries = [
            _Value(self.elements.new(self._shape(x.type))[()] if x.type.inexact else None) for x in body.inputs[:count]
        ]
        results = self.run(body, [*carries, *rows, *rest])
        for carry, first, after in zip(carries, state, results):
            for other in (x.elements for x in (first, after) if carry.elements is not None and x.elements is not None):
                self.elements.link(carry.elements, other)
        stacked = []
        for column, output in zip(zip(results[count:], *kept), body.outputs[count:]):
            every = self._stacked(column, output.type).elements
            stacked.append(_Value(None if every is None else self.elements.gathered(every, (0,))))
        return carries + stacked


def _private(value: _Value) -> _Value:
    return (
        value if value.elements is None or not value.elements.ndim else value._replace(elements=value.elements.copy())
    )


def _row(value: _Value, i: int) -> _Value:
    pick: Callable[[Array], Array] = lambda x: None if x is None else x[i]  # noqa: E731
    return _Value(pick(value.elements), pick(value.known), value.origins)


def _as_known(capture: Node) -> _Value:
    """Whole numbers may be positions, and a captured array may have a pattern of zeros."""
    trace = current()
    if trace.is_constant(capture):
        return _Value(None, trace.example(capture))
    hidden = capture in trace.arguments
    if trace.has_example(capture) and (hidden or not capture.type.inexact):
        return _Value(None, trace.example(capture), frozenset({capture}))
    return _UNKNOWN


def jacobian_pattern(graph: Graph, sources: Sequence[int], captures: Sequence[Node | None], most: int | None) -> Matrix:
    """That of a graph's outputs in some of its inputs, all flattened and joined.

    `captures` are the trace's nodes for its inputs, where it has any. Those that the pattern relies on get a guard.
    """
    trace, ends = current(), (*(graph.inputs[i] for i in sources), *graph.outputs)
    if named := sizes.names_in(tuple(x.shape for x in ends)):
        what = "depends on values" if min(named).startswith(sizes.COMPUTED) else f"is the name {min(named)}"
        raise GradfuseError(f"a sparsity pattern needs fixed shapes, and here a size {what}", "Give it as a number.")
    starts = np.cumsum([1, *(graph.inputs[i].type.elements for i in sources)])
    follower = _Follower(Dependence(int(starts[-1]) - 1))
    inputs = [_UNKNOWN if node is None or i in sources else _as_known(node) for i, node in enumerate(captures)]
    for i, start, stop in zip(sources, starts, starts[1:]):
        inputs[i] = _Value(np.arange(start, stop).reshape(follower._shape(graph.inputs[i].type))[()])
    with np.errstate(all="ignore"):
        results = follower.run(graph, inputs)
    flat = [np.ravel(follower._numbers(x, node.type)) for x, node in zip(results, graph.outputs)]
    pattern = follower.elements.pattern(np.concatenate(flat), most)
    for node in sorted(follower.relied, key=lambda node: node.serial) if not trace.eager else ():
        same: Array = np.all(trace.wrap(node) == trace.example(node))
        trace.guard(
            same.node, np.True_, "a sparsity pattern was found for other values of an array that this line reads"
        )
    return pattern
