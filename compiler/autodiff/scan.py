"""A loop's adjoint, its tangents, and the loop for many rows at once."""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.batching import batch, for_all, run_loop
from gradfuse.compiler.autodiff.closures import apart
from gradfuse.compiler.autodiff.control import RULES, ControlRules
from gradfuse.compiler.autodiff.tangents import Needs, needs_of, push, zeros
from gradfuse.compiler.autodiff.taping import lasting_in
from gradfuse.compiler.autodiff.undoing import is_worth_undoing
from gradfuse.compiler.ir import Graph, Node, Type, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.basic import INPUT, PART, part
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.rows import varies
from gradfuse.compiler.ops.shape import TRANSPOSE
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.trace import current


def _active_inside(node: Node, active: set[Node]) -> set[Node]:
    return SCAN.activity(node, [source in active for source in node.inputs]).inside


def _prices(sweep: Sweep, loop: Loop) -> dict[Node, float]:
    """What it costs, for each step, that the reverse loop reads each of the body's inputs."""
    steps = max(sizes.typical(loop.length), 1)
    prices: dict[Node, float] = {inside: max(inside.type.nbytes, 1) for inside in loop.carries}
    prices |= {inside: 0 if sweep.lasts(x) else inside.type.nbytes for inside, x in loop.sequences.items()}
    return prices | {inside: 0 if sweep.lasts(x) else x.type.nbytes / steps for inside, x in loop.invariants.items()}


def _to_undo(sweep: Sweep, node: Node) -> dict[int, Node | None]:
    """The carries that the reverse loop brings back. Each has its last value, if an outer loop brings that back."""
    arrays, may = sweep.undoing.arrays, sweep.final is not None and sweep.final.boxes
    found: dict[int, Node | None] = {
        i: None for i in range(node.params["carries"]) if may and is_worth_undoing(node, i)
    }
    return found | {x.params["index"]: arrays.pop(x) for x in list(arrays) if x.op is PART and x.inputs[0] is node}


def _pull(sweep: Sweep, node: Node, given: dict[int, Node], active: set[Node], overflowing: set[Node]) -> None:
    """The loop again, keeping what each step's derivative needs, and then a loop in reverse."""
    loop, trace, body = Loop.of(node), sweep.trace, node.params["body"]
    carries, place = list(loop.carries), trace.here()
    reached = _active_inside(node, active)
    sources = [inside for inside in body.inputs if inside in reached]
    outer = dict(zip(body.inputs, node.inputs))
    tainted = {inside for inside in body.inputs if outer[inside] in overflowing}
    tainted |= {carry for carry in carries if loop.next[carry] in adjoint.may_overflow(body.nodes, tainted)}
    rows = {i: INPUT.new(body.outputs[i].type) for i in given if i >= len(carries) and body.outputs[i] in reached}
    totals = {inside: INPUT.new(inside.type) for inside in loop.invariants if inside in reached}
    moving = {carry: INPUT.new(carry.type) for i, carry in enumerate(carries) if i in given and carry in reached}
    ends = _to_undo(sweep, node)
    undone = {carries[i]: INPUT.standing_for(carries[i]) for i in ends}
    sparse = node in sweep.sparse
    prices = _prices(sweep, loop)
    lasting = lasting_in(body, {inside for inside, price in prices.items() if not price})
    # Which carries have a cotangent, and whether that may hold discarded zeros, depends on itself.
    while True:
        inner = sweep.within(tainted, lasting)
        inner.undoing.arrays = {loop.next[carry]: array for carry, array in undone.items()}
        for inside, total in totals.items():
            inner.add(inside, total, False)
        for output, cotangent in [(loop.next[c], g) for c, g in moving.items()] + [
            (body.outputs[i], g) for i, g in rows.items()
        ]:
            inner.add(output, cotangent, sparse)
        found = dict(zip(sources, inner.run(body, sources)))
        more = [carry for carry in carries if found.get(carry) is not None and carry not in moving]
        # A carry that starts with no cotangent starts with zeros, which discard the last step's value.
        if not more and (sparse or inner.sparse.isdisjoint(moving)):
            break
        moving |= {carry: INPUT.new(carry.type) for carry in more}
        sparse = True

    totals = {inside: total for inside, total in totals.items() if found[inside] is not total}
    sliced = [inside for inside in loop.sequences if found.get(inside) is not None]
    blanks = {inside: full(inside.shape, 0, inside.dtype).node for inside in (*moving, *totals)}
    outputs = [inner.undoing.arrays.get(carry, carry) for carry in undone]
    outputs += [found[inside] or blanks[inside] for inside in (*moving, *totals, *sliced)]
    seeds = (*undone.values(), *moving.values(), *totals.values(), *rows.values())
    short = sweep.lasting is None and sizes.is_static((loop.length,)) and loop.length < tuning.C_THIN_STEPS
    inner.final = inner.final._replace(thin=False) if inner.final and short else inner.final
    cut = inner.cut(inner.undoing.in_time(adjoint.extended(body, seeds, outputs)), prices, len(body.outputs))
    first, second, saved = cut.first, cut.second, cut.kept
    taped = [value for value in saved if value not in loop.sequences and value not in loop.invariants]
    loop.body = Graph(first.inputs, first.nodes, (*first.outputs[: len(body.outputs)], *taped))
    again = loop.node(extends=node.serial)
    back = Loop(loop.length, place, not loop.reverse)
    back.carries |= {undone[carries[i]]: end or part(again, i) for i, end in ends.items()}
    for inside, seed in (moving | totals).items():
        # A total goes on from what it has so far, so that an inner loop needs no array of its own.
        start = given.get(carries.index(inside)) if inside in moving else sweep.cotangents.pop(outer[inside], None)
        back.carries[seed] = start or blanks[inside]
        seed.name, seed.about = inside.name and f"d_{inside.name}", sweep.subject(inside)
    for value, inside in zip(saved, second.inputs):
        if value in loop.invariants:
            back.invariants[inside] = sweep.undoing.read(loop.invariants[value])
        elif value in loop.sequences:
            back.sequences[inside] = sweep.undoing.read(loop.sequences[value])
        else:
            back.sequences[inside] = part(again, len(body.outputs) + taped.index(value), value.name)
    for i, seed in rows.items():
        back.sequences[seed], seed.about = given[i], sweep.subject(body.outputs[i])
    back.body = second
    result = back.node()
    sweep.undoing.arrays |= {node.inputs[i]: part(result, k) for k, (i, end) in enumerate(ends.items()) if end}
    for index, inside in enumerate((*moving, *totals, *sliced), len(undone)):
        if outer[inside] in active:  # a loop of no steps discards what only its steps read
            sweep.add(outer[inside], part(result, index), sparse or inside in inner.sparse or not loop.runs)


