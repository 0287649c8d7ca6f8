"""What the traced form of a solver is written with: the call's arguments, and SciPy's kinds of result."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import numpy as np
import scipy.sparse

from gradfuse.compiler.errors import GradfuseError, unhandled
from gradfuse.compiler.ir import Array, Type, sizes
from gradfuse.compiler.library.foreign import import_path
from gradfuse.compiler.ops.control.solver_calls import Path, solver_attempt
from gradfuse.compiler.solvers.call_backs import recorded
from gradfuse.compiler.solvers.calls import TEXT, Call, Problem, Result, Solve, prepared
from gradfuse.compiler.solvers.functions import Function, Record, held
from gradfuse.compiler.tracing import program, table, text
from gradfuse.compiler.tracing.define import asarray, concrete, is_traced
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.recording import Recording
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Example = Any  # a result, in which a type or one of Python's classes may stand for a value

_PYTHONS = {float: np.float64, complex: np.complex128, int: np.int64, bool: np.bool_}
_UNPACKING = "least_squares", "newton", "fixed_point", "fminbound", "solve_ivp"  # others take a list for one argument
_PRIMES = 101, 103, 107, 109, 113, 127, 131, 137  # stand for named sizes in a trial


class _NothingTraced(GradfuseError):
    pass


class Unavailable:
    """A field that compiled code cannot hold."""

    def __init__(self, name: str, solver: str) -> None:
        self._cause = f"the result {name!r} of {solver} is not available when it is traced"

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise GradfuseError(self._cause, "Compute it from the solution.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __iter__ = __array__ = __matmul__ = __mul__ = __call__ = _refuse


def dense(matrix: Any) -> Array:
    return hooks.route(matrix.toarray)() if hasattr(type(matrix), "toarray") else asarray(matrix)


class Arguments:
    """Those of one call, by name. One that was left out has SciPy's default."""

    def __init__(self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.function, self.name = function, ".".join(import_path(function) or ())
        signature = inspect.signature(function)
        self.given: dict[str, Any] = dict(signature.bind(*args, **kwargs).arguments)
        self._defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.given |= self.given.pop(name, {})
        self._afterwards: list[Callable[[], None]] = []

    def __getitem__(self, name: str) -> Any:
        return hooks.use(self.given.get(name, self._defaults.get(name)))

    def number(self, name: str, default: float | None = None) -> Array:
        """A setting, which has no derivative: as a Python float if it is a plain number."""
        value = default if self[name] is None else self[name]
        return (
            value
            if value is None
            else held(asarray(value, float))
            if is_traced(value) or np.ndim(value)
            else float(value)
        )

    def count(self, name: str, default: int = 0) -> int:
        return default if self[name] is None else int(concrete(self[name], name))

    def refuse(self, *names: str) -> None:
        for name in names:
            if not (self[name] is None or (type(self[name]) in (tuple, list) and not self[name])):
                raise unhandled(self.name, f"{name}=")

    def calling(self, function: Any) -> Callable[..., Any]:
        """One of the user's functions, with `args` after whatever it is given."""
        extra = () if self["args"] is None else self["args"]
        unpacks = isinstance(extra, tuple) or self.function.__name__ in _UNPACKING
        extra = tuple(hooks.iterable(extra)) if unpacks else (extra,)
        keywords = self.given.get("kwargs") or {}
        return lambda *own: program.call_routed(function, (*own, *map(hooks.use, extra)), dict(keywords))

    def traced(self, call: Callable[..., Array], **arguments: Type) -> Function:
        function, afterwards = recorded(self.name, call, self.given, **arguments)
        self._afterwards.append(afterwards)
        return function

    def call(self, **new: object) -> Call:
        """This call as the generated code makes it, with some arguments replaced."""
        kept = {key: value for key, value in self.given.items() if key not in ("args", "kwargs")}
        return Call(self.function, (), {key: self._passed(key, value) for key, value in (kept | new).items()})

    def _passed(self, name: str, value: Any) -> object:
        value = hooks.use(value)
        if value is None or isinstance(value, Record | str | int | float | complex | np.generic):
            return value
        if isinstance(value, dict):
            return {key: self._passed(key, item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._passed(name, item) for item in value)
        if scipy.sparse.issparse(value):
            rows = value.tocsr()
            return Call(scipy.sparse.csr_array, ((rows.data, rows.indices, rows.indptr), tuple(map(int, rows.shape))))
        if is_traced(value) or hasattr(type(value), "__array__") or isinstance(value, range):
            return asarray(value)
        raise unhandled(self.name, f"a {type(value).__name__} as {name}=")

    def trial(self, call: Call, **plain: object) -> Example:
        """SciPy's result for functions that are 0, which shows its fields. `plain` replaces some arguments."""
        trace, known = current(), dict[str, int]()

        def filled(type: Type, value: float) -> Array:
            for name in sorted(sizes.names_in(type.shape)):
                known.setdefault(name, _PRIMES[len(known)])
            return np.full(sizes.substitute(type.shape, known), value).astype(type.dtype)[()]

        def value(item: Any) -> Any:
            if isinstance(item, Function):
                zeros = [filled(node.type, 0) for node in item.graph.outputs]
                return lambda *_: zeros[0].copy() if len(zeros) == 1 else tuple(x.copy() for x in zeros)
            if isinstance(item, Call):
                return item.function(*value(item.args), **value(item.kwargs))
            if isinstance(item, dict | list | tuple):
                return (
                    {k: value(x) for k, x in item.items()} if isinstance(item, dict) else type(item)(map(value, item))
                )
            if isinstance(item, Tracer):
                return (
                    np.array(trace.example(item.node))[()]
                    if trace.is_constant(item.node)
                    else filled(item.node.type, 0.5)
                )
            return item

        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            result = value(Call(call.function, call.args, call.kwargs | plain))
        names: dict[int, sizes.Dim] = {prime: sizes.Size(name) for name, prime in known.items()}

        def typed(path: Path, leaf: object) -> object:
            if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
                return Type(tuple(names.get(n, n) for n in leaf.shape), leaf.dtype)
            return type(leaf) if type(leaf) in (*_PYTHONS, str) and path[-1:] != ("method",) else leaf

        return _with_leaves(result, typed)

    def solved(
        self, call: Call, problem: Problem, example: Example, names: Mapping[Path, str], fixed: Collection[str] = ()
    ) -> Any:
        """The result. A field is known to the problem by its key, unless it is in `names`.

        Those in `fixed` pass for constants, as estimates of an error do.
        """
        trace, fields, problem = current(), dict[str, Result](), prepared(problem)

        def name_of(path: Path) -> str:
            return names.get(path) or " ".join(map(str, path))

        def note(path: Path, leaf: object) -> None:
            if isinstance(leaf, Type) or leaf is str or (isinstance(leaf, type) and leaf in _PYTHONS):
                found = leaf if isinstance(leaf, Type) else TEXT if leaf is str else Type((), np.dtype(_PYTHONS[leaf]))
                fields[name_of(path)] = Result(path, found)

        def filled(path: Path, leaf: Any) -> object:
            if (name := name_of(path)) not in fields:
                return leaf if leaf is None or isinstance(leaf, str) else Unavailable(name, self.name)
            if leaf is str:
                return text.Message.of(trace, arrays[name].node)
            array = trace.wrap(
                (held(arrays[name]) if name in fixed else arrays[name]).node, leaf in (float, complex, int)
            )
            array.counts = leaf is bool
            return array

        _with_leaves(example, note)
        fields |= {"trusted": fields["success"]} if "success" in fields else {}
        plan = Solve(self.name, call, problem, fields)
        if not plan.names and all(map(trace.is_constant, plan.nodes)):
            raise _NothingTraced("")
        arrays = _caught(plan, call, problem, fields) if trace.catching and not trace.eager else plan.arrays()
        for afterwards in self._afterwards:
            afterwards()
        return _with_leaves(example, filled)


def _caught(plain: Solve, call: Call, problem: Problem, fields: dict[str, Result]) -> dict[str, Array]:
    """Compiled code cannot go on in an `except`, so whether the solver raises is a decision of Python's."""
    trace, inside = current(), {name: Result(("result", *path), type) for name, (path, type) in fields.items()}
    attempt = Call(solver_attempt, (call.function, *call.args), call.kwargs)
    arrays = Solve(
        plain.title, attempt, problem, inside | {"raised": Result(("raised",), Type((), np.dtype(bool)))}
    ).arrays()
    if not trace.has_example(raised := arrays["raised"].node):
        trace.guard(raised, np.False_, "this raises an exception that the function may catch")
    elif trace.decide(raised):
        again = Recording()
        try:
            trace.example(next(iter(plain.arrays().values())).node)
        finally:
            again.abandon()
    return arrays


def _with_leaves(value: Any, change: Callable[[Path, Any], object], path: Path = ()) -> Any:
    if isinstance(value, dict):
        new = type(value).__new__(type(value))
        dict.update(new, {key: _with_leaves(item, change, (*path, key)) for key, item in value.items()})
        return new
    if type(value) in (tuple, list):
        return type(value)(_with_leaves(item, change, (*path, i)) for i, item in enumerate(value))
    return change(path, value)


def solver(*functions: Callable[..., Any]) -> Callable[[Callable[[Arguments], Any]], Callable[[Arguments], Any]]:
    """Register a traced form. It runs for every call, since a call-back may capture traced values."""

    def handler(function: Callable[..., Any], body: Callable[[Arguments], Any], /, *args: Any, **kwargs: Any) -> Any:
        attempt = Recording()
        try:
            return body(Arguments(function, args, kwargs))
        except GradfuseError as error:
            attempt.forget()
            if isinstance(error, _NothingTraced):
                return function(*args, **kwargs)
            if not is_traced((args, tuple(kwargs.values()))):
                with contextlib.suppress(GradfuseError, TypeError, ValueError):  # what it calls may be plain after all
                    return function(*args, **kwargs)
            raise

    def decorate(body: Callable[[Arguments], Any]) -> Callable[[Arguments], Any]:
        for function in functions:
            table.register(function, functools.partial(handler, function, body))
            table.EAGER.add(id(function))
        return body

    return decorate


def floats(x: object) -> Array:
    """As float64, or as complex128."""
    array = asarray(x)
    return asarray(array, complex if array.dtype.kind == "c" else float).copy()


def scalar(x: object) -> Array:
    array = asarray(x, float)
    if array.size != 1:
        raise GradfuseError(f"one number is needed here, not an array of shape {array.shape}", "Index it, or sum it.")
    return array.reshape(()).copy()


def vector(x: object) -> Array:
    return np.ravel(floats(x))
