"""Where a right-hand side or an integrand jumps. If that place moves, the solution's derivative jumps there too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradfuse.compiler.autodiff.batching import run_loop
from gradfuse.compiler.ir import Array, Graph, Node, sizes
from gradfuse.compiler.ops.activity import active_nodes, activity_of
from gradfuse.compiler.ops.basic import STOP_GRADIENT
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.loop import Loop
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.order import SEARCH
from gradfuse.compiler.solvers.functions import Derivative, Function, held, probe, pushed, staged, valued
from gradfuse.compiler.solvers.linear import corrected
from gradfuse.compiler.solvers.odes.marching import Rates
from gradfuse.compiler.solvers.odes.runge_kutta import shifted
from gradfuse.compiler.tracing.define import asarray, full
from gradfuse.compiler.tracing.trace import current

# From a node's result and inputs: its side, which changes at a jump, and its margin, which is constant along one.
_Rule = Callable[..., tuple[Array, Array]]


def _nearest(found: Array, table: Array, x: Array) -> tuple[Array, Array]:
    below, above = table[np.maximum(found - 1, 0)], table[np.minimum(found, table.shape[0] - 1)]
    return found, x - np.where(abs(x - below) < abs(x - above), below, above)


def _quotient(a: Array, b: Array) -> tuple[Array, Array]:
    return np.floor_divide(a, b), a / b


def _lead(x: Array, axes: Sequence[int] = (-1,)) -> tuple[Array, Array]:
    """Which is the greatest, and by how much."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    rows = moved.reshape((*moved.shape[: -len(axes)], sizes.count(moved.shape[-len(axes) :])))
    first, index = np.argmax(rows, -1, keepdims=True), np.arange(rows.shape[-1], like=x)
    return first, np.take_along_axis(rows, first, -1) - np.max(np.where(index == first, -np.inf, rows), -1)[..., None]


_JUMPS: dict[str, _Rule] = {
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal"), lambda out, a, b: (out, a - b)),
    **{name: lambda out, x: (out, x) for name in ("floor", "ceil", "trunc", "rint", "sign")},
    **dict.fromkeys(("remainder", "floor_divide"), lambda out, a, b: _quotient(a, b)),
    "fmod": lambda out, a, b: _quotient(abs(a), abs(b)),
    "heaviside": lambda out, x, _: (out, x),
    "copysign": lambda out, _, x: (x < 0, x),
    "searchsorted": _nearest,
    "arctan2": lambda out, y, x: (np.where(x < 0, y < 0, np.nan), y),
    "argmax": lambda out, x: _lead(x),
    "argmin": lambda out, x: _lead(-x),
}
_KINKS: dict[str, _Rule] = {  # which are jumps in the first derivative
    **dict.fromkeys(("absolute", "fabs"), lambda out, x: (x < 0, x)),
    **dict.fromkeys(
        ("maximum", "minimum", "fmax", "fmin", "first_least", "first_greatest"), lambda out, a, b: (a < b, a - b)
    ),
}
_KINKS["max"], _KINKS["min"] = lambda out, x, axes: _lead(x, axes), lambda out, x, axes: _lead(-x, axes)


@staged
def _if_taken(taken: Array, function: Function, inputs: Sequence[Array]) -> Array:
    return function(*inputs) if taken else full(function.graph.outputs[0].shape, np.nan)


