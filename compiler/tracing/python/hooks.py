"""What routed code calls in place of its plain reads, writes and calls. With no trace active, they change nothing."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.ir import context
from gradfuse.compiler.origin import is_users
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.captured.reach import is_users_namespace, note_unrouted
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.define import is_counted, is_traced
from gradfuse.compiler.tracing.flow import aliases, lists, lookups, tabular
from gradfuse.compiler.tracing.flow.deferred import Choice, Deferred, Undecided
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.python import exposing, protocols
from gradfuse.compiler.tracing.shadows import owner
from gradfuse.compiler.tracing.tables import is_frame
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_MISSING = kept.MISSING
_DESCRIBING = frozenset({"shape", "ndim", "size", "dtype", "nnz"})
_WRITING = frozenset("append appendleft extend insert add update clear".split())  # methods that read nothing
_NUMBERS = frozenset({Tracer, np.float64, float, int, bool})
ORDINARY = frozenset({Tracer, np.ndarray, np.float64, float, int})
# Python calls these where no hook can step in, so they run unrouted.
_IMPLICIT = frozenset(
    f"__{name}__"
    for name in (
        "iter next len contains bool float int index array getattr enter exit neg pos abs invert lt le gt ge eq ne "
        "hash str format missing reversed round"
    ).split()
)
_PLAIN_CONTAINERS = (list, tuple, dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


def watching(value: Any) -> Watch | None:
    """The active watch, if `value` is captured state."""
    watch = current().watch
    return watch if watch is not None and watch.knows(value) else None


def writing(holder: object) -> Watch | None:
    """Call this before a write that could leave a stand-in in `holder`. Returns the watch, if that is captured."""
    trace = current()
    if trace.watch is None and not trace.is_ambient:  # nothing tells what is the caller's
        trace.kept.note(holder)
    elif trace.watch is not None and is_users_namespace(holder):
        trace.watch.root(holder, holder.__name__)  # type: ignore[attr-defined]
    return watching(holder)


def unused(value: object) -> None:
    """Take back the `use` of a value that turns out not to be read."""
    if watch := current().watch:
        watch.accesses.unused(value)


def latest(value: Any) -> Any:
    """The stand-in for a plain array or a list that has been given traced values; else the value.

    All that routed code reads or writes comes through here first.
    """
    if type(value) in _NUMBERS:
        return value
    trace = current()
    if isinstance(value, Deferred):
        return latest(value.resolved())
    if isinstance(value, np.ndarray):
        if (shadow := trace.shadows.find(value)) is not None:
            return table.disguised(value) if table.is_subclassed(value) else shadow
        if trace.staging.stale and id(owner(value)) in trace.staging.stale:
            raise trace.staging.stale[id(owner(value))][1]
    value = lists.items_of(value)
    if trace.journal is not None:
        trace.journal.touch(value)
    if type(value) is list and isinstance(view := trace.lists.get(id(value)), lists.TracedList):
        if view.is_traced:
            return view
        del trace.lists[id(value)]
    return value


def use(value: Any) -> Any:
    if type(value) in (int, float) or isinstance(value, Tracer):
        return value
    if isinstance(value := latest(value), Tracer | lists.TracedList):
        return value
    watch = watching(value)
    if implicit := implicit_methods(type(value)):  # type: ignore[arg-type]
        expose(value)
        note_arguments(value, *implicit)
    value = value if watch is None else watch.use(value)
    return exposing.stand_in(value)


def peek(value: object) -> object:
    """`use`, where a value that depends on the path is only assigned, compared or looked up."""
    while isinstance(value, Deferred) and (not isinstance(value, Undecided) or value.is_settled()):
        value = value.resolved()
    return value if isinstance(value, Undecided) else use(value)


def expose(holder: Any) -> None:
    """Put stand-ins in place of an object's arrays, for code that is not routed and would read the plain ones."""
    if current().shadows:
        for name, old in kept.attributes(holder).items():
            if (new := latest(old)) is not old:
                kept.put_attribute(holder, name, new)
                current().cleanups.append(functools.partial(kept.put_attribute, holder, name, old))


