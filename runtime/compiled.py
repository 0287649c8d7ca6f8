"""`gf.compile`, and the function that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from numpy.linalg import LinAlgError

from gradfuse.compiler.ir import Graph, context
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.tracing import program
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import exporting, modules, observers, tensors, tracebacks
from gradfuse.runtime.dispatch import Args, Keywords, Snapshot
from gradfuse.runtime.display.notebook import notebook_html
from gradfuse.runtime.display.passes import Census
from gradfuse.runtime.eager import taping
from gradfuse.runtime.observers import OBSERVERS
from gradfuse.runtime.stats import Stats
from gradfuse.runtime.variant import Options, Variant

_active = context.ACTIVE.get


class _Saved(NamedTuple):
    """What `forward` saved on another path than the first."""

    variant: Variant
    values: Nested


def _forward(variant: Variant, args: Args) -> tuple[Nested, _Saved]:
    result, saved = variant.module.forward(*args)
    return result, _Saved(variant, saved)


class Compiled:
    """A function compiled for one signature. Calling it gives the value."""

    def __init__(
        self, fn: Callable[..., Nested] | None, options: Options, first: Variant, census: Census | None = None
    ) -> None:
        self._options, self._first, self._census = options, first, census
        self._module, self._dispatcher = first.module, Snapshot(fn, options, first)

    @property
    def source(self) -> str:
        """The text of the module that runs."""
        return self._first.text.source

    @property
    def c_source(self) -> str | None:
        """The C text of the native back end; None on the NumPy back end."""
        return self._first.text.c_source

    @property
    def graph(self) -> Graph:
        """The optimised IR."""
        return self._first.graph

    @property
    def stats(self) -> Stats:
        return self._first.stats

    @tracebacks.shortened
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module, with its large constants (.npz) and its C (.c) beside it. A failure loses nothing."""
        modules.save(self._first.text, path)

    @tracebacks.shortened
    def export_c(self, dir: str | os.PathLike[str], name: str = "model") -> Path:
        """Write `name`.c and `name`.h, plain C that needs only libm. Returns the path of the first."""
        return exporting.export_c(self._first, dir, name)

    @tracebacks.shortened
    def export_wheel(self, dir: str | os.PathLike[str], name: str = "model", version: str = "0.1.0") -> Path:
        """Write a wheel of the native module, which runs with no compiler and no gradfuse. Returns its path."""
        return exporting.export_wheel(self._first, dir, name, version)

    def value(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        """The function's result."""
        if _active() is not None:
            return program.call_routed(self._traceable(), args, kwargs)
        if OBSERVERS:
            observers.tell(self._dispatcher.fn, args, kwargs)
        try:
            try:
                return self._module.value(*args, **kwargs)
            except (PathError, LinAlgError) as failure:
                return self._dispatcher(Variant.value, self._eager_value, args, kwargs, failure)
        except Exception as error:
            tracebacks.shorten(error)
            raise

    __call__ = value

    def value_and_grad(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        """`(value, gradient)`, or `((value, aux), gradient)` with `has_aux`."""
        if _active() is not None:
            return taping.traced_value_and_grad(
                self._traceable(), args, kwargs, self._options.argnums, self._options.has_aux
            )
        if OBSERVERS:
            observers.tell(self, args, kwargs)
        try:
            try:
                return self._module.value_and_grad(*args, **kwargs)
            except (PathError, LinAlgError) as failure:
                return self._dispatcher(Variant.value_and_grad, self._eager_gradient, args, kwargs, failure)
            except TypeError:
                self._first.require_gradient()
                raise
        except Exception as error:
            tracebacks.shorten(error)
            raise

    def grad(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        """The gradient, or `(gradient, aux)` with `has_aux`."""
        value, gradient = self.value_and_grad(*args, **kwargs)
        return (gradient, value[1]) if self._options.has_aux else gradient

    def forward(self, /, *args: Nested, **kwargs: Nested) -> tuple[Nested, Nested]:
        """`(result, saved)`. `saved` owns its data, and can be used again."""
        try:
            if self._options.argnums is None:
                self._first.require_gradient()
            try:
                return self._module.forward(*args, **kwargs)  # type: ignore[no-any-return]
            except PathError as failure:
                return self._dispatcher(_forward, None, args, kwargs, failure)
        except Exception as error:
            tracebacks.shorten(error)
            raise

    def backward(self, saved: Nested, cotangent: Nested) -> Nested:
        """The gradient of the result's product with `cotangent`."""
        if isinstance(saved, _Saved):
            return saved.variant.module.backward(saved.values, cotangent)
        return self._module.backward(saved, cotangent)

    def _traceable(
        self, reason: str = "a compiled function is called while another is traced"
    ) -> Callable[..., Nested]:
        return self._dispatcher.traceable(reason)

    def _eager_value(self, *args: Nested) -> Nested:
        return taping.run_eagerly(lambda *given: program.call_routed(self._traceable(), given, {}), *args)

    def _eager_gradient(self, *args: Nested) -> Nested:
        return taping.value_and_grad(self._traceable(), self._options.argnums, self._options.has_aux)(*args)

    def __reduce__(self) -> tuple[Nested, ...]:
        return type(self), (None, self._options, self._first)

    def __repr__(self) -> str:
        first = self._first
        return f"<compiled {first.name}({', '.join(first.parameters)})>"

    def _repr_html_(self) -> str:
        return notebook_html(self._first)


class CompiledForTorch(Compiled):
    """Under torch.compile a call goes straight to the module, so there a failed guard is an error."""

    def __init__(self, *args: Nested) -> None:
        super().__init__(*args)
        self._value, self._both = self._module.value, self._module.value_and_grad

    def value(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        return self._value(*args, **kwargs) if tensors.is_compiling() else super().value(*args, **kwargs)

    __call__ = value

    def value_and_grad(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        return self._both(*args, **kwargs) if tensors.is_compiling() else super().value_and_grad(*args, **kwargs)


def compiled_for(fn: Callable[..., Nested], args: Args, kwargs: Keywords, options: Options) -> Compiled:
    census = Census()
    kind = CompiledForTorch if options.backend == "torch" else Compiled
    return kind(fn, options, Variant(fn, args, kwargs, options, Watch(snapshot=True), census.observe), census)


@tracebacks.shortened
def compile(
    fn: Callable[..., Nested],
    *example_args: Nested,
    argnums: int | tuple[int, ...] | None = 0,
    has_aux: bool = False,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_sizes: dict[str, int] | None = None,
    max_nodes: int = MAX_NODES,
    device: str | None = None,
    autocast: str | None = None,
    all_reduce: bool = False,
) -> Compiled:
    """Compile `fn` and its gradient for arguments like these, with a snapshot of the values that it captures.

    `argnums` picks the arguments to differentiate; None compiles the value alone. With `has_aux`, `fn` returns
    `(value, aux)`, and only the value is differentiated. `optimize=False` skips the passes. `memory_budget`, in
    bytes or as text such as "64MiB", bounds what a gradient call allocates beyond its results; with it, `max_sizes`
    must bound each named size. A trace of more than `max_nodes` operations is refused. `device`, `autocast` and
    `all_reduce` are for `backend="torch"`.
    """
    options = Options(
        argnums, has_aux, backend, memory_budget, optimize, max_sizes, max_nodes, device, autocast, all_reduce
    )
    return compiled_for(fn, example_args, {}, options)
