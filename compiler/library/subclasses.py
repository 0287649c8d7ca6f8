"""Subclasses of ndarray, such as quantities with units. Their own methods run, and ndarray's part is done here."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.library.numpy_ import creation
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured import kept
from gradfuse.compiler.tracing.define import as_array, asarray, is_traced
from gradfuse.compiler.tracing.python import hooks, protocols, rewrite
from gradfuse.compiler.tracing.python.protocols import routed
from gradfuse.compiler.tracing.table import class_of, is_subclassed
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift, "divmod": np.divmod,
}  # fmt: skip
_COMPARING = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal
}  # fmt: skip
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_REDUCING = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "any": np.logical_or,
    "all": np.logical_and,
}  # fmt: skip
_CONVERTING = "len iter bool float int complex index contains getitem setitem round copy deepcopy".split()
_NOT_VIEWS = frozenset("item tolist nonzero searchsorted flat base __array__ __float__ __int__ __complex__".split())
_KEEPING = (np.empty_like, np.dot, np.inner)  # NumPy's compiled functions whose result is of their argument's class


class Subclassed(context.Disguised):
    """An instance of a subclass, whose elements are traced."""

    __slots__ = ("__dict__", "_gradfuse_array", "_gradfuse_class")
    __array_priority__ = 1000
    kind = property(lambda self: self._gradfuse_class)
    values = property(lambda self: self._gradfuse_array)
    node = property(lambda self: self.values.node)

    def _trace(self) -> Any:
        return self.values._trace()

    def varies(self) -> bool:
        return True

    def constant(self) -> None:
        return None

    def returned(self) -> Array:
        return self.values

    def _found(self, name: str, after: type | None = None) -> tuple[type | None, Any]:
        classes = self.kind.__mro__[self.kind.__mro__.index(after) + 1 :] if after else self.kind.__mro__
        return next(((cls, vars(cls)[name]) for cls in classes if name in vars(cls)), (None, None))

    def member(self, name: str, after: type | None = None) -> Any:
        if name in ("__class__", "__dict__"):
            return self.kind if name == "__class__" else vars(self)
        owner, found = self._found(name, after)
        if after is None and name in vars(self) and not hasattr(type(found), "__set__"):
            return vars(self)[name]
        if owner is None:
            if after is not None or name == "__getattr__" or not hasattr(self.kind, "__getattr__"):
                raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
            return self.member("__getattr__")(name)
        if owner in (np.ndarray, object):
            return _inherited(self, name)
        if isinstance(found, types.FunctionType):
            return functools.partial(routed(found), self)
        if type(found) is property:
            return routed(found.fget)(self)
        return routed(type(found).__get__)(found, self, self.kind) if hasattr(type(found), "__get__") else found

    __getattr__ = member

    def __setattr__(self, name: str, value: object) -> None:
        self.member("__setattr__")(name, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Any:
        return table.call(np.ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: object, types: object, args: Any, kwargs: Any) -> Any:
        return table.call(func, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.values.__array__(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__} of {self.values.node.type}>"

    def __format__(self, spec: str) -> str:
        return repr(self)


def _delegating(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.member(name)(*args)


for _name in (*(side + name for name in _BINARY for side in ("", "r", "i")), *_COMPARING, *_UNARY, *_CONVERTING):
    if hasattr(np.ndarray, f"__{_name}__"):
        setattr(Subclassed, f"__{_name}__", _delegating(f"__{_name}__"))


def _made(array: Array, cls: type) -> Subclassed:
    made = object.__new__(Subclassed)
    kept.put_attribute(
        made,
        "_gradfuse_array",
        array if isinstance(array, Tracer) and array.scalar is False else as_array(asarray(array)),
    )
    kept.put_attribute(made, "_gradfuse_class", cls)
    return made


def _viewed(array: Array, cls: type, parent: object) -> Any:
    """The array as an instance of a class, which is told what it came from."""
    if cls is np.ndarray:
        return array
    (made := _made(array, cls)).member("__array_finalize__")(parent)
    return made


def _disguised(instance: Any, for_good: bool) -> Subclassed:
    if watch := hooks.watching(instance):
        watch.whole(instance)
    shadows, plain = current().shadows, np.ndarray.view(instance, np.ndarray)
    made = _made(shadows.promote(plain) if for_good else plain, type(instance))
    if shadows.covers(plain) and hasattr(instance, "__dict__"):  # either may be written to from now on
        object.__setattr__(made, "__dict__", vars(instance))
    else:
        vars(made).update(kept.attributes(instance))
    return made


def _like(array: Array, example: Any) -> Subclassed:
    """An argument, with its example's class and attributes."""
    made = _made(array, class_of(example))
    vars(made).update(vars(example) if isinstance(example, Subclassed) else kept.attributes(example))
    return made


