"""Loop nodes as `for` loops, and loops under a memory budget as `while` loops over their segments."""

from __future__ import annotations

from typing import Any

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.numpy import room
from gradfuse.compiler.backends.numpy.buffers import BufferPlan
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.numpy.statements import COMPOUND, Body, indented
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import PART, value_of
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.control.segments import REVOLVE, SEGMENTS, STEPS
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.passes.loops.tidy import progression
from gradfuse.compiler.passes.memory.revolve import held_bytes, next_stop, tape_bytes

_SCHEDULE_BYTES = 1 << 14  # for the schedule's own cache


def read(body: Body, node: Node) -> str:
    return body.expressions.read(node, weak=body.expressions.is_python(node))


def _tape(outer: Body, node: Node) -> list[Node]:
    """The results that only one other loop reads, a row at a time. A Python list holds them with no copying."""
    by_reader: dict[Node, list[Node]] = {}
    for index, part in sorted(outer.parts(node).items()):
        readers = outer.plan.users[part]
        one_loop = len(readers) == 1 and readers[0].op is SCAN and part not in outer.plan.outputs
        if index >= node.params["carries"] and one_loop and part in Loop.of(readers[0]).sequences.values():
            by_reader.setdefault(readers[0], []).append(part)
    return max(by_reader.values(), key=len, default=[])


def start(outer: Body, node: Node, first: Node, part: Node | None, inside: Node, private: bool) -> str:
    """A variable with a carry's first value, which is the loop's to overwrite if `private`."""
    taken = outer.plan.can_take(node, first)
    if (
        part is not None
        and (taken or not first.ndim)
        and outer.expressions.is_carried(first)
        and node.inputs.count(first) == 1
        and (variable := outer.hand_over(first, node))
    ):
        return outer.bind(part, variable, shares=first)
    copy = first.ndim and not taken and (private or first.op is BROADCAST)
    text = outer.expressions.owned(first) if copy else outer.expressions.carried(first)
    if part is None:
        variable = outer.scope.titles.take(inside)
        outer.borrowed.append(variable)
    else:
        variable = outer.bind(part, shares=first if taken else None)
    outer.emit(f"{variable} = {text}", first.type if first.ndim else "")
    return variable


def _allocate(outer: Body, part: Node) -> str:
    place = outer.destinations.get(part)
    name = outer.bind(part, size=0 if place else None)
    outer.emit(f"{name} = {place or outer.expressions.empty(part)}", part.type)
    return name


def _new_list(outer: Body, part: Node) -> str:
    outer.emit(f"{(name := outer.bind(part))} = []")
    return name


def _row_bytes(loop: Loop, parts: dict[int, Node], tape: list[Node]) -> int:
    """What each step adds to the results that are not on the tape."""
    rows = [loop.body.outputs[i] for i, part in parts.items() if i >= len(loop.carries) and part not in tape]
    return held_bytes(rows) if loop.open and rows else sum(row.type.nbytes for row in rows)


def _range(picked: range) -> str:
    bounds = picked.start, picked.stop, picked.step
    return syntax.call("range", *map(str, bounds if picked.step != 1 else bounds[not picked.start : 2]))


def _steps(outer: Body, steps: Node, reverse: bool) -> str:
    first, size, step = value_of(steps.inputs[0]), steps.params["size"], steps.params["step"]
    if first is not None and isinstance(size, int):
        picked = range(first, first + size * step, step)
        return _range(picked[::-1] if reverse else picked)
    begin, reach = outer.expressions.decided(steps.inputs[0], steps, "a loop finds its start"), outer.scope.length(size)
    begin = (
        begin
        if first is not None or outer.expressions.is_python(steps.inputs[0]) or not outer.scope.floats
        else syntax.call("int", begin)
    )
    reach = reach if abs(step) == 1 else syntax.binary(str(abs(step)), "*", reach)
    end = reach if first == 0 and step > 0 else syntax.binary(begin, "+" if step > 0 else "-", reach)
    text = syntax.call("range", *([end] if first == 0 and step == 1 else [begin, end, *[str(step)] * (step != 1)]))
    return f"reversed({text})" if reverse else text


