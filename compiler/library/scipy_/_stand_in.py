"""Objects of ours that take the place of SciPy's, which cannot hold traced values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.trace import current


class _Missing(GradfuseError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


class StandIn(context.Symbolic):
    """Whatever a subclass does not define is refused with `_advice`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that an array's operators give way
    _noun: str
    _advice: str

    def _trace(self) -> Any:
        return current()

    def _is(self, cls: type) -> bool:
        """What `isinstance` would say of SciPy's object."""
        raise NotImplementedError

    def _refused(self, what: str) -> GradfuseError:
        return GradfuseError(f"{self._noun} of traced values does not support {what}", self._advice)

    def _no_operator(self, *args: Any, **kwargs: object) -> NoReturn:
        raise self._refused("this operation")

    @property
    def values(self) -> Array:
        """What a function of dense arrays asks for."""
        raise self._refused("being returned, or used as a dense array")

    def __getattr__(self, name: str) -> Any:
        raise _Missing(f"{self._noun} of traced values does not support .{name}", self._advice)

    __array__ = __bool__ = __pow__ = __setitem__ = __eq__ = __ne__ = _no_operator
    __hash__ = object.__hash__


def intercept(function: Callable[..., Array], cls: type, handler: Callable[..., Any]) -> None:
    """Hand calls of a function that has a traced form to `handler` where the first argument is a `cls`."""
    usual = table.ENTRIES[id(function)][1]
    table.register(function, lambda *a, **k: (handler if a and isinstance(a[0], cls) else usual)(*a, **k))


def _isinstance(value: StandIn, classes: Any) -> bool:
    if isinstance(classes, tuple) or hasattr(classes, "__args__"):
        return any(_isinstance(value, cls) for cls in getattr(classes, "__args__", classes))
    return value._is(getattr(classes, "target", classes))


intercept(isinstance, StandIn, _isinstance)