def _bare(value: Any) -> Any:
    if type(value) in (list, tuple) and any(map(is_subclassed, protocols.operands(value))):
        return type(value)(map(_bare, value))
    if not is_subclassed(value):
        return value
    return value.values if isinstance(value, Subclassed) else np.ndarray.view(hooks.use(value), np.ndarray)


def _call(function: Any, /, *args: object, **kwargs: object) -> Any:
    """What a function gives for plain arrays."""
    return hooks.route(function)(*_bare(args), **{key: _bare(value) for key, value in kwargs.items()})


def _numpy(ufunc: np.ufunc, method: str, /, *args: object, **kwargs: object) -> Any:
    return table.call(np.ufunc, ufunc, method, *args, **kwargs)


def _foremost(values: Any) -> Any:
    found = [table.disguised(x) for x in values if is_subclassed(x)]
    return max(found, key=lambda x: x.member("__array_priority__"), default=None)


def _ufunc(self: Subclassed, ufunc: np.ufunc, method: str, /, *inputs: object, **kwargs: Any) -> Any:
    out = kwargs.get("out", ())
    for value in (*inputs, *out):
        if is_subclassed(value) and class_of(value).__array_ufunc__ is not np.ndarray.__array_ufunc__:  # type: ignore[attr-defined]
            return NotImplemented
    result = _call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)
    if result is None or (first := _foremost(out or inputs)) is None:
        return result
    if out:
        return out if ufunc.nout > 1 else out[0]

    def wrapped(position: int, array: Array) -> Any:
        where = (ufunc, inputs, position) if method == "__call__" else None
        return first.member("__array_wrap__")(as_array(asarray(array)), where, not np.ndim(array))

    return tuple(wrapped(*pair) for pair in enumerate(result)) if ufunc.nout > 1 else wrapped(0, result)


def _function(self: Subclassed, function: Any, types_: object, args: Any, kwargs: Any) -> Any:
    """NumPy's own Python decides what keeps its class, as it does for plain instances."""
    source = getattr(function, "_implementation", None)
    has_any = any(map(is_subclassed, protocols.operands([*args, *kwargs.values()])))
    if function in (np.broadcast_to, np.broadcast_arrays):  # whose Python asks an iterator for the result
        result = _call(function, *args, **kwargs)
        pairs = zip(args, [result] if function is np.broadcast_to else result)
        kept_classes = [_viewed(x, class_of(a), a) if is_subclassed(a) and kwargs.get("subok") else x for a, x in pairs]
        return kept_classes[0] if function is np.broadcast_to else tuple(kept_classes)
    if has_any and isinstance(source, types.FunctionType) and rewrite.routed(source.__code__, source.__globals__):
        return routed(source)(*args, **kwargs)
    keeps = function in _KEEPING and kwargs.get("subok", True) and _foremost(args)
    result = _call(function, *args, **kwargs)
    return _viewed(result, keeps.kind, keeps) if isinstance(keeps, Subclassed) else result


def _defers(self: Subclassed, other: object) -> bool:
    """Whether an array's operator leaves the work to the other operand."""
    if isinstance(other, Tracer) or is_subclassed(other):
        return False
    if hasattr(type(other), "__array_ufunc__"):
        return type(other).__array_ufunc__ is None  # type: ignore[attr-defined]
    return bool(getattr(other, "__array_priority__", -np.inf) > self.member("__array_priority__"))


def _operator(ufunc: np.ufunc, side: str, self: Subclassed, other: object, modulus: None = None) -> Any:
    if side != "r" and _defers(self, other):
        return NotImplemented
    operands = (other, self) if side == "r" else (self, other)
    return _numpy(ufunc, "__call__", *operands, **({"out": (self,)} if side == "i" else {}))


def _reduce(
    ufunc: np.ufunc, self: Subclassed, axis: Any = None, dtype: Any = None, out: Any = None, **rest: Any
) -> Any:
    return _numpy(ufunc, "reduce", self, axis=axis, dtype=dtype, out=out, **rest)