def elements(array: Any) -> Iterator[Any]:
    """A plain array's items, each read when it is reached, since a loop may write traced values ahead of itself."""
    return (latest(array)[i] for i in range(len(array)))


@functools.lru_cache(maxsize=1024)
def implicit_methods(cls: type) -> list[Any]:
    methods: list[Any] = [getattr(cls, name, None) for name in sorted(_IMPLICIT)]
    return [m for m in methods if is_users(m) and m.__code__.co_filename != "<string>"]  # not a dataclass's own


def note_arguments(*values: Any) -> None:
    """Code that is not routed may read anything in the captured objects that it is given, and call any function."""
    for value in values:
        if watch := watching(value):
            watch.whole(value)
        elif current().watch is None and type(value) not in ORDINARY:
            writing(value)
        if is_users(function := value.__func__ if isinstance(value, types.MethodType) else value):
            note_unrouted(function)


def note_identity(value: Any) -> Any:
    """An object that is compared, or is a key. Another of its class would not do, as it otherwise does."""
    if type(value) not in ORDINARY and (watch := watching(value)):
        if type(value).__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            copy, value = value, watch.original(value)
            watch.fact(copy, "is", lambda new: new is value)
        elif not isinstance(value, _PLAIN_CONTAINERS):
            watch.whole(value)
    return value


def _store(holder: Any, key: object, old: object, value: object, put: Callable[[Any], None]) -> None:
    """Every write of routed code to an attribute or an item."""
    if isinstance(old, np.ndarray) and latest(old) is value:
        return
    if watch := writing(holder):
        watch.wrote(holder, key, updated=False)
    if isinstance(old, np.ndarray) and isinstance(value, Tracer) and exposing.is_opaque(holder):
        value = value if protocols.carries(holder) else current().shadows.holder_for(value)
        current().cleanups.append(lambda: put(old))
    put(value)


