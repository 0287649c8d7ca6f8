"""Loop nodes as `for` loops, and loops under a memory budget as `while` loops over their segments."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c import runtime
from gradfuse.compiler.backends.c.lowering import inlining
from gradfuse.compiler.backends.c.lowering.graphs import Lowering
from gradfuse.compiler.backends.c.lowering.rules import rule
from gradfuse.compiler.backends.c.places import Affine, Buffer, Element, Lookup, Role, product, spanning
from gradfuse.compiler.backends.c.steps import (
    Address,
    Branch,
    Code,
    Contents,
    Extent,
    Nest,
    Repeat,
    Step,
    Store,
    counter,
    elements,
)
from gradfuse.compiler.backends.c.support import PORTABLE
from gradfuse.compiler.backends.numpy.room import complaint
from gradfuse.compiler.ir import UNTAGGED, Graph, Node, Type, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.raising import RAISE
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.control.segments import REVOLVE, SEGMENTS, STEPS

_FIRST_ROWS, _GROWTH = 16, 4  # of an open loop's results
_CHECKPOINT_BYTES = 192  # the header of a checkpoint, and that of its allocation


def _set(target: Contents, value: c.Expr, *more: c.Statement) -> Code:
    return Code(c.Assign(target, value), *more, writes=[target.element.buffer])


def _state(
    low: Lowering, node: Node, firsts: Sequence[Node], names: Sequence[Node], also_read: Sequence[Buffer] = ()
) -> list[Buffer]:
    """The carries' buffers, which hold their first values."""
    parts, buffers = low.used_parts(node), []
    read = [*(low.stored(source) for source in node.inputs), *also_read]
    for i, first in enumerate(firsts):
        private = first.ndim and read.count(low.stored(first)) == 1
        buffers.append(low.taken(first, parts.get(i)) if private else low.fresh(first, parts.get(i)))
        buffers[-1].name = buffers[-1].name or names[i].name
    return buffers


def _rows(whole: Buffer, type: Type, start: Contents, inside: Node, role: Role) -> tuple[Buffer, Code]:
    """The part of an array of this type that starts at a row, and the line that finds it."""
    part = Buffer(inside.type, inside.name or (whole.name and f"{whole.name}_row"), role)
    width = product(type.shape[1:])
    found = c.plus(Address(whole), start if width == 1 else c.times(start, Extent(width)))
    return part, Code(c.Declare(Address(part), found), writes=[part], fixed=False)


def _on_its_tape(
    low: Lowering, loop: Loop, step: Contents, carry: Node, state: Buffer, tape: Buffer
) -> tuple[Buffer, Buffer, list[Step]]:
    """A carry's row and the next, which saves two copies in each step. The last step leaves its result in `state`."""
    space, index = spanning(carry.shape)
    type = Type((loop.length, *carry.shape), carry.dtype)
    low.write(space, low.at(tape, type.shape, (Affine(), *index)), low.at(state, carry.shape, index))
    row, line = _rows(tape, type, step, carry, Role.GIVEN)
    after, following = Buffer(carry.type, f"next_{row.name}", Role.RESULT), c.plus(step, c.ONE)
    place = c.plus(Address(tape), c.times(following, Extent(product(carry.shape))))
    found = c.Choice(c.Binary(following, "<", Extent(loop.length)), place, Address(state))
    return row, after, [line, Code(c.Declare(Address(after), found), writes=[after], fixed=False)]


def move(body: Lowering, values: Sequence[Node], state: Sequence[Buffer]) -> None:
    """Give each carry its next value, as if all at once."""
    moves = []
    for node, buffer in zip(values, state):
        if body.stored(node) is buffer:
            continue
        body.tag = node
        space, index = spanning(node.shape)
        value, target = body.read(node, index), body.at(buffer, node.shape, index)
        if any(element.buffer in state and element != target for element in elements(value)):
            copy = Element(Buffer(node.type, node.name), index)
            body.write(space, copy, value)
            value = copy
        moves.append((space, target, value))
    for space, target, value in moves:
        body.write(space, target, value)


def _work(node: Node) -> int:
    """In rough nanoseconds."""
    if node.bodies:
        steps = (step for body in node.bodies for step in body.nodes if step.inputs)
        return int(node.op.repeats(node) * sum(map(_work, steps)))
    if node.op.view or node.op is PART:
        return 1
    return node.inputs[1].type.elements if node.op.updates else max(x.type.elements for x in (node, *node.inputs))


def _polled(node: Node, loop: Loop) -> list[Step]:
    """A look for Ctrl-C in each step of a loop that may take long."""
    unbounded = sizes.names_in(loop.length) - (sizes.BOUNDS.get() or {}).keys()
    if PORTABLE.get() or not (loop.open or unbounded or _work(node) > tuning.C_POLLED_SECONDS * 1e9):
        return []
    step = 1 + int(_work(node) / max(SCAN.repeats(node), 1))
    return [Code(c.Do(c.call("POLL", min(step, 1 << 20))), fixed=False)]


