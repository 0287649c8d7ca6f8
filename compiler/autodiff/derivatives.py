"""Gradients, and the products of a Jacobian with a vector, inside the current trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff.calls import Call, matched
from gradfuse.compiler.autodiff.closures import derived
from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops.devices import AVERAGE, AVERAGING
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.define import full
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.trees import describe


def _pair(
    call: Call, compute: Callable[[], tuple[list[Node], list[Node]]], reverse: bool = True
) -> tuple[Any, list[Node]]:
    """The call's result and its derivatives, from `pull` or `push`."""
    with call.deriving():
        nodes = derived(lambda: [node for part in compute() for node in part], reverse)
    return call.as_result(nodes[: len(call.outputs)]), nodes[len(call.outputs) :]


def value_and_grad(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> tuple[Any, Any]:
    call = Call(fn, args, kwargs, argnums, has_aux)
    if call.value.kind != "leaf" or call.values[0].ndim or call.values[0].dtype.kind != "f":
        raise BadTypeError(
            f"{call.name} returns {describe(call.value, (node.type for node in call.values))}, "
            "and a gradient needs one real scalar",
            "Return a sum, use has_aux=True for further results, or use gf.jacobian or gf.vjp.",
            call.place,
        )
    result, gradients = _pair(call, lambda: call.pull({0: full((), 1, call.values[0].dtype).node}, sparse=False))
    if AVERAGING.get() and not current().derivatives:
        gradients = [current().add(AVERAGE, (gradient,), {}) for gradient in gradients]
    return result, call.as_gradient(gradients)


def jvp(
    fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool, names: Sequence[str] = ()
) -> tuple[Any, ...]:
    """`names` are what errors call the tangents."""
    call = Call(fn, primals, {}, tuple(range(len(primals))), has_aux, orders=2)  # one more, to transpose a rule
    like, seeds = iter(call.sources), []
    for i, (tree, _) in enumerate(call.arguments):
        seeds += matched(tree, like, tangents[i], names[i] if names else f"tangents[{i}]", strict=True)
    result, slopes = _pair(call, lambda: call.push(seeds, range(len(call.values))), reverse=False)
    tangent = call.value.build(map(current().wrap, slopes), statics=False)
    return (result[0], tangent, result[1]) if has_aux else (result, tangent)


def vjp(fn: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    call, trace = Call(fn, primals, {}, tuple(range(len(primals))), has_aux), current()

    def pullback(cotangent: object) -> Any:
        trace.checked()
        seeds = matched(call.value, iter(call.values), cotangent, "cotangent")
        given = {i: seed for i, seed in enumerate(seeds) if seed.type.inexact}
        return call.as_gradient(_pair(call, lambda: call.pull(given))[1])

    result = call.as_result(call.run())
    return (result[0], pullback, result[1]) if has_aux else (result, pullback)


def as_floats(argument: Any) -> Any:
    """An integer array as floats: SciPy's solvers hand on the starting point as the user wrote it."""
    if trees.is_leaf(argument) and np.ndim(argument) and argument.dtype.kind in "iu":
        return argument.astype(float)
    return argument


def hvp(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) < 2:
        raise BadTypeError("a Hessian-vector product needs a point and a vector", "Call it as hvp(x, v, *rest).")
    x, v, *rest = args

    def gradient(x: object) -> Any:
        return value_and_grad(fn, [x, *rest], kwargs, 0, False)[1]

    gradient.__wrapped__ = fn  # type: ignore[attr-defined]
    return jvp(gradient, [as_floats(x)], [v], False, ["v"])[1]