def _needs_in_loop(node: Node, active: set[Node], results: set[int]) -> tuple[Needs, list[int]]:
    """What needs a tangent in the body, and the numbers of its outputs that do."""
    body, inside = node.params["body"], _active_inside(node, active)
    carries = body.inputs[: node.params["carries"]]
    while True:
        ends = [body.outputs[i] for i in results] + [carries[i] for i in results if i < len(carries)]
        needs = needs_of(body.nodes, inside, ends)
        if not (more := {i for i, carry in enumerate(carries) if carry in needs} - results):
            return needs, sorted(results)
        results = results | more


def _needs(node: Node, active: set[Node], results: set[int]) -> list[Node]:
    inside = _needs_in_loop(node, active, results)[0]
    return [x for inner, x in zip(node.params["body"].inputs, node.inputs) if inner in inside]


def _push(
    node: Node, inputs: list[Node], slopes: Sequence[Node | None], active: set[Node], wanted: set[int]
) -> tuple[list[Node], dict[int, Node]]:
    """One loop that carries the values and their tangents, and keeps no tape."""
    needs, results = _needs_in_loop(node, active, wanted)
    body: Graph = node.params["body"]
    carries, sequences = node.params["carries"], node.params["sequences"]
    moving = [i for i, inside in enumerate(body.inputs) if inside in needs and (i < carries or slopes[i])]
    own = [INPUT.standing_for(x) for x in body.inputs]
    own += [INPUT.new(own[i].type, own[i].name and f"d_{own[i].name}") for i in moving]

    def step() -> list[Node]:
        seeds = {body.inputs[i]: seed for i, seed in zip(moving, own[len(inputs) :])}
        values, found = push(body, own[: len(inputs)], seeds, [body.outputs[i] for i in results])
        return [*values, *found]

    graph = apart(step, own).graph
    loop = Loop.of(node).emptied()
    outer = [*inputs, *(slopes[i] or zeros(inputs[i]) for i in moving)]
    for i, inside, x in zip([*range(len(inputs)), *moving], graph.inputs, outer, strict=True):
        (loop.carries if i < carries else loop.sequences if i < carries + sequences else loop.invariants)[inside] = x
    numbers = [*range(len(body.outputs)), *results]
    order = sorted(range(len(numbers)), key=lambda k: numbers[k] >= carries)  # a loop's carries come first
    loop.body = Graph(graph.inputs, graph.nodes, tuple(graph.outputs[k] for k in order))
    found = [result for _, result in sorted(zip(order, run_loop(loop)))]
    return found[: len(body.outputs)], dict(zip(results, found[len(body.outputs) :]))


def _swapped(node: Node) -> Node:
    return current().add(TRANSPOSE, (node,), {"axes": (1, 0, *range(2, node.ndim))})


def _batch(node: Node, inputs: list[Node], size: Dim) -> list[Node]:
    """One loop, whose steps work on all the rows."""
    body: Graph = node.params["body"]
    carries, sequences = node.params["carries"], node.params["sequences"]
    varying = list(map(varies, inputs, node.inputs))
    own: list[Node] = []

    def step() -> list[Node]:
        outputs = batch(body, own, size)
        for i in range(carries):
            outputs[i] = for_all(outputs[i], body.outputs[i], size) if varying[i] else outputs[i]
        return outputs

    while True:  # a carry varies if a step can make it
        own[:] = [INPUT.new(Type((size,) * flag + x.shape, x.dtype), x.name) for x, flag in zip(body.inputs, varying)]
        batched = apart(step, own).graph
        after = list(map(varies, batched.outputs, body.outputs))
        if after[:carries] == varying[:carries]:
            break
        varying[:carries] = after[:carries]

    loop = Loop.of(node).emptied()
    for i, (inside, x) in enumerate(zip(batched.inputs, inputs, strict=True)):
        if i < carries:
            loop.carries[inside] = for_all(x, node.inputs[i], size) if varying[i] else x
        elif i < carries + sequences:
            loop.sequences[inside] = _swapped(x) if varying[i] else x
        else:
            loop.invariants[inside] = x
    loop.body = batched
    return [_swapped(x) if i >= carries and after[i] else x for i, x in enumerate(run_loop(loop))]


RULES[SCAN] = ControlRules(_pull, _needs, _push, _batch)
