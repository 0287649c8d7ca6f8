"""Functions that compile on first call, once per signature, and follow captured values: `gf.grad` and its kin."""

from __future__ import annotations

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradfuse.compiler.backends.numpy.checks import ArgumentError
from gradfuse.compiler.errors import BadTypeError, EscapeError, GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.compiler.tracing.captured.watch import Read, Watch
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trace import MAX_NODES, TAPE
from gradfuse.runtime.display.notebook import notebook_html
from gradfuse.runtime.eager import taping
from gradfuse.runtime.eager.tensor import Tensor
from gradfuse.runtime.variant import MAX_PATHS, Options, Variant, warn_eager

_MOST_SIGNATURES = 256
_MISS: Any = object()


class Variants:
    """A function's compiled forms, for each signature, path and state of what it captures.

    `run(variant, arguments)` calls one of them, and `eager(*args, **kwargs)` stands in where none will do.
    """

    def __init__(
        self, fn: Callable[..., Any], options: Options, run: Callable[[Variant, Any], Any], eager: Callable[..., Any]
    ) -> None:
        self._fn, self._options, self._call, self._eager = fn, options, run, eager
        self._variants: dict[Any, list[Variant]] = {}
        self._last: tuple[Variant, int, list[str]] | None = None
        self._follow: set[Any] = set()  # captured values that have been seen to change
        self._lock, self._warned, self._restarts = threading.RLock(), False, 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, last = sorted(kwargs), self._last
        given = (*args, *[kwargs[name] for name in names]) if kwargs else args
        alike = last is not None and last[1] == len(args) and last[2] == names
        if last is not None and alike and (result := self._run(last[0], given, names)) is not _MISS:
            return result
        return self._find(args, {name: kwargs[name] for name in names}, given)

    def _run(self, variant: Variant, given: tuple[Any, ...], names: list[str], hidden: Any = None) -> Any:
        assert variant.watch is not None
        hidden = variant.watch.replay() if hidden is None else hidden
        if isinstance(hidden, Read):
            return _MISS
        try:
            return self._call(variant, (*given, *hidden))
        except (ArgumentError, PathError, EscapeError):  # the last for a Tensor
            return _MISS
        except np.linalg.LinAlgError:
            if not variant.watch.catches or self._options.memory_budget is not None:
                raise
        count = len(given) - len(names)
        return self._eager(*given[:count], **dict(zip(names, given[count:])))

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], given: tuple[Any, ...]) -> Any:
        leaves, tree = trees.flatten(given)
        if has_tensors(leaves):
            return self._eager(*args, **kwargs)
        if any(isinstance(leaf, trees.Spec | context.Symbolic) for leaf in leaves):
            raise BadTypeError(
                "this call needs arrays, not a gf.spec or a traced value", "Pass the data, or use gf.compile."
            )
        columns = tuple(map(tables.is_labelled, leaves))
        key = tree, tuple(kwargs), tuple(program.leaf_type(leaf, "an argument") for leaf in leaves), columns
        with self._lock:
            variants = self._variants[key] = self._variants.pop(key, [])
            if len(self._variants) > _MOST_SIGNATURES:
                del self._variants[next(iter(self._variants))]
            paths, changed, elsewhere = 0, None, None
            for variant in reversed(variants):
                assert variant.watch is not None
                if isinstance(hidden := variant.watch.replay(), Read):
                    changed = changed or hidden
                    self._follow.add(hidden.path)
                elif (result := self._run(variant, given, list(kwargs), hidden)) is not _MISS:
                    self._last = variant, len(args), list(kwargs)
                    return result
                else:
                    paths, elsewhere = paths + 1, functools.partial(self._call, variant, (*given, *hidden))
            if elsewhere is not None and self._options.memory_budget is not None:
                return elsewhere()  # it raises: tracing another path would take memory that the budget does not cover
            if paths < MAX_PATHS:
                self._note_restart(None if paths else changed)
                variant, hidden = self._compile(args, kwargs)
                variants[:] = [*variants[1 - 2 * MAX_PATHS :], variant]
                self._last = variant, len(args), list(kwargs)
                if (result := self._run(variant, given, list(kwargs), hidden)) is not _MISS:
                    return result
            elif not self._warned:
                self._warned = True
                warn_eager(program.name_of(self._fn))
        return self._eager(*args, **kwargs)

    def _note_restart(self, changed: Read | None) -> None:
        self._restarts += changed is not None
        if changed is not None and self._restarts == 2 * MAX_PATHS:
            self._restarts += 1
            message = f"{program.name_of(self._fn)} is compiled again each time that {changed.label} changes"
            warnings.warn(f"{message}, which is slow; pass it as an array argument", RuntimeWarning, stacklevel=5)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, list[Any]]:
        watch = Watch(self._follow)
        try:
            variant = Variant(self._fn, args, kwargs, self._options, watch)
        except GradfuseError:
            if not watch.hidden:
                raise
            # Something that can be done to a constant cannot be done to an input, so compile the values in.
            watch = Watch()
            variant = Variant(self._fn, args, kwargs, self._options, watch)
        return variant, watch.take_examples()


