"""Conditionals as `if` statements, the sizes that a function finds, and the boxes on its tapes."""

from __future__ import annotations

from gradfuse.compiler.backends.c.lowering.graphs import Lowering
from gradfuse.compiler.backends.c.lowering.rules import rule
from gradfuse.compiler.backends.c.lowering.scans import move
from gradfuse.compiler.backends.c.places import Buffer, Element, Role
from gradfuse.compiler.backends.c.steps import Address, Branch, Code, Contents, Extent
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.control.boxes import BOX, UNBOX
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import MEASURE


@rule(COND)
def _cond(low: Lowering, node: Node) -> None:
    parts, test = low.used_parts(node), Contents(low.element(node.inputs[0], ()))
    given = [low.memory(source) for source in node.inputs[1:]]
    state: dict[int, Buffer] = {}  # the results that are an input, changed in place
    for index, position in COND.passed_on(node).items():
        if index in parts and parts[index].ndim:
            first, alone = node.inputs[position], given.count(given[position - 1]) == 1
            state[index] = given[position - 1] = (low.taken if alone else low.fresh)(first, parts[index])
    made = {index: low.new(part) for index, part in parts.items() if index not in state}
    arms = []
    for graph in node.bodies:
        body = Lowering(low.shared, graph, given, list(state.values()))
        body.run([(graph.outputs[index], buffer) for index, buffer in made.items()])
        move(body, [graph.outputs[index] for index in state], list(state.values()))
        arms.append(body.steps)
    head = Code(test if arms[0] else c.Unary("!", test), writes=list(made.values()), tag=node)
    low.steps.append(Branch(head, *(filter(None, arms) if any(arms) else [[]])))
    for index, buffer in (state | made).items():
        low.hold(parts[index], buffer)


@rule(MEASURE)
def _measure(low: Lowering, node: Node) -> None:
    value = Contents(low.element(node.inputs[0], ()))
    low.steps.append(Code(c.Assign(Extent(sizes.Size(node.params["name"])), value), tag=node))


@rule(BOX)
def _box(low: Lowering, node: Node) -> None:
    address: c.Expr = c.NULL
    for source in node.inputs:
        if (kept := low.stored(source)) not in low.piled or kept is None:
            low.copy(source, kept := low.on_the_pile(source))
        address = Address(kept)
    box = low.new(node)
    low.steps.append(Code(c.Assign(Contents(Element(box)), address), writes=[box], fixed=False))
    low.hold(node, box)


@rule(UNBOX)
def _unbox(low: Lowering, node: Node) -> None:
    kept, box = Buffer(node.type, node.name, Role.GIVEN), Contents(low.element(node.inputs[0], ()))
    low.steps.append(Code(c.Declare(Address(kept), box), writes=[kept], fixed=False))
    low.hold(node, kept)
