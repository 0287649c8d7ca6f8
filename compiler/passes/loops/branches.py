"""Passes over conditionals: dropping what their arms do not need, and turning them into selects."""

from __future__ import annotations

from collections.abc import Collection

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Pass, sizes
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, PART, SIZE, part, value_of
from gradfuse.compiler.ops.contract import Contract
from gradfuse.compiler.ops.control.cond import COND, conditional
from gradfuse.compiler.ops.control.counts import RANGE
from gradfuse.compiler.ops.elementwise import POWER, WHERE, Elementwise
from gradfuse.compiler.ops.indexing import PUT_SLICE, SLICE, Span
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, is_safe
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import BROADCAST, CONCATENATE, ROLL, STACK
from gradfuse.compiler.passes.cleanup import dce


def is_constant(node: Node) -> bool:
    return node.op is CONSTANT or (node.op is BROADCAST and node.inputs[0].op is CONSTANT)


def cannot_fail(node: Node) -> bool:
    """Whether a node may run where the user's code would not have run it."""
    op = node.op
    if op is COND:
        return all(cannot_fail(inner) for arm in node.bodies for inner in arm.nodes)
    if op in (SLICE, PUT_SLICE):
        pairs = zip(node.params["index"], node.inputs[0].shape)
        return all(isinstance(pair[0], Span) or sizes.is_static(pair) for pair in pairs)
    if op in (SLICE_AT, PUT_AT):
        return is_safe(node)
    if isinstance(op, Elementwise):
        return op is not POWER or node.type.inexact
    if isinstance(op, Reduce):
        return op.ufunc.identity is not None or sizes.is_static(node.inputs[0].shape)
    return op.view or isinstance(op, Contract) or op in (INPUT, CONSTANT, SIZE, RANGE, STACK, CONCATENATE, ROLL)


def can_select(node: Node) -> bool:
    """Whether both arms of a conditional may run, and have results that `where` can choose between."""
    return cannot_fail(node) and all(result.dtype.kind in "biufc" for result in node.type.parts)


def _inlined(arm: Graph, node: Node, selects: bool = False) -> list[Node]:
    new = dict(zip(arm.inputs, node.inputs[1:]))
    chosen: dict[Node, list[Node]] = {}
    for step in arm.nodes:
        if step.op is PART and step.inputs[0] in chosen:
            new[step] = chosen[step.inputs[0]][step.params["index"]]
        elif step not in new:
            new[step] = step.on(tuple([new[source] for source in step.inputs]))
            if selects and step.op is COND:
                chosen[step] = as_selects(new[step])
    return [new[output] for output in arm.outputs]


def _selected(node: Node, a: Node, b: Node) -> Node:
    """An arm's write to a part of an array is always made, of what is there already if the arm is not taken."""
    ends, puts = [a, b], []
    for side in range(2):
        while (put := ends[side]).op is PUT_AT and put not in node.inputs and put.inputs[1].dtype == put.dtype:
            puts.append((side, put))
            ends[side] = put.inputs[0]
    array = ends[0] if ends[0] is ends[1] else WHERE.node(node.inputs[0], *ends, tag=node)
    for side, put in reversed(puts):
        value, *positions = put.inputs[1:]
        if put.params["add"]:
            same = CONSTANT.of(-0.0, put.dtype, put)
        else:
            same = SLICE_AT.node(array, *positions, index=put.params["index"], tag=put)
        chosen = WHERE.node(node.inputs[0], *((same, value) if side else (value, same)), tag=put)
        array = put.on((array, chosen, *positions))
    return array


def as_selects(node: Node) -> list[Node]:
    """A conditional's results, from both of its arms."""
    pairs = zip(*(_inlined(arm, node, selects=True) for arm in node.bodies))
    return [_selected(node, a, b) for a, b in pairs]


def _is_a_test(node: Node) -> bool:
    """As from `a < b and c < d`: a few comparisons cost less than the branch that would skip them.

    So does a choice between scalars that are there already.
    """
    steps = [step for arm in node.bodies for step in arm.walk() if step.inputs]
    slight = len(steps) <= tuning.SELECTED_STEPS and all(not step.ndim and step.op.slowness == 1 for step in steps)
    tests = all(not result.shape and not (result.inexact and steps) for result in node.type.parts)
    return slight and tests and can_select(node)


def _with_constants(arm: Graph, node: Node) -> Graph:
    """An arm with the constants that it is given, and what it knows of the test, inside it, where they can fold."""
    known = {inside: x for inside, x in zip(arm.inputs, node.inputs[1:]) if is_constant(x)}
    truth = CONSTANT.of(arm is node.bodies[0], bool, node)
    known |= {inside: truth for inside, x in zip(arm.inputs, node.inputs[1:]) if x is node.inputs[0]}
    graph = arm.rewritten(lambda old, _: known.get(old))
    return Graph(arm.inputs, list(dict.fromkeys([*arm.inputs, *graph.nodes])), graph.outputs)


def tidied(node: Node, used: Collection[int], clean: Pass) -> tuple[Node, dict[int, Node]]:
    """A conditional with only the `used` results and with its arms cleaned, and what takes the place of each."""
    kept, test = sorted(used), node.inputs[0]
    bodies = [_with_constants(arm, node) for arm in node.bodies]
    bodies = [clean(dce(Graph(arm.inputs, arm.nodes, tuple(arm.outputs[i] for i in kept)))) for arm in bodies]
    node = conditional(test, [(arm, node.inputs[1:]) for arm in bodies], node)
    if (truth := value_of(test)) is not None and not node.pinned:
        return node, dict(zip(kept, _inlined(node.bodies[not truth], node)))
    if _is_a_test(node):
        return node, dict(zip(kept, as_selects(node)))
    found: dict[int, Node] = {}
    outer = {inside: x for arm in node.bodies for inside, x in zip(arm.inputs, node.inputs[1:])}
    columns: dict[tuple[Node, ...], list[int]] = {}
    for i, *pair in zip(kept, *(arm.outputs for arm in node.bodies)):
        a, b = (x if x.op is CONSTANT else outer.get(x) for x in pair)
        if a and b and (a is b or (a.op is CONSTANT and a.params == b.params)):
            found[i] = a
        else:
            columns.setdefault(tuple(pair), []).append(i)
    arms = [
        (Graph(arm.inputs, arm.nodes, tuple(pair[side] for pair in columns)), node.inputs[1:])
        for side, arm in enumerate(node.bodies)
    ]
    node = conditional(test, arms, node)
    return node, found | {i: part(node, index) for index, same in enumerate(columns.values()) for i in same}