def _growth(low: Lowering, loop: Loop, step: Contents, stacked: Sequence[Buffer]) -> Step:
    """An open loop's size counts the rows that its results have room for, until the loop ends."""
    room, widths = Extent(loop.length), [Extent(product((*x.shape[1:], x.type.dtype.itemsize))) for x in stacked]
    scaled = [c.times(c.times(c.Literal("1.0"), room), width) for width in widths]
    params = {"kind": MemoryError, "args": (complaint(loop.tag),), "fields": (), "warns": None}
    full = Code(c.Unary("!", runtime.pure("has_room", functools.reduce(c.plus, scaled))))
    moves = [
        c.Assign(Address(x), runtime.ask("enlarge", Address(x), c.times(step, width), wanted))
        for x, width, wanted in zip(stacked, widths, scaled)
    ]
    grow = [
        Code(c.Assign(room, c.integer(_GROWTH), "*")),
        *([] if PORTABLE.get() else [Branch(full, [low.callback([RAISE.node(tag=loop.tag, **params)])])]),
        Code(*moves, writes=stacked),
    ]
    return Branch(Code(c.Binary(step, "==", room)), grow)


@rule(SCAN)
def _scan(low: Lowering, node: Node) -> None:
    loop, parts = Loop.of(node), low.used_parts(node)
    step = counter(next((f"{row.name} step" for row, x in loop.sequences.items() if x.op is RANGE), "step"))
    graph, count, at = loop.body, len(loop.carries), (Affine.of(Lookup(step.element, None)),)
    arrays = {row: low.memory(source) for row, source in loop.sequences.items() if row.ndim}
    numbers = {row: low.read(source, at) for row, source in loop.sequences.items() if not row.ndim}
    shared = [low.memory(source) for source in loop.invariants.values()]
    state = _state(
        low, node, node.inputs[:count], graph.inputs, [x.buffer for y in numbers.values() for x in elements(y)]
    )
    stacked = {i: low.private(part) if loop.open else low.new(part) for i, part in parts.items() if i >= count}
    inputs, results, lines = list(state), [], _polled(node, loop)
    for inside, source in zip(graph.inputs, node.inputs):
        for own, size in zip(inside.shape[::-1], source.shape[::-1]):
            low.require(own, "==", size)
    for row, source in loop.sequences.items():
        low.require(source.shape[0], "==", loop.length)
        if row in numbers:
            inputs.append(Buffer(row.type, row.name))
            lines.append(Nest((), [Store(Element(inputs[-1]), numbers[row], UNTAGGED)]))
        else:
            buffer, line = _rows(arrays[row], source.type, step, row, Role.GIVEN)
            inputs.append(buffer)
            lines.append(line)
    lines += [_growth(low, loop, step, list(stacked.values()))] if loop.open and stacked else []
    taped: dict[int, Buffer] = {}  # the carries that each step finds on their tape
    for i, whole in stacked.items():
        whole.name = whole.name or (graph.outputs[i].name and f"{graph.outputs[i].name}_tape") or "tape"
        carry = graph.inputs.index(row) if (row := graph.outputs[i]) in loop.carries else None
        if carry is not None and carry not in taped and row.ndim and loop.runs and not loop.reverse:
            taped[carry] = whole
            inputs[carry], after, found = _on_its_tape(low, loop, step, row, state[carry], whole)
            results.append((graph.outputs[carry], after))
            lines += found
        elif row.ndim:
            buffer, line = _rows(whole, parts[i].type, step, graph.outputs[i], Role.RESULT)
            results.append((graph.outputs[i], buffer))
            lines.append(line)
    body = Lowering(low.shared, graph, inputs + shared, state, low)
    body.invariant = set(shared)
    body.run(results)
    for i, whole in stacked.items():
        if not graph.outputs[i].ndim:
            body.write((), body.at(whole, parts[i].shape, at), body.read(graph.outputs[i], ()))
    moving = [i for i in range(count) if i not in taped]
    move(body, [graph.outputs[i] for i in moving], [state[i] for i in moving])
    length, onward = Extent(loop.length), c.Assign(step, c.ONE, "+")
    course: tuple[c.Tree, ...]
    if loop.open:
        low.steps.append(Code(c.Assign(length, c.integer(_FIRST_ROWS))))
        course = c.Assign(step, c.ZERO), Contents(Element(state[0])), onward
    elif loop.reverse:
        course = c.Assign(step, c.Binary(length, "-", c.ONE)), c.Binary(step, ">=", c.ZERO), c.Assign(step, c.ONE, "-")
    else:
        course = c.Assign(step, c.ZERO), c.Binary(step, "<", length), onward
    head = Code(*course, writes=[step.element.buffer, *stacked.values(), *(state[i] for i in taped)], tag=node)
    head.repeats = SCAN.repeats(node)
    low.steps += [Repeat(head, [*lines, *body.steps]), *[Code(c.Assign(length, step))] * loop.open]
    for i, part in parts.items():
        low.hold(part, state[i] if i < count else stacked[i])


