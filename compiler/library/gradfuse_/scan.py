"""`gf.scan` and `gf.checkpoint`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ir import Type, context, sizes
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.tracing import kinds, program, trees
from gradfuse.compiler.tracing.captured.streams import NotCarriedError, Stream
from gradfuse.compiler.tracing.define import asarray, cast, is_traced, result_type
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import Trace, current


def checkpoint(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose inner values the backward pass computes again rather than keeps. Usable as a decorator."""
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Write gf.checkpoint(fn)(x).")

    @functools.wraps(fn, updated=())
    def marked(*args: Any, **kwargs: object) -> Any:
        if context.ACTIVE.get() is None:
            return fn(*args, **kwargs)
        with current().checkpointed():
            return program.call_routed(fn, args, kwargs)

    return marked


def _numbers(value: object) -> tuple[list[Any], trees.Tree]:
    """Like `flatten`, but Python ints and bools are values too, as a counter in a carry must be."""
    return trees.flatten(value, numbers=True, opens=trees.TRACED)


def _step(f: Callable[..., Any], carry: Any, x: Any, tree: trees.Tree) -> tuple[list[Any], list[Any], trees.Tree]:
    result = f(carry, x) if context.ACTIVE.get() is None else program.call_routed(f, (carry, x), {})
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise BadTypeError("a scan's step must return a pair", "Return (carry, y); y may be None.", program.place_of(f))
    leaves, found = _numbers(result[0])
    if found != tree:
        raise BadTypeError(
            "a scan's step changes how its carry is nested", "Return it as it came.", program.place_of(f)
        )
    ys, y_tree = _numbers(result[1])
    return list(map(hooks.latest, leaves)), list(map(hooks.latest, ys)), y_tree


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Loop `carry, y = f(carry, x)` over the rows of `xs`, and return the last carry and the stacked `y`, as in JAX.

    The step is traced once, so compile time does not depend on the length. `unroll` is a hint, and is not used.
    """
    if not callable(f):
        raise BadTypeError(f"a function is needed, not a {type(f).__name__}", "Write gf.scan(f, init, xs).")
    if not isinstance(length, int | np.integer | sizes.Size | None):
        raise BadTypeError(f"a scan cannot have length {length}", "Give an int, or the size of an axis.")
    rows, x_tree = _numbers(xs)
    rows = [hooks.use(array) for array in rows]
    if not all(np.ndim(array) for array in rows):
        raise ShapeError("a scan's xs must be arrays with an axis to loop over", "Pass np.asarray(xs), not a list.")
    lengths = [np.shape(array)[0] for array in rows] + ([] if length is None else [length])
    if not lengths or not all(sizes.agree(lengths[0], other) for other in lengths):
        raise ShapeError(f"a scan needs one length, and was given {lengths or 'none'}", "Check xs and length.")
    if not isinstance(lengths[0], sizes.Size) and lengths[0] < 0:
        raise ShapeError(f"a scan cannot have length {lengths[0]}", "Check length.")
    order = slice(None, None, -1 if reverse else 1)
    trace, rows = current(), [array[order] for array in rows]
    run = _python_loop if trace.eager else functools.partial(_traced_loop, trace)
    carry, ys = run(f, init, rows, x_tree, lengths[0] if isinstance(lengths[0], sizes.Size) else int(lengths[0]))
    return carry, trees.map_leaves(lambda y: y[order], ys)


def _private(leaf: Any) -> Any:
    """A step gets its own carry and row, so that writing to them changes nothing else."""
    return leaf.copy() if getattr(leaf, "ndim", 0) else leaf


def _python_loop(f: Any, init: Any, rows: list[Any], x_tree: trees.Tree, length: Any) -> tuple[Any, Any]:
    leaves, tree = _numbers(init)
    steps = []
    for i in range(max(length, 1)):  # with no steps, one on zeros shows the form of y
        x = (array[i] if length else np.zeros(array.shape[1:], array.dtype)[()] for array in rows)
        after, ys, y_tree = _step(f, tree.build(map(_private, leaves)), x_tree.build(map(_private, x)), tree)
        leaves = after if length else list(map(_private, leaves))
        steps.append(ys)
    stacked = ((asarray if is_traced(column) else np.array)(column)[:length] for column in zip(*steps))
    return tree.build(iter(leaves)), y_tree.build(stacked)


def _traced_loop(trace: Trace, f: Any, init: Any, rows: list[Any], x_tree: trees.Tree, length: Any) -> tuple[Any, Any]:
    leaves, tree = _numbers(init)
    firsts = [trace.lift(hooks.use(leaf)) for leaf in leaves]
    streams: list[Stream] = []  # the states of the generators that a step draws from are the last carries
    for _ in itertools.count():  # a Python number takes the dtype that the step gives it
        recording, outer = Recording(), [stream.state for stream in streams]
        carries = [trace.input(first.node.type) for first in firsts]
        items = [trace.input(Type(np.shape(array)[1:], asarray(array).dtype)) for array in rows]
        try:
            with trace.in_step():
                given = (trace.wrap(node, first.weak) for node, first in zip(carries, firsts))
                carry = tree.build(given)
                for stream in streams:
                    stream.state = next(given)
                after, ys, y_tree = _step(f, carry, x_tree.build(map(trace.wrap, items)), tree)
            nexts = list(map(trace.lift, after)) + [stream.state for stream in streams]
        except NotCarriedError as cue:
            if cue.stream in streams:  # it is under a gf.vmap in the step
                raise
            recording.abandon()
            streams.append(cue.stream)
            firsts.append(trace.wrap(cue.stream.state.node))
            continue
        finally:
            for stream, state in zip(streams, outer):
                stream.state = state
        changed = False
        for i, (first, new) in enumerate(zip(firsts, nexts)):
            dtype = result_type(first, new)
            if first.shape != new.shape or (dtype != first.dtype and not first.weak):
                raise BadTypeError(
                    f"a scan's carry starts as {first.node.type}, and a step makes it {new.node.type}",
                    "Give init the shape and dtype that the step returns.",
                    program.place_of(f),
                )
            weak = kinds.every([first.weak, new.weak])
            if dtype != first.dtype or not kinds.alike(weak, first.weak):
                firsts[i], changed = trace.wrap(cast(first, dtype).node, weak), True
        if not changed:
            break
        recording.abandon()

    outputs = [cast(new, carry.dtype).node for new, carry in zip(nexts, carries)] + [asarray(y).node for y in ys]
    body, captures = recording.close([*carries, *items], outputs, hoist=True)
    if body.own_sizes & sizes.names_in(tuple(output.shape for output in outputs)):
        raise GradfuseError("a scan's step returns an array whose size depends on values", "Use np.where, or sum it.")
    inputs = (*(first.node for first in firsts), *(asarray(array).node for array in rows), *captures)
    params = {"body": body, "carries": len(carries), "sequences": len(items), "length": length, "reverse": False}
    results = trace.results(trace.add(SCAN, inputs, params))
    for stream, state in zip(streams, results[len(leaves) :]):
        stream.move_on(state)
    return tree.build(iter(results)), y_tree.build(iter(results[len(carries) :]))
