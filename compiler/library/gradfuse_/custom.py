"""Derivatives that the user controls: `gf.stop_gradient` and `gf.custom_vjp`."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, Graph, Node, Params, context, now, sizes
from gradfuse.compiler.library.foreign import call_back
from gradfuse.compiler.ops.basic import GUARD, IDENTITY, STOP_GRADIENT, fill_value
from gradfuse.compiler.ops.control.custom import CUSTOM, RECORDED_CUSTOM, Uncovered
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.elementwise import DIVIDE
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.define import asarray, cast, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Closure, Recording
from gradfuse.compiler.tracing.trace import Trace, current
from gradfuse.compiler.tracing.tracer import Tracer

_IN_RULE: ContextVar[tuple[Any, ...]] = ContextVar("gradfuse_rules", default=())


def stop_gradient(x: Any) -> Any:
    """`x`, which may be nested, as a value that no gradient flows through."""

    def stopped(leaf: object) -> Any:
        if not is_traced(leaf):
            return leaf
        array = current().lift(leaf)
        return current().wrap(STOP_GRADIENT(array).node, array.weak)

    return trees.map_leaves(stopped, x, trees.TRACED)


def _private(leaf: Any) -> Any:
    return leaf if not isinstance(leaf, Tracer) else leaf.copy() if leaf.ndim else copy.copy(leaf)


def _nodes(value: object) -> tuple[list[Node], trees.Tree]:
    leaves, tree = trees.flatten(value)
    return [current().lift(hooks.latest(leaf)).node for leaf in leaves], tree


def _loops(recording: Recording, results: Iterable[Node]) -> list[Node]:
    """The pinned loops that can be part of a rule: they lead to its results, and hold no decision of Python's."""
    needed = set(Graph.since(recording.start, results)[0])
    loops = [node for node in recording.pinned if node.op is SCAN and node in needed]
    loops = [loop for loop in loops if not loop.found_sizes() & sizes.names_in(loop.type)]  # as after an append
    return [loop for loop in loops if not any(x.op is GUARD and "by" in x.params for x in loop.bodies[0].walk())]


def _inline_or_call_back(
    function: Callable[..., Array], args: Sequence[Any], named: Any = None, unknown: Sequence[Node] = ()
) -> Any:
    """Trace a function if it can be traced without a decision on the `unknown` values; else have it called back."""
    trace = current()
    attempt = Recording()
    try:
        with trace.routing():
            copies = trees.map_leaves(_private, args)
            result = trees.map_leaves(hooks.latest, program.call_routed(function, copies, {}))
        results = (leaf.node for leaf in trees.flatten(result)[0] if isinstance(leaf, Tracer))
        loops = _loops(attempt, results) if unknown else []
        decided = Graph.reaching((), set(attempt.pinned).difference(loops)).nodes if unknown else ()
        if set(unknown).isdisjoint(decided):
            return result
    except Exception:  # if the function is at fault and not the tracing, calling it will say so
        pass
    attempt.abandon()
    return call_back(named or function, args)