def _accumulate(ufunc: np.ufunc, self: Subclassed, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    flat = operator.methodcaller("ravel")(self) if axis is None else self
    return _numpy(ufunc, "accumulate", flat, axis=axis or 0, dtype=dtype, out=out)


def _mean(self: Subclassed, axis: Any = None, dtype: Any = None, out: Any = None, ddof: int = 0, **rest: Any) -> Any:
    count = np.broadcast_to(asarray(rest.get("where", True)), self.values.shape)
    count = count.sum(axis, keepdims=rest.get("keepdims", False)) - ddof
    total = _reduce(np.add, self, axis, dtype, **rest)
    return _numpy(np.divide, "__call__", total, count.astype(np.result_type(total.dtype, 0.0)), out=out)


def _var(self: Subclassed, axis: Any = None, dtype: Any = None, out: Any = None, ddof: int = 0, **rest: Any) -> Any:
    centre = _mean(self, axis, dtype, **rest | {"keepdims": True})
    return _mean(abs(self - centre) ** 2, axis, dtype, out, ddof, **rest)


def _clip(self: Subclassed, min: object = None, max: object = None, out: object = None) -> Any:
    raised = self if min is None else _numpy(np.maximum, "__call__", self, min)
    return _numpy(np.minimum, "__call__", raised, raised if max is None else max, out=out)


def _view(self: Any, dtype: Any = None, type: Any = None) -> Any:
    if type is None and inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    cls = type or (class_of(self) if is_subclassed(self) else np.ndarray)
    return _viewed(creation.view_(_bare(self), dtype), cls, self)


def _set(self: Subclassed, name: str, value: object) -> None:
    owner, found = self._found(name)
    if owner is np.ndarray:
        setattr(self.values, name, _bare(value))
    elif type(found) is property and found.fset is not None:
        routed(found.fset)(self, value)
    elif hasattr(type(found), "__set__"):
        routed(type(found).__set__)(found, self, value)
    else:
        vars(self)[name] = value


def _rows(self: Subclassed) -> Iterator[Any]:
    return (self[i] for i in range(len(self.values)))  # type: ignore[index]


_METHODS: dict[str, Callable[..., Any]] = {
    "__array_finalize__": lambda self, parent: None,
    "__array_wrap__": lambda self, array, *args, **kwargs: _viewed(_bare(array), self.kind, self),
    "__array_ufunc__": _ufunc,
    "__array_function__": _function,
    "__deepcopy__": lambda self, memo: self.member("__copy__")(),
    "__init__": lambda self, *args, **kwargs: None,
    "__iter__": _rows,
    "__setattr__": _set,
    "__getattribute__": Subclassed.member,
    "view": _view,
    "mean": _mean,
    "var": _var,
    "std": lambda self, *args, **kwargs: _numpy(np.sqrt, "__call__", _var(self, *args, **kwargs)),
    "clip": _clip,
    "cumsum": functools.partial(_accumulate, np.add),
    "cumprod": functools.partial(_accumulate, np.multiply),
}
_METHODS |= {name: functools.partial(_reduce, ufunc) for name, ufunc in _REDUCING.items()}
_METHODS |= {f"__{name}__": functools.partial(_numpy, ufunc, "__call__") for name, ufunc in _UNARY.items()}
_METHODS |= {f"__{name}__": functools.partial(_operator, ufunc, "") for name, ufunc in _COMPARING.items()}
_METHODS |= {
    f"__{side}{name}__": functools.partial(_operator, ufunc, side)
    for name, ufunc in _BINARY.items()
    for side in ("", "r", "i")
}
_NUMBERS: dict[str, Any] = {"__float__": float, "__int__": int, "__complex__": complex, "__index__": operator.index}


def _inherited(self: Subclassed, name: str) -> Any:
    """ndarray's attribute of this name."""
    if name in _METHODS:
        return functools.partial(_METHODS[name], self)
    if name in _NUMBERS:
        return functools.partial(hooks.route(_NUMBERS[name]), self.values)
    if name in ("__array_priority__", "__array__"):
        return 0.0 if name == "__array_priority__" else lambda *args, **kwargs: self.values

    def like(result: object) -> Any:
        is_array = isinstance(result, Tracer) and (result.ndim or not result.scalar) and name not in _NOT_VIEWS
        return _viewed(result, self.kind, self) if is_array else result

    if not callable(getattr(np.ndarray, name)):
        return like(getattr(self.values, name))
    method = getattr(self.values, name)
    return lambda *args, **kwargs: like(method(*_bare(args), **{key: _bare(x) for key, x in kwargs.items()}))


def _keeping(function: Callable[..., Array], always: bool) -> None:
    """A conversion that lets a subclass through, if it is asked to."""
    plain = table.ENTRIES[id(function)][1]

    def convert(*args: Any, **kwargs: Any) -> Any:
        result = plain(*_bare(args), **kwargs)
        if not (args and isinstance(first := args[0], Subclassed) and kwargs.get("subok", always)):
            return result
        is_same = result._view is first.values._view
        return first if is_same else _viewed(result, first.kind, first)

    table.register(function, convert)


def _new(cls: type, shape: Any, dtype: Any = float, buffer: Any = None, **options: Any) -> Any:
    if options.get("offset") or options.get("strides") or not is_traced(buffer):
        raise BadTypeError("an array over traced memory cannot be given an offset or strides", "Take a view of it.")
    return _viewed(creation.view_(_bare(buffer), dtype).reshape(shape, order=options.get("order") or "C"), cls, None)


_keeping(np.array, always=False)
_keeping(np.asarray, always=False)
_keeping(np.asanyarray, always=True)
table.register(np.ndarray.view, _view)
table.register(np.ndarray.__new__, _new)
table.register(table.DISGUISED, _disguised)
table.register(table.DISGUISED_LIKE, _like)
