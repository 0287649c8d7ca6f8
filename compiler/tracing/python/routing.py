"""What each call in the user's code turns into: a routed copy of the user's own function, or a traced form."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import dis
import functools
import itertools
import logging
import operator
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.origin import is_library, is_users
from gradfuse.compiler.tracing import table, text
from gradfuse.compiler.tracing.captured import generators, randomness, reach
from gradfuse.compiler.tracing.define import is_traced
from gradfuse.compiler.tracing.flow import branches, errors, gathering, loops, sources
from gradfuse.compiler.tracing.flow.lists import TracedList
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.python import exposing, hooks, protocols, rewrite, scopes
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

# These call a function that they are given, which must be routed too.
_HIGHER_ORDER = {id(f) for f in (map, filter, itertools.starmap, np.vectorize, np.frompyfunc)}
# Code that is not routed cannot fill a plain array with traced values, so there these give traced arrays.
_ALLOCATORS = {
    id(getattr(np, name))
    for name in "array copy empty empty_like eye full full_like identity ones ones_like zeros zeros_like".split()
}
_DELEGATING = {id(float): "__float__", id(abs): "__abs__", id(list): "__iter__", id(tuple): "__iter__"}
_DELEGATING |= dict.fromkeys(map(id, (np.array, np.asarray, np.asanyarray)), "__array__")
_PLAINLY_TRACED = {Tracer}, {Tracer, float}, {Tracer, int}  # arguments that nothing need be noted of
_OF_FIRST = {id(f) for f in (len, np.copyto, np.zeros_like, np.empty_like, np.ones_like)}  # they read no element of it
_PURE = frozenset(
    "builtins operator _operator functools _functools itertools collections _collections copy dataclasses typing "
    "types bisect _bisect heapq _heapq statistics numbers enum contextlib re fractions decimal".split()
)
_SETTING = object, "__setattr__"
_SCIENTIFIC = ("numpy", "scipy", "math", "cmath")


def _package(function: Any) -> str:
    holder = getattr(function, "__self__", None)
    if type(function).__module__.startswith("gradfuse."):  # it may carry the name of the function that it wraps
        return "gradfuse"
    if type(holder).__name__ == "SuperLU":  # which names no module
        return "scipy"
    if isinstance(function, types.MethodType) and str(function.__module__).startswith("scipy."):  # it is inherited
        return "scipy"
    if holder is not None and not isinstance(holder, types.ModuleType):
        return (holder if isinstance(holder, type) else type(holder)).__module__.partition(".")[0]
    return str(getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]


def route(function: Any) -> Any:
    """What to call in place of `function`."""
    if id(function) in _DELEGATING:
        return functools.partial(_delegate, function)
    return _route(function)


def _delegate(function: Any, /, *args: object, **kwargs: object) -> Any:
    """Call the special method that `function` would, if it is the user's, so that it is routed."""
    name = _DELEGATING[id(function)]
    is_kept = name == "__array__" and args and table.is_subclassed(args[0])  # NumPy does not ask an array
    if args and not is_kept and (method := protocols.special(args[0], name)):
        if name in ("__iter__", "__array__"):
            args = (hooks.latest(method()), *args[1:])
        elif len(args) == 1:
            return method()
    return _route(function)(*args, **kwargs)