class Attributes:
    """`Attributes(obj).name` is `obj.name`."""

    def __init__(self, holder: Any) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str) -> Any:
        return attribute(object.__getattribute__(self, "holder"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        holder = exposing.replacement(object.__getattribute__(self, "holder"))
        if is_frame(holder) and is_traced(value) and name in holder.columns:
            Items(holder)[name] = value
            return
        if isinstance(holder, np.ndarray) and is_traced(value):
            is_own = table.is_subclassed(holder)
            holder = table.disguised(holder, for_good=True) if is_own else current().shadows.promote(holder)
        if is_users(own := type(holder).__setattr__) and own.__code__.co_filename != "<string>":
            route(own)(holder, name, value)
        else:
            set_attribute(holder, name, value, setattr)

    def __delattr__(self, name: str) -> None:
        delattr(object.__getattribute__(self, "holder"), name)


def set_attribute(holder: Any, name: str, value: object, put: Callable[..., None] = object.__setattr__) -> None:
    """`object.__setattr__`, with a descriptor's method routed."""
    member = next((vars(cls)[name] for cls in type(holder).__mro__ if name in vars(cls)), None)
    if isinstance(holder, context.Disguised) and put is not setattr:
        holder.member("__setattr__", holder.kind.__mro__[-2])(name, value)
    elif is_users(setter := getattr(type(member), "__set__", None)):
        route(setter)(member, holder, value)
    elif isinstance(member, property) and is_users(member.fset):
        route(member.fset)(holder, value)
    else:
        old = kept.attributes(holder).get(name, _MISSING)
        _store(holder, f".{name}", old, value, lambda item: put(holder, name, item))


def _member(holder: Any, name: str) -> tuple[Any, Any]:
    """The object that an attribute is read for, and what its classes hold under that name."""
    classes = type(holder).__mro__
    if isinstance(holder, super) and not isinstance(instance := holder.__self__, type):  # type: ignore[attr-defined]
        classes = type(instance).__mro__
        classes, holder = classes[classes.index(holder.__thisclass__) + 1 :], instance  # type: ignore[attr-defined]
    for cls in classes:
        if name in vars(cls):
            if (watch := current().watch) and not watch.knows(holder) and is_users_namespace(cls):
                watch.root(cls, cls.__name__)  # an object made in the function still reads its class
                watch.step(cls, f".{name}", operator.attrgetter(name), f".{name}", getattr(cls, name, None))
            return holder, vars(cls)[name]
    return holder, None


def has_attribute(holder: Any, name: str) -> bool:
    found = hasattr(holder, name)
    if watch := watching(holder):
        watch.accesses.read(holder, f".{name}")
        watch.fact(holder, f".{name}", lambda new: hasattr(new, name) == found)
    return found


def attribute(holder: Any, name: str) -> Any:
    if isinstance(holder, context.Disguised):
        return holder.member(name)
    if exposing.is_opaque(holder := exposing.replacement(holder)) and name not in _DESCRIBING | exposing.WRITERS:
        holder = holder if name in getattr(holder, "__dict__", ()) else exposing.stand_in(holder)
    instance, member = _member(holder, name)
    getter = getattr(type(member), "__get__", None)
    if is_users(getter) and (hasattr(type(member), "__set__") or name not in kept.attributes(instance)):
        if protocols.carries(instance):
            return route(getter)(member, instance, type(instance))
    elif isinstance(member, property) and member.fget is not None:
        return table.call(table.ROUTE, member.fget)(use(instance))
    if isinstance(member, functools.cached_property) and name not in vars(instance):
        set_attribute(instance, name, table.call(table.ROUTE, member.func)(use(instance)))
    if isinstance(holder, np.ndarray) and (hasattr(np.ndarray, name) or not table.is_subclassed(holder)):
        value = getattr(holder if name in _DESCRIBING else use(holder), name)
        if name == "fill":
            unused(holder)
            _clearing(holder, ...)
        return value
    if (watch := current().watch) and (isinstance(holder, types.ModuleType) or is_users_namespace(holder)):
        watch.root(holder, holder.__name__)  # it may come from an import statement, or from `type`
    missing = member is None and not isinstance(holder, type) and protocols.special(holder, "__getattr__")
    if (
        missing
        and name not in kept.attributes(holder)
        and not hasattr(type(holder), name)
        and protocols.carries(holder)
    ):
        return missing(name)
    try:
        value = getattr(holder, name)
    except AttributeError:
        has_attribute(holder, name)
        raise
    if (watch := watching(holder)) and isinstance(value, context.Symbolic):
        watch.accesses.read(holder, f".{name}")
    elif watch:
        if not hasattr(type(holder), name) and _reads_column(holder, name):
            return value
        if (
            isinstance(value, types.BuiltinMethodType)
            and value.__self__ is holder
            and not isinstance(holder, types.ModuleType)
        ):
            watch.whole(holder, objects=False)
            watch.accesses.read(holder) if name not in _WRITING else None
        else:
            watch.use(holder) if not isinstance(holder, tuple | dict | list | set | collections.deque) else None
            return watch.step(holder, f".{name}", operator.attrgetter(name), f".{name}", value, hide=True)
    elif isinstance(value, types.BuiltinMethodType) and isinstance(holder, list | dict | set | collections.deque):
        writing(holder)
    return value


def _reads_column(holder: object, name: object) -> bool:
    """Whether this is a read of one column of a captured DataFrame, which is then followed."""
    if not is_frame(holder) or not tabular.is_pandas(holder) or not (watch := watching(holder)):
        return False
    return exposing.stand_in(holder) is holder and watch.column(holder, name)


def overwriting(target: Any) -> Any:
    if isinstance(target, np.ndarray) and (watch := watching(target)):
        watch.overwriting(target)
    return target


def _plain_key(key: Any) -> Any:
    """A traced integer is decided when it is hashed, so its value can stay behind in a cache."""
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    if not isinstance(key, Tracer) or key.ndim or key.dtype.kind not in "iub":
        return key
    return bool(key) if key.dtype == bool else operator.index(key)


def _clearing(target: object, key: Any) -> None:
    """A captured array whose elements are all overwritten hands nothing on from the last call."""
    if not isinstance(target, np.ndarray) or not (watch := watching(target)) or is_traced(key):
        return
    if np.size(target[key]) == target.size:
        watch.accesses.wrote(target, None, updated=False)


def _is_stepping(holder: object, key: object) -> bool:
    """Whether a list's index differs from step to step of a loop that is traced once."""
    return not isinstance(holder, dict) and bool(current().staging.loops) and is_counted(key)


def _fills_objects(holder: Any, key: object, value: object) -> bool:
    """Whether traced values go into a row of an array of objects. NumPy would first make an array of them."""
    if not (isinstance(holder, np.ndarray) and isinstance(key, slice) and isinstance(value, list | tuple | Tracer)):
        return False
    return is_traced(value) and getattr(value, "ndim", 1) > 0 and holder[key].shape == (len(value),)


class Items:
    """`Items(obj)[key]` is `obj[key]`."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __getitem__(self, key: Any) -> Any:
        if type(self.holder) is Tracer and not isinstance(key, Undecided):
            return self.holder[key]
        holder = latest(self.holder)
        if isinstance(key, Choice) and lookups.is_by_label(holder):
            return lookups.read({Choice.of(label).code: item for label, item in use(holder).items()}, key.code)
        key = use(key) if isinstance(key, Undecided) else key
        if isinstance(holder, lists.TracedList):
            return holder[key]
        if type(holder) in _PLAIN_CONTAINERS or isinstance(holder, tuple):
            if isinstance(key, slice):
                return use(holder)[key]
            if _is_stepping(holder, key):
                return lists.read(use(holder), key)
            if type(holder) is dict and current().staging.loops and is_counted(key):
                return lookups.read(use(holder), key)
            key = note_identity(key) if isinstance(holder, dict) else operator.index(key)
            try:
                value = holder[key]
            except LookupError:
                use(holder)
                raise
            if (watch := watching(holder)) and not isinstance(value, context.Symbolic):
                return watch.step(holder, (key,), operator.itemgetter(key), f"[{key!r}]", value, hide=True)
            return value
        if _reads_column(holder, key):
            return holder[key]
        holder = use(holder)
        if table.is_subclassed(holder) and is_traced(key):
            return table.disguised(holder)[key]
        if isinstance(holder, np.ndarray) and is_traced(key):
            return aliases.part_of(holder, key)
        if current().staging.loops and tabular.is_pandas(holder) and (found := tabular.read(holder, key)) is not None:
            return found
        if isinstance(holder, np.ndarray | type | context.Symbolic) or not hasattr(type(holder), "__getitem__"):
            return holder[key]
        return table.call(table.ROUTE, holder.__getitem__)(key)

    def __setitem__(self, key: Any, value: object) -> None:
        holder = latest(self.holder)
        _clearing(overwriting(holder), key)
        if isinstance(holder, np.flatiter) and is_traced((key, value)):
            holder = current().shadows.promote(holder.base).flat
        if isinstance(holder, context.Disguised) or (table.is_subclassed(holder) and is_traced((key, value))):
            table.disguised(holder, for_good=True)[key] = value  # type: ignore[index]
        elif isinstance(holder, np.ndarray) and holder.dtype != object and is_traced((key, value)):
            table.call(operator.setitem, holder, key, value)
        elif _fills_objects(holder, key, value):
            writing(holder)
            for position, item in enumerate(value):  # type: ignore[var-annotated, arg-type]
                holder[key][position] = item
        elif isinstance(holder, lists.TracedList):
            holder[key] = value
        elif type(holder) is list and _is_stepping(holder, key):
            lists.write(use(holder), key, value)
        elif type(holder) in _PLAIN_CONTAINERS and not isinstance(key, slice):
            key = _plain_key(key)
            old = holder.get(key, _MISSING) if isinstance(holder, dict) else holder[key]
            _store(holder, (key,), old, value, lambda item: holder.__setitem__(key, item))
        elif is_users(method := getattr(type(holder), "__setitem__", None)):
            route(method)(holder, key, value)
        elif (target := exposing.written(holder, key, value)) is not None:
            target[key] = value
        else:
            followed = np.ndarray, Tracer, dict, list, collections.deque
            if current().journal is not None and not isinstance(holder, followed):
                raise Unstageable(f"it assigns to an item of a {type(holder).__name__}")
            writing(holder)
            exposing.stand_in(holder)[key] = value

    def __delitem__(self, key: Any) -> None:
        holder = latest(self.holder)
        del (holder.spelled_out() if isinstance(holder, lists.TracedList) else holder)[key]


class _UpdatedColumn:
    """`frame[key]` in `frame[key] += x`. The result is assigned back, so it need not be computed in place."""

    def __init__(self, column: Any) -> None:
        self.column = column


def _update_column(name: str) -> Any:
    return lambda self, other: getattr(operator, f"__{'' if is_traced(other) else 'i'}{name}__")(self.column, other)


class _UpdatedEntries:
    """`matrix[key]` in `matrix[key] += x`. A sparse matrix of traced values takes the change, and is not read."""

    def __init__(self, matrix: Any, key: object) -> None:
        self.matrix, self.key = matrix, key


def _update_entries(name: str) -> Any:
    def update(self: _UpdatedEntries, other: object) -> object:
        if (target := exposing.written(self.matrix, self.key, other)) is None:
            return getattr(operator, f"__i{name}__")(use(self.matrix)[self.key], other)
        return target.updated(self.key, getattr(operator, f"__{name}__"), other)

    return update


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor":
    setattr(_UpdatedColumn, f"__i{_name}__", _update_column(_name))
    setattr(_UpdatedEntries, f"__i{_name}__", _update_entries(_name))


def _may_update(holder: object, value: object, step: str) -> None:
    """`+=` changes a list or an array in place."""
    if isinstance(value, list | set | dict | collections.deque | np.ndarray):
        if watch := watching(holder):
            watch.root(value, watch.label(holder) + step)
        writing(value)


def _update(holder: dict[object, object], /, *others: Any, **named: object) -> None:
    for key, value in dict(*others, **named).items():
        Items(holder)[key] = value


class Updating:
    """The target of `obj.name += x`, `obj[key] += x` or `obj.append(x)`.

    Its old value is not watched, or a function that counts its calls would be traced on each one.
    """

    def __init__(self, holder: Any) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str) -> Any:
        holder = exposing.replacement(object.__getattribute__(self, "holder"))
        value = getattr(holder, name)
        if callable(value) and not isinstance(value, types.BuiltinMethodType):
            return attribute(holder, name)
        if isinstance(value, np.ndarray) and watching(value) and watching(holder):  # read already, as a buffer is
            return overwriting(latest(attribute(holder, name)))
        if name == "update" and type(holder) is dict:
            return functools.partial(_update, holder)
        if watch := writing(holder):
            watch.wrote(holder, None if callable(value) else f".{name}", updated=True)
        _may_update(holder, value, f".{name}")
        return exposing.stand_in(latest(value))

    __setattr__ = Attributes.__setattr__

    def __getitem__(self, key: Any) -> Any:
        holder = object.__getattribute__(self, "holder")
        if isinstance(overwriting(holder), np.ndarray) and (watch := watching(holder)):
            watch.accesses.read(holder)
        if tabular.is_pandas(holder):
            return _UpdatedColumn(Items(holder)[key])
        if hasattr(type(holder), "tocsr"):
            return _UpdatedEntries(holder, key)
        if type(holder) not in _PLAIN_CONTAINERS or isinstance(key, slice) or _is_stepping(holder, key):
            return Items(holder)[key] if is_traced((holder, key)) else holder[key]
        if watch := writing(holder):
            watch.wrote(holder, (key,), updated=True)
        _may_update(holder, holder[key], f"[{key!r}]" if watch else "")
        return exposing.stand_in(latest(holder[key]))

    def __setitem__(self, key: Any, value: object) -> None:
        Items(object.__getattribute__(self, "holder"))[key] = value


def route(function: Any) -> Any:
    return function if context.ACTIVE.get() is None else table.call(table.ROUTE, function)


def iterable(value: Any) -> Any:
    if type(value := latest(value)) is np.ndarray and value.ndim:
        return elements(value)
    method = getattr(type(value), "__iter__", None)
    if method is None and is_users(getter := getattr(type(value), "__getitem__", None)):
        note_arguments(value, getter)
    return route(method)(value) if is_users(method) else value


def loop(value: Any) -> Any:
    items, trace = iterable(value), current()
    return items if trace.eager else trace.marking(iter(items))
