"""The object through which one routed function reaches the hooks."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import EscapeError, GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import is_library, is_staged, is_users
from gradfuse.compiler.tracing import table, text
from gradfuse.compiler.tracing.captured.reach import note_outer
from gradfuse.compiler.tracing.define import is_traced, operand
from gradfuse.compiler.tracing.flow import branches, deferred, errors, gathering, lists, lookups, loops, sources
from gradfuse.compiler.tracing.flow.deferred import Undecided
from gradfuse.compiler.tracing.flow.holes import UNSET
from gradfuse.compiler.tracing.flow.lists import LookBack, TracedList
from gradfuse.compiler.tracing.flow.sources import Header
from gradfuse.compiler.tracing.flow.staging import Prepare, Restart, Unstageable
from gradfuse.compiler.tracing.python import catching, exposing, protocols
from gradfuse.compiler.tracing.python.expressions import OWN
from gradfuse.compiler.tracing.python.hooks import (
    ORDINARY,
    Attributes,
    Items,
    Updating,
    attribute,
    iterable,
    latest,
    loop,
    note_arguments,
    note_identity,
    overwriting,
    peek,
    route,
    unused,
    use,
)
from gradfuse.compiler.tracing.tables import is_labelled
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_SIGNALS = Unstageable, Prepare, Restart, LookBack


def resolved(value: object) -> object:
    return use(value) if isinstance(value, Undecided) else value


def _ask(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


def _of_subclasses(name: str, a: Any, b: Any) -> Any:
    """An operator with an instance of a subclass of ndarray, whose method goes before ndarray's."""
    plain = name.removeprefix("i")
    a, b = table.disguised(a, for_good=name != plain), table.disguised(b)
    attempts = [(a, name, b), (a, plain, b), (b, f"r{plain}", a)]
    for mine, method, other in attempts if name == plain or not isinstance(a, Tracer) else ():
        if (own := protocols.special(mine, f"__{method}__")) and (result := own(other)) is not NotImplemented:
            return result
    return getattr(operator, f"__{name}__")(a, b)


