"""Functions that compile on first call, once per signature, and follow captured values: `gf.grad` and its kin."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing import program
from gradfuse.compiler.tracing.ledger import MAX_NODES
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import TAPE
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import observers, tracebacks
from gradfuse.runtime.compiled import Compiled, compiled_for
from gradfuse.runtime.dispatch import Following
from gradfuse.runtime.display.notebook import notebook_html
from gradfuse.runtime.eager import taping
from gradfuse.runtime.eager.tensor import has_tensors
from gradfuse.runtime.observers import OBSERVERS
from gradfuse.runtime.variant import Options, Variant

_active = context.ACTIVE.get


class Lazy:
    """A function that is made from `fn`. In a trace it adds to that graph; else it compiles when it is called."""

    def __init__(self, fn: Callable[..., Nested], options: Options, *settings: Nested) -> None:
        require_function(fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._settings = fn, options, settings
        # Under a special name, which a trace that captures this object does not take for state to follow.
        self.__variants__ = self._variants()

    def _variants(self) -> Following:
        eager = functools.partial(eagerly, self)
        return Following(self, self._options, Variant.value, eager)

    def _traced(self, args: tuple[Nested, ...], kwargs: dict[str, Nested]) -> Nested:
        raise NotImplementedError

    def __call__(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        try:
            return (
                self._watched(args, kwargs) if _active() is not None or OBSERVERS else self.__variants__(args, kwargs)
            )
        except Exception as error:
            tracebacks.shorten(error)
            raise

    def _watched(self, args: tuple[Nested, ...], kwargs: dict[str, Nested]) -> Nested:
        """A call in a trace, or during a check."""
        if _active() is None:
            observers.tell(self, args, kwargs)
            return self.__variants__(args, kwargs)
        if watch := hooks.watching(self):
            watch.root(self._fn, "")
            watch.root(getattr(self._fn, "__self__", None), "self")
        return self._traced(args, kwargs)

    @tracebacks.shortened
    def compile(self, /, *args: Nested, **kwargs: Nested) -> Compiled:
        """What a call with arguments like these runs, as from `gf.compile`: with a snapshot of captured values."""
        return compiled_for(self.__variants__.plain(), args, dict(sorted(kwargs.items())), self._options)

    def __get__(self, instance: Nested, owner: Nested = None) -> Nested:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Nested:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # used as a decorator
            return name
        return type(self), (self._fn, self._options, *self._settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} of {program.name_of(self._fn)}>"

    def _repr_html_(self) -> str | None:
        """The form that ran last. Before the first call there is none, and a notebook shows the plain repr."""
        last = self.__variants__.last
        return None if last is None else notebook_html(last[0])


def require_function(fn: Nested) -> None:
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Pass the function, not its result.")


def eagerly(fn: Callable[..., Nested], /, *args: Nested, **kwargs: Nested) -> Nested:
    """Run a traced form op by op: on the Tensors' tape if it is given any, and else on one of its own."""
    with program.blaming(program.place_of(fn)):
        if has_tensors((args, kwargs)):
            with TAPE.routing():
                return fn(*args, **kwargs)
        return taping.run_eagerly(fn, *args, **kwargs)


class Gradient(Lazy):
    """Its one setting says whether the value is returned too. The module has a fused function for this."""

    def _variants(self) -> Following:
        eager = taping.value_and_grad(self._fn, self._options.argnums, self._options.has_aux)
        return Following(self._fn, self._options, Variant.value_and_grad, functools.partial(eagerly, eager))

    def _traced(self, args: tuple[Nested, ...], kwargs: dict[str, Nested]) -> Nested:
        return taping.traced_value_and_grad(self._fn, args, kwargs, self._options.argnums, self._options.has_aux)

    def __call__(self, /, *args: Nested, **kwargs: Nested) -> Nested:
        try:
            result = (
                self._watched(args, kwargs) if _active() is not None or OBSERVERS else self.__variants__(args, kwargs)
            )
        except Exception as error:
            tracebacks.shorten(error)
            raise
        if self._settings[0]:
            return result
        return (result[1], result[0][1]) if self._options.has_aux else result[1]

    def __repr__(self) -> str:
        return f"<{'value and ' * self._settings[0]}gradient of {program.name_of(self._fn)}>"


def decorating(fn: Callable[..., Nested] | None, kind: type[Lazy], options: Options, *settings: Nested) -> Nested:
    """The function that is made from `fn` or, without one, a decorator that makes it."""
    return (lambda fn: kind(fn, options, *settings)) if fn is None else kind(fn, options, *settings)


def _maker(name: str, with_value: bool, doc: str) -> Callable[..., Nested]:
    def make(
        fn: Callable[..., Nested] | None = None,
        argnums: int | tuple[int, ...] = 0,
        has_aux: bool = False,
        *,
        backend: str = "numpy",
        memory_budget: int | str | None = None,
        optimize: bool = True,
        max_nodes: int = MAX_NODES,
        device: str | None = None,
        autocast: str | None = None,
        all_reduce: bool = False,
    ) -> Nested:
        placed = device, autocast, all_reduce
        options = Options(argnums, has_aux, backend, memory_budget, optimize, None, max_nodes, *placed)
        return decorating(fn, Gradient, options, with_value)

    make.__name__, make.__qualname__, make.__doc__ = name, name, doc
    return tracebacks.shortened(make)


_HOW = "It compiles on first call, once per signature, and follows captured values. Usable as a decorator."
grad = _maker("grad", False, f"The gradient of `fn`, or `(gradient, aux)` with `has_aux`.\n\n{_HOW}")
value_and_grad = _maker(
    "value_and_grad", True, f"`(value, gradient)` of `fn`, or `((value, aux), gradient)`.\n\n{_HOW}"
)
