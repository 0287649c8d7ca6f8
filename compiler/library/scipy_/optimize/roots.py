"""Roots and fixed points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.library.scipy_._solving import Arguments, Example, dense, floats, scalar, solver, vector
from gradfuse.compiler.solvers.functions import EPSILON, Function, held
from gradfuse.compiler.solvers.minima import LeastSquares
from gradfuse.compiler.solvers.roots import Bracketed, FixedPoint, Open, Root, System
from gradfuse.compiler.tracing.define import asarray, full
from gradfuse.compiler.tracing.python import hooks

_BRACKETED = "brentq", "brenth", "bisect", "ridder", "toms748"
_HYBR_TOLERANCE = 1.49012e-08


def _report(root: Example, method: str) -> Example:
    report = optimize.RootResults(root, int, int, 0, method)
    report.update(converged=bool, flag=str)
    return report


def _like(value: object, x: Array, broadcasts: bool = False) -> Array:
    """A function's value, which must have one element for each unknown."""
    array = asarray(hooks.use(value))
    if (array.size != 1 or not broadcasts) and not sizes.agree(array.size, x.size):
        raise ShapeError(f"the function gives shape {array.shape} for unknowns of shape {x.shape}")
    return floats(array).reshape(x.shape) if array.size != 1 else np.broadcast_to(floats(array).reshape(()), x.shape)


def _of_unknowns(arguments: Arguments, function: object, x: Array) -> Function | None:
    if not callable(function):
        return None
    broadcasts = arguments.function is not optimize.fsolve
    return arguments.traced(lambda x: _like(arguments.calling(function)(x), x, broadcasts), x=x.node.type)


def _function(arguments: Arguments, name: str, x: Array) -> tuple[Function, Array]:
    """And the start, which is complex if the function's values are."""
    if (function := _of_unknowns(arguments, arguments[name], x)) is None:
        raise TypeError(f"{name} must be callable")
    if function.graph.outputs[0].dtype != x.dtype and x.dtype.kind != "c":
        return _function(arguments, name, asarray(x, complex))
    return function, x


@solver(*(getattr(optimize, name) for name in _BRACKETED))
def bracketed(arguments: Arguments) -> Any:
    a, b, method = held(scalar(arguments["a"])), held(scalar(arguments["b"])), arguments.function.__name__
    function = _function(arguments, "f", a)[0]
    problem = Bracketed(
        function, arguments.number("xtol"), method, a, b, arguments.number("rtol"), arguments.count("maxiter")
    )
    call = arguments.call(f=function, a=a, b=b)
    if not arguments["full_output"]:
        return arguments.solved(call, problem, float, {(): "x"})
    names = {(0,): "x", (1, "converged"): "converged", (1, "flag"): "flag"}
    root, report = arguments.solved(call, problem, (float, _report(None, method)), names)
    report.root = root
    return root, report


@solver(optimize.newton)
def newton(arguments: Arguments) -> Any:
    function, x0 = _function(arguments, "func", held(floats(arguments["x0"])))
    slope, bend = (_of_unknowns(arguments, arguments[name], x0) for name in ("fprime", "fprime2"))
    x1 = None if arguments["x1"] is None else held(floats(arguments["x1"]))
    problem = Open(
        function, arguments.number("tol"), x0, x1, slope, bend, arguments.number("rtol"), arguments.count("maxiter")
    )
    call, root = arguments.call(func=function, x0=x0, fprime=slope, fprime2=bend, x1=x1), x0.node.type
    if not arguments["full_output"]:
        return arguments.solved(call, problem, root, {(): "x"})
    if x0.size != 1:
        flags = Type(x0.shape, np.dtype(bool))
        return type(optimize.newton(np.sin, np.zeros(2), full_output=True))(
            *arguments.solved(call, problem, (root, flags, flags), {(0,): "x"})
        )
    method = "secant" if slope is None else "newton" if bend is None else "halley"
    names = {(0,): "x", (1, "converged"): "converged", (1, "flag"): "flag"}
    found, report = arguments.solved(call, problem, (root, _report(None, method)), names)
    report.root = found
    return found, report


def _with_derivatives(arguments: Arguments, x: Array) -> list[Function | None]:
    """The function and its first two derivatives, some of which it may return itself."""
    flags = [not callable(arguments[name]) and bool(arguments[name]) for name in ("fprime", "fprime2")]
    call, count = arguments.calling(arguments["f"]), 3 if flags[1] else 2 if flags[0] else 0
    own = [_of_unknowns(arguments, arguments[name], x) for name in ("f", "fprime", "fprime2")[count:]]
    if not count:
        return own
    whole = arguments.traced(lambda x: tuple(_like(part, x) for part in call(x)[:count]), x=x.node.type)
    return [*map(whole.result, range(count)), *own]


