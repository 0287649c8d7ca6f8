"""Passes over loop nodes: moving work out of a body, and dropping what it does not need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, Graph, Node, sizes
from gradfuse.compiler.ops.basic import PART, part, value_of
from gradfuse.compiler.ops.contract import ABSORBING_CONTRACT, CONTRACT, canonical, terms
from gradfuse.compiler.ops.control.boxes import BOX
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.counts import MEASURE, RANGE
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import ADD
from gradfuse.compiler.ops.indexing import SLICE, Span
from gradfuse.compiler.ops.moving import SLICE_AT, At
from gradfuse.compiler.ops.reduce import SUM
from gradfuse.compiler.ops.shape import BROADCAST, TRANSPOSE
from gradfuse.compiler.passes.builder import Builder
from gradfuse.compiler.passes.cleanup import cse, dce
from gradfuse.compiler.passes.loops import branches
from gradfuse.compiler.passes.loops.branches import cannot_fail, is_constant
from gradfuse.compiler.passes.loops.liveness import needed_inputs
from gradfuse.compiler.passes.loops.sweeps import swept
from gradfuse.compiler.passes.simplify import simplify

_STEP = "step"  # the label of the loop's own axis in a batched product


def has_loops(graph: Graph) -> bool:
    """Or conditionals, which the same passes serve."""
    return SCAN in graph.ops or COND in graph.ops


def merge_loops(graph: Graph) -> Graph:
    """An adjoint runs a loop or a conditional again, with more results. Let that run take the place of both."""
    if not has_loops(graph):
        return graph
    extended = {node.params["extends"]: node for node in graph.nodes if "extends" in node.params}
    made: dict[Node, Node] = {}

    def merged(old: Node, node: Node) -> Node | None:
        if old.op is not SCAN and old.op is not COND:
            return None
        while old.serial in extended:
            old = extended[old.serial]
        if old not in made:
            params = {key: value for key, value in old.params.items() if key != "extends"}
            made[old] = Node(old.op, node.inputs, params, old.type, old)
        return made[old]

    return graph.rewritten(merged) if extended else graph


def _substituted(loop: Loop, rule: Callable[[Node], Node | None], inputs: dict[Node, Node] | None = None) -> None:
    """Rewrite a loop's body. `rule` may add inputs to the loop."""
    loop.body = loop.body.rewritten(lambda old, node: (inputs or {}).get(old) or (rule(node) if node.inputs else None))


def _outside(loop: Loop, node: Node) -> Node | None:
    """A value of the body as it is known before the loop, if it is."""
    if node.op is RANGE and loop.body.own_sizes.isdisjoint(node.size_names()):
        return (start := _outside(loop, node.inputs[0])) and node.on((start,))
    return node if is_constant(node) else loop.invariants.get(node)


def _bring_in_constants(loop: Loop) -> None:
    """Constants go inside, where they can fold, and a value that is passed twice is passed once."""
    replaced: dict[Node, Node] = {}
    for group in loop.sequences, loop.invariants:
        first: dict[Node, Node] = {}
        for inside, outer in group.items():
            replaced[inside] = (
                outer if group is loop.invariants and is_constant(outer) else first.setdefault(outer, inside)
            )
    for inside, outer in loop.carries.items():
        if loop.next[inside] is inside:
            replaced[inside] = loop.invariant(outer)
    _substituted(loop, lambda _: None, replaced)


def progression(values: Array | None) -> range | None:
    """The range that a constant sequence of positions runs through."""
    if values is None or values.ndim != 1 or values.dtype.kind != "i" or len(values) < 2 or values.min() < 0:
        return None
    start, step = int(values[0]), int(values[1] - values[0])
    picked = range(start, start + step * len(values), step or 1)
    return picked if np.array_equal(picked, values) else None


def _rows_as_sequences(loop: Loop, b: Builder) -> None:
    """`x[i]`, for an invariant `x` and evenly spaced `i`, is a row of a sequence."""

    def row(node: Node) -> Node | None:
        b.tag = node
        if node.ndim and (rows := swept(loop, node, b)) is not None and rows.op is not TRANSPOSE:
            return loop.sequence(rows, node.name)
        if node.op is not SLICE_AT or node.inputs[0] not in loop.invariants or len(node.inputs) != 2:
            return None
        array, index = loop.invariants[node.inputs[0]], node.params["index"]
        positions = loop.sequences.get(node.inputs[1])
        picked = None if positions is None else progression(value_of(positions))
        if picked is None or not isinstance(index[0], At) or index[0].length or isinstance(array.shape[0], sizes.Size):
            return None
        return loop.sequence(b.make(SLICE, array, index=(Span.of(picked, array.shape[0]), *index[1:])), node.name)

    _substituted(loop, row)


def _hoist(loop: Loop, batch: bool) -> None:
    """Compute before the loop what is the same in each step and, if `batch`, the matrix products of its rows."""
    own = loop.body.own_sizes
    doubtful = not loop.runs or any(step.pinned and step.op is not MEASURE for step in loop.steps)

    def hoisted(node: Node) -> Node | None:
        inputs = [_outside(loop, source) for source in node.inputs]
        if node.pinned or node.type.parts or is_constant(node) or (doubtful and not cannot_fail(node)):
            return None
        if node.op is BOX or own and any(own & x.size_names() for x in (node, *node.inputs)):
            return None
        if all(inputs) and node.op not in (BROADCAST, RANGE):  # these take no memory where they are
            return loop.invariant(node.on(tuple(filter(None, inputs))))
        for i in range(2) if batch and node.op is CONTRACT else ():
            other = inputs[1 - i]
            if node.inputs[i] in loop.sequences and other is not None:
                *labels, result = terms(node.params["spec"])
                spec = canonical([_STEP, *labels[i]], labels[1 - i], [_STEP, *result])
                return loop.sequence(
                    CONTRACT.node(loop.sequences[node.inputs[i]], other, spec=spec, tag=node), node.name
                )
        return None

    _substituted(loop, hoisted)


