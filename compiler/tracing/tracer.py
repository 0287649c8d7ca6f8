"""The array that the user's function is given. It has ndarray's interface, and hands every operation to the table."""

from __future__ import annotations

import operator
import sys
import uuid
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from gradfuse.compiler import origin
from gradfuse.compiler.errors import WAY_ON, BadTypeError, EscapeError, GradfuseError
from gradfuse.compiler.ir import Array, DType, Node, context, sizes
from gradfuse.compiler.tracing import table, text
from gradfuse.compiler.tracing.cells import View
from gradfuse.compiler.tracing.foreign_arrays import CONVERSIONS
from gradfuse.compiler.tracing.kinds import Flag, peek
from gradfuse.compiler.tracing.ledger import Ledger

_Method: TypeAlias = Callable[["Tracer", Array], Array]

_OPERATOR = id(table.OPERATOR)


def _binary(ufunc: np.ufunc) -> tuple[_Method, _Method, _Method]:
    def forward(self: Tracer, other: Array) -> Array:
        if type(other) in _PLAIN:
            return table.ENTRIES[_OPERATOR][1](ufunc, self, other)
        if ufunc in (np.matmul, np.multiply) and hasattr(type(other), "tocsr"):  # it would convert this to an array
            return table.call(table.key_of(other.__rmatmul__ if ufunc is np.matmul else other.__rmul__), other, self)
        if getattr(other, "__array_ufunc__", True) is None or not _is_operand(other):
            return NotImplemented
        return table.call(table.OPERATOR, ufunc, self, other)

    def reflected(self: Tracer, other: Array) -> Array:
        if type(other) in _PLAIN:
            return table.ENTRIES[_OPERATOR][1](ufunc, other, self)
        return table.call(table.OPERATOR, ufunc, other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Tracer, other: Array) -> Array:
        if not peek(self.scalar):
            return ufunc(self, other, out=(self,))
        return NotImplemented if self.scalar is True else _in_place_of(self, forward(self, other))

    return forward, reflected, in_place


def _in_place_of(old: Tracer, new: Array) -> Array:
    """What `+=` gives for a scalar argument. A 0-d array would have been changed itself, and kept its dtype."""
    if isinstance(new, Tracer) and not new.shape and (new.dtype == old.dtype or not old.scalar):
        new.scalar = old.scalar
        new._view.cell.link(old._view.cell)
        new._view.cell.cast_doubt()
    return new


def _is_operand(value: object) -> bool:
    """Otherwise the other object gets its turn: a user's vector class, say, or a sparse matrix."""
    return isinstance(value, context.Symbolic | int | float | complex | list | tuple | range) or hasattr(
        value, "__array__"
    )


def _unary(ufunc: np.ufunc) -> Callable[[Tracer], Array]:
    return lambda self: table.ENTRIES[_OPERATOR][1](ufunc, self)


def _escape(what: str) -> GradfuseError:
    error = EscapeError(
        f"a traced value was converted to {what} by code that gradfuse cannot see into, which would lose its gradient",
        f"Use a NumPy function instead, or {WAY_ON}",
    )
    error.callee = error.callee or origin.called()
    return error


def _unpickled(token: str) -> Array:
    trace = context.ACTIVE.get()
    if not isinstance(trace, Ledger) or token not in trace.memo:
        raise GradfuseError(
            "this pickle was made of a traced value, and holds no numbers",
            "Return the value, with has_aux=True if it is not the loss, and pickle it outside the function.",
        )
    return trace.memo[token].__copy__()


