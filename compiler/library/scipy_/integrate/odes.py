"""`solve_ivp` and `odeint`."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from typing import Any

import numpy as np
from scipy import integrate

from gradfuse.compiler import origin
from gradfuse.compiler.errors import GradfuseError, ShapeError, unhandled
from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.library.scipy_._solving import Arguments, dense, floats, scalar, solver, vector
from gradfuse.compiler.solvers.calls import Attributed, Call, prepared
from gradfuse.compiler.solvers.functions import REAL, Derivative, Function, held
from gradfuse.compiler.solvers.odes.events import Event
from gradfuse.compiler.solvers.odes.problem import InitialValue, nodes_within
from gradfuse.compiler.solvers.plans import later
from gradfuse.compiler.tracing.define import asarray, cast, concrete, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import current

_DEGREES = {"RK23": 5, "RK45": 5, "DOP853": 7, "Radau": 5, "BDF": 5, "LSODA": 7}  # that hold each dense output
_COMMON = {"rtol", "atol", "max_step", "first_step"}
_OdeResult = vars(sys.modules[integrate.solve_ivp.__module__])["OdeResult"]


def solver_ivp(rows: Array, knots: Array, nodes: Array, **arguments: Any) -> Any:
    """`solve_ivp` with its states as rows. A failed solve is filled up to the length of `rows` with NaN.

    Dense output is sampled at these `nodes` of each step, after the steps have been cut at the `knots`.
    """
    import scipy.integrate

    result, count = scipy.integrate.solve_ivp(**arguments), len(arguments["y0"])
    missing = 0 if rows is None else len(rows) - len(result.t)
    result.y = np.concatenate([np.reshape(result.y, (count, len(result.t))).T, np.full((missing, count), np.nan)])
    result.t = np.concatenate([result.t, np.full(missing, np.nan)])
    if result.sol is not None:
        steps = result.sol.ts if len(result.sol.ts) > 1 else np.repeat(result.sol.ts, 2)
        inside = [] if knots is None else knots[(knots > steps.min()) & (knots < steps.max())]
        result.knots = np.sort(np.append(steps, np.setdiff1d(inside, steps)))[:: 1 if steps[-1] >= steps[0] else -1]
        times = (result.knots[:-1, None] * (1 - nodes) + result.knots[1:, None] * nodes).ravel()
        result.samples = result.sol(times).T if result.sol.n_segments else np.full((len(times), count), np.nan)
    return result


def solver_odeint(**arguments: Any) -> dict[str, Any]:
    import scipy.integrate

    rows, report = scipy.integrate.odeint(**arguments, full_output=True)
    return {"y": rows, "report": report, "status": -(report["message"][:11] not in ("Integration", "Nothing was"))}


@dataclasses.dataclass(eq=False)
class Solution:
    """Stands for `OdeSolution`: a polynomial between each two knots. As a function's result, it holds plain arrays."""

    ts: Array
    _samples: Array
    _degree: int

    t_min = property(lambda self: np.minimum(self.ts[0], self.ts[-1]))
    t_max = property(lambda self: np.maximum(self.ts[0], self.ts[-1]))
    n_segments = property(lambda self: self.ts.shape[0] - 1)

    def __call__(self, t: Array) -> Array:
        t = hooks.use(t)
        lift: Any = asarray if is_traced((self.ts, t)) else np.asarray
        t, knots, samples, count = lift(t, float), lift(self.ts), lift(self._samples), int(self._degree) + 1
        if t.ndim > 1:
            raise ShapeError("`t` must be a float or a 1-D array.")
        way = np.where(knots[-1] < knots[0], -1.0, 1.0)
        step: Array = np.searchsorted(way * knots[1:-1], held(way * t))
        part = 2 * (t - knots[step]) / (knots[step + 1] - knots[step]) - 1
        weights: Array = 0
        for row in np.linalg.inv(np.vander(2 * nodes_within(count - 1) - 1)):
            weights = weights * part[..., None] + row
        return np.sum(weights[..., None] * samples[step[..., None] * count + np.arange(count)], -2).T


def _rates(arguments: Arguments, call: Any, y: Array) -> Function:
    written: list[bool] = []

    def rates(t: Array, y: Array) -> Array:
        before, found = y.node, asarray(hooks.use(call(t, y)))
        written.append(y.node is not before)
        if found.size != 1 and not sizes.agree(found.size, y.shape[0]):
            raise ShapeError(f"the right-hand side gives shape {found.shape} for {y.shape[0]} states")
        return np.broadcast_to(cast(found, y.dtype).ravel(), y.shape)

    function = arguments.traced(rates, t=REAL, y=y.node.type)
    if any(written):
        place, cause = origin.caller(), "the right-hand side writes to its state, and here the solver does not see that"
        warnings.warn_explicit(f"{place.label}: {cause}. Write to a copy.", RuntimeWarning, place.file, place.line)
    return function


def _event(arguments: Arguments, event: object, y: Array) -> Event:
    terminal, direction = (
        concrete(hooks.attribute(event, name), name) if hooks.has_attribute(event, name) else 0
        for name in ("terminal", "direction")
    )
    if terminal and not (int(terminal) == terminal > 0):
        raise ValueError("The `terminal` attribute of each event must be a boolean or positive integer.")
    function = arguments.traced(lambda t, y: scalar(arguments.calling(event)(t, y)), t=REAL, y=y.node.type)
    return Event(function, float(direction), float(terminal or np.inf))


def _new_size() -> sizes.Size:
    return sizes.Size(current().new_size())


def _knots(_: Derivative, problem: InitialValue) -> Array:
    try:
        return problem.knots()
    except GradfuseError:  # some input has no derivative, and so is likely to be data
        return np.zeros(0)