class custom_vjp:  # noqa: N801  (it is used as a decorator, and JAX has the same name)
    """Give a function its own derivative, with `defvjp`, as in JAX.

    Whatever can be traced is inlined. What cannot, such as a call into a C library, is called back at run time.
    """

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._nondiff = fun, tuple(nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`, and `bwd(*nondiff, residuals, cotangent)` the cotangents."""
        self._rules = fwd, bwd

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.__qualname__)  # type: ignore[attr-defined]

    def __call__(self, /, *args: Any, **kwargs: object) -> Any:
        if not is_traced(trees.flatten((args, kwargs))[0]):
            return (
                self._fun(*args, **kwargs)
                if context.ACTIVE.get() is None
                else program.call_routed(self._fun, args, kwargs)
            )
        if self._rules is None:
            raise GradfuseError(f"{program.name_of(self._fun)} has no derivative yet", "Call its defvjp(fwd, bwd).")
        if kwargs or getattr(self._fun, "__defaults__", None):
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise BadTypeError("a custom_vjp function cannot have keyword-only arguments", "Make them positional.")
            args = bound.args
        return self._traced(current(), args)

    def _traced(self, trace: Trace, args: tuple[Any, ...]) -> Any:
        if (
            _IN_RULE.get().count(self) >= trace.orders
        ):  # its rules call it, and each order of derivative needs one level
            return _inline_or_call_back(self._fun, args, named=self)
        sources, _ = _nodes([arg for i, arg in enumerate(args) if i not in self._nondiff])
        start = now()

        def marked(leaf: object) -> Any:
            array = trace.lift(leaf)
            return program.labelled_like(trace.wrap(IDENTITY(array).node, array.weak), leaf)

        given = [arg if i in self._nondiff else trees.map_leaves(marked, arg) for i, arg in enumerate(args)]
        entries = set(_nodes([arg for i, arg in enumerate(given) if i not in self._nondiff])[0])
        result, residuals = self._forward(given)
        outputs, tree = _nodes(result)
        captured = [node for node in Graph.since(start, outputs, entries)[1] if node.type.inexact]

        def backward(cotangents: Sequence[Array], unknown: Sequence[Node] = ()) -> list[Array]:
            return self._backward(given, residuals, tree.build(iter(cotangents), statics=False), unknown)

        inputs, owner = (*outputs, *sources, *captured), program.name_of(self._fun)
        params: Params = {"results": len(outputs), "arguments": len(sources) + len(captured)}
        if trace.eager:  # `bwd` waits for the cotangents' values, on which it may then decide
            params["rule"] = lambda cotangents, _: [*backward(cotangents), *[Uncovered(owner)] * len(captured)]
            arrays = trace.results(trace.add(CUSTOM, inputs, params))
        else:
            rule, covered = _recorded(trace, outputs, backward)
            params |= {"rule": rule.graph, "given": covered, "uncovered": len(captured), "owner": owner}
            params |= {"replays": itertools.count()} if rule.graph.pinned else {}
            params["linear"] = _is_linear(rule.graph, rule.graph.inputs[: len(outputs)])
            arrays = trace.results(trace.add(RECORDED_CUSTOM, (*inputs, *rule.captures), params))
        return tree.build(map(program.labelled_like, arrays, trees.flatten(result)[0]))

    def _forward(self, args: Sequence[Any]) -> Any:
        assert self._rules is not None
        token = _IN_RULE.set((*_IN_RULE.get(), self))
        try:
            pair = _inline_or_call_back(self._rules[0], args)
        finally:
            _IN_RULE.reset(token)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise BadTypeError(
                "fwd must return a pair", "Return (result, residuals).", program.place_of(self._rules[0])
            )
        return pair

    def _backward(self, args: Sequence[Any], residuals: Any, cotangent: Any, unknown: Sequence[Node]) -> list[Array]:
        assert self._rules is not None
        bwd, trace = self._rules[1], current()
        token = _IN_RULE.set((*_IN_RULE.get(), self))
        try:
            with trace.standing_for(None):
                found = _inline_or_call_back(
                    bwd, [*(args[i] for i in self._nondiff), residuals, cotangent], unknown=unknown
                )
        finally:
            _IN_RULE.reset(token)
        wanted, place = [arg for i, arg in enumerate(args) if i not in self._nondiff], program.place_of(bwd)
        if not isinstance(found, tuple | list) or len(found) != len(wanted):
            cause = f"bwd must return a tuple of {len(wanted)}, with a cotangent or None for each argument"
            raise BadTypeError(cause, "For one argument, write `return (cotangent,)`.", place)
        return [g for arg, part in zip(wanted, found) for g in _matched(arg, part, place)]


def _matched(argument: Any, cotangent: Any, place: origin.Origin) -> list[Array]:
    """The cotangent of each of an argument's leaves."""
    leaves, tree = trees.flatten(argument)
    if cotangent is None or not leaves:
        return [None] * len(leaves)
    if tree.kind == "leaf":
        g = asarray(cotangent)
        if g.ndim != argument.ndim or not all(map(sizes.agree, g.shape, argument.shape)):
            raise ShapeError(
                f"bwd gave a cotangent of shape {g.shape} for an argument of shape {argument.shape}", "", place
            )
        return [cast(g, argument.dtype) if argument.node.type.inexact else None]
    mine, theirs = trees.entries(argument), trees.entries(cotangent)
    if mine is None or theirs is None or set(mine[1]) != set(theirs[1]):
        raise BadTypeError("bwd gave a cotangent that is nested differently from its argument", "Match them.", place)
    by_key = dict(zip(theirs[1], theirs[2]))
    return [g for key, item in zip(mine[1], mine[2]) for g in _matched(item, by_key[key], place)]


def _recorded(
    trace: Trace, outputs: list[Node], backward: Callable[..., list[Array]]
) -> tuple[Closure, tuple[int, ...]]:
    """Trace `bwd` now, while captured values are watched. Also returns which arguments it gives cotangents."""
    recording = Recording()
    slots = [trace.input(n.type, np.ones(n.shape, n.dtype)[()] if sizes.is_static(n.shape) else None) for n in outputs]
    found = {i: g.node for i, g in enumerate(backward(list(map(trace.wrap, slots)), slots)) if g is not None}
    # The others decide on what the forward pass knows, and must stop that.
    recording.leave_pinned(but=_loops(recording, found.values()))
    return recording.close(slots, list(found.values())), tuple(found)


def _is_linear(rule: Graph, cotangents: Sequence[Node]) -> bool:
    """Whether a rule is plainly linear in its cotangents."""
    linear = set(cotangents)

    def scales(node: Node) -> bool:
        return node in linear or fill_value(node) == 0

    for node in rule.nodes:
        if read := [i for i, source in enumerate(node.inputs) if source in linear]:
            product = (node.op.bilinear and len(read) == 1) or (node.op is DIVIDE and read == [0])
            combines = node.op.linear and node.type.inexact and all(scales(x) for x in node.inputs if x.type.inexact)
            if not (product or combines):
                return False
            linear.add(node)
    return all(map(scales, rule.outputs))