def _header(outer: Body, loop: Loop, indexed: bool) -> tuple[str, dict[Node, str], str]:
    """A loop's `for` line, the variable of each of its sequences, and that of its index."""
    scope, users, outputs = outer.scope, loop.body.users(), loop.body.outputs
    names = {row: scope.titles.take(row) for row in loop.sequences}
    pairs: list[tuple[str, str]] = []
    taped = {array: names[row] for row, array in loop.sequences.items() if array in outer.tapes}
    for parts in dict.fromkeys(outer.tapes[array] for array in taped):
        items = [taped[part] for part in parts]
        tape = outer.variables[parts[0]]
        pairs.append(
            (items[0] if len(items) == 1 else syntax.tuple_of(items), f"reversed({tape})" if loop.reverse else tape)
        )
    index = ""
    for row, array in loop.sequences.items():
        picked = progression(value_of(array))
        is_position = row not in outputs and all(
            user.op in (SLICE_AT, PUT_AT) and row not in user.inputs[: 1 + user.op.updates] for user in users[row]
        )
        if array.op is RANGE and (scope.floats or is_position):
            names[row] = outer.expressions.counter(names[row])
            pairs.append((names[row], _steps(outer, array, loop.reverse)))
            index = names[row] if value_of(array.inputs[0]) == 0 and array.params["step"] == 1 else index
        elif picked is not None and is_position:
            names[row] = outer.expressions.counter(names[row])
            pairs.append((names[row], _range(picked[::-1] if loop.reverse else picked)))
            index = names[row] if picked == range(len(picked)) else index
        elif array not in taped:
            pairs.append((names[row], outer.expressions.rows(array, row, loop.reverse, is_position)))
    if (indexed and not index) or not pairs:
        index = scope.names.take("i") if indexed else ""
        steps = syntax.call("range", scope.literal(loop.length))
        pairs.insert(0, (index or "_", f"reversed({steps})" if loop.reverse else steps))
    targets, iterables = zip(*pairs)
    return (
        f"for {', '.join(targets)} in {iterables[0] if len(pairs) == 1 else syntax.call('zip', *iterables)}:",
        names,
        index,
    )


def _fresh_carries(scope: Scope, loop: Loop, listed: list[Node]) -> set[Node]:
    """The carries whose next value has memory that nothing else has."""
    plan = scope.expressions(loop.body).plan
    roots = [plan.root.get(node) for node in (*loop.next.values(), *listed)]
    return {
        carry
        for (carry, after), root in zip(loop.next.items(), roots)
        if root is not None and plan.owns(root) and after in plan.whole and roots.count(root) == 1
    }


def _passed_through(loop: Loop, plan: BufferPlan, value: Node) -> list[Node | None]:
    """The carries that a value's memory has come through in earlier steps, and last where it is from."""
    roots = [plan.root.get(value)]
    while (root := roots[-1]) is not None and root in loop.next and root not in roots[:-1]:
        roots.append(plan.root.get(loop.next[root]))
    return roots


def can_rebind(plan: BufferPlan, carry: Node, after: Node) -> bool:
    """Whether a carry's next value can go straight into its variable."""
    if not after.inputs or plan.overwritten(carry):
        return False
    maker = after.inputs[0] if after.op is PART else after
    binds_first = maker.op in COMPOUND or maker.op.updates or maker in plan.overwrites  # and reads its inputs after
    return plan.end.get(carry, 0) + binds_first <= plan.position[maker]