class Hooks:
    """The hooks of one function, by the names that `rewrite` uses."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._library = not is_staged(function.__module__ or "", function.__code__.co_filename)

    use, peek, resolved, keyed = staticmethod(use), staticmethod(peek), staticmethod(resolved), Items
    iterable = staticmethod(iterable)
    compared = staticmethod(note_identity)
    test, negated = staticmethod(branches.test), staticmethod(branches.negated)
    branch, both, either = staticmethod(branches.branch), staticmethod(branches.both), staticmethod(branches.either)
    each, repeat = staticmethod(loops.each), staticmethod(loops.repeat)
    raising, assertion = staticmethod(errors.raising), AssertionError

    @staticmethod
    def unset() -> object:
        return UNSET

    @staticmethod
    def after(first: None, second: object) -> object:
        return second

    @staticmethod
    def header(function: object, /, *args: object, **kwargs: object) -> Header:
        return Header(function, args, kwargs)

    @staticmethod
    def unpacked(value: object, count: int) -> list[object]:
        items = list(itertools.islice(iterable(value), count + 1))
        if len(items) != count:
            raise ValueError(
                f"{'too many' if len(items) > count else 'not enough'} values to unpack (expected {count})"
            )
        return items

    def gather(self, function: Any, run: gathering.Run, /, *args: Any, **kwargs: Any) -> Any:
        """A list comprehension; or, with `function`, that called on a generator expression."""
        if function is sum:
            return gathering.folded(run, functools.partial(self.binary, "add"), *args or [kwargs.get("start", 0)])
        if function is any or function is all:
            return gathering.found(run, True) if function is any else branches.negated(gathering.found(run, False))
        if function is next:
            return gathering.first(run, *args)
        items = gathering.listed(run)
        return items if function is None else self.route(function)(items, *args, **kwargs)

    def mapping(self, maker: Any, function: Any, *iterables: object) -> gathering.Run:
        """`map(function, *iterables)`, where all of it is taken at once."""

        def run(emit: gathering.Emit, _: object) -> None:
            if maker is map:
                loops.each(Header(zip, iterables, {}), lambda items: emit(self.route(function)(*items)))  # type: ignore[arg-type]
            else:
                for item in self.route(maker)(function, *map(sources.plain, iterables)):
                    emit(item)

        return run

    def loop(self, value: object) -> Any:
        """A loop that has not been rewritten."""
        return loop(value) if self._library or current().eager else loops.reported(loop(value))

    def transposed(self, function: Any, rows: Any) -> Any:
        """`zip(*rows)`."""
        if function is zip and isinstance(rows, TracedList) and (columns := rows.columns()) is not None:
            return iter(columns)
        return self.route(function)(*iterable(rows))

    @staticmethod
    def asking(function: Any) -> Any:
        """A function of the user's, for a caller that only assigns or compares its result."""
        plain = function.__func__ if type(function) is types.MethodType else function
        routed = type(plain) is types.FunctionType and OWN in plain.__code__.co_freevars
        return functools.partial(_ask, function) if routed and "returned" in plain.__code__.co_names else function

    @staticmethod
    def returned(value: object) -> object:
        return value if isinstance(value, Undecided) and sys._getframe(2).f_code is _ask.__code__ else resolved(value)

    @staticmethod
    def identical(a: object, b: object) -> object:
        return deferred.identical(*((a, b) if b is None else map(note_identity, (a, b))))

    @staticmethod
    def within(value: object, holder: object, plain: Callable[[object, object], bool]) -> Any:
        found = lookups.contains(note_identity(holder), value)
        return plain(resolved(value), holder) if found is None else branches.test(found)

    @staticmethod
    def sharing(reads: types.FunctionType) -> None:
        """The variables that a function declares `nonlocal`."""
        for cell in reads.__closure__ or ():
            latest(cell)

    def sharing_globals(self) -> None:
        if (journal := current().journal) is not None:
            journal.root(self._function.__globals__)
            journal.touch(self._function.__globals__)

    @staticmethod
    def current(value: object) -> Any:
        return value if type(value) is Tracer else exposing.stand_in(overwriting(latest(value)))

    @staticmethod
    def subject(value: Any, classes: tuple[Any, ...], *_: object) -> Any:
        """What a `match` statement examines. Its patterns test classes and read attributes with no hook."""
        note_arguments(value)
        if type(value) is tuple:
            value = tuple(map(resolved, value))
        for item in value if type(value) in (tuple, list) else [value]:
            if isinstance(item, Tracer) and table.call(isinstance, item, classes):
                raise GradfuseError("a pattern cannot test the class of a traced value", "Use isinstance.")
        return value

    def imported(self, module: str, name: str) -> None:
        if not self._library and (watch := current().watch):
            holder = importlib.import_module(module, self._function.__globals__.get("__package__"))
            if not is_library(holder.__name__, getattr(holder, "__file__", None) or ""):
                watch.root(holder, holder.__name__)
                watch.step(holder, f".{name}", operator.attrgetter(name), f".{name}", getattr(holder, name))

    def caught(self) -> None:
        """An `except` clause must not take a refusal to trace for a failure of the computation."""
        error = sys.exception()
        for found in () if self._library or error is None else (error, error.__cause__):
            if found is not None and type(found) in (GradfuseError, EscapeError, *_SIGNALS):
                raise found

    def outer(self, value: object, name: str) -> Any:
        if (trace := current()).journal is not None:
            trace.journal.root(value)
        if self._library or trace.watch is None:
            return value
        seen = note_outer(self._function, name, hide=True)
        return seen if isinstance(seen, Tracer) else value

    def route(self, function: object) -> Any:
        catches = current().catching and not self._library
        return catching.raising(function, route(function)) if catches else route(function)

    def trying(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._library else catching.trying()

    @staticmethod
    def truth(value: object) -> Any:
        """The left side of `is True`."""
        return bool(value) if isinstance(value, Tracer) and value.counts else value

    @staticmethod
    def attributes(holder: object) -> Any:
        holder = latest(holder)
        if isinstance(holder, types.ModuleType) and is_library(
            holder.__name__, getattr(holder, "__file__", None) or ""
        ):
            return holder
        return holder if isinstance(holder, Tracer | TracedList) else Attributes(holder)

    @staticmethod
    def items(holder: object) -> Any:
        return holder if isinstance(holder, Tracer) else Items(holder)

    @staticmethod
    def updating(holder: object) -> Any:
        holder = latest(holder)
        return holder if isinstance(holder, Tracer | TracedList) else Updating(holder)

    def name(self, value: object, name: str) -> None:
        if not isinstance(value, Tracer):
            unused(value)
        if isinstance(value, Tracer) and not self._library and name.strip("_"):
            view = value._view
            node = view.cell.node if view.parent is None else view.node
            node.name = node.name or name
            view.cell.name = view.cell.name or (name if view.parent is None else "")
        elif type(value) is np.ndarray and not self._library and context.ACTIVE.get() is not None:
            current().shadows.note_name(value, name)

    @staticmethod
    def class_of(value: object) -> Any:
        return table.call(type, value) if isinstance(value, Tracer) else attribute(latest(value), "__class__")

    @staticmethod
    def unary(name: str, a: object) -> Any:
        method = protocols.special(a, f"__{name}__")
        return method() if method else getattr(operator, name)(a)

    @staticmethod
    def comparison(name: str, a: object, b: object) -> Any:
        if not table.PLAIN_TYPES.issuperset((type(a), type(b))) and protocols.carries([a, b]):
            a, b = table.disguised(a), table.disguised(b)
            for mine, method, other in (a, name, b), (b, _MIRRORED[name], a):
                if (own := protocols.special(mine, f"__{method}__")) is None:
                    break
                if (result := own(other)) is not NotImplemented:
                    return result
        return getattr(operator, name)(a, b)

    @staticmethod
    def binary(name: str, a: object, b: object) -> Any:
        """Python's operator, with the methods of the user's classes, and of sparse matrices, routed."""
        if name.endswith(("div", "mod")) and current().catching:
            catching.check_divisor(a, b)
        if type(a) is np.ndarray:
            a = latest(a)  # evaluating `b` may have written to it
        if type(a) not in ORDINARY or type(b) not in ORDINARY:
            plain = name.removeprefix("i")
            if (table.is_subclassed(a) or table.is_subclassed(b)) and is_traced((a, b)):
                return _of_subclasses(name, a, b)
            if isinstance(a, str) and plain == "mod" and is_traced([*b.values()] if type(b) is dict else b):
                return text.interpolated(a, b, sys._getframe())
            for items, count in ((a, b), (b, a)) if plain == "mul" else ():
                if isinstance(items, list | tuple) and lists.is_count(count):
                    return lists.repeated(items, count)
            if isinstance(a, np.ndarray) and isinstance(b, list | tuple) and is_traced(b):
                b = operand(b)
            elif isinstance(b, np.ndarray) and isinstance(a, list | tuple) and is_traced(a):
                a = operand(a)
            if is_labelled(a) and is_traced(b) and not is_traced(a):
                if plain == "matmul":
                    return table.call(table.OPERATOR, np.matmul, a, b)
                a = a if plain == name else exposing.written(a, b)
            attempts = [(a, name, b), (a, plain, b), (b, f"r{plain}", a)]
            for mine, method, other in attempts:
                bound = getattr(mine, f"__{method}__", None) if not isinstance(mine, type) else None
                sparse = hasattr(type(mine), "tocsr") and is_traced(other) and table.lookup(table.key_of(bound))
                acts = hasattr(type(mine), "matvec") and method in ("mul", "rmul", "matmul")  # a LinearOperator
                if sparse or acts or is_users(getattr(bound, "__func__", None)):
                    if (result := route(bound)(other)) is not NotImplemented:
                        return result
                elif bound is not None and isinstance(mine, np.ndarray | np.generic | list | tuple | str):
                    break  # these do not give way
        return getattr(operator, f"__{name}__")(a, b)
