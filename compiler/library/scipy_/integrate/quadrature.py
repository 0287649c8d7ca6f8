"""Integrals of functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate, special

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.library._require import require
from gradfuse.compiler.library.scipy_._solving import Arguments, floats, scalar, solver
from gradfuse.compiler.ops.control.solver_calls import Path
from gradfuse.compiler.solvers.calls import Call
from gradfuse.compiler.solvers.functions import REAL, Function, held
from gradfuse.compiler.solvers.quadrature import Integral
from gradfuse.compiler.tracing import program, table
from gradfuse.compiler.tracing.define import asarray, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current

_WEIGHTS: dict[str, Callable[[Array, Array, Array, Array], Array]] = {  # of x, its distances from the limits, and wvar
    "cos": lambda x, a, b, w: np.cos(w * x),
    "sin": lambda x, a, b, w: np.sin(w * x),
    "alg": lambda x, a, b, w: a ** w[0] * b ** w[1],
    "alg-loga": lambda x, a, b, w: a ** w[0] * b ** w[1] * np.log(a),
    "alg-logb": lambda x, a, b, w: a ** w[0] * b ** w[1] * np.log(b),
    "alg-log": lambda x, a, b, w: a ** w[0] * b ** w[1] * np.log(a) * np.log(b),
}


def solver_quad(**arguments: Any) -> tuple[Any, ...]:
    """`quad` with its full output, then its message, and whether it has one."""
    import scipy.integrate

    result = scipy.integrate.quad(**arguments)
    return *(*result, "")[:4], len(result) > 3


def _is_infinite(limit: Array) -> bool:
    return current().is_constant(limit.node) and bool(np.isinf(current().example(limit.node)))


def _integral(arguments: Arguments, function: Function, a: Array, b: Array, is_plain: bool) -> Integral:
    points = None if arguments["points"] is None else floats(arguments["points"]).ravel()
    if points is None or not points.size or arguments["weight"] is not None:
        either = all(_is_infinite(x) or not current().is_constant(x.node) for x in (a, b))
        points = [
            held(np.where(np.isinf(a), np.where(np.isinf(b), 0, b), a))
        ] * either  # no piece has two infinite ends
    else:
        way = np.where(b < a, -1.0, 1.0)
        points = way * np.clip(way * points, way * a, way * b)
        points = points[np.argsort(way * points)]
    unbounded, edges = _is_infinite(a) or _is_infinite(b), asarray([a, *points, b])
    tolerances = arguments.number("epsabs"), arguments.number("epsrel")
    is_plain = is_plain and not (unbounded and arguments["points"] is not None)  # which SciPy refuses
    return Integral(function, edges, *tolerances, arguments.count("limit"), unbounded, is_plain)


@solver(integrate.quad)
def quad(arguments: Arguments) -> Any:
    a, b, call = scalar(arguments["a"]), scalar(arguments["b"]), arguments.calling(arguments["func"])
    weight, kind = arguments["weight"], complex if arguments["complex_func"] else float
    if weight is not None and (weight not in _WEIGHTS or _is_infinite(a) or _is_infinite(b)):
        raise unhandled(arguments.name, f"weight={weight!r}" + " and an infinite limit" * (weight in _WEIGHTS))
    whole = function = arguments.traced(lambda x: asarray(hooks.use(call(x)), kind).reshape(()), x=REAL)
    if weight is not None:
        shape = floats(arguments["wvar"])
        whole = Function.of(lambda x: function(x) * _WEIGHTS[weight](x, x - a, b - x, shape), 0.0)
    problem = _integral(arguments, whole, a, b, is_plain=weight is None and kind is float)
    passed = arguments.call(func=function, a=a, b=b)
    names: dict[Path, str] = {(0,): "x", (1,): "error"}
    if not arguments["full_output"]:
        return arguments.solved(passed, problem, (kind, kind), names, fixed=("error",))
    report = arguments.trial(passed, a=-np.inf if _is_infinite(a) else 0.0, b=np.inf if _is_infinite(b) else 1.0)[2]
    passed, trace = Call(solver_quad, (), passed.kwargs), current()
    *result, failed = arguments.solved(passed, problem, (kind, kind, report, str, bool), names, fixed=("error",))
    return tuple(result if trace.has_example(failed.node) and trace.decide(failed.node) else result[:3])


@solver(integrate.quad_vec)
def quad_vec(arguments: Arguments) -> Any:
    if arguments["full_output"] or arguments["workers"] != 1:
        raise unhandled(arguments.name, "full_output=" if arguments["full_output"] else "workers=")
    a, b, call = scalar(arguments["a"]), scalar(arguments["b"]), arguments.calling(arguments["f"])
    function = arguments.traced(lambda x: floats(hooks.use(call(x))), x=REAL)
    problem = _integral(arguments, function, a, b, is_plain=arguments["quadrature"] is None)
    example: tuple[Type, type] = function.graph.outputs[0].type, float
    passed = arguments.call(f=function, a=a, b=b)
    return arguments.solved(passed, problem, example, {(0,): "x", (1,): "error"}, fixed=("error",))


def _at(value: object, *args: object) -> Any:
    return hooks.use(program.call_routed(value, args, {}) if callable(value) else value)


def _nested(
    function: object, ranges: Sequence[object], options: Sequence[object], *outer: object
) -> tuple[Array, Array]:
    """The integral over the last of the ranges, given the variables further out. The error is of this level alone."""

    def inner(x: Array) -> Array:
        return _nested(function, ranges[:-1], options[:-1], x, *outer)[0] if ranges[1:] else _at(function, x, *outer)

    low, high = hooks.iterable(_at(ranges[-1], *outer))
    value, error = table.call(integrate.quad, inner, low, high, **_at(options[-1], *outer))
    return value, held(error)


def _extra(arguments: Arguments) -> tuple[object, ...]:
    return () if arguments["args"] is None else tuple(hooks.iterable(arguments["args"]))


@solver(integrate.nquad)
def nquad(arguments: Arguments) -> Any:
    if arguments["full_output"]:
        raise unhandled(arguments.name, "full_output=")
    ranges, options = list(arguments["ranges"]), arguments["opts"] or {}
    options = [options] * len(ranges) if isinstance(options, dict) else list(options)
    return _nested(arguments["func"], ranges, options, *_extra(arguments))


@solver(integrate.dblquad, integrate.tplquad)
def multiple_quad(arguments: Arguments) -> Any:
    def limits(names: Sequence[str], count: int) -> Callable[..., list[Array]]:
        return lambda *outer: [_at(arguments[name], *outer[:count][::-1]) for name in names]

    ranges = [limits(("qfun", "rfun"), 2), limits(("gfun", "hfun"), 1), limits("ab", 0)]
    ranges = ranges[arguments.function is integrate.dblquad :]
    options = [{name: arguments[name] for name in ("epsabs", "epsrel")}] * len(ranges)
    return _nested(arguments["func"], ranges, options, *_extra(arguments))


@solver(integrate.fixed_quad)
def fixed_quad(arguments: Arguments) -> tuple[Array, None]:
    a, b, (nodes, weights) = arguments["a"], arguments["b"], special.roots_legendre(arguments.count("n"))
    if is_traced((a, b)) or np.isinf(a) or np.isinf(b):
        require(
            ~np.isinf(asarray(a)) & ~np.isinf(asarray(b)), "Gaussian quadrature is only available for finite limits."
        )
    values = _at(arguments["func"], (b - a) * (nodes + 1) / 2.0 + a, *_extra(arguments))
    return (b - a) / 2.0 * np.sum(weights * (asarray(values) if is_traced(values) else values), axis=-1), None
