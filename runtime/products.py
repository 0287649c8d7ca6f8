"""`gf.jvp` and `gf.vjp`. They are given their function in each call, so what they compile is kept by function."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.autodiff import derivatives
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.captured import randomness
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.compiler.tracing.program import positions
from gradfuse.runtime import observers, tracebacks
from gradfuse.runtime.dispatch import Following
from gradfuse.runtime.eager import taping
from gradfuse.runtime.eager.tensor import has_tensors
from gradfuse.runtime.lazy import Lazy, eagerly, require_function
from gradfuse.runtime.variant import Options, Variant

_MOST_FUNCTIONS = 32


class _Same:
    """A function as a key: equal to itself alone, though a method is made anew each time that it is named."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._key = (id(fn.__func__), id(fn.__self__)) if isinstance(fn, types.MethodType) else id(fn)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._key == other._key


@functools.lru_cache(_MOST_FUNCTIONS)
def _kept(make: Callable[..., Any], same: _Same, *settings: object) -> Any:
    return make(same.fn, *settings)


class Jvp(Lazy):
    __signature__ = inspect.signature(lambda primals, tangents: None)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return derivatives.jvp(self._fn, args[0], args[1], *self._settings)


def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """`(fn(*primals), its slope along the tangents)`, and then `aux` with `has_aux`, as in JAX."""
    require_function(fn)
    if (
        not isinstance(primals, tuple | list)
        or not isinstance(tangents, tuple | list)
        or not 0 < len(primals) == len(tangents)
    ):
        raise BadTypeError("primals and tangents must be tuples of one length", "Write gf.jvp(fn, (x,), (v,)).")
    options = Options(None, False, backend, memory_budget, optimize, max_nodes=max_nodes)
    if context.ACTIVE.get() is not None:
        return derivatives.jvp(fn, primals, tangents, has_aux)
    return _kept(Jvp, _Same(fn), options, has_aux)(tuple(primals), tuple(tangents))


class Pullback:
    """The primals' cotangents, as a tuple, from the result's. It owns its data, and can be called again."""

    def __init__(
        self,
        fn: Callable[..., Any],
        primals: object,
        has_aux: bool,
        variant: Variant | None,
        saved: object,
        hidden: object,
    ) -> None:
        primals, hidden = trees.map_leaves(taping.private_copy, (primals, hidden))
        # Under a special name, which a trace that captures this object does not take for state to follow.
        self.__state__ = fn, primals, has_aux, variant, saved, hidden

    def __call__(self, cotangent: object) -> Any:
        _, primals, _, variant, saved, _ = self.__state__
        if context.ACTIVE.get() is not None:
            return self._traced(primals, cotangent)
        if variant is None or has_tensors(cotangent):
            return eagerly(self._traced, primals, cotangent)
        return variant.module.backward(saved, cotangent)

    def _traced(self, primals: Any, cotangent: object) -> Any:
        fn, _, has_aux, variant, _, hidden = self.__state__
        if variant is not None and variant.draws:
            raise GradfuseError(
                f"a pullback cannot be traced, because {variant.name} draws random numbers", "Call gf.vjp inside."
            )
        if variant is not None and variant.watch is not None:
            now = variant.watch.replay()
            if not isinstance(now, list) or not all(np.array_equal(a, b, True) for a, b in zip(now, hidden)):
                raise GradfuseError(
                    f"a pullback cannot be traced, because what {variant.name} captures has changed since gf.vjp",
                    "Call gf.vjp again.",
                )
        return derivatives.vjp(fn, primals, has_aux)[1](cotangent)


def _forwards(fn: Callable[..., Any], options: Options) -> Following:
    count, has_aux = len(positions(options.argnums)), options.has_aux

    def compiled(variant: Variant, given: tuple[Any, ...]) -> tuple[Any, Pullback]:
        result, saved = variant.module.forward(*given)
        return result, Pullback(fn, given[:count], has_aux, variant, saved, given[count:])

    def eager(*primals: object) -> tuple[Any, Pullback]:
        def forward(*given: object) -> object:
            found = derivatives.vjp(fn, given, has_aux)[::2]
            randomness.require_no_draws("gf.vjp, where it runs eagerly,")
            return found

        result = eagerly(forward, *primals)
        result = result if has_aux else result[0]
        return result, Pullback(fn, primals, has_aux, None, None, ())

    return Following(fn, options, compiled, eager)


def vjp(
    fn: Callable[..., Any],
    *primals: Any,
    has_aux: bool = False,
    backend: str = "numpy",
    memory_budget: int | str | None = None,
    optimize: bool = True,
    max_nodes: int = MAX_NODES,
) -> Any:
    """`(fn(*primals), pullback)`, and then `aux` with `has_aux`, as in JAX.

    `pullback(cotangent)` gives a tuple with the cotangent of each primal.
    """
    require_function(fn)
    if not primals:
        raise BadTypeError("gf.vjp has nothing to differentiate", "Write gf.vjp(fn, x).")
    options = Options(tuple(range(len(primals))), has_aux, backend, memory_budget, optimize, max_nodes=max_nodes)
    if context.ACTIVE.get() is not None:
        return derivatives.vjp(fn, primals, has_aux)
    if observers.OBSERVERS:
        observers.tell(observers.Differentiated(fn, options.argnums, has_aux), primals, {})
    try:
        result, pullback = _kept(_forwards, _Same(fn), options)(primals, {})
    except Exception as error:
        tracebacks.shorten(error)
        raise
    return (result[0], pullback, result[1]) if has_aux else (result, pullback)
