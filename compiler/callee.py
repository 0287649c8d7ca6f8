"""Which public function the user's line was calling when an error arose, read from the frames below that line."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import FrameType

import numpy as np

from gradfuse.compiler.origin import in_library

_TRACING = "gradfuse.compiler.tracing."
_TABLE = f"{_TRACING}table"  # its `call(function, *args)` is on the way to every traced form
_LAYERS = "gradfuse.nn", "gradfuse.optim"  # plain NumPy code, whose own calls mean nothing to the user


def now() -> str:
    """The name of the function that the user's innermost line is calling; "" for an operator, or if there is none."""
    return _named([frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1])


def of_exception(error: BaseException) -> str:
    return _named([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def _named(frames: Sequence[FrameType]) -> str:
    users = [i for i, frame in enumerate(frames) if not in_library(frame)]
    for frame in frames[users[-1] + 1 :] if users else ():
        module = frame.f_globals.get("__name__") or ""
        if module == _TABLE and "args" in frame.f_locals:
            return _of_call(frame.f_locals["function"], frame.f_locals["args"])
        if module.startswith("gradfuse.") and not module.startswith(_TRACING):
            return _of_layer(frame)
    return ""


def _of_layer(frame: FrameType) -> str:
    name = frame.f_code.co_name
    if not frame.f_globals.get("__name__", "").startswith(("gradfuse._", *_LAYERS)):
        return ""
    return next((f"{layer}.{name}" for layer in _LAYERS if name in getattr(sys.modules.get(layer), "__all__", ())), "")


def _of_call(function: object, args: Sequence[object]) -> str:
    name = getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or getattr(function, "__objclass__", object).__module__
    if not name or module in ("operator", "_operator") or module.startswith("gradfuse"):
        return ""
    first = args[0] if args else None
    if isinstance(first, np.ufunc) and (function is np.ufunc or getattr(np.ufunc, name, None) is function):
        method = args[1] if function is np.ufunc else name
        home = next((m for m in ("numpy", "scipy.special") if hasattr(sys.modules.get(m), first.__name__)), "")
        return f"{home}.{first.__name__}.{method}".removesuffix(".__call__").lstrip(".")
    qualified = getattr(function, "__qualname__", name)
    if module.startswith("scipy.stats.") and "." in qualified:  # a method of a distribution, whose class is private
        kind = type(getattr(first, "dist", first)).__name__.removesuffix("_gen").removesuffix("_frozen")
        qualified = f"{kind}.{name}" if hasattr(sys.modules["scipy.stats"], kind) else qualified
    parts = [part for part in module.split(".") if part[0] != "_" and part != "builtins"]
    return ".".join([*parts, qualified.removesuffix(".__call__").removesuffix(".__init__")])