def _scan(outer: Body, node: Node) -> int:
    scope, loop, parts, tape = outer.scope, Loop.of(node), outer.parts(node), _tape(outer, node)
    graph, count = loop.body, len(loop.carries)
    listed = [graph.outputs[part.params["index"]] for part in tape]
    fresh = _fresh_carries(scope, loop, listed)
    spent = {row for row, array in loop.sequences.items() if array in outer.spendable}
    body = Body(scope, graph, [], frozenset(fresh | spent))
    holders = [_passed_through(loop, body.plan, row) for row in listed]
    kept_roots = {root for roots in holders for root in roots}
    may_be_empty = loop.length != STEPS and (isinstance(loop.length, sizes.Size) or loop.length == 0)
    outer.delete_dead()
    outer.announce(node)
    scope.depth += 1
    step_bytes = tape_bytes(loop, listed) * bool(tape) + _row_bytes(loop, parts, tape)
    is_large = loop.open or sizes.typical(loop.length) * step_bytes > tuning.CHECKED_TAPE_BYTES
    if step_bytes and not loop.open and (is_large or (scope.depth == 1 and may_be_empty and not scope.frugal)):
        outer.lines += room.refusal(scope, node, scope.length(loop.length), step_bytes)

    for index, (carry, first) in enumerate(loop.carries.items()):
        # A value on the tape must not be one that the code after this loop overwrites.
        exposed = carry in kept_roots and first.ndim and outer.plan.owns(outer.plan.root[first])
        private = bool(body.plan.overwritten(carry) or exposed or may_be_empty)
        body.variables[carry] = scope.titles.note(carry, start(outer, node, first, parts.get(index), carry, private))
    begin, allocate = len(outer.lines), _new_list if loop.open else _allocate
    stacked = {i: allocate(outer, part) for i, part in sorted(parts.items()) if i >= count and part not in tape}
    if tape:
        name = scope.names.take("tape")
        outer.bind(tape[0], name, size=sizes.typical(loop.length) * tape_bytes(loop, listed))
        outer.emit(f"{name} = []")
        outer.tapes |= dict.fromkeys(tape, tuple(tape))
        roots = [body.plan.root.get(row) for row in (*listed, *loop.next.values())]
        for part, root in zip(tape, roots):
            if root is not None and root.inputs and roots.count(root) == 1:
                outer.spendable.add(part)
    if loop.open:
        header, rows, index_name = f"while {body.variables[graph.inputs[0]]}:", dict[Node, str](), ""
        outer.emit(f"{scope.literal(loop.length)} = 0")
    else:
        header, rows, index_name = _header(outer, loop, indexed=bool(stacked))
    body.variables |= rows | {inside: read(outer, value) for inside, value in loop.invariants.items()}
    body.fixed = {body.variables[carry] for carry in loop.carries}
    for carry, after in loop.next.items():
        if can_rebind(body.plan, carry, after) and body.expressions.is_carried(after):
            body.targets.setdefault(after, body.variables[carry])
    stores = {i: f"{array}[{index_name}] = {{}}".format for i, array in stacked.items()}
    if loop.open:
        stores = {i: f"{array}.append({{}})".format for i, array in stacked.items()}
        body.expressions.decided(graph.inputs[0], node, "a loop tests whether to go on")
    once = {i for i in stacked if graph.outputs.count(graph.outputs[i]) == 1 and not loop.open}
    body.sinks = {graph.outputs[i]: stores[i] for i in once}
    body.continues(node)
    body.write()

    carried = body.expressions.carried
    for i, store in stores.items():
        text = carried(graph.outputs[i]) if i not in once or graph.outputs[i] in body.sinks else ""
        if i not in once or body.sinks.pop(graph.outputs[i], None) is not None:
            body.emit(
                store(body.expressions.copy(text, graph.outputs[i]) if loop.open and graph.outputs[i].ndim else text)
            )
    if tape:
        shared = [
            row.ndim and (row not in body.plan.whole or roots[-1] in loop.sequences or roots[-1] in loop.invariants)
            for row, roots in zip(listed, holders)
        ]
        items = [body.expressions.owned(row) if copy else carried(row) for row, copy in zip(listed, shared)]
        if len(items) == 1:
            body.emit(f"{outer.variables[tape[0]]}.append({items[0]})")
        else:
            body.emit(f"{outer.variables[tape[0]]}.append({syntax.tuple_of(items)})")
    moves = [(body.variables[carry], carried(after)) for carry, after in loop.next.items()]
    if moves := [(name, value) for name, value in moves if name != value]:
        body.move(moves)
    body.close()
    if loop.open:
        steps = scope.literal(loop.length)
        body.lines += [f"{steps} += 1", *(room.refusal(scope, node, steps, step_bytes) if step_bytes else ())]
    outer.lines += [header, *indented(body.lines or ["pass"])]
    for i, array in stacked.items() if loop.open else ():
        outer.emit(f"{array} = {outer.expressions.from_list(array, parts[i])}", parts[i].type)
    scope.depth -= 1
    if (
        not scope.depth
        and not scope.frugal
        and step_bytes
        and (is_large or any(inner.op is SCAN and Loop.of(inner).open for inner in graph.walk()))
    ):
        error = syntax.call("MemoryError", scope.prelude.message(room.complaint(node)))
        outer.lines[begin:] = [
            "try:",
            *indented(outer.lines[begin:]),
            "except MemoryError:",
            f"    raise {error} from None",
        ]
    if tape and loop.reverse:
        outer.emit(f"{outer.variables[tape[0]]}.reverse()")
    for index, carry in enumerate(loop.carries):
        if index in parts and carry.ndim and carry not in fresh:
            outer.emit(f"{body.variables[carry]} = {body.expressions.copy(body.variables[carry], carry)}")
    held = [name for row, name in rows.items() if row.ndim and scope.frugal]
    held += [name for name in outer.borrowed if scope.frugal]
    if held:
        outer.emit(" = ".join([*held, "None"]))
    for name in filter(None, dict.fromkeys((*rows.values(), index_name, *outer.borrowed))):
        scope.titles.retire(name, recycled=name == index_name and name not in rows.values())
    outer.borrowed.clear()
    unused = sum(carry.type.nbytes for index, carry in enumerate(loop.carries) if index not in parts)
    again = sum(carry.type.nbytes for i, carry in enumerate(loop.carries) if i in parts and carry not in fresh)
    return max(body.peak_bytes, again) + unused


