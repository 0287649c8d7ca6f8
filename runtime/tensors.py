"""What the PyTorch back end adds to a call: its options, and tensors in place of arrays."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.tracing import foreign_arrays, trees
from gradfuse.compiler.tracing.trees import Nested


def require_options(backend: str, device: str | None, autocast: str | None, all_reduce: bool) -> None:
    if backend != "torch":
        if device is not None or autocast is not None or all_reduce:
            raise GradfuseError("device, autocast and all_reduce are for the PyTorch back end", 'Add backend="torch".')
        return
    if autocast not in (None, "bfloat16", "float16"):
        raise BadTypeError(f"there is no autocast to {autocast!r}", 'Use "bfloat16" or "float16".')
    try:
        importlib.import_module("torch")
    except ImportError:
        raise GradfuseError(
            'backend="torch" needs PyTorch', 'Install it, as with pip install "gradfuse[torch]".'
        ) from None


def is_compiling() -> bool:
    """Whether torch.compile is following this call. It can follow a module, but not the dispatcher."""
    return bool(sys.modules["torch"].compiler.is_compiling())


def clock(namespace: Mapping[str, Nested]) -> Callable[[], float]:
    """The time once a module's work is done. An accelerator runs behind the host, so it is waited for."""
    device = namespace.get("_DEVICE")
    if device is None or device.type in ("cpu", "meta"):
        return time.perf_counter
    return lambda: sys.modules["torch"].accelerator.synchronize(device) or time.perf_counter()


def on_tensors(fn: Callable[..., Nested], device: str | None) -> Callable[..., Nested]:
    """A function of arrays as one that takes and gives what a module does."""

    def call(*args: Nested, **kwargs: Nested) -> Nested:
        args, kwargs = foreign_arrays.converted((args, kwargs))
        result, torch = fn(*args, **kwargs), sys.modules["torch"]
        return trees.map_leaves(lambda x: torch.tensor(np.array(x), device=device or "cpu"), result)

    return call