class _Finder:
    def __init__(self, order: int) -> None:
        self._order, self._rules = order, _JUMPS | (_KINKS if order > 1 else {})

    def _is_switch(self, node: Node, active: set[Node]) -> bool:
        if node.op.name == "cast":
            return node.dtype.kind in "iu" and node.inputs[0] in active
        real = all(x.dtype.kind == "f" for x in node.inputs)
        return node.op.name in self._rules and real and not active.isdisjoint(self._read(node))

    def _read(self, node: Node) -> Sequence[Node]:
        """An interpolant hides its position from the search for its piece, since it has only kinks."""
        kinks = self._order > 1 and node.op is SEARCH
        return [x.inputs[0] if kinks and x.op is STOP_GRADIENT else x for x in node.inputs]

    def has_any(self, graph: Graph, active: set[Node]) -> bool:
        return any(self._is_switch(node, active) or self._inside(node, active) for node in graph.nodes)

    def _inside(self, node: Node, active: set[Node]) -> set[Node]:
        """The active nodes of its bodies, if those have switches and run a fixed number of times."""
        counted = node.op is SCAN and isinstance(node.params.get("length"), int)
        activity = activity_of(node, active) if node.op is COND or counted else None
        return activity.inside if activity and any(self.has_any(x, activity.inside) for x in node.bodies) else set()

    def found(self, graph: Graph, inputs: Sequence[Array], active: set[Node]) -> tuple[Array, ...]:
        """The graph's outputs, and then a row of side and margin for each switch: NaN in an arm that is not taken."""
        trace, new, rows = current(), dict(zip(graph.inputs, [x.node for x in inputs])), []
        for node in (node for node in graph.nodes if node not in new):
            new[node] = trace.again(node, [new[source] for source in node.inputs])
            given = [trace.wrap(new[source]) for source in self._read(node)]
            if self._is_switch(node, active) and not graph.own_sizes & sizes.names_in(node.type):
                axes = [node.params["axes"]] if "axes" in node.params else []
                pair = self._rules.get(node.op.name, _JUMPS["trunc"])(trace.wrap(new[node]), *given, *axes)
                rows.append(np.stack(np.broadcast_arrays(*(asarray(x, float) for x in pair)), -1).reshape(-1, 2))
            elif inside := self._inside(node, active):
                rows += (self._in_arms if node.op is COND else self._in_steps)(new[node], given, inside)
        return *(trace.wrap(new[output]) for output in graph.outputs), np.concatenate(rows or [full((0, 2), 0.0)])

    def _in_arms(self, node: Node, given: list[Array], active: set[Node]) -> list[Array]:
        def rows(arm: Graph) -> Function:
            return Function.of(lambda *own: self.found(arm, own, active)[-1], *given[1:])

        arms = zip((given[0], ~given[0]), node.bodies)
        return [_if_taken(taken, rows(arm), given[1:]) for taken, arm in arms if self.has_any(arm, active)]

    def _in_steps(self, node: Node, given: list[Array], active: set[Node]) -> list[Array]:
        old, like = Loop.of(node), (full(x.shape, 0, x.dtype) for x in node.bodies[0].inputs)
        step, loop = Function.of(lambda *own: self.found(node.bodies[0], own, active), *like), old.emptied()
        groups = [loop.carries] * len(old.carries) + [loop.sequences] * len(old.sequences)
        for i, (inside, outer) in enumerate(zip(step.graph.inputs, (*given, *step.captures))):
            (groups[i] if i < len(groups) else loop.invariants)[inside] = outer.node
        loop.body = step.graph
        return [current().wrap(run_loop(loop)[-1]).reshape(-1, 2)]


def switches_of(function: Function, derivative: Derivative, moving: Sequence[bool]) -> Function | None:
    """The rows of the switches that the captures, or the `moving` arguments, move. None if there are no such."""
    graph, finder = function.graph, _Finder(derivative.order)
    flags = *moving, *map(derivative.moves, function.captures)
    active = active_nodes(graph.nodes, [node for node, moves in zip(graph.inputs, flags) if moves])
    if not finder.has_any(graph, active):
        return None
    like = (full(x.shape, 0, x.dtype) for x in function.arguments)
    return Function.of(lambda *own: finder.found(graph, [*own, *function.captures], active)[-1], *like)


def crossings(before: Array, after: Array) -> Array:
    """Which switches have changed sides."""
    return abs(before[:, 0] - after[:, 0]) > 0


def delay_of(margin: Rates, rates: Rates, t: Array, y: Array, order: int) -> tuple[Array, Array]:
    """How much later than t a margin keeps its value: 0, but with derivatives. And how fast the margin changes."""
    speed = held(pushed(margin, [t, y], [np.ones_like(t), rates(t, y)])[1])
    slowness = np.where(speed == 0, 0, 1 / speed)

    def residual(delay: Array) -> Array:
        return margin(t + delay, shifted(rates, t, y, delay, order))

    return corrected(residual, np.zeros_like(t), lambda change: change * slowness, order), speed


def troubles(derivative: Derivative, rates: Function, t: Array, y: Array, later: Array, after: Array) -> Array:
    """What `across` gets wrong in a step of an ODE: whether its jumps move apart, and whether one turns it back."""
    every = switches_of(rates, derivative, (True, True))
    assert every is not None
    fixed, near, far = held(every), held(rates)(t, y), held(rates)(later, after)
    one, other = fixed(t, y), fixed(later, after)
    speed, beyond = (pushed(fixed, [t, y], [np.ones_like(t), slope])[1][:, 1] for slope in (near, far))
    # A margin that itself jumps only follows another switch.
    crossed = crossings(one, other) & (abs(other - one)[:, 1] <= 1e3 * (abs(speed) + abs(beyond)) * (later - t))
    delays = derivative.probed(every, 1)(t, y, probe(y, 0))[1][:, 1] / speed
    first, last = np.min(np.where(crossed, delays, np.inf)), np.max(np.where(crossed, delays, -np.inf))
    return np.stack([last - first > 1e-3 * (abs(first) + abs(last)), np.any(crossed & (speed * beyond < 0))])


def across(rates: Rates, switches: Rates, t: Array, y: Array, later: Array, after: Array, order: int) -> Array:
    """An all but empty step with a jump in it: on to the jump at the near side's rates, and back at the far's."""
    which = np.argmax(np.where(crossings(switches(t, y), switches(later, after)), 1.0, 0.0))
    delay = delay_of(lambda t, y: switches(t, y)[which, 1], rates, t, y, order)[0]
    return shifted(rates, later + delay, valued(after, shifted(rates, t, y, delay, order)), -delay, order)
