"""A conditional's adjoint, its tangents, and the conditional for many rows at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.autodiff.batching import batch, for_all, node_by_rows
from gradfuse.compiler.autodiff.closures import apart
from gradfuse.compiler.autodiff.control import RULES, ControlRules
from gradfuse.compiler.autodiff.tangents import Needs, needs_of, push, zeros
from gradfuse.compiler.autodiff.taping import Cut, lasting_in
from gradfuse.compiler.ir import Graph, Node, Type
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, part
from gradfuse.compiler.ops.control.boxes import BOX, BOXED
from gradfuse.compiler.ops.control.cond import COND, conditional
from gradfuse.compiler.ops.rows import varies
from gradfuse.compiler.ops.shape import BROADCAST
from gradfuse.compiler.passes.loops.branches import as_selects, can_select
from gradfuse.compiler.tracing.trace import current


def _active_inside(node: Node, active: set[Node]) -> set[Node]:
    return COND.activity(node, [source in active for source in node.inputs]).inside


def _blank(type: Type, like: Node) -> list[Node]:
    """The nodes of a value that nothing will read. The last is the value."""
    zero = BOX.node(tag=like) if type.dtype == BOXED.dtype else CONSTANT.of(0, type.dtype, like)
    return [zero, BROADCAST.node(zero, shape=type.shape, tag=like)] if type.shape else [zero]


def _with_kept(node: Node, cuts: Sequence[Cut]) -> list[list[Node]]:
    """For each arm, the outer values that give what it keeps. The arms share further results of the conditional."""
    count, slots = len(node.type.parts), list[Type]()
    taken: list[dict[Node, int]] = []
    for cut in cuts:
        taken.append({})
        for value in (value for value in cut.kept if value.op is not INPUT):
            free = (i for i, type in enumerate(slots) if type == value.type and i not in taken[-1].values())
            taken[-1][value] = slot = next(free, len(slots))
            slots += [value.type] * (slot == len(slots))
    arms = []
    for cut, own in zip(cuts, taken):
        values = {slot: value for value, slot in own.items()}
        blanks = {slot: _blank(type, node) for slot, type in enumerate(slots) if slot not in values}
        further = (values.get(slot) or blanks[slot][-1] for slot in range(len(slots)))
        nodes = [*cut.first.nodes, *(x for blank in blanks.values() for x in blank)]
        arms.append(Graph(cut.first.inputs, nodes, (*cut.first.outputs[:count], *further)))
    again = COND.node(*node.inputs, tag=node, then=arms[0], otherwise=arms[1], extends=node.serial)
    parts = [part(again, count + slot) for slot in range(len(slots))]
    found = []
    for cut, own in zip(cuts, taken):
        outer = dict(zip(cut.first.inputs, node.inputs[1:]))
        found.append([outer.get(value) or parts[own[value]] for value in cut.kept])
        for value, slot in own.items():
            parts[slot].name = parts[slot].name or value.name
    return found


def _pull(sweep: Sweep, node: Node, given: dict[int, Node], active: set[Node], overflowing: set[Node]) -> None:
    """The conditional again, keeping what its arm's derivative needs, and then one of the arms' adjoints."""
    outer, reached = node.inputs[1:], _active_inside(node, active)
    # An array's cotangent so far goes through the arms, so that reading one element costs one element.
    totals = {i: sweep.cotangents.pop(x) for i, x in enumerate(outer) if x.ndim and x in sweep.cotangents}
    fed = [*given.values(), *totals.values()]
    swept = []
    for arm in node.bodies:
        prices = {
            inside: 0 if sweep.lasts(x) else float(x.type.nbytes) / 2 for inside, x in zip(arm.inputs, outer)
        }  # the other arm may need it too
        tainted = [inside for inside, x in zip(arm.inputs, outer) if x in overflowing]
        inner = sweep.within(tainted, lasting_in(arm, {inside for inside, price in prices.items() if not price}))
        seeds = [INPUT.standing_for(value) for value in fed]
        for i, seed in zip(totals, seeds[len(given) :]):
            inner.add(arm.inputs[i], seed, False)
        for i, seed in zip(given, seeds):
            if arm.outputs[i] in reached:
                inner.add(arm.outputs[i], seed, node in sweep.sparse)
        inner.run(arm, [inside for inside in arm.inputs if inside in reached])
        swept.append((arm, prices, seeds, [inner.cotangents.get(inside) for inside in arm.inputs]))
    wanted = [i for i, x in enumerate(outer) if x in active and any(found[i] for *_, found in swept)]
    largest = math.inf if sweep.lasting is None else tuning.BOXED_BYTES
    cuts = []
    for arm, prices, seeds, found in swept:
        whole = adjoint.extended(arm, seeds, [found[i] or zeros(outer[i]) for i in wanted])
        cuts.append(sweep.cut(whole, dict(prices), len(arm.outputs), largest))
    arms = [(cut.second, [*map(sweep.undoing.read, kept), *fed]) for cut, kept in zip(cuts, _with_kept(node, cuts))]
    back = conditional(node.inputs[0], arms, sweep.trace.here())
    for index, i in enumerate(wanted):
        sweep.add(outer[i], part(back, index), True)  # an arm discards what only the other reads


def _needs_in_arms(node: Node, active: set[Node], results: set[int]) -> list[Needs]:
    inside = _active_inside(node, active)
    return [needs_of(arm.nodes, inside, [arm.outputs[i] for i in results]) for arm in node.bodies]


def _needs(node: Node, active: set[Node], results: set[int]) -> list[Node]:
    pairs = zip(node.bodies, _needs_in_arms(node, active, results))
    return [x for arm, needs in pairs for inside, x in zip(arm.inputs, node.inputs[1:]) if inside in needs]


def _remade(
    node: Node, test: Node, outer: list[Node], compute: Callable[[Graph, list[Node]], list[Node]]
) -> list[Node]:
    """The results of a conditional whose arms are what `compute` makes of those of `node`."""

    def arm(body: Graph) -> tuple[Graph, list[Node]]:
        own = [INPUT.standing_for(x) for x in outer]
        return apart(lambda: compute(body, own), own).graph, outer

    new = conditional(test, map(arm, node.bodies), node)
    return current().parts(current().again(new, new.inputs))


def _push(
    node: Node, inputs: list[Node], slopes: Sequence[Node | None], active: set[Node], wanted: set[int]
) -> tuple[list[Node], dict[int, Node]]:
    results, moving = sorted(wanted), {i: slope for i, slope in enumerate(slopes[1:]) if slope}

    def with_tangents(arm: Graph, own: list[Node]) -> list[Node]:
        seeds = {arm.inputs[i]: seed for i, seed in zip(moving, own[len(arm.inputs) :])}
        values, found = push(arm, own[: len(arm.inputs)], seeds, [arm.outputs[i] for i in results])
        return [*values, *found]

    found = _remade(node, inputs[0], [*inputs[1:], *moving.values()], with_tangents)
    return found[: len(node.type.parts)], dict(zip(results, found[len(node.type.parts) :]))


def _batch(node: Node, inputs: list[Node], size: Dim) -> list[Node]:
    """Where rows take different arms, both run for all rows if that can do no harm."""
    if not varies(inputs[0], node.inputs[0]):
        own = [INPUT.new(x.type) for x in inputs[1:]]
        trials = [apart(lambda arm=arm: batch(arm, own, size), own).graph for arm in node.bodies]  # type: ignore[misc]
        ndims = [max(a.ndim, b.ndim) for a, b in zip(*(trial.outputs for trial in trials))]

        def for_rows(arm: Graph, own: list[Node]) -> list[Node]:
            found = zip(batch(arm, own, size), arm.outputs, ndims)
            return [for_all(x, one, size) if ndim > one.ndim else x for x, one, ndim in found]

        return _remade(node, inputs[0], inputs[1:], for_rows)
    if not can_select(node):
        return node_by_rows(node, inputs, size)
    own = [INPUT.standing_for(x) for x in node.inputs]
    return batch(Graph.reaching(own, as_selects(node.on(tuple(own)))), inputs, size)


RULES[COND] = ControlRules(_pull, _needs, _push, _batch)
