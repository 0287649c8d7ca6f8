"""`minimize` and `minimize_scalar`."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import optimize

from gradfuse.compiler.errors import unhandled
from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.library.scipy_._solving import Arguments, dense, floats, scalar, solver, vector
from gradfuse.compiler.solvers.calls import Call
from gradfuse.compiler.solvers.functions import REAL, held
from gradfuse.compiler.solvers.minima import Minimum, Smooth
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.python import hooks

_BOUNDED = "nelder-mead", "powell", "l-bfgs-b", "tnc", "slsqp", "cobyla", "cobyqa", "trust-constr"
_UNPASSED = "return_all", "workers"


def _bounds(lb: object = -np.inf, ub: object = np.inf, keep_feasible: object = False) -> optimize.Bounds:
    bounds = optimize.Bounds(keep_feasible=keep_feasible)
    bounds.lb, bounds.ub = np.broadcast_arrays(*(np.atleast_1d(floats(x)) for x in (lb, ub)))
    return bounds


table.register(optimize.Bounds, _bounds)


def limits_of(bounds: Any) -> tuple[Array, Array]:
    """The lower and the upper bounds, from a `Bounds` or from a pair for each unknown."""
    if isinstance(bounds, optimize.Bounds):
        return floats(hooks.use(hooks.attribute(bounds, "lb"))), floats(hooks.use(hooks.attribute(bounds, "ub")))
    pairs = [list(hooks.iterable(pair)) for pair in hooks.iterable(bounds)]
    lower, upper = ([end if pair[i] is None else pair[i] for pair in pairs] for i, end in enumerate((-np.inf, np.inf)))
    return vector(lower), vector(upper)


def _method(arguments: Arguments, default: str) -> str:
    if callable(arguments["method"]):
        raise unhandled(arguments.name, "a function as method=")
    return str(arguments["method"] or default).lower()


@solver(optimize.minimize)
def minimize(arguments: Arguments) -> Any:
    arguments.refuse("constraints", "callback")
    options, jac, new = arguments["options"] or {}, arguments["jac"], dict[str, object]()
    if name := next((name for name in _UNPASSED if options.get(name)), None):
        raise unhandled(arguments.name, f"the option {name}")
    x0: Array = held(np.atleast_1d(floats(arguments["x0"])))
    if x0.ndim != 1:
        raise ValueError("'x0' must only have one dimension.")
    call, like = arguments.calling(arguments["fun"]), x0.node.type

    def objective(x: Array) -> Array:
        found = hooks.use(call(x))
        return (scalar(found[0]), vector(found[1])) if jac is True else scalar(found)

    function, slopes = arguments.traced(objective, x=like), None
    if callable(jac):
        new["jac"] = slopes = arguments.traced(lambda x: vector(arguments.calling(jac)(x)), x=like)
    if callable(hess := arguments["hess"]) and not isinstance(hess, optimize.HessianUpdateStrategy):
        new["hess"] = arguments.traced(lambda x: np.atleast_2d(dense(arguments.calling(hess)(x))), x=like)
    if callable(hessp := arguments["hessp"]):
        new["hessp"] = arguments.traced(lambda x, p: vector(arguments.calling(hessp)(x, p)), x=like, p=like)
    bounds = None if arguments["bounds"] is None else limits_of(arguments["bounds"])
    method, plain = _method(arguments, "BFGS" if bounds is None else "L-BFGS-B"), dict[str, object]()
    if bounds is not None:
        feasible = np.any(getattr(arguments["bounds"], "keep_feasible", False))
        new["bounds"], plain["bounds"] = Call(optimize.Bounds, (*held(bounds), bool(feasible))), optimize.Bounds(-1, 1)
        plain["x0"] = np.zeros_like(x0)
    problem = Minimum(function, bounds if method in _BOUNDED else None)
    gtol = options.get("gtol", 1e-5 if arguments["tol"] is None else arguments["tol"])
    quiet = bounds is None and hess is None and hessp is None and not options.get("disp")
    if method == "bfgs" and quiet and options.keys() <= {"gtol", "maxiter", "disp"} and isinstance(gtol, float):
        problem = Smooth(function, None, x0, slopes, gtol, options.get("maxiter") or 200 * like.elements)
    passed = arguments.call(fun=function, x0=x0, **new)
    example = arguments.trial(passed, **plain)
    if isinstance(example.get("hess_inv"), Type):  # which starts as whole numbers
        example.hess_inv = example.hess_inv._replace(dtype=REAL.dtype)
    return arguments.solved(passed, problem, example, {("fun",): "value"})


@solver(optimize.minimize_scalar, optimize.fminbound)
def minimize_scalar(arguments: Arguments) -> Any:
    old = arguments.function is optimize.fminbound
    name, call = "func" if old else "fun", arguments.calling(arguments["func" if old else "fun"])
    function = arguments.traced(lambda x: scalar(hooks.use(call(x))), x=REAL)
    given = (arguments["x1"], arguments["x2"]) if old else arguments["bounds"]
    bounds = None if given is None else tuple(asarray(scalar(x))[None] for x in hooks.iterable(given))
    problem, passed = Minimum(function, bounds and (bounds[0], bounds[1])), arguments.call(**{name: function})
    if old:
        example = (REAL, REAL, int, int) if arguments["full_output"] else REAL
        return arguments.solved(passed, problem, example, {(): "x", (0,): "x", (1,): "value"})
    bounded = _method(arguments, "brent" if bounds is None else "bounded") == "bounded"
    example = optimize.OptimizeResult(fun=REAL, x=REAL, nit=int, nfev=int, success=bool, message=str)
    example.update({"status": int} if bounded else {})
    return arguments.solved(passed, problem, example, {("fun",): "value"})
