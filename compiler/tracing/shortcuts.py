"""Decisions that hide a derivative, although the function may be smooth through them.

A *shortcut* is taken at an exact value, as by `if lam == 0`. A *search* closes in on its result by comparisons, as
bisection does. Their form is that of any other branch, so they are told by running the decisions again on arguments
that are nudged: a kink goes the other way on one side at most, and a converged iteration on neither.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Op, Type, interpret
from gradfuse.compiler.ops.activity import active_nodes, activity_of
from gradfuse.compiler.ops.basic import CONSTANT, GUARD
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.ops.control.deferred import DEFERRED
from gradfuse.compiler.ops.control.raising import RAISE
from gradfuse.compiler.ops.elementwise import WHERE
from gradfuse.compiler.ops.indexing import SLICE
from gradfuse.compiler.origin import USER, Origin
from gradfuse.compiler.tracing.ledger import Ledger

_FURTHER = 37  # times the nudge, to tell a slope from rounding noise
_WIDE = 3e-5  # a nudge that gets past a tolerance, as in np.isclose
_MOST_DECISIONS = 20_000  # that are looked at, from the start of a call
_MOST_STEPS = 1500  # of loops' bodies and arms, so that compile time does not grow with a loop's length
_COLUMNS = 8  # elements of an array that are watched for a search
# A search is this many groups of three decisions, each group so much closer than the last, and ending this close.
_GROUPS, _CLOSER, _CLOSE = 4, 2.5, 1e-2
_SHOWN: dict[str | tuple[str, type[Warning], int], int] = {}  # so that a line warns once, however many paths it has

_SHORTCUT = (
    "takes a shortcut at an exact value of what is differentiated, so the derivative there may be wrong",
    "Use a formula that holds through that value, start beside it, or put the test on gf.stop_gradient(...).",
)
_SEARCH = (
    "finds a result by comparisons, which pass no derivative on to it",
    "End the search with one Newton step, or give its derivative with gf.custom_vjp.",
)


def decider(node: Node) -> str:
    """Whose `if` has the node's first input as its test: the user's, a library's by name, or nobody's."""
    return str(node.params.get("by", "")) if node.op is GUARD else USER * (node.op is COND)


class _Site(NamedTuple):
    origin: Origin
    by: str
    selects: bool  # it is an `np.where`, which may be part of a search, but is a mask and not a shortcut
    alone: tuple[bool, ...] = (False, False)  # by arm: its test reads a parameter with no other way to the result


class _Decision(NamedTuple):
    """One that was made. For each comparison in its test: the outcome, and the difference of the two sides."""

    site: _Site
    test: Array
    outcomes: Sequence[Array]
    margins: Sequence[Array]

    @property
    def alone(self) -> bool:
        return self.site.alone[not np.all(self.test)]


class _Enough(Exception):
    pass


class _Log:
    def __init__(self) -> None:
        self.decisions: list[_Decision] = []
        self.steps = 0


class _Tick(Op):
    def infer(self, **params: object) -> Type:
        return _ZERO.type

    def evaluate(self, log: _Log) -> None:
        log.steps += 1
        if log.steps > _MOST_STEPS:
            raise _Enough


class _Probe(Op):
    """Logs a decision, from its test and then each comparison with its two sides."""

    def infer(self, *inputs: Type, **params: object) -> Type:
        return inputs[0]

    def evaluate(self, test: Array, *compared: Array, sites: list[_Site], log: _Log) -> Array:
        margins = [a - b for a, b in zip(compared[1::3], compared[2::3])]
        if sites[0].selects:
            test, compared, margins = True, (_columns(compared[0]),), [_columns(margins[0])]
        log.decisions.append(_Decision(sites[0], test, compared[::3], margins))
        if len(log.decisions) >= _MOST_DECISIONS:
            raise _Enough
        return test


_PROBE, _TICK, _ZERO = _Probe("probe"), _Tick("tick"), CONSTANT.of(0)


def _columns(x: Array) -> Array:
    return np.asarray(x).flat[:_COLUMNS]


def _is_compared(node: Node) -> bool:
    return node.type.inexact and node.op is not DEFERRED  # a solver's verdict is no comparison


def _booleans(test: Node, ends: Container[Node]) -> list[Node]:
    """The test, and the truth values that it is made of."""
    found, seen = [test], {test}
    for node in found:
        more = [x for x in dict.fromkeys(node.inputs) if x.dtype.kind == "b" and x not in seen and node not in ends]
        found += more
        seen.update(more)
    return found


def _used(graph: Graph, side: int) -> set[Node]:
    """What a derivative of the outputs reaches, if each conditional takes the arm on this side."""
    used = set(graph.outputs)
    for node in filter(used.__contains__, reversed(graph.nodes)):
        if node.op is COND:
            arm = node.bodies[side]
            inside = _used(arm, side)
            used.update(x for inner, x in zip(arm.inputs, node.inputs[1:]) if inner in inside)
        else:
            used.update(x for i, x in enumerate(node.inputs) if node.op.differentiable(node, i))
    return used


def _readers(graph: Graph, value: Node, side: int) -> Iterator[Node]:
    """The nodes, in arms too, through which a value reaches the outputs."""
    yield from {value}.intersection(graph.outputs)
    for node in (node for node in _used(graph, side) if value in node.inputs):
        if node.op is not COND:
            yield node
        else:
            arm = node.bodies[side]
            yield from _readers(arm, arm.inputs[node.inputs.index(value) - 1], side)


def _unused(graph: Graph, sources: Sequence[Node], side: int) -> set[Node]:
    """What follows from the parameters, or their slices, that no derivative of the outputs reaches."""
    used = _used(graph, side)
    found = set(sources) - used
    for source in used.intersection(sources):
        readers = list(_readers(graph, source, side))
        if all(x.op is SLICE and not x.ndim for x in readers):
            read = {x.params["index"] for x in readers}
            elements = (x for x in graph.nodes if x.op is SLICE and not x.ndim and x.inputs[0] is source)
            found.update(x for x in elements if x.params["index"] not in read)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _site(node: Node, active: set[Node], unused: Sequence[Container[Node]]) -> _Site | None:
    if by := decider(node):
        return (
            None
            if node.origin.text.startswith("assert ")
            else _Site(node.origin, by, False, tuple(node in x for x in unused))
        )
    picks_constants = node.op is WHERE and node.type.inexact and node not in active
    return _Site(node.origin, USER, True) if picks_constants and not active.isdisjoint(node.inputs[0].inputs) else None


def _probed(
    graph: Graph, active: set[Node], unused: Sequence[Container[Node]], log: _Log, repeated: bool
) -> tuple[Graph, dict[Node, _Site]]:
    """The graph with probes and without guards, and those of its inputs that are part of a test.

    Its outputs are followed by the probes and the nodes that hold some.
    """
    sites = {node: site for node in graph.nodes if (site := _site(node, active, unused))}
    counts, given = Counter(sites.values()), dict[Node, _Site]()
    nodes: list[Node] = [_TICK.node(log=log)] * repeated
    wanted: list[Node] = []
    new = {x: x for x in graph.inputs}
    inputs, probed = set(new), set[Node]()

    def probe(test: Node, site: _Site) -> None:
        compared = []
        for x in _booleans(test, inputs):
            if x in inputs:
                given[x] = site
            elif x.dtype.kind == "b" and not active.isdisjoint(sides := [y for y in x.inputs if _is_compared(y)]):
                if len(sides) != 2 or (x.op.axes(x) is None and sides[0].shape != sides[1].shape):
                    sides[1:] = [_ZERO]
                compared += [new.get(y, y) for y in (x, *sides)]
        if compared and test not in probed:
            probed.add(test)
            wanted.append(_PROBE.node(new[test], *compared, sites=[site], log=log))
            nodes.append(wanted[-1])

    for node in graph.nodes:
        if node in new:
            continue
        if (site := sites.get(node)) and (repeated or not site.selects or counts[site] >= 3 * _GROUPS):
            probe(node.inputs[0], site)
        new[node] = node.on(tuple([new[x] for x in node.inputs]))
        if node.op.bodies and (activity := activity_of(node, active)):
            bodies = {body: _probed(body, activity.inside, ((), ()), log, repeated=True) for body in node.bodies}
            for body, (_, tests) in bodies.items():
                for inner, outer in zip(body.inputs[::-1], node.inputs[::-1]):  # the captures come last in both
                    if inner in tests and inner.type == outer.type:
                        probe(outer, tests[inner])
            inside = {body: Graph(g.inputs, g.nodes, g.outputs[: len(body.outputs)]) for body, (g, _) in bodies.items()}
            new[node] = new[node].with_bodies(inside.__getitem__)
            wanted += [new[node]] * any(len(g.outputs) > len(body.outputs) for body, (g, _) in bodies.items())
        if node.op is not GUARD and node.op is not RAISE:
            nodes.append(new[node])
    return Graph(graph.inputs, [_ZERO, *nodes], (*(new[x] for x in graph.outputs), *wanted)), given


def _nudge(x: Array) -> float:
    return float(np.finfo(np.result_type(x)).eps ** 0.55)


def _nudged(x: Array, steps: float, rng: np.random.Generator) -> Array:
    """Every element moves the same way, by a different share of its size."""
    shares = steps * _nudge(x) * rng.uniform(0.5, 1.5, np.shape(x))
    return np.asarray(x + shares * np.where(x == 0, 1, abs(x)), np.result_type(x))[()]


def _in_common(*runs: list[_Decision]) -> list[tuple[_Decision, ...]]:
    """Each decision in all the runs, until a loop or a branch in the graph has gone another way in one."""

    def alike(each: tuple[_Decision, ...]) -> bool:
        return len({(made.site, *map(np.shape, made.margins)) for made in each}) == 1

    return list(itertools.takewhile(alike, zip(*runs)))


def _is_shortcut(at: _Decision, above: _Decision, below: _Decision, further: _Decision) -> bool:
    if at.site.selects or np.array_equal(at.test, above.test) or np.array_equal(at.test, below.test):
        return False
    for i, (outcome, margin) in enumerate(zip(at.outcomes, at.margins)):
        slope = abs(further.margins[i] - margin) > _FURTHER / 2 * abs(above.margins[i] - margin)
        if np.any(slope & (outcome != above.outcomes[i]) & (outcome != below.outcomes[i])):
            return True
    return False


def _closing_in(rows: Array, limit: float = np.inf) -> Array:
    """For each row that a search could start at, and each column, whether the sizes from there on fall as in one."""
    windows = sliding_window_view(abs(rows), 3 * _GROUPS, axis=0)
    groups = windows.reshape(*windows.shape[:2], _GROUPS, 3).max(-1)
    return (groups[..., :-1] > _CLOSER * groups[..., 1:]).all(-1) & (groups[..., -1] < limit)


def _by_site(decisions: Sequence[_Decision]) -> dict[tuple[_Site, int, int], list[int]]:
    """The numbers of the decisions at each site, for each comparison in its test that has had both outcomes."""
    found = defaultdict(list)
    for number, decision in enumerate(decisions):
        for i, margin in enumerate(decision.margins):
            found[decision.site, i, np.size(margin)].append(number)

    def varies(numbers: list[int], i: int) -> bool:
        return len({_columns(decisions[k].outcomes[i]).tobytes() for k in numbers}) > 1

    return {key: numbers for key, numbers in found.items() if len(numbers) >= 3 * _GROUPS and varies(numbers, key[1])}


def _margins(decisions: Sequence[_Decision], numbers: Sequence[int], i: int) -> Array:
    return np.array([_columns(decisions[k].margins[i]) for k in numbers])


def _findings(trace: Ledger, graph: Graph, moving: set[Node], log: _Log) -> Iterator[tuple[_Site, tuple[str, str]]]:
    values = list(map(trace.example, graph.inputs))

    def run(steps: float) -> list[_Decision]:
        rng, log.decisions, log.steps = np.random.default_rng(0), [], 0
        given = [_nudged(x, steps, rng) if steps and node in moving else x for node, x in zip(graph.inputs, values)]
        with contextlib.suppress(
            _Enough, ValueError, IndexError, RuntimeError
        ):  # a nudged run may leave a function's domain
            interpret.run(graph, given, trace.sizes)
        return log.decisions

    nudge = max(_nudge(x) for node, x in zip(graph.inputs, values) if node in moving)
    at = run(0)
    searches = {key: ks for key, ks in _by_site(at).items() if _closing_in(_margins(at, ks, key[1])).any()}
    close = (np.any(abs(margin) < nudge**0.5) for made in at if not made.site.selects for margin in made.margins)
    if not searches and not any(close):
        return
    above, below, further = run(1), run(-1), run(_FURTHER)
    alike = _in_common(at, above, below, further)
    yield from ((runs[0].site, _SHORTCUT) for runs in alike if _is_shortcut(*runs))
    for (site, i, _), numbers in searches.items():
        if len(numbers := [k for k in numbers if k < len(alike)]) >= 3 * _GROUPS:
            margins = _margins(at, numbers, i)
            # How far the arguments would have to move to turn each decision. That stays put if an iteration converges.
            distances = margins * nudge / (_margins(above, numbers, i) - margins)
            if np.any(_closing_in(margins) & _closing_in(distances, _CLOSE)):
                yield site, _SEARCH
    if nudge < _WIDE and any(made.alone for made in at):
        alike = _in_common(at, *(run(steps * _WIDE / nudge) for steps in (1, -1, _FURTHER)))
        yield from ((runs[0].site, _SHORTCUT) for runs in alike if runs[0].alone and _is_shortcut(*runs))


def flag(trace: Ledger, graph: Graph, sources: Sequence[Node]) -> None:
    """Warn of the first decision that hides a derivative in `sources`, or refuse it if it is in a library's code.

    The graph's inputs are nodes of `trace`, which has their examples.
    """
    if "shortcut" in trace.memo or not any(node.op is WHERE or decider(node) for node in graph.walk()):
        return
    log, unused = _Log(), [_unused(graph, sources, side) for side in range(2)]
    probed = _probed(graph, active_nodes(graph.nodes, sources), unused, log, repeated=False)[0]
    if not (probes := probed.outputs[len(graph.outputs) :]):
        return
    needed = set(Graph.since(0, [*probes, *filter(Node.found_sizes, probed.nodes)], set(graph.inputs))[0])
    inputs = tuple(x for x in graph.inputs if x in needed)
    if not all(map(trace.has_example, inputs)) or set(sources).isdisjoint(inputs):
        return
    probed = Graph(inputs, [node for node in probed.nodes if node in needed], ())
    if probed.free_sizes.difference(trace.sizes):  # a spec's, which has no example
        return
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        found = next(_findings(trace, probed, set(sources), log), None)
    if found is not None:
        (place, by, *_), (cause, remedy) = found
        if by != USER:
            raise GradfuseError(f"{by} {cause}", "Start beside this point, or wrap the call in gf.custom_vjp.", place)
        trace.memo["shortcut"] = place
        message = f"{place.label}: this line {cause}. {remedy}"
        warnings.warn_explicit(message, RuntimeWarning, place.file, place.line, registry=_SHOWN)
