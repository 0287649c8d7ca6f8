"""Loop nodes as `for` loops, and loops under a memory budget as `while` loops over their segments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.backends.c.lowering import forms, inlining
from gradfuse.compiler.backends.c.lowering.graphs import Lowering, UnsupportedError
from gradfuse.compiler.backends.c.lowering.rules import rule
from gradfuse.compiler.backends.c.places import Buffer, Element, Role, product, spanning
from gradfuse.compiler.backends.c.steps import Block, Line, Step, elements
from gradfuse.compiler.ir import Graph, Node, Type
from gradfuse.compiler.ops.control.scan import REVOLVE, SCAN, SEGMENTS, STEPS

_CHECKPOINT_BYTES = 192  # the header of a checkpoint, and that of its allocation


def _counter(name: str) -> Element:
    return Element(Buffer(Type((), np.dtype(np.int64)), name))


def _parts(low: Lowering, node: Node) -> dict[int, Node]:
    return {user.params["index"]: user for user in low.users[node] if low.users[user] or user in low.graph.outputs}


def _state(low: Lowering, node: Node, firsts: Sequence[Node], names: Sequence[Node]) -> list[Buffer]:
    """The carries' buffers, which hold their first values."""
    parts, buffers = _parts(low, node), []
    read = [low.stored(source) for source in node.inputs]
    for i, first in enumerate(firsts):
        private = first.ndim and read.count(low.stored(first)) == 1
        buffers.append(low.taken(first, parts.get(i)) if private else low.fresh(first, parts.get(i)))
        buffers[-1].name = buffers[-1].name or names[i].name
    return buffers


def _rows(whole: Buffer, type: Type, start: Element, inside: Node, role: Role) -> tuple[Buffer, Line]:
    """The part of an array of this type that starts at a row, and the line that finds it."""
    part = Buffer(inside.type, inside.name or (whole.name and f"{whole.name}_row"), role)
    text = f"{'const ' * (role is Role.GIVEN)}{forms.c_type(type.dtype)} *{{0}} = {{1}} + {{2}} * {{3}};"
    return part, Line(text, part, whole, start, product(type.shape[1:]), writes=[part], fixed=False)


def _move(body: Lowering, values: Sequence[Node], state: Sequence[Buffer]) -> None:
    """Give each carry its next value, as if all at once."""
    moves = []
    for node, buffer in zip(values, state):
        if body.stored(node) is buffer:
            continue
        body.origin = node.origin
        space, index = spanning(node.shape)
        value, target = body.read(node, index), body.at(buffer, node.shape, index)
        if any(element.buffer in state and element != target for element in elements(value)):
            copy = Element(Buffer(node.type, node.name), index)
            body.write(space, copy, value)
            value = copy
        moves.append((space, target, value))
    for space, target, value in moves:
        body.write(space, target, value)


@rule(SCAN)
def _scan(low: Lowering, node: Node) -> None:
    graph, length, parts = node.params["body"], node.params["length"], _parts(low, node)
    count, first_shared = node.params["carries"], node.params["carries"] + node.params["sequences"]
    given = [low.memory(source) for source in node.inputs[count:]]
    state = _state(low, node, node.inputs[:count], graph.inputs)
    stacked = {i: low.new(part) for i, part in parts.items() if i >= count}
    step, inputs, results, lines = _counter("step"), list(state), [], []
    for inside, source in zip(graph.inputs, node.inputs):
        for own, size in zip(inside.shape[::-1], source.shape[::-1]):
            low.require(own, "==", size)
    for inside, source, whole in zip(graph.inputs[count:first_shared], node.inputs[count:], given):
        low.require(source.shape[0], "==", length)
        row, line = _rows(whole, source.type, step, inside, Role.GIVEN)
        inputs.append(row)
        lines.append(line)
    for i, whole in stacked.items():
        whole.name = whole.name or (graph.outputs[i].name and f"{graph.outputs[i].name}_tape") or "tape"
        row, line = _rows(whole, parts[i].type, step, graph.outputs[i], Role.RESULT)
        results.append((graph.outputs[i], row))
        lines.append(line)
    shared = given[first_shared - count :]
    body = Lowering(low.shared, graph, inputs + shared, state, low)
    body.invariant = set(shared)
    body.run(results)
    _move(body, graph.outputs, state)
    text = "for ({0} = {1} - 1; {0} >= 0; {0}--)" if node.params["reverse"] else "for ({0} = 0; {0} < {1}; {0}++)"
    head = Line(text, step, length, writes=[step.buffer, *stacked.values()], origin=node.origin)
    low.steps.append(Block(head, [*lines, *body.steps]))
    for i, part in parts.items():
        low.hold(part, state[i] if i < count else stacked[i])


