"""Tracing a function that the user hands to a solver: once, for all the calls that the solver will make."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Node, Type, interpret, sizes
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.deferred import DEFERRED
from gradfuse.compiler.solvers.functions import Function, without_values
from gradfuse.compiler.solvers.plans import Unknown
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.captured.kept import MISSING
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow import regions
from gradfuse.compiler.tracing.flow.journal import Memory, Writes
from gradfuse.compiler.tracing.flow.staging import Restart, Site, Unstageable
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Closure
from gradfuse.compiler.tracing.trace import current

_MORE_ORDERS = 2  # a minimum's derivative takes its objective's Hessian


@contextlib.contextmanager
def _as_a_step() -> Iterator[None]:
    """The arguments have no values, so every branch must go into the graph."""
    trace, staging = current(), current().staging
    outer = trace.catching, trace.orders, staging.enabled, staging.loops
    trace.catching, staging.enabled = 0, True
    trace.orders, staging.loops = trace.orders + _MORE_ORDERS, staging.loops + 1
    try:
        yield
    finally:
        trace.catching, trace.orders, staging.enabled, staging.loops = outer


def _once(call: Callable[..., Array], given: object, arguments: Mapping[str, Type]) -> tuple[Closure, Writes]:
    trace = current()

    def results(own: list[Node]) -> list[Node]:
        assert trace.journal is not None
        trace.journal.runs = True
        trace.journal.root(given)
        result = call(*(trace.wrap(node) for node in own))
        return [asarray(hooks.use(x)).node for x in (result if isinstance(result, tuple) else [result])]

    def attempt() -> tuple[Closure, Writes]:
        with regions.tentatively() as recording:
            own = [trace.input(type, name=name) for name, type in arguments.items()]
            trial = regions.on_trial(lambda: results(own), [])
            if trial.error is not None:
                raise trial.error
            assert isinstance(trial.value, list)
            return recording.close(own, trial.value, hoist=not _any(trial.writes)), trial.writes

    # Each is a site of its own, since one solver may well be inside the call-back of another.
    return regions.staged(
        Site(attempt.__code__.replace(co_firstlineno=len(trace.staging.open)), origin.caller()), attempt
    )


def _any(writes: Writes) -> bool:
    return bool(writes.slots or writes.cells or writes.appended)


def _known(node: Node) -> Node:
    """What an earlier solver's call-back found in a place that it then wrote to."""
    while node.op is PART and node.inputs[0].op is DEFERRED and isinstance(node.inputs[0].params["plan"], Unknown):
        node = node.inputs[0].inputs[0]
    return node


def _depends_on_writes(closure: Closure, writes: Writes, again: Callable[[], Closure]) -> bool:
    """Whether a second call gives another result. Only values can tell that from a buffer that is filled anew."""
    trace, before = current(), {slot: slot.get() for slot in writes.slots}
    with regions.with_cells(writes):
        try:
            for slot, new in writes.slots.items():
                slot.put(new)
            second = again()
        finally:
            for slot, old in before.items():
                slot.put(old)
    rng, drawn = np.random.default_rng(0), dict[object, Array]()

    def value(key: object, node: Node) -> Array:
        if key is node and trace.is_constant(node):
            return trace.example(node)
        shape = tuple(3 if isinstance(size, sizes.Size) else size for size in node.shape)
        return drawn.setdefault(key, rng.uniform(0.1, 0.9, shape).astype(node.dtype)[()])

    def run(graph_and_captures: Closure) -> list[Array]:
        graph, captures = graph_and_captures
        own = [value(i, node) for i, node in enumerate(graph.inputs[: len(graph.inputs) - len(captures)])]
        return interpret.run(graph, [*own, *(value(_known(x), _known(x)) for x in captures)], trace.sizes)

    if closure.graph.form == second.graph.form and closure.captures == second.captures:
        return False
    with contextlib.suppress(ValueError, IndexError, RuntimeError, KeyError):  # random values may not do
        return not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(run(closure), run(second)))
    return False


def _leave(writes: Writes, place: origin.Origin) -> None:
    """What the last call wrote depends on how the solver goes about its work."""
    trace, cause = current(), "this value was written by a function that a solver calls, and is used after the solve"

    def unknown(before: Node) -> Node:
        return Unknown(before, cause, place).added([before])[0]

    def unknown_like(value: object) -> Array:
        array = asarray(hooks.use(value))
        return trace.wrap(unknown(array.node), array.weak or isinstance(value, int | float))

    def blank(value: object) -> Array:
        array = asarray(value)
        return unknown_like(np.zeros(array.shape if sizes.is_static(array.shape) else (), array.dtype)[()])

    for cell in writes.cells:
        regions.store_cell(cell, Memory(unknown(cell.node), cell.conflict))
    for slot, new in writes.slots.items():
        old = slot.get()
        if isinstance(old, int) or trees.is_leaf(old):
            regions.store(slot, unknown_like(old))
        elif new is not MISSING:
            regions.store(slot, trees.map_leaves(blank, new))
    for items, new in writes.appended.values():
        hooks.latest(items).append(trees.map_leaves(blank, new[0]))


def recorded(
    solver: str, call: Callable[..., Array], given: object, **arguments: Type
) -> tuple[Function, Callable[[], None]]:
    """`call` runs the user's function, and gives an array or a tuple of them. `given` leads to all that it can reach.

    Also returns what is to be called once the solver has been traced, for the function's writes to outside state.
    """
    trace, place = current(), origin.caller()
    try:
        with without_values(), _as_a_step():
            closure, writes = _once(call, given, arguments)
            if _any(writes) and _depends_on_writes(closure, writes, lambda: _once(call, given, arguments)[0]):
                raise Unstageable("its result depends on what its earlier calls have written")
    except (Unstageable, Restart) as failure:
        if isinstance(failure, Restart) and failure.site not in trace.staging.refused and trace.staging.restarts:
            raise
        remedy = "It is traced once for all its calls, so it cannot hand its arguments to plain Python."
        raise GradfuseError(f"the function that {solver} calls cannot be traced: {failure.reason}", remedy) from None
    function = Function.closed(closure.graph, list(map(_known, closure.captures)))
    return function, lambda: None if trace.eager else _leave(writes, place)