class _Segments:
    """What the forward and the reverse loop over segments have in common."""

    def __init__(self, low: Lowering, node: Node, firsts: Sequence[Node], rows: range) -> None:
        self.low, self.params, self.parts = low, node.params, low.used_parts(node)
        fed = node.inputs[len(node.inputs) - len(node.params["cut"]) :]
        self.fed = [(low.memory(source), source.type, cut) for source, cut in zip(fed, node.params["cut"])]
        self.state = _state(low, node, firsts, node.params["body"].outputs)
        self.stacked = {i: low.new(self.parts[i]) for i in rows if i in self.parts}
        self.start, self.stop = counter("start"), counter("stop")
        self.length = Extent(node.params["length"])

    def next_stop(self, end: c.Expr, checkpoints: Contents) -> Code:
        ratio = c.number(np.float64(self.params["ratio"]))
        stop = runtime.pure("next_stop", self.start, end, self.params["slots"], ratio, checkpoints)
        return _set(self.stop, stop, c.Assign(Extent(STEPS), c.Binary(self.stop, "-", self.start)))

    def run(
        self, graph: Graph, inputs: list[Buffer], fed: list[tuple[Buffer, Type, bool]], state: list[Buffer]
    ) -> list[Step]:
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
        move(body, graph.outputs, state)
        return [*lines, *body.steps]

    def finish(self, head: Code, body: list[Step]) -> None:
        head.writes.update(self.stacked.values())  # so that they outlive the pointers to their rows
        self.low.steps.append(Repeat(head, body))
        for i, part in self.parts.items():
            if i < len(self.state) or i in self.stacked:
                self.low.hold(part, self.state[i] if i < len(self.state) else self.stacked[i])


def _spans(state: Sequence[Buffer]) -> tuple[int, c.Expr]:
    """The carries as the arguments of `keep` and `restore`."""
    spans = tuple(c.Braces((Address(x), Extent(product((*x.shape, x.type.dtype.itemsize))))) for x in state)
    return len(state), c.Braces(spans or (c.Braces((c.ZERO,)),), "Span[]")


def _keep(checkpoints: Contents, at: Contents, state: Sequence[Buffer]) -> Code:
    return _set(checkpoints, runtime.ask("keep", checkpoints, at, *_spans(state)))


@rule(SEGMENTS)
def _segments(low: Lowering, node: Node) -> None:
    count, last = node.params["carries"], len(node.type.parts) - 1
    loop, checkpoints = _Segments(low, node, node.inputs[:count], range(count, last)), counter("checkpoints")
    body = [
        _keep(checkpoints, loop.start, loop.state),
        loop.next_stop(loop.length, checkpoints),
        *loop.run(node.params["body"], loop.state, loop.fed, loop.state),
        _set(loop.start, loop.stop),
    ]
    low.steps += [_set(checkpoints, c.ZERO), _set(loop.start, c.ZERO)]
    loop.finish(Code(c.Binary(loop.start, "<", loop.length)), body)
    low.hold(loop.parts[last], checkpoints.element.buffer)


def _tape_bytes(graph: Graph) -> int:
    """What each step of a segment keeps for its reverse sweep."""
    kept = (node for node in graph.nodes if node.shape[:1] == (STEPS,) and node.inputs and node not in graph.outputs)
    return sum(node.type.nbytes * (1 if inlining.is_native(node) else 3) for node in kept)  # NumPy's are copied


@rule(REVOLVE)
def _revolve(low: Lowering, node: Node) -> None:
    count, advance, graph = node.params["carries"], node.params["advance"], node.params["body"]
    loop = _Segments(low, node, node.inputs[1 : 1 + count], range(count, len(node.type.parts)))
    checkpoints, end = Contents(Element(low.memory(node.inputs[0]))), counter("end")
    held = [Buffer(carry.type, carry.name) for carry in advance.inputs[: len(advance.outputs)]]
    split = len(advance.inputs) - len(held)
    onward = [*loop.run(advance, held, loop.fed[:split], held), _keep(checkpoints, loop.stop, held)]
    back = [
        _set(checkpoints, runtime.ask("drop", checkpoints)),
        *loop.run(graph, held + loop.state, loop.fed[split:], loop.state),
        _set(end, loop.start),
    ]
    restore = _set(loop.start, runtime.pure("restore", checkpoints, *_spans(held)))
    restore.writes.update(held)
    why = Code(c.Comment("What is too long to keep whole goes on to a new checkpoint."))
    body = [restore, loop.next_stop(end, checkpoints), why, Branch(Code(c.Binary(loop.stop, "<", end)), onward, back)]
    low.steps.append(_set(end, loop.length))
    loop.finish(Code(c.Binary(end, ">", c.ZERO)), body)
    slot = max(_CHECKPOINT_BYTES + sum(x.type.nbytes for x in held), node.params["ratio"] * _tape_bytes(graph))
    checkpoints.element.buffer.owns = int(node.params["slots"] * slot)