class Lazy:
    """A function that is made from `fn`. In a trace it adds to that graph; else it compiles when it is called."""

    def __init__(self, fn: Callable[..., Any], options: Options, *settings: Any) -> None:
        require_function(fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options, self._settings = fn, options, settings
        # Under a special name, which a trace that captures this object does not take for state to follow.
        self.__variants__ = self._variants()

    def _variants(self) -> Variants:
        eager = functools.partial(eagerly, self)
        return Variants(self, self._options, lambda variant, given: variant.module.value(*given), eager)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if context.ACTIVE.get() is None:
            return self.__variants__(args, kwargs)
        if watch := hooks.watching(self):
            watch.root(self._fn, "")
            watch.root(getattr(self._fn, "__self__", None), "self")
        return self._traced(args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # used as a decorator
            return name
        return type(self), (self._fn, self._options, *self._settings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} of {program.name_of(self._fn)}>"

    def _repr_html_(self) -> str | None:
        """The form that ran last. Before the first call there is none, and a notebook shows the plain repr."""
        last = self.__variants__._last
        return None if last is None else notebook_html(last[0])


def require_function(fn: Any) -> None:
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Pass the function, not its result.")


def has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in trees.flatten(value)[0])


def eagerly(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a traced form op by op: on the Tensors' tape if it is given any, and else on one of its own."""
    with program.blaming(program.place_of(fn)):
        if has_tensors((args, kwargs)):
            with TAPE.routing():
                return fn(*args, **kwargs)
        return taping.run_eagerly(fn, *args, **kwargs)


def _value_and_grad(variant: Variant, given: Any) -> Any:
    variant.require_gradient()
    return variant.module.value_and_grad(*given)


class Gradient(Lazy):
    """Its one setting says whether the value is returned too. The module has a fused function for this."""

    def _variants(self) -> Variants:
        eager = taping.value_and_grad(self._fn, self._options.argnums, self._options.has_aux)
        return Variants(self._fn, self._options, _value_and_grad, functools.partial(eagerly, eager))

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return taping.traced_value_and_grad(self._fn, args, kwargs, self._options.argnums, self._options.has_aux)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = context.ACTIVE.get() is not None
        result = super().__call__(*args, **kwargs) if traced else self.__variants__(args, kwargs)
        if self._settings[0]:
            return result
        return (result[1], result[0][1]) if self._options.has_aux else result[1]

    def __repr__(self) -> str:
        return f"<{'value and ' * self._settings[0]}gradient of {program.name_of(self._fn)}>"


def decorating(fn: Callable[..., Any] | None, kind: type[Lazy], options: Options, *settings: Any) -> Any:
    """The function that is made from `fn` or, without one, a decorator that makes it."""
    return (lambda fn: kind(fn, options, *settings)) if fn is None else kind(fn, options, *settings)


def _maker(name: str, with_value: bool, doc: str) -> Callable[..., Any]:
    def make(
        fn: Callable[..., Any] | None = None,
        argnums: int | tuple[int, ...] = 0,
        has_aux: bool = False,
        *,
        backend: str = "numpy",
        memory_budget: int | str | None = None,
        optimize: bool = True,
        max_nodes: int = MAX_NODES,
    ) -> Any:
        options = Options(argnums, has_aux, backend, memory_budget, optimize, max_nodes=max_nodes)
        return decorating(fn, Gradient, options, with_value)

    make.__name__, make.__qualname__, make.__doc__ = name, name, doc
    return make


_HOW = "It compiles on first call, once per signature, and follows captured values. Usable as a decorator."
grad = _maker("grad", False, f"The gradient of `fn`, or `(gradient, aux)` with `has_aux`.\n\n{_HOW}")
value_and_grad = _maker(
    "value_and_grad", True, f"`(value, gradient)` of `fn`, or `((value, aux), gradient)`.\n\n{_HOW}"
)