@solver(optimize.root_scalar)
def root_scalar(arguments: Arguments) -> Any:
    bracket = arguments["bracket"]
    bracket = None if bracket is None else [held(scalar(bracket[i])) for i in range(2)]
    x0, x1 = (None if arguments[name] is None else held(floats(arguments[name])) for name in ("x0", "x1"))
    start = bracket[0] if bracket is not None else x0
    if start is None:
        raise ValueError("Unable to select a solver as neither bracket nor starting point provided.")
    function, slope, bend = _with_derivatives(arguments, start)
    assert function is not None
    usual = (
        "brentq" if bracket else "halley" if slope and bend else "secant" if x1 is not None and not slope else "newton"
    )
    method = (arguments["method"] or usual).lower()
    settings = {name: arguments[name] for name in ("xtol", "rtol", "maxiter") if arguments[name] is not None}
    settings |= arguments["options"] or {}
    problem = Root(function, settings.get("xtol", 1.48e-8))
    if method in _BRACKETED and bracket:
        xtol, rtol = settings.get("xtol", 2e-12), settings.get("rtol", 4 * EPSILON)
        problem = Bracketed(function, xtol, method, bracket[0], bracket[1], rtol, settings.get("maxiter", 100))
    elif x0 is not None and (method == "secant" or (slope and (method == "newton" or (bend and method == "halley")))):
        used = (None, None) if method == "secant" else (slope, bend if method == "halley" else None)
        problem = Open(
            function, problem.tolerance, x0, x1, *used, settings.get("rtol", 0.0), settings.get("maxiter", 50)
        )
    call = arguments.call(f=function, fprime=slope, fprime2=bend, bracket=bracket, x0=x0, x1=x1)
    example = _report(float if method in _BRACKETED else start.node.type, method)
    return arguments.solved(call, problem, example, {("root",): "x"})


@solver(optimize.fixed_point)
def fixed_point(arguments: Arguments) -> Any:
    x0, call = held(floats(arguments["x0"])), arguments.calling(arguments["func"])
    function = arguments.traced(lambda x: floats(hooks.use(call(x))), x=x0.node.type)
    if (result := function.graph.outputs[0].type) != x0.node.type:  # the first step broadcasts the start
        x0 = full(sizes.broadcast(result.shape, x0.shape), x0, np.result_type(result.dtype, x0.dtype))
        function = _function(arguments, "func", x0)[0]
    accelerated = {"del2": True, "iteration": False}[arguments["method"]]
    problem = FixedPoint(function, arguments.number("xtol"), x0, accelerated, arguments.count("maxiter"))
    return arguments.solved(arguments.call(func=function, x0=x0), problem, x0.node.type, {(): "x"})


def _jacobian(arguments: Arguments, call: Callable[[Array], object], x0: Array) -> Function:
    return arguments.traced(lambda x: np.atleast_2d(dense(call(x))), x=x0.node.type)


@solver(optimize.fsolve)
def fsolve(arguments: Arguments) -> Any:
    function, x0 = _function(arguments, "func", held(vector(arguments["x0"])))
    slopes = arguments["fprime"] and _jacobian(arguments, arguments.calling(arguments["fprime"]), x0)
    plain = not arguments["maxfev"] and arguments["factor"] == 100
    problem = System(function, arguments.number("xtol"), x0 if plain else None)
    call = arguments.call(func=function, x0=x0, fprime=slopes)
    if not arguments["full_output"]:
        return arguments.solved(call, problem, x0.node.type, {(): "x"})
    names = {(0,): "x", (1, "fvec"): "fun", (2,): "status", (3,): "message"}
    return arguments.solved(call, problem, arguments.trial(call), names)


@solver(optimize.root)
def root(arguments: Arguments) -> Any:
    arguments.refuse("callback")
    method, options, jac = arguments["method"].lower(), arguments["options"] or {}, arguments["jac"]
    x0, call = held(floats(arguments["x0"])), arguments.calling(arguments["fun"])
    x0, both = x0.ravel() if method in ("hybr", "lm") else x0, not callable(jac) and bool(jac)
    if options.get("jac_options", {}).get("inner_M") is not None:
        raise unhandled(arguments.name, "inner_M")

    def values(x: Array) -> Array:
        found = hooks.use(call(x)[0] if both else call(x))
        return vector(found) if method == "lm" else _like(found, x)

    function, slopes = arguments.traced(values, x=x0.node.type), None
    if jac:
        slopes = _jacobian(arguments, (lambda x: call(x)[1]) if both else arguments.calling(jac), x0)
    passed = arguments.call(fun=function, x0=x0, jac=slopes)
    if method == "lm":  # which ends at the least squares, whether or not that is a root
        return arguments.solved(passed, LeastSquares(function, None), arguments.trial(passed), {})
    plain = method == "hybr" and options.keys() <= {"xtol", "col_deriv", "band", "eps"}
    problem = System(function, options.get("xtol", arguments.number("tol", _HYBR_TOLERANCE)), x0 if plain else None)
    return arguments.solved(passed, problem, arguments.trial(passed), {})
