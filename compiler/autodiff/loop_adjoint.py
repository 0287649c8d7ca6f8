"""The adjoint of a loop: the loop again, keeping what each step's derivative needs, and then a loop in reverse."""

from __future__ import annotations

from gradfuse.compiler.autodiff import adjoint
from gradfuse.compiler.autodiff.adjoint import Sweep
from gradfuse.compiler.ir import Graph, Node
from gradfuse.compiler.ops.basic import INPUT
from gradfuse.compiler.ops.control.loop import Loop, own_sizes, part
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.passes import halves
from gradfuse.compiler.passes.cleanup import dce, drop_marks
from gradfuse.compiler.passes.loops.tidy import merge_loops
from gradfuse.compiler.passes.memory.recompute import recompute_regions
from gradfuse.compiler.tracing.define import full


def _pull(sweep: Sweep, node: Node, given: dict[int, Node], active: set[Node], overflowing: set[Node]) -> None:
    loop, trace, body = Loop.of(node), sweep.trace, node.params["body"]
    carries, place = list(loop.carries), trace.origin or node.origin
    reached = adjoint.active_in_loop(node, active)
    sources = [inside for inside in body.inputs if inside in reached]
    outer = dict(zip(body.inputs, node.inputs))
    tainted = {inside for inside in body.inputs if outer[inside] in overflowing}
    tainted |= {carry for carry in carries if loop.next[carry] in adjoint.may_overflow(body.nodes, tainted)}
    rows = {i: INPUT.new(body.outputs[i].type) for i in given if i >= len(carries) and body.outputs[i] in reached}
    totals = {inside: INPUT.new(inside.type) for inside in loop.invariants if inside in reached}
    moving = {carry: INPUT.new(carry.type) for i, carry in enumerate(carries) if i in given and carry in reached}
    sparse = node in sweep.sparse
    # Which carries have a cotangent, and whether that may hold discarded zeros, depends on itself.
    while True:
        inner = Sweep(trace, sweep.marked, tainted, sweep.final, sweep.both)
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
    zeros = {inside: full(inside.shape, 0, inside.dtype).node for inside in (*moving, *totals)}
    gradients = [found[inside] or zeros[inside] for inside in (*moving, *totals, *sliced)]
    seeds = (*moving.values(), *totals.values(), *rows.values())
    whole = merge_loops(adjoint.extended(body, seeds, gradients))
    whole = recompute_regions(dce(drop_marks(whole))) if sweep.final else dce(whole)
    if own_sizes(body):  # values whose size varies with the step cannot be stacked, so each step is done again
        first = Graph(body.inputs, body.nodes, (*body.outputs, *body.inputs))
        second = dce(Graph(whole.inputs, whole.nodes, whole.outputs[len(body.outputs) :]))
    else:
        first, second = halves.split(whole, len(body.inputs), len(body.outputs))

    saved = first.outputs[len(body.outputs) :]
    taped = [value for value in saved if value not in loop.sequences and value not in loop.invariants]
    loop.body = Graph(first.inputs, first.nodes, (*first.outputs[: len(body.outputs)], *taped))
    again = loop.node(extends=node.serial)
    back = Loop(loop.length, place, not loop.reverse)
    for inside, seed in (moving | totals).items():
        # A total goes on from what it has so far, so that an inner loop needs no array of its own.
        start = given.get(carries.index(inside)) if inside in moving else sweep.cotangents.pop(outer[inside], None)
        back.carries[seed] = start or zeros[inside]
        seed.name = f"d_{inside.name}" if inside.name else ""
    for value, inside in zip(saved, second.inputs):
        if value in loop.invariants:
            back.invariants[inside] = loop.invariants[value]
        else:
            back.sequences[inside] = loop.sequences.get(value) or part(
                again, len(body.outputs) + taped.index(value), value.name
            )
    back.sequences |= {seed: given[i] for i, seed in rows.items()}
    back.body = second
    result = back.node()
    for index, inside in enumerate((*moving, *totals, *sliced)):
        if outer[inside] in active:
            sweep.add(outer[inside], part(result, index), sparse or inside in inner.sparse)


adjoint.COMPOUND[SCAN] = _pull