def _route(function: Any) -> Any:
    if type(function) is np.ufunc:
        return functools.partial(_ufunc_call, function)
    # A method stays the library's when a class of the user's inherits it.
    if id(function) in table.ENTRIES or (type(function) is types.MethodType and id(function.__func__) in table.ENTRIES):
        return _library_call(function, table.key_of(function))
    if current().journal is not None and isinstance(function, types.MethodType) and _package(function) == "tqdm":
        return lambda *args, **kwargs: None  # like `print`, on a path that may not be taken
    if is_users(function) or (type(function) is types.FunctionType and rewrite.HOOKS in function.__code__.co_freevars):
        return routed_copy(function)
    if isinstance(function, types.MethodType) and is_users(function.__func__):
        return types.MethodType(routed_copy(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        args, keywords = (hooks.use(hooks.attribute(function, name)) for name in ("args", "keywords"))
        return functools.partial(route(hooks.attribute(function, "func")), *args, **keywords)
    if (own := randomness.own_method(function)) is not None:
        return own
    if isinstance(function, type):
        hooks.note_arguments(function.__new__, *hooks.implicit_methods(function))
    if isinstance(function, types.FunctionType) and hasattr(function, "dispatch") and hasattr(function, "registry"):
        return lambda first, *args, **kwargs: route(function.dispatch(route(type)(first)))(first, *args, **kwargs)
    if cls := _made_by(function):
        return functools.partial(protocols.construct, cls)
    if is_users(getattr(type(function), "__call__", None)):  # noqa: B004
        return types.MethodType(routed_copy(hooks.attribute(type(function), "__call__")), function)
    if table.is_subclassed(getattr(function, "__self__", None)) and not isinstance(function, types.MethodType):
        return functools.partial(_inherited_call, function.__self__, function.__name__, function)
    if type(function) is types.MethodWrapperType and (function.__objclass__, function.__name__) == _SETTING:
        return functools.partial(hooks.set_attribute, function.__self__)
    if getattr(function, "__objclass__", None) is np.ndarray:
        return lambda first, *args, **kwargs: _inherited_call(first, function.__name__, None, *args, **kwargs)
    if id(function) in _HIGHER_ORDER:
        return lambda first, *args, **kwargs: _watched_call(function)(
            route(first) if callable(first) else first, *args, **kwargs
        )
    if id(function) in _FORMS:
        return _FORMS[id(function)]
    if _package(function) in (*_SCIENTIFIC, "pandas", "random", "_random") or randomness.is_entropy(function):
        return _library_call(function, table.key_of(function))
    if _package(function) == "logging" or isinstance(getattr(function, "__self__", None), logging.Logger):
        return functools.partial(_log, function)
    if _package(function) != "gradfuse" and not any(function is own for own in (eval, exec, globals)):
        return _watched_call(function)
    return function


def _made_by(function: Any) -> type | None:
    """The class that this makes an instance of with `type.__call__`, if that runs code of the user's."""
    is_bound = isinstance(function, types.MethodWrapperType) and function.__objclass__ is type
    cls = function.__self__ if is_bound and function.__name__ == "__call__" else function
    if not isinstance(cls, type) or (cls is function and type(cls).__call__ is not type.__call__):
        return None
    return cls if is_users(cls.__init__) or is_users(cls.__new__) else None  # type: ignore[misc]


def _inherited_call(array: Any, name: str, bound: Any, /, *args: object, **kwargs: object) -> Any:
    """ndarray's own method, for an instance of a subclass or any other array."""
    method = getattr(np.ndarray, name)
    if table.is_subclassed(array) and protocols.carries([array, args, kwargs]):
        disguised = table.disguised(array)
        return disguised.member(name, disguised.kind.__mro__[disguised.kind.__mro__.index(np.ndarray) - 1])(
            *args, **kwargs
        )
    if isinstance(array, Tracer):
        return getattr(array, name)(*args, **kwargs)
    return _library_call(bound or method.__get__(array), method)(*args, **kwargs)


class _Super:
    """`super(cls, instance)`, which Python would refuse for an instance that is not really of the class."""

    def __init__(self, cls: type, instance: context.Disguised) -> None:
        self.arguments = cls, instance

    def __getattribute__(self, name: str) -> Any:
        if name in ("__class__", "__dict__"):
            return object.__getattribute__(self, name)
        cls, instance = vars(self)["arguments"]
        return instance.member(name, cls)


def _super(cls: type, instance: object) -> Any:
    return _Super(cls, instance) if isinstance(instance, context.Disguised) else super(cls, instance)


def _ufunc_call(ufunc: np.ufunc, /, *args: Array, **kwargs: Array) -> Array:
    if not kwargs and {*map(type, args)} in _PLAINLY_TRACED:
        return table.call_plain(np.ufunc.__call__, ufunc, *args)
    return _library_call(ufunc, np.ufunc.__call__)(*args, **kwargs)


def _log(function: Any, /, *args: Any, **kwargs: object) -> Any:
    """A log is no state to follow, and its records must keep no stand-in."""
    start = int(getattr(function, "__name__", "") == "log")  # the level comes first
    if current().journal is not None:  # this path may not be taken
        return None
    if is_traced(args):
        message, values = str(args[start]), args[start + 1 :]
        args = (*args[:start], text.interpolated(message, values, sys._getframe()) if values else message)
    return function(*args, **kwargs)


def _print(*args: object, **kwargs: Any) -> None:
    if current().journal is None:  # else this path may not be taken
        print(*args, **kwargs)


def _is_pure(function: Any) -> bool:
    if hasattr(function, "cache_clear") or _package(function) in _PURE:
        return True
    if getattr(function, "__globals__", {}).get("__name__", "").startswith("gradfuse."):
        return True  # such as a checkpoint, which has the name of the function that it routes
    if _package(function) in ("time", "datetime"):  # a clock is read when the function is traced, whatever we do
        return getattr(function, "__name__", "") != "sleep"
    # A built-in class's own method, as in `super().__init__(message)` or a named tuple's `_replace`.
    inherited = getattr(function, "__objclass__", None) or getattr(function, "__func__", None)
    return getattr(inherited, "__module__", "") in _PURE


def _require_no_effect(function: object) -> None:
    """An arm or a loop's body is run on trial, so it may call only what changes nothing that its journal misses."""
    if (journal := current().journal) is None or all(outer.runs for outer in journal.chain()):
        return
    if not _is_pure(function):
        raise Unstageable(
            f"it calls {getattr(function, '__qualname__', type(function).__name__)}, which may have an effect"
        )
    if function in (open, input, exec, eval):
        raise Unstageable("it reads a file, or runs text")


def _getattr(holder: Any, name: str, *default: object) -> Any:
    if default and not _hasattr(holder, name):
        return default[0]
    return hooks.use(hooks.attribute(holder, name))


def _hasattr(holder: Any, name: str) -> bool:
    if type(holder) is not Tracer:
        return hooks.has_attribute(holder, name)
    return name != "__dict__" and hasattr(table.call(type, holder), name)


def _vars(*holder: Any) -> Any:
    if holder:
        return hooks.use(hooks.attribute(holder[0], "__dict__"))
    return {name: value for name, value in sys._getframe(1).f_locals.items() if name != rewrite.HOOKS}


def _reduce(function: Any, iterable: Any, *initial: object) -> Any:
    if not initial or not isinstance(iterable, Tracer | TracedList | np.ndarray | range):
        return _watched_call(functools.reduce)(route(function), iterable, *initial)
    return gathering.folded(lambda emit, _: loops.each(iterable, emit), route(function), *initial)  # type: ignore[arg-type]


def _accumulate(iterable: Any, func: Any = None, **kwargs: object) -> Any:
    return itertools.accumulate(hooks.iterable(iterable), func and route(func), **kwargs)


_FORMS: dict[int, Any] = {
    id(super): _super,
    id(object.__setattr__): hooks.set_attribute,
    id(getattr): _getattr,
    id(hasattr): _hasattr,
    id(setattr): lambda holder, name, value: setattr(scopes.Hooks.attributes(holder), name, value),
    id(print): _print,
    id(bool): lambda value=False: branches.test(value) if current().staging.loops else bool(value),
    id(warnings.warn): errors.warn,
    id(reversed): lambda items: items[::-1] if isinstance(items, TracedList) else _watched_call(reversed)(items),
    id(range): sources.stored_range,
    id(vars): _vars,
    id(locals): _vars,
    id(functools.reduce): _reduce,
    id(itertools.accumulate): _accumulate,
    id(zip): lambda *iterables, **kwargs: zip(*map(hooks.iterable, iterables), **kwargs),
    id(enumerate): lambda iterable, start=0: enumerate(hooks.iterable(iterable), start),
}


def _watched_call(function: Any) -> Any:
    if function in (isinstance, type, id, callable):
        return function

    def call(*args: Any, **kwargs: object) -> Any:
        if not isinstance(function, type):
            _require_no_effect(function)
        if isinstance(holder := hooks.latest(getattr(function, "__self__", None)), TracedList):
            return getattr(holder, function.__name__)(*args, **kwargs)
        if function is list and len(args) == 1 and isinstance(args[0], TracedList):
            return args[0].copy()
        hooks.note_arguments(function, *args, *kwargs.values())
        if is_users(wrapped := getattr(function, "__wrapped__", None)):  # a cache, say
            reach.note_unrouted(wrapped)
        # A container's own methods only move its items about.
        if isinstance(getattr(function, "__self__", None), list | dict | set | collections.deque):
            looks_up = function.__name__ in ("get", "index", "count", "pop", "setdefault", "__contains__")
            return function(*map(hooks.note_identity, args[:looks_up]), *args[looks_up:], **kwargs)
        result = randomness.call_other(function, args, kwargs, lambda: exposing.call(function, args, kwargs))
        if hasattr(function, "cache_clear") and is_traced((args, result)):
            current().cleanups.append(function.cache_clear)
        return result

    return call


def _is_written_in_python(key: object) -> bool:
    """Whether this is a library's own Python, with no traced form that would know what to do with an object."""
    is_python = isinstance(key, types.FunctionType | types.MethodType | type)
    is_masked = str(getattr(key, "__module__", "")).startswith("numpy.ma")
    return is_python and (is_masked or _package(key) in ("scipy", "pandas")) and table.lookup(key) is None


def _has_array_inside(value: object) -> bool:
    """Whether this is an object of the user's, or of a package's, that a library would take a traced array from."""
    is_array = type(value) not in table.PLAIN_TYPES and is_users(getattr(type(value), "__array__", None))
    return is_array and protocols.carries(value)


def _library_call(function: Any, key: object) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: object) -> Any:
        if "like" in kwargs and is_traced(kwargs["like"]):  # it asks for a NumPy array, which is what that stands for
            del kwargs["like"]
        if current().lists:
            args = tuple(hooks.latest(x) if type(x) is list else x for x in args)
        holder = () if key is function else (function.__self__ if hasattr(function, "__self__") else function,)
        if "out" in kwargs or (id(key) in _OF_FIRST and args and isinstance(args[0], np.ndarray)):
            hooks.unused(kwargs.get("out", args[0] if args else None))
        if key is not isinstance and key is not len:
            hooks.note_arguments(*holder, *args, *kwargs.values())
        given = (*holder, *args, *kwargs.values())
        if key is np.ndarray.item and isinstance(given[0], np.ndarray) and given[0].dtype == object:
            return function(*args, **kwargs)
        if randomness.draws_in_graph(function, args, kwargs):
            return randomness.call_drawing(function, kwargs, lambda: table.call(key, *holder, *args, **kwargs))
        if id(key) in table.EAGER or is_traced(given) or (_is_written_in_python(key) and protocols.carries(given)):
            randomness.check(function, args, kwargs)
            return table.call(key, *holder, *args, **kwargs)
        if (theirs := protocols.overridden(key, (*holder, *args), kwargs)) and protocols.carries(given):
            return theirs()
        if not theirs and key is not isinstance and key is not len and any(map(_has_array_inside, args)):
            return call(*(route(np.asarray)(x) if _has_array_inside(x) else x for x in args), **kwargs)
        return randomness.call(function, args, kwargs)

    return call if key is isinstance or key is len else lambda *args, **kwargs: exposing.call(call, args, kwargs)


def routed_copy(function: Any) -> Any:
    """A function whose calls and subscripts are routed: from its source if that is at hand, else by rebinding."""
    trace, code = current(), function.__code__
    if rewrite.HOOKS in code.co_freevars:  # it was defined inside routed code
        return function
    if function in trace.memo:
        return trace.memo[function]
    found = rewrite.routed(code, function.__globals__)
    if is_users(function) and not trace.is_ambient:
        for holder in function.__globals__, *(function.__closure__ or ()):  # for `global` and `nonlocal`
            trace.kept.note(holder)
    if trace.watch is not None and is_users(function):
        trace.watch.root(function, "")
        hooks.attribute(function, "__code__")  # a notebook's autoreload replaces it
        for name in "__defaults__", "__kwdefaults__":
            if defaults := hooks.attribute(function, name):
                trace.watch.whole(defaults, objects=False)
        for name in sorted(found.unseen) if found else ():
            reach.note_outer(function, name)
    if found is None:
        reach.note_unrouted(function)
        result = _rebound(function)
    else:
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        cells[rewrite.HOOKS] = types.CellType(scopes.Hooks(function))
        closure = tuple(cells[name] for name in found.code.co_freevars)
        result = types.FunctionType(found.code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    trace.memo[function] = result if found else functools.partial(_call_unrouted, function, result)
    return trace.memo[function]


def _call_unrouted(function: Any, rebound: Any, /, *args: object, **kwargs: object) -> Any:
    if function.__name__ == "__init__" and args and dataclasses.is_dataclass(args[0]) and not _has_file(function):
        return _fill_fields(function, *args, **kwargs)
    if function.__name__ not in ("__init__", "__new__"):  # which fill a new object
        _require_no_effect(function)
    reach.note_unrouted(function, *args, *kwargs.values())
    for value in () if current().watch else (*args, *kwargs.values()):
        hooks.note_arguments(value)
    return exposing.call(rebound, args, kwargs)


def _has_file(function: types.FunctionType) -> bool:
    return function.__code__.co_filename != "<string>"


def _fill_fields(init: Callable[..., None], instance: Any, /, *args: object, **kwargs: object) -> None:
    """A dataclass's own `__init__` has no source, so it fills a blank, and what it did there is done again, routed."""
    finishing: list[tuple[object, ...]] = []
    blank = type("Blank", (), {"__post_init__": lambda _, *given: finishing.append(given)})()
    init(blank, *args, **kwargs)
    for name, value in vars(blank).items():
        if instance.__dataclass_params__.frozen:
            hooks.set_attribute(instance, name, value)
        else:
            setattr(hooks.Attributes(instance), name, value)
    for given in finishing:
        route(instance.__post_init__)(*given)


class _Routing:
    """In code without source, stands for a module or function, and routes the calls made through it."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return _rebind(getattr(self._target, name))

    def __call__(self, *args: Any, **kwargs: object) -> Any:
        result = route(self._target)(*args, **kwargs)
        if id(self._target) in _ALLOCATORS and isinstance(result, np.ndarray) and result.dtype.kind in "fc":
            return current().lift(result)
        return result


class _RoutingType(type):
    """Stands for `float` or `int`, which are called, but also serve as dtypes and in `isinstance`."""

    target: Any

    def __call__(cls, *args: Any, **kwargs: object) -> Any:
        return route(cls.target)(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return bool(route(isinstance)(value, cls.target))

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.target, name)

    @property
    def dtype(cls) -> Any:
        return np.dtype(cls.target)


class _RoutingIndex:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, key: Any) -> Any:
        return route(self._target.__getitem__)(key)


def _rebind(value: Any) -> Any:
    if isinstance(value, type):
        routed = id(value) in table.ENTRIES or value.__module__.startswith("numpy.random")
        return _RoutingType(value.__name__, (), {"target": value}) if routed else value
    if value is hasattr or (isinstance(value, types.FunctionType) and hasattr(value, "dispatch")):
        return _Routing(value)
    if isinstance(value, types.ModuleType):
        plain = is_library(value.__name__, getattr(value, "__file__", None) or "") or value in (sys, operator)
        return _Routing(value) if not plain or value.__name__.partition(".")[0] in (*_SCIENTIFIC, "random") else value
    if value is np.r_ or value is np.c_:
        return _RoutingIndex(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc" and type(value) is np.ndarray:
        return current().lift(value)  # so that `data.dot(w)` and `table[index]` reach the table
    routable = callable(value) and (is_users(value) or id(value) in table.ENTRIES or _package(value) in _SCIENTIFIC)
    return _Routing(value) if routable or generators.is_generator(value) else value


def _rebound(function: Any) -> Any:
    code, namespace = function.__code__, dict(function.__globals__)
    for name in rewrite.outer_names(code) - set(code.co_freevars):
        if name in namespace or hasattr(builtins, name):
            namespace[name] = _rebind(namespace.get(name, getattr(builtins, name, None)))

    def write_back(name: str, before: Any) -> None:
        if (value := namespace.get(name)) is not before:
            function.__globals__[name] = value

    for name in {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL"}:
        current().cleanups.append(functools.partial(write_back, name, namespace.get(name)))

    def rebound_cell(cell: Any) -> Any:
        try:
            value = _rebind(cell.cell_contents)
        except ValueError:
            return cell
        return cell if value is cell.cell_contents else types.CellType(value)

    closure = tuple(map(rebound_cell, function.__closure__ or ()))
    return types.FunctionType(code, namespace, function.__name__, function.__defaults__, closure)


table.register(table.ROUTE, route)
table.register(table.SOURCE, routed_copy)