class _Segments:
    """What the forward and the reverse loop over segments have in common."""

    def __init__(self, low: Lowering, node: Node, firsts: Sequence[Node], rows: range) -> None:
        self.low, self.params, self.parts = low, node.params, _parts(low, node)
        fed = node.inputs[len(node.inputs) - len(node.params["cut"]) :]
        self.fed = [(low.memory(source), source.type, cut) for source, cut in zip(fed, node.params["cut"])]
        self.state = _state(low, node, firsts, node.params["body"].outputs)
        self.stacked = {i: low.new(self.parts[i]) for i in rows if i in self.parts}
        self.start, self.stop = _counter("start"), _counter("stop")

    def next_stop(self, end: Any, checkpoints: Element) -> Line:
        text = f"{{0}} = gf->next_stop({{1}}, {{2}}, {self.params['slots']}, {self.params['ratio']!r}, {{3}});"
        operands = self.stop, self.start, end, checkpoints, STEPS
        return Line(text + "\n{4} = {0} - {1};", *operands, writes=[self.stop.buffer])

    def run(self, graph: Graph, inputs: list[Buffer], fed: list[Any], state: list[Buffer]) -> list[Step]:
        """One segment, which leaves its carries in `state`."""
        lines, given, results = [], list(inputs), []
        for (whole, type, cut), inside in zip(fed, graph.inputs[len(inputs) :], strict=True):
            if cut:
                whole, line = _rows(whole, type, self.start, inside, Role.GIVEN)
                lines.append(line)
            given.append(whole)
        for i, whole in self.stacked.items() if graph is self.params["body"] else ():
            row, line = _rows(whole, self.parts[i].type, self.start, graph.outputs[i], Role.RESULT)
            results.append((graph.outputs[i], row))
            lines.append(line)
        body = Lowering(self.low.shared, graph, given, inputs)
        body.run(results)
        _move(body, graph.outputs, state)
        return [*lines, *body.steps]

    def finish(self, head: Line, body: list[Step]) -> None:
        head.writes.update(self.stacked.values())  # so that they outlive the pointers to their rows
        self.low.steps.append(Block(head, body))
        for i, part in self.parts.items():
            if i < len(self.state) or i in self.stacked:
                self.low.hold(part, self.state[i] if i < len(self.state) else self.stacked[i])


def _spans(state: Sequence[Buffer], first: int) -> tuple[str, list[Any]]:
    """The carries as the arguments of `keep` and `restore`, with operands that are numbered from `first`."""
    items = ", ".join(f"{{{{{{{first + 2 * i}}}, {{{first + 2 * i + 1}}}}}}}" for i in range(len(state)))
    operands = [x for buffer in state for x in (buffer, product((*buffer.shape, buffer.type.dtype.itemsize)))]
    return f"{len(state)}, (Span[]){{{{{items or '{{0}}'}}}}}", operands


def _keep(checkpoints: Element, at: Element, state: Sequence[Buffer]) -> Line:
    spans, operands = _spans(state, 2)
    text = f"{{0}} = gf->keep(call, {{0}}, {{1}}, {spans});"
    return Line(text, checkpoints, at, *operands, writes=[checkpoints.buffer])


def _check_types(node: Node) -> None:
    if not all(forms.is_native(x.dtype) for x in (*node.params["body"].inputs, *node.params["body"].outputs)):
        raise UnsupportedError("a loop under the budget carries complex values")


@rule(SEGMENTS)
def _segments(low: Lowering, node: Node) -> None:
    _check_types(node)
    count, last, length = node.params["carries"], len(node.type.parts) - 1, node.params["length"]
    loop, checkpoints = _Segments(low, node, node.inputs[:count], range(count, last)), _counter("checkpoints")
    body = [
        _keep(checkpoints, loop.start, loop.state),
        loop.next_stop(length, checkpoints),
        *loop.run(node.params["body"], loop.state, loop.fed, loop.state),
    ]
    operands = loop.start, length, loop.stop, checkpoints
    head = Line("for ({3} = {0} = 0; {0} < {1}; {0} = {2})", *operands, writes=[loop.start.buffer, checkpoints.buffer])
    loop.finish(head, body)
    low.hold(loop.parts[last], checkpoints.buffer)


def _tape_bytes(graph: Graph) -> int:
    """What each step of a segment keeps for its reverse sweep."""
    kept = (node for node in graph.nodes if node.shape[:1] == (STEPS,) and node.inputs and node not in graph.outputs)
    return sum(node.type.nbytes * (1 if inlining.is_native(node) else 3) for node in kept)  # NumPy's are copied


@rule(REVOLVE)
def _revolve(low: Lowering, node: Node) -> None:
    _check_types(node)
    count, advance, graph = node.params["carries"], node.params["advance"], node.params["body"]
    loop = _Segments(low, node, node.inputs[1 : 1 + count], range(count, len(node.type.parts)))
    checkpoints, end = Element(low.memory(node.inputs[0])), _counter("end")
    held = [Buffer(carry.type, carry.name) for carry in advance.inputs[: len(advance.outputs)]]
    split = len(advance.inputs) - len(held)
    spans, operands = _spans(held, 2)
    writes = [loop.start.buffer, *held]
    onward = [*loop.run(advance, held, loop.fed[:split], held), _keep(checkpoints, loop.stop, held)]
    back = [
        Line("{0} = gf->drop(call, {0});", checkpoints, writes=[checkpoints.buffer]),
        *loop.run(graph, held + loop.state, loop.fed[split:], loop.state),
        Line("{0} = {1};", end, loop.start, writes=[end.buffer]),
    ]
    body = [
        Line(f"{{0}} = gf->restore({{1}}, {spans});", loop.start, checkpoints, *operands, writes=writes),
        loop.next_stop(end, checkpoints),
        Block(Line("if ({0} < {1}) /* too long to keep whole: go on to a new checkpoint */", loop.stop, end), onward),
        Block(Line("if ({0} == {1})", loop.stop, end), back),
    ]
    loop.finish(Line("for ({0} = {1}; {0} > 0;)", end, node.params["length"], writes=[end.buffer]), body)
    slot = max(_CHECKPOINT_BYTES + sum(x.type.nbytes for x in held), node.params["ratio"] * _tape_bytes(graph))
    checkpoints.buffer.owns = int(node.params["slots"] * slot)
