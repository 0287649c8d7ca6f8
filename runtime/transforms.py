"""`gf.jacobian`, `gf.hessian`, `gf.hvp` and `gf.vmap`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import derivatives, jacobians, mapping
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing.attempts import attempted
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.compiler.tracing.program import listed_argnums, trace_program
from gradfuse.runtime import tracebacks
from gradfuse.runtime.lazy import Lazy, decorating
from gradfuse.runtime.variant import Options


class Jacobian(Lazy):
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return jacobians.jacobian(self._fn, args, kwargs, *self._settings)


class Hessian(Lazy):
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return jacobians.hessian(self._fn, args, kwargs, *self._settings)


class _Sparse(Lazy):
    @tracebacks.shortened
    def sparsity(self, /, *args: Any, **kwargs: Any) -> Any:
        """The pattern for arguments like these, as a sparse array of bools. It is the same at every point."""
        with context.untraced():
            watch, has_aux, most = Watch(), self._settings[1], self._options.max_nodes
            traced = attempted(functools.partial(trace_program, self, args, kwargs, None, has_aux, watch, most), watch)
        return traced.value.build(np.ones(node.type.elements, bool) for node in traced.graph.outputs)


class SparseJacobian(_Sparse, Jacobian):
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from gradfuse.compiler.autodiff.sparsity import compression  # it imports SciPy

        return compression.jacobian(self._fn, args, kwargs, *self._settings)


class SparseHessian(_Sparse, Hessian):
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from gradfuse.compiler.autodiff.sparsity import compression

        return compression.hessian(self._fn, args, kwargs, *self._settings)


class Hvp(Lazy):
    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        super().__init__(fn, options)
        with contextlib.suppress(TypeError, ValueError):  # then the arguments get numbers for names
            first, *rest = inspect.signature(fn).parameters.values()
            name = "v"
            while any(parameter.name == name for parameter in (first, *rest)):
                name += "_"
            self.__signature__ = inspect.Signature([first, first.replace(name=name), *rest])

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return derivatives.hvp(self._fn, args, kwargs)


class Vmap(Lazy):
    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return mapping.vmap(self._fn, args, kwargs, *self._settings)


def jacobian(
    fn: Callable[..., Any] | None = None,
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    sparse: bool = False,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """The Jacobian of `fn`, with the result's axes before the argument's; or `(jacobian, aux)` with `has_aux`.

    It is one batched pass, forward or reverse by the sizes. Like `gf.grad`, it compiles on first call.
    With `sparse` it is a `scipy.sparse.csr_array` over the flattened result and argument, and `.sparsity` its pattern.
    """
    listed_argnums(argnums)
    options = Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes)
    return decorating(fn, SparseJacobian if sparse else Jacobian, options, argnums, has_aux)


def hessian(
    fn: Callable[..., Any] | None = None,
    argnums: int | tuple[int, ...] = 0,
    has_aux: bool = False,
    *,
    sparse: bool = False,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """The Jacobian of `fn`'s Jacobian, or `(hessian, aux)` with `has_aux`. It compiles on first call.

    With `sparse`, `fn` must give a scalar, and the result is as that of `gf.jacobian` is.
    """
    listed_argnums(argnums)
    options = Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes)
    return decorating(fn, SparseHessian if sparse else Hessian, options, argnums, has_aux)


def hvp(
    fn: Callable[..., Any] | None = None,
    *,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """A function `(x, v, *rest)` that gives the Hessian of `fn(x, *rest)` times `v`, as SciPy's `hessp` does.

    The Hessian is never formed. It compiles on first call.
    """
    return decorating(fn, Hvp, Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes))


def vmap(
    fn: Callable[..., Any] | None = None,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """`fn`, mapped over an axis of its arguments in one batched pass, as in JAX. It compiles on first call.

    `in_axes` is one axis or a tuple with an entry for each positional argument, and `out_axes` says where each result
    has that axis. None stands for a value that all rows share, and an entry may be nested like its value.
    """
    mapping.require_axes(in_axes, "in_axes")
    mapping.require_axes(out_axes, "out_axes")
    options = Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes)
    return decorating(fn, Vmap, options, in_axes, out_axes)