class Tracer(context.Symbolic):
    """`scalar` marks an immutable scalar, and `weak` a Python one, which adopts the other operand's dtype.

    `counts` marks a Python bool, which adds as 0 or 1 where NumPy's would take a logical or.
    """

    __slots__ = ("_view", "counts", "scalar", "weak")
    __array_priority__ = 100
    __pandas_priority__ = 5000

    def __init__(self, view: View, scalar: Flag = False, weak: Flag = False) -> None:
        self._view, self.scalar, self.weak = view, scalar, weak
        self.counts: Flag = False

    def _trace(self) -> Ledger:
        return self._view.cell.ledger.checked()

    def _sync(self) -> None:
        """Catch up with changes that were made behind the trace's back. Only a Tensor allows any."""

    @property
    def node(self) -> Node:
        return self._view.read()

    @property
    def shape(self) -> sizes.Shape:
        return self._view.node.type.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        self._view = self.reshape(shape)._view

    @property
    def dtype(self) -> DType:
        return self._view.node.type.dtype

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: sizes.count(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    device = "cpu"
    T = property(np.transpose)
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(lambda self: table.call(np.real, self), lambda self, value: self.real.__setitem__(..., value))
    imag = property(lambda self: table.call(np.imag, self), lambda self, value: self.imag.__setitem__(..., value))

    flat = property(
        lambda self: table.call(np.ndarray.flat, self), lambda self, x: self.flat.__setitem__(slice(None), x)
    )

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if name in CONVERSIONS and (CONVERSIONS, self._view.cell) in self._view.cell.ledger.memo:  # it was a tensor
            return lambda: self
        if member is None:
            raise AttributeError(f"a traced array has no attribute {name!r}")
        if not callable(member):
            return table.call(member, self)
        return lambda *args, **kwargs: table.call(member, self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object) -> Any:
        return table.call(np.ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: object, types: object, args: Any, kwargs: Any) -> Any:
        return table.call(func, *args, **kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return np

    def __getitem__(self, index: object) -> Any:
        return table.call(operator.getitem, self, index)

    def __setitem__(self, index: object, value: object) -> None:
        table.call(operator.setitem, self, index, value)

    def tolist(self) -> Any:
        return table.call(np.ndarray.tolist, self)

    def __len__(self) -> int:
        if not self.shape:
            raise BadTypeError("a scalar has no length and cannot be iterated over")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    def __bool__(self) -> bool:
        if not sizes.agree(self.size, 1):
            raise BadTypeError("the truth of an array with more than one element is ambiguous", "Use .any() or .all().")
        return bool(self._trace().decide(self.astype(bool).reshape(()).node))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise BadTypeError(f"an integer scalar is needed here, not a traced {self.node.type}")
        return int(self._trace().decide(self.node))

    def __int__(self) -> int:
        return operator.index(self.astype(np.int64).reshape(()))

    def _concrete(self, what: str) -> Any:
        """The value, where handing it out can lose no gradient."""
        trace = self._trace()
        if self.node.type.inexact and not trace.is_constant(self.node):
            raise _escape(what)
        return np.array(trace.decide(self.node))

    def __float__(self) -> float:
        return float(self._concrete("a Python float"))

    def __complex__(self) -> complex:
        return complex(self._concrete("a Python complex"))

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.asarray(self._concrete("a plain NumPy array"), dtype)

    def __round__(self, digits: int | None = None) -> Any:
        return table.call(round, self, digits)

    def __copy__(self) -> Any:
        return table.call(np.ndarray.__copy__, self)

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __hash__(self) -> int:
        if not self.scalar or self.dtype.kind not in "iub":
            raise EscapeError("a traced array or float cannot be a key, since its value changes from call to call")
        return hash(int(self))

    def __repr__(self) -> str:
        return self.text("{!r}", sys._getframe(1))

    def __str__(self) -> str:
        return self.text("{!s}", sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return self.text(f"{{:{spec}}}" if spec else "{}", sys._getframe(1))

    def text(self, form: str, caller: FrameType, label: str = "") -> str:
        """All formatting of traced values comes here. `form` is a field for `%` or for `str.format`."""
        label = label or f"<traced {self._view.node.type}>"
        if self._view.cell.ledger is not context.ACTIVE.get():
            return label
        return text.written(lambda: self.node, label, form, peek(self.weak) or peek(self.counts), caller)

    def __reduce__(self) -> tuple[Callable[[str], Array], tuple[str]]:
        """A pickle of a traced value is a copy that stays in its trace."""
        self._trace().memo[token := uuid.uuid4().hex] = self.__copy__()
        return _unpickled, (token,)

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _binary(np.right_shift)
    __divmod__, __rdivmod__ = _binary(np.divmod)[:2]
    __lt__, __le__ = _binary(np.less)[0], _binary(np.less_equal)[0]
    __gt__, __ge__ = _binary(np.greater)[0], _binary(np.greater_equal)[0]
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)


table.PLAIN_TYPES.add(Tracer)
_PLAIN = frozenset({Tracer, float, int})  # operands that have no say in what an operator means