def _dense_times(problem: InitialValue) -> Array | None:
    """Further knots, which the derivatives of dense output need."""
    if not current().derivatives:
        return None
    return later(_knots, [Type((_new_size(),), REAL.dtype)], held(prepared(problem)))[0]


@solver(integrate.solve_ivp)
def solve_ivp(arguments: Arguments) -> Any:
    method, y = arguments["method"], floats(arguments["y0"])
    method = next((name for name in _DEGREES if method is getattr(integrate, name)), method)
    if not isinstance(method, str):
        raise unhandled(arguments.name, "a solver class of your own as method=")
    if method not in _DEGREES or y.ndim != 1:
        raise ValueError("`y0` must be 1-dimensional." if y.ndim != 1 else f"`method` must be one of {list(_DEGREES)}.")
    fun, new = arguments.calling(arguments["fun"]), dict[str, object]()
    rates = _rates(arguments, (lambda t, y: fun(t, y[:, None])) if arguments["vectorized"] else fun, y)
    if callable(jac := arguments["jac"]):
        new["jac"] = arguments.traced(lambda t, y: dense(arguments.calling(jac)(t, y)), t=REAL, y=y.node.type)
    elif hasattr(type(jac), "for_products"):
        new["jac"] = dense(jac)
    given = arguments["events"]
    events = tuple(_event(arguments, x, y) for x in (() if given is None else [given] if callable(given) else given))
    start, end = map(scalar, hooks.iterable(arguments["t_span"]))
    times = None if arguments["t_eval"] is None else floats(arguments["t_eval"])
    if times is not None and times.ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    degree = _DEGREES[method] if arguments["dense_output"] else 0
    options = arguments.given.keys() - {"fun", "t_span", "y0", "method", "t_eval", "dense_output", "events"}
    known = _COMMON | {"vectorized", "args"} | ({"jac", "jac_sparsity"} if method == "Radau" else set())
    problem = InitialValue(
        *(rates, start, end, y, method, arguments.number("rtol", 1e-3), arguments.number("atol", 1e-6), times, events),
        longest=arguments.number("max_step", np.inf),
        first=arguments.number("first_step"),
        degree=degree,
        is_plain=options <= known,
    )

    if given is not None:
        flags = ({"terminal": 0 if x.most == np.inf else int(x.most), "direction": x.direction} for x in events)
        new["events"] = [Attributed(event.function, flag) for event, flag in zip(events, flags)]
    whole = times is not None and all(event.most == np.inf for event in events)
    problem = dataclasses.replace(problem, cuts=_dense_times(problem)) if degree else problem
    call = arguments.call(fun=rates, t_span=(start, end), y0=y, method=method, t_eval=times, vectorized=False, **new)
    sampling = (problem.cuts, nodes_within(degree)) if degree else (None, None)
    call = Call(solver_ivp, (times if whole else None, *sampling), call.kwargs)

    def at(count: sizes.Dim) -> tuple[Type, Type]:
        return Type((count,), REAL.dtype), Type((count, *y.shape), y.dtype)

    example = _OdeResult(zip("ty", at(times.shape[0] if times is not None and whole else _new_size())), sol=None)
    each = [at(_new_size()) for _ in events]
    example.update(t_events=[pair[0] for pair in each], y_events=[pair[1] for pair in each])
    example.update(nfev=int, njev=int, nlu=int, status=int, message=str, success=bool)
    if degree:
        example.update(knots=at(_new_size())[0], samples=at(_new_size())[1])
    result = arguments.solved(call, problem, example, {}, fixed=("knots",))
    result.y = result.y.T
    if given is None:
        result.t_events = result.y_events = None
    if degree:
        result.sol = Solution(result.pop("knots"), result.pop("samples"), degree)
    return result


@solver(integrate.odeint)
def odeint(arguments: Arguments) -> Any:
    y: Array = np.atleast_1d(floats(arguments["y0"]))
    times = vector(arguments["t"])
    if y.dtype.kind == "c" or y.ndim > 1:
        raise ValueError("Initial condition y0 must be real and one-dimensional.")

    def in_order(function: object) -> Any:
        call = arguments.calling(function)
        return call if arguments["tfirst"] else lambda t, y: call(y, t)

    rates, new = _rates(arguments, in_order(arguments["func"]), y), dict[str, object]()
    if (jac := arguments["Dfun"]) is not None:
        new["Dfun"] = arguments.traced(lambda t, y: dense(in_order(jac)(t, y)), t=REAL, y=y.node.type)
    longest = arguments.number("hmax", 0.0)
    rtol, atol = (arguments.number(name, 1.49012e-8) for name in ("rtol", "atol"))
    problem = InitialValue(
        *(rates, times[0], times[-1], y, "LSODA", rtol, atol, times),
        longest=np.where(longest > 0, longest, np.inf)[()],
        most=arguments.count("mxstep") or 500,
        is_plain=not arguments.given.keys() & {"hmin", "printmessg", "ixpr"},
    )
    call = arguments.call(func=rates, y0=y, t=times, tfirst=True, **new)
    call = dataclasses.replace(call, function=solver_odeint)
    call.kwargs.pop("full_output", None)
    example: dict[str, object] = {"y": Type((times.shape[0], *y.shape), y.dtype), "status": int}
    if arguments["full_output"]:
        each = (times.shape[0] - 1,)
        report: dict[str, object] = dict.fromkeys(("hu", "tcur", "tolsf", "tsw"), Type(each, y.dtype))
        report |= dict.fromkeys(("nst", "nfe", "nje", "nqu", "mused"), Type(each, np.dtype(np.int32)))
        example["report"] = report | {"imxer": int, "lenrw": int, "leniw": int, "message": str}
    result = arguments.solved(call, problem, example, {})
    return (result["y"], result["report"]) if arguments["full_output"] else result["y"]
