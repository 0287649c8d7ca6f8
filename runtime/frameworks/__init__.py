"""`gf.to_torch` and `gf.to_jax`. Each imports its framework only when it is called."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.runtime import tracebacks
from gradfuse.runtime.lazy import require_function
from gradfuse.runtime.variant import Options


def _maker(package: str, title: str) -> Callable[..., Any]:
    def make(
        fn: Callable[..., Any],
        *,
        backend: str = "numpy",
        memory_budget: int | str | None = None,
        optimize: bool = True,
        max_nodes: int = MAX_NODES,
    ) -> Any:
        require_function(fn)
        options = Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes)
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise GradfuseError(f"gf.to_{package} needs {title}: {error}", f"Run `pip install {package}`.") from None
        return importlib.import_module(f"{__name__}.{package}_").wrapped(fn, options)

    make.__name__ = make.__qualname__ = f"to_{package}"
    make.__doc__ = f"""A NumPy function as a differentiable op of {title}.

    Like `gf.grad`, it compiles on first call, once per signature, and follows captured values.
    """
    return tracebacks.shortened(make)


to_torch, to_jax = _maker("torch", "PyTorch"), _maker("jax", "JAX")