def _batch_totals(loop: Loop) -> dict[Node, Callable[..., Node]]:
    """`total += a.T @ g` in each step becomes one product after the loop. Returns how to make each such total."""
    users = loop.body.users()
    found: dict[Node, Callable[..., Node]] = {}
    for carry, first in loop.carries.items():
        total = loop.next[carry]
        if total.op is not ADD or users[carry] != [total] or users[total] or loop.body.outputs.count(total) > 1:
            continue
        product = total.inputs[total.inputs[0] is carry]
        if (
            product.op not in (CONTRACT, ABSORBING_CONTRACT)
            or product.shape != carry.shape
            or carry in loop.body.outputs
        ):
            continue
        if not product.backward or carry.ndim < 2 or any(x in loop.invariants for x in product.inputs):
            continue
        places = []
        for x in product.inputs:
            loop.rows += [x] * (x not in loop.sequences and x not in loop.rows)
            places.append(loop.sequences.get(x) or loop.rows.index(x))

        def make(rows: Any, first: Node = first, product: Node = product, places: Any = places) -> Node:
            left, right, result = terms(product.params["spec"])
            params = product.params | {"spec": canonical([_STEP, *left], [_STEP, *right], result)}
            operands = (rows(place) if isinstance(place, int) else place for place in places)
            return ADD.node(first, product.op.node(*operands, tag=product, **params), tag=product)

        found[carry] = make
    return found


def _known_results(loop: Loop) -> dict[Node | int, Node]:
    """The carries, and the rows by number, that need no loop: those passed through, and plain sums of a sequence."""
    known: dict[Node | int, Node] = {}
    for carry, first in loop.carries.items():
        after = loop.next[carry]
        if _outside(loop, after) is first:
            known[carry] = first
        elif after.op is ADD and carry in after.inputs and carry.type.inexact:
            row = after.inputs[after.inputs[0] is carry]
            if row in loop.sequences and row.type == carry.type:
                total = SUM.node(loop.sequences[row], axes=(0,), tag=after)
                known[carry] = ADD.node(first, total, tag=after)
    for i, row in enumerate(loop.rows):
        if row in loop.sequences:
            known[i] = loop.sequences[row]
        elif (value := _outside(loop, row)) is not None:
            known[i] = BROADCAST.node(value, shape=(loop.length, *row.shape), tag=loop.tag)
    return known


def prune(loop: Loop, carries: set[Node], rows: set[int]) -> list[int]:
    """Keep these carries and rows, and what they need. Returns the old numbers of the rows that are left."""
    live: set[Node] = set()
    stack = [*carries, *(loop.rows[i] for i in rows), *(step for step in loop.steps if step.pinned)]
    stack += list(loop.carries)[: loop.open]
    while stack:
        if (node := stack.pop()) not in live:
            live.add(node)
            stack += [loop.next[node]] if node in loop.carries else node.inputs
    loop.carries, loop.sequences, loop.invariants = (
        {inside: outer for inside, outer in group.items() if inside in live}
        for group in (loop.carries, loop.sequences, loop.invariants)
    )
    loop.steps, loop.rows = [step for step in loop.steps if step in live], [loop.rows[i] for i in sorted(rows)]
    return sorted(rows)


def tidy_loops(graph: Graph, final: bool, batch: bool) -> Graph:
    """`batch` allows products over all the steps at once, which need all the steps' operands in memory."""
    if not has_loops(graph):
        return graph
    users, b = graph.users(), Builder(final)
    results: dict[Node, dict[int, Node]] = {}

    def clean(body: Graph) -> Graph:
        body = tidy_loops(dce(cse(simplify(cse(body), final))), final, batch)
        return dce(cse(simplify(body, final)))

    def tidied(old: Node, node: Node) -> Node | None:
        if old.op is PART and old.inputs[0] in results:
            return results[old.inputs[0]][old.params["index"]]
        if old.op is COND:
            new, results[old] = branches.tidied(node, {user.params["index"] for user in users[old]}, clean)
            return new
        if old.op is not SCAN:
            return None
        loop, used = Loop.of(node), {user.params["index"] for user in users[old]}
        carries, needed = list(loop.carries), needed_inputs(node, used)
        loop.next |= {
            carry: carry for i, carry in enumerate(carries) if i not in needed
        }  # before inner loops keep them
        _bring_in_constants(loop)
        loop.body = clean(loop.body)
        _hoist(loop, False)
        _rows_as_sequences(loop, b)
        _hoist(loop, batch)
        _bring_in_constants(loop)
        loop.body = dce(loop.body)
        count, known = len(loop.rows), _known_results(loop)
        done = {i: known[key] for i, key in enumerate([*carries, *range(count)]) if key in known}
        used -= done.keys()
        totals = _batch_totals(loop) if batch else {}
        wanted = {carry for i, carry in enumerate(carries) if i in used and carry not in totals}
        rows = {i - len(carries) for i in used if i >= len(carries)}
        kept = prune(loop, wanted, rows | (set(range(len(loop.rows))) if totals else set()))
        new = loop.node()

        def row(index: int) -> Node:
            return part(new, len(loop.carries) + kept.index(index))

        results[old] = done | {len(carries) + i: row(i) for i in rows if i < count}
        for i, carry in enumerate(carries):
            if i in used:
                results[old][i] = totals[carry](row) if carry in totals else part(new, list(loop.carries).index(carry))
        return new

    return dce(graph.rewritten(tidied))
