"""`gf.black_box`: a way on for code that cannot be traced."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.library.foreign import call_back
from gradfuse.compiler.ops.differences import DIFFERENCED
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.define import is_traced
from gradfuse.compiler.tracing.python import hooks


class _BlackBox:
    def __init__(self, fn: Callable[..., Any], step: float | None, elementwise: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings = fn, {"path": (), "step": step, "elementwise": elementwise}

    @property
    def _is_named(self) -> bool:
        """Whether it has taken its function's name, as a decorator does."""
        return getattr(sys.modules.get(self.__module__), getattr(self, "__qualname__", ""), None) is self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_traced(trees.flatten((args, kwargs))[0]):
            hooks.note_arguments(self._fn, *args, *kwargs.values())
            return self._fn(*args, **kwargs)
        return call_back(self if self._is_named else self._fn, args, kwargs, DIFFERENCED, self._settings)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bound = self._fn if instance is None else self._fn.__get__(instance, owner)
        return self if bound is self._fn else _BlackBox(bound, self._settings["step"], self._settings["elementwise"])  # type: ignore[arg-type]


def black_box(
    fn: Callable[..., Any] | None = None, *, step: float | None = None, elementwise: bool | None = None
) -> Any:
    """`fn` as an op that is called as it stands, and differentiated by central differences. Usable as a decorator.

    A gradient costs two calls for each element that is differentiated; or two for each argument with `elementwise`,
    which a ufunc is taken to be. `step` is relative to each element, and should grow with the noise in `fn`.
    """
    if step is not None and not (isinstance(step, float) and 0 < step < 1):
        raise BadTypeError(f"step must be a float between 0 and 1, not {step!r}", "Leave it out, or pass 1e-4, say.")
    if fn is None:
        return functools.partial(black_box, step=step, elementwise=elementwise)
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Write gf.black_box(fn)(x).")
    is_ufunc = isinstance(fn, np.ufunc) and fn.signature is None
    return _BlackBox(fn, step, is_ufunc if elementwise is None else bool(elementwise))
