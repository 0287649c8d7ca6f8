"""Least squares."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from scipy import optimize

from gradfuse.compiler.errors import ShapeError, unhandled
from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.library.scipy_._solving import Arguments, dense, floats, solver, vector
from gradfuse.compiler.library.scipy_.optimize.minima import limits_of
from gradfuse.compiler.solvers.calls import Call
from gradfuse.compiler.solvers.functions import Function, held
from gradfuse.compiler.solvers.minima import LeastSquares
from gradfuse.compiler.tracing import program, table, tables
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.tracer import Tracer

_UNBOUNDED = -np.inf, np.inf


def solver_model(function: Callable[[Array], Array]) -> Callable[..., Array]:
    """A function of the parameters, as `curve_fit` calls one."""
    return lambda x, *parameters: function(parameters)


def _bounds(arguments: Arguments) -> tuple[Array, Array] | None:
    if (given := arguments.given.get("bounds")) is None:
        return None
    if isinstance(given, optimize.Bounds):
        return limits_of(given)
    lower, upper = map(floats, hooks.iterable(given))
    return lower, upper


def _problem(arguments: Arguments, residuals: Function, new: dict[str, object]) -> LeastSquares:
    """Also adds to `new` the arguments that SciPy gets in another form."""
    arguments.refuse("callback", "workers")
    loss, bounds = arguments["loss"] or "linear", _bounds(arguments)
    if callable(given := loss):
        like = residuals.graph.outputs[0].type
        new["loss"] = loss = arguments.traced(lambda z: floats(program.call_routed(given, [z], {})), z=like)
    if bounds is not None:
        new["bounds"] = held(bounds)
    scale = 1.0 if arguments["f_scale"] is None else floats(arguments["f_scale"])
    return LeastSquares(residuals, bounds, loss, scale, bool(arguments["absolute_sigma"]))


@solver(optimize.least_squares)
def least_squares(arguments: Arguments) -> Any:
    x0: Array = held(np.atleast_1d(floats(arguments["x0"])))
    call, new = arguments.calling(arguments["fun"]), dict[str, object]()
    residuals = arguments.traced(lambda x: np.atleast_1d(floats(hooks.use(call(x)))), x=x0.node.type)
    if callable(jac := arguments["jac"]):
        new["jac"] = arguments.traced(lambda x: np.atleast_2d(dense(arguments.calling(jac)(x))), x=x0.node.type)
    problem = _problem(arguments, residuals, new)
    passed = arguments.call(fun=residuals, x0=x0, **new)
    example = arguments.trial(passed, bounds=_UNBOUNDED, loss="linear")
    return arguments.solved(passed, problem, example, {("cost",): "value"}, fixed=("optimality", "active_mask"))


@solver(optimize.leastsq)
def leastsq(arguments: Arguments) -> Any:
    x0, call, new = held(vector(arguments["x0"])), arguments.calling(arguments["func"]), dict[str, object]()
    residuals = arguments.traced(lambda x: vector(hooks.use(call(x))), x=x0.node.type)
    if (jac := arguments["Dfun"]) is not None:
        new["Dfun"] = arguments.traced(lambda x: np.atleast_2d(dense(arguments.calling(jac)(x))), x=x0.node.type)
    passed, problem = arguments.call(func=residuals, x0=x0, **new), LeastSquares(residuals, None, absolute=True)
    example: tuple[object, ...] = x0.node.type, int
    if arguments["full_output"]:
        example = x0.node.type, Type(x0.shape * 2, x0.dtype), *arguments.trial(passed)[2:]
    names = {(0,): "x", (1,): "covariance" if arguments["full_output"] else "status", (2, "fvec"): "fvec"}
    return arguments.solved(passed, problem, example, names)


def _start(arguments: Arguments) -> Array:
    if arguments["p0"] is not None:
        return vector(arguments["p0"])
    kinds = [parameter.kind for parameter in inspect.signature(arguments["f"]).parameters.values()]
    if (count := sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1) < 1:
        raise ValueError("Unable to determine number of fit parameters.")
    lower, upper = (asarray(bound) + np.zeros(count) for bound in _bounds(arguments) or _UNBOUNDED)
    return np.where(
        lower > -np.inf,
        np.where(upper < np.inf, (lower + upper) / 2, lower + 1),
        np.where(upper < np.inf, upper - 1, 1),
    )


def _whitening(sigma: Array, count: sizes.Dim) -> Callable[[Array], Array]:
    if sigma.ndim < 2 or sigma.size == 1:
        return lambda residuals: residuals / sigma.ravel()
    if sigma.shape != (count, count):
        raise ValueError("`sigma` has incorrect shape.")
    lower = np.linalg.cholesky(sigma)
    return lambda residuals: table.call(scipy.linalg.solve_triangular, lower, residuals, lower=True)


@solver(optimize.curve_fit)
def curve_fit(arguments: Arguments) -> Any:
    if arguments["nan_policy"] == "omit":
        raise unhandled(arguments.name, "nan_policy='omit'")
    if "args" in arguments.given:
        raise ValueError("'args' is not a supported keyword argument.")
    x, y, p0, new = arguments["xdata"], floats(arguments["ydata"]), held(_start(arguments)), dict[str, object]()
    is_array = isinstance(x, list | tuple | np.ndarray | Tracer) and not tables.is_labelled(x)
    x = asarray(x, float) if is_array else x

    def of_parameters(function: object) -> Function:
        return arguments.traced(lambda p: floats(hooks.use(arguments.calling(function)(x, *p))), p=p0.node.type)

    model = of_parameters(arguments["f"])
    whitened = _whitening(asarray(1.0 if arguments["sigma"] is None else arguments["sigma"], float), y.size)
    problem = _problem(arguments, Function.of(lambda p: whitened(np.ravel(model(p) - y)), p0), new)
    if callable(arguments["jac"]):
        new["jac"] = Call(solver_model, (of_parameters(arguments["jac"]),))
    passed = arguments.call(f=Call(solver_model, (model,)), xdata=x if is_array else None, ydata=y, p0=p0, **new)
    example = p0.node.type, Type(p0.shape * 2, p0.dtype)
    if arguments["full_output"]:
        bounded = {"bounds": (-2, 2), "p0": np.zeros_like(p0)} if problem.bounds else {}
        example += arguments.trial(passed, ydata=np.zeros_like(y), sigma=None, **bounded)[2:]
    return arguments.solved(passed, problem, example, {(0,): "x", (1,): "covariance", (2, "fvec"): "fvec"})


@solver(optimize.nnls)
def nnls(arguments: Arguments) -> Any:
    a, b = floats(arguments["A"]), floats(arguments["b"])
    if a.ndim != 2 or b.shape not in (a.shape[:1], (*a.shape[:1], 1)):
        raise ShapeError(f"A of shape {a.shape} and b of shape {b.shape} are not a matrix and a vector that fit")
    like = a[0]
    problem = LeastSquares(Function.of(lambda x: a @ x - b.ravel(), like), (0.0, np.inf))
    return arguments.solved(arguments.call(A=a, b=b), problem, (like.node.type, float), {(0,): "x", (1,): "norm"})