class _Segmented:
    """What the forward and the reverse loop over segments have in common."""

    def __init__(self, outer: Body, node: Node, firsts: tuple[Node, ...], rows: range) -> None:
        self.outer, self.scope, self.params, parts = outer, outer.scope, node.params, outer.parts(node)
        outer.delete_dead()
        outer.announce(node)
        inside = node.params["body"].outputs
        self.state = [start(outer, node, first, parts.get(i), inside[i], True) for i, first in enumerate(firsts)]
        self.stacked = {i: _allocate(outer, parts[i]) for i in rows if i in parts}
        self.start, self.stop = (outer.scope.names.take(name) for name in ("start", "stop"))
        self.steps, self.length = self.scope.size(STEPS.names[0]), self.scope.literal(node.params["length"])
        fed = zip(node.inputs[len(node.inputs) - len(node.params["cut"]) :], node.params["cut"])
        self.fed = [self._cut(read(outer, x)) if cut else read(outer, x) for x, cut in fed]
        self.unused = sum(first.type.nbytes for i, first in enumerate(firsts) if i not in parts)
        self.peak_bytes = 0

    def _cut(self, array: str) -> str:
        return syntax.subscript(array, f"{self.start}:{self.stop}")

    def next_stop(self, end: str, checkpoints: str) -> list[str]:
        free = f"{self.params['slots']} - len({checkpoints})"
        stop = syntax.call(self.scope.function(next_stop), self.start, end, free, repr(self.params["ratio"]))
        return [f"{self.stop} = {stop}", f"{self.steps} = {self.stop} - {self.start}"]

    def run(self, graph: Graph, inputs: list[str], state: list[str], owned: Any = ()) -> list[str]:
        """One segment, which leaves its carries in `state`."""
        body = Body(self.scope, graph, inputs, frozenset(owned))
        if graph is self.params["body"]:
            body.destinations = {graph.outputs[i]: self._cut(name) for i, name in self.stacked.items()}
        body.write()
        if state:
            body.emit(f"{', '.join(state)} = {', '.join(map(body.expressions.carried, graph.outputs[: len(state)]))}")
        body.close()
        self.peak_bytes = max(self.peak_bytes, body.peak_bytes)
        return body.lines

    def finish(self, names: list[str]) -> int:
        if borrowed := [*self.outer.borrowed, *names]:
            self.outer.emit(" = ".join([*borrowed, "None"]))
        for name in (self.start, self.stop, *borrowed):
            self.scope.titles.retire(name, recycled=name in (self.start, self.stop))
        self.outer.borrowed.clear()
        return self.peak_bytes + self.unused + _SCHEDULE_BYTES


def _segments(outer: Body, node: Node) -> int:
    count, last = node.params["carries"], len(node.type.parts) - 1
    loop = _Segmented(outer, node, node.inputs[:count], range(count, last))
    checkpoints = outer.bind(outer.parts(node)[last], outer.scope.names.take("checkpoints"))
    outer.lines += [
        f"# Only the carries are kept, at up to {node.params['slots']} steps.",
        f"{checkpoints}, {loop.start} = [], 0",
    ]
    lines = [
        f"{checkpoints}.append({syntax.tuple_of([loop.start, *loop.state])})",
        *loop.next_stop(loop.length, checkpoints),
        *loop.run(node.params["body"], loop.state + loop.fed, loop.state),
        f"{loop.start} = {loop.stop}",
    ]
    outer.lines += [f"while {loop.start} < {loop.length}:", *indented(lines)]
    return loop.finish([])


def _revolve(outer: Body, node: Node) -> int:
    count, advance, graph = node.params["carries"], node.params["advance"], node.params["body"]
    loop = _Segmented(outer, node, node.inputs[1 : 1 + count], range(count, len(node.type.parts)))
    checkpoints, end = read(outer, node.inputs[0]), outer.scope.names.take("end")
    held = list(map(outer.scope.titles.take, advance.inputs[: len(advance.outputs)]))
    split = len(advance.inputs) - len(held)
    onward = [
        *loop.run(advance, held + loop.fed[:split], held),
        f"{checkpoints}.append({syntax.tuple_of([loop.stop, *held])})",
    ]
    owned = graph.inputs[len(held) : len(held) + count]
    back = [
        f"{checkpoints}.pop()",
        *loop.run(graph, held + loop.state + loop.fed[split:], loop.state, owned),
        f"{end} = {loop.start}",
    ]
    lines = [
        f"{', '.join([loop.start, *held])}{',' * (not held)} = {checkpoints}[-1]",
        *loop.next_stop(end, checkpoints),
        f"if {loop.stop} < {end}:  # too long to keep whole: go on to a new checkpoint",
        *indented(onward),
        "else:",
        *indented(back),
    ]
    outer.lines += [f"{end} = {loop.length}", f"while {end}:", *indented(lines)]
    return loop.finish([end, *held])


COMPOUND.update({SCAN: _scan, SEGMENTS: _segments, REVOLVE: _revolve})
