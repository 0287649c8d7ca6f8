"""`gf.compile`, and the function that it returns."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, context
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.tracing import program
from gradfuse.compiler.tracing.captured.watch import Read, Watch
from gradfuse.compiler.tracing.trace import MAX_NODES
from gradfuse.runtime import modules
from gradfuse.runtime.display.notebook import notebook_html
from gradfuse.runtime.display.passes import Census
from gradfuse.runtime.eager import taping
from gradfuse.runtime.stats import Stats
from gradfuse.runtime.variant import MAX_PATHS, Options, Variant, warn_eager


class StalePathError(GradfuseError, PathError):
    """A new path that cannot be traced, since that would not give the function that was compiled."""


class _Saved(NamedTuple):
    """What `forward` saved on another path than the first."""

    variant: Variant
    values: Any


class Compiled:
    """A function compiled for one signature. Calling it gives the value."""

    def __init__(
        self, fn: Callable[..., Any] | None, options: Options, first: Variant, census: Census | None = None
    ) -> None:
        self._fn, self._options, self._variants, self._census = fn, options, [first], census
        self._module, self._lock, self._warned = first.module, threading.Lock(), False

    @property
    def source(self) -> str:
        """The text of the module that runs."""
        return self._variants[0].text.source

    @property
    def c_source(self) -> str | None:
        """The C text of the native back end; None on the NumPy back end."""
        return self._variants[0].text.c_source

    @property
    def graph(self) -> Graph:
        """The optimised IR."""
        return self._variants[0].graph

    @property
    def stats(self) -> Stats:
        return self._variants[0].stats

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module, with its large constants (.npz) and its C (.c) beside it. A failure loses nothing."""
        modules.save(self._variants[0].text, path)

    def value(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function's result."""
        if context.ACTIVE.get() is not None:
            return program.call_routed(self._traceable(), args, kwargs)
        try:
            return self._module.value(*args, **kwargs)
        except (PathError, LinAlgError) as error:
            return self._other_path("value", args, kwargs, error)

    __call__ = value

    def value_and_grad(self, /, *args: Any, **kwargs: Any) -> Any:
        """`(value, gradient)`, or `((value, aux), gradient)` with `has_aux`."""
        if context.ACTIVE.get() is not None:
            return taping.traced_value_and_grad(
                self._traceable(), args, kwargs, self._options.argnums, self._options.has_aux
            )
        try:
            return self._module.value_and_grad(*args, **kwargs)
        except (PathError, LinAlgError) as error:
            return self._other_path("value_and_grad", args, kwargs, error)
        except TypeError:
            self._variants[0].require_gradient()
            raise

    def grad(self, /, *args: Any, **kwargs: Any) -> Any:
        """The gradient, or `(gradient, aux)` with `has_aux`."""
        value, gradient = self.value_and_grad(*args, **kwargs)
        return (gradient, value[1]) if self._options.has_aux else gradient

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """`(result, saved)`. `saved` owns its data, and can be used again."""
        if self._options.argnums is None:
            self._variants[0].require_gradient()
        try:
            return self._module.forward(*args, **kwargs)  # type: ignore[no-any-return]
        except PathError as error:
            return self._other_path("forward", args, kwargs, error)  # type: ignore[no-any-return]

    def backward(self, saved: Any, cotangent: Any) -> Any:
        """The gradient of the result's product with `cotangent`."""
        if isinstance(saved, _Saved):
            return saved.variant.module.backward(saved.values, cotangent)
        return self._module.backward(saved, cotangent)

    def _plain(self) -> Callable[..., Any]:
        if self._fn is None:
            raise GradfuseError("an unpickled function does not have its plain form", "Use the plain function here.")
        return self._fn

    def _traceable(self, reason: str = "a compiled function is called while another is traced") -> Callable[..., Any]:
        """The plain function, as long as tracing it again would give the one that was compiled."""
        fn, watch = self._plain(), self._variants[0].watch
        if watch is not None and isinstance(changed := watch.replay(), Read):
            raise StalePathError(
                f"{reason}\nIt cannot be traced again, because {changed.label} has changed since gf.compile",
                "Compile again, or use gf.value_and_grad, which follows captured values.",
            )
        return fn

    def _other_path(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> Any:
        def run(variant: Variant) -> Any:
            result = getattr(variant.module, method)(*args)
            return (result[0], _Saved(variant, result[1])) if method == "forward" else result

        first, options = self._variants[0], self._options
        args += tuple(kwargs[name] for name in first.parameters[len(args) :])
        if isinstance(error, LinAlgError):
            if self._fn is None or options.memory_budget is not None or not (first.watch and first.watch.catches):
                raise error
            return self._eagerly(method, self._traceable(str(error)), args)
        for variant in self._variants[1:]:
            try:
                return run(variant)
            except (PathError, first.module.ArgumentError):
                continue
        if self._fn is None or options.memory_budget is not None:  # tracing takes memory that the budget does not cover
            raise error
        fn = self._traceable(str(error))
        with self._lock:
            if len(self._variants) < MAX_PATHS or method == "forward":
                variant = Variant(fn, args, {}, options, Watch(snapshot=True))
                self._variants += [variant] if len(self._variants) < MAX_PATHS else []
                try:
                    return run(variant)
                except PathError:  # a decision so close that rounding settles it
                    if method == "forward":
                        raise
            elif not self._warned:
                self._warned = True
                warn_eager(first.name)
        return self._eagerly(method, fn, args)

    def _eagerly(self, method: str, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        options = self._options
        if method == "value":
            return taping.run_eagerly(lambda *given: program.call_routed(fn, given, {}), *args)
        return taping.value_and_grad(fn, options.argnums, options.has_aux)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (None, self._options, self._variants[0])

    def __repr__(self) -> str:
        first = self._variants[0]
        return f"<compiled {first.name}({', '.join(first.parameters)})>"

    def _repr_html_(self) -> str:
        return notebook_html(self._variants[0])


def compile(
    fn: Callable[..., Any],
    *example_args: Any,
    argnums: int | tuple[int, ...] | None = 0,
    has_aux: bool = False,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_sizes: dict[str, int] | None = None,
    max_nodes: int = MAX_NODES,
) -> Compiled:
    """Compile `fn` and its gradient for arguments like these, with a snapshot of the values that it captures.

    `argnums` picks the arguments to differentiate; None compiles the value alone. With `has_aux`, `fn` returns
    `(value, aux)`, and only the value is differentiated. `optimize=False` skips the passes. `memory_budget`, in
    bytes or as text such as "64MiB", bounds what a gradient call allocates beyond its results; with it, `max_sizes`
    must bound each named size. A trace of more than `max_nodes` operations is refused.
    """
    options = Options(argnums, has_aux, backend, memory_budget, optimize, max_sizes, max_nodes)
    census = Census()
    return Compiled(fn, options, Variant(fn, example_args, {}, options, Watch(snapshot=True), census.observe), census)
