"""Choosing the variant that serves a call, and what happens when none does."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

from numpy.linalg import LinAlgError

from gradfuse.compiler.backends.numpy.checks import ArgumentError
from gradfuse.compiler.errors import BadTypeError, EscapeError, GradfuseError
from gradfuse.compiler.ir import Array, context
from gradfuse.compiler.ops.basic import PathError
from gradfuse.compiler.tracing import foreign_arrays, kinds, objects, program, tables, trees
from gradfuse.compiler.tracing.captured.thinning import Read
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import tensors
from gradfuse.runtime.eager import taping
from gradfuse.runtime.eager.tensor import has_tensors
from gradfuse.runtime.forks import Locking
from gradfuse.runtime.variant import MAX_PATHS, Options, Variant

T = TypeVar("T")
Args: TypeAlias = tuple[Nested, ...]
Keywords: TypeAlias = dict[str, Nested]
Run: TypeAlias = Callable[[Variant, Args], T]  # calls a variant's module with all that it takes

_MOST_SIGNATURES = 256
_MISSES = ArgumentError, PathError, EscapeError  # the last for a Tensor


class StalePathError(GradfuseError, PathError):
    """A new path that cannot be traced, since that would not give the function that was compiled."""


def eagerly_again(eager: Callable[..., T], args: Args, kwargs: Keywords) -> T:
    """Run eagerly a function that has been traced."""
    token = taping.WAS_TRACED.set(True)
    try:
        return eager(*args, **kwargs)
    finally:
        taping.WAS_TRACED.reset(token)


def _by_kinds(tree: trees.Tree) -> trees.Tree:
    """A signature that is the same for another generator, or another object with parameters of the same types."""
    if isinstance(tree.cls, trees.Static) and (kind := trees.interchangeable(tree.cls.value)):
        return tree._replace(cls=(kind, *((x.shape, x.dtype) for x in objects.parameters(tree.cls.value).values())))
    return tree._replace(children=tuple(map(_by_kinds, tree.children))) if tree.children else tree


class Dispatcher(Locking):
    """The one policy for a failed guard. Subclasses say which variants there are, and what they capture."""

    def __init__(self, fn: Callable[..., Nested] | None, options: Options) -> None:
        super().__init__()
        self.fn, self.options, self._warned = fn, options, False
        self._lasting: set[str] = set()  # failures inside a loop or an arm, which tracing again has not mended

    def _hidden(self, variant: Variant, given: Args) -> list[Array] | None:
        """What a variant takes beyond the arguments; None if it is out of date."""
        raise NotImplementedError

    def _compile(self, args: Args, kwargs: Keywords) -> tuple[Variant, list[Array]]:
        raise NotImplementedError

    def traceable(self, reason: str) -> Callable[..., Nested]:
        return self.plain()

    def plain(self) -> Callable[..., Nested]:
        if self.fn is None:
            raise GradfuseError("an unpickled function does not have its plain form", "Use the plain function here.")
        return self.fn

    def _require_another_way(self, variant: Variant, failure: Exception, eager: bool) -> None:
        """Raise `failure`, unless running the function's Python again could end otherwise."""
        # Tracing takes memory that a budget does not cover.
        possible = self.fn is not None and self.options.memory_budget is None
        if isinstance(failure, LinAlgError):
            possible = possible and eager and variant.watch is not None and variant.watch.catches
        if not possible:
            raise failure
        self.traceable(str(failure))

    def _dispatch(
        self,
        variants: list[Variant],
        run: Run[T],
        eager: Callable[..., T] | None,
        args: Args,
        kwargs: Keywords,
        failures: dict[Variant, Exception],
    ) -> T:
        """Try the variants that are not among `failures`, then a new one, then `eager`.

        Without `eager`, a variant is compiled however many there are.
        """
        given, passed, new = (*args, *kwargs.values()), set(failures), False
        if eager is not None and self.options.backend == "torch":  # the tape would not average, and a rank would wait
            eager = None if self.options.all_reduce else tensors.on_tensors(eager, self.options.device)
        while not any(isinstance(failure, LinAlgError) for failure in failures.values()):
            variant = next((variant for variant in variants[::-1] if variant not in passed), None)
            hidden = None if variant is None else self._hidden(variant, given)
            if variant is None:
                if failures:
                    self._require_another_way(*next(iter(failures.items())), eager is not None)
                crowded = len(failures) >= MAX_PATHS
                # A new one fails at a check that only a call makes, or a decision so close that rounding settles it.
                futile = new or not self._lasting.isdisjoint(map(str, failures.values()))
                if eager is not None and (futile or crowded):
                    self._warn_once(crowded and not futile)
                    return eagerly_again(eager, args, kwargs)
                if futile:
                    raise next(reversed(failures.values()))
                with self._lock:
                    if not passed.issuperset(variants):  # another thread has added one meanwhile
                        continue
                    (variant, hidden), new = self._compile(args, kwargs), True
                    variants[:] = variants if crowded else [*variants[1 - 2 * MAX_PATHS :], variant]
            passed.add(variant)
            if hidden is not None:
                try:
                    return run(variant, (*given, *hidden))
                except (*_MISSES, LinAlgError) as error:
                    failures[variant] = error
                    if new and str(error) in variant.inner_checks:
                        self._lasting.add(str(error))
        self._require_another_way(*failures.popitem(), eager is not None)
        assert eager is not None
        return eagerly_again(eager, args, kwargs)

    def _warn_once(self, crowded: bool) -> None:
        if crowded and not self._warned:
            self._warned = True
            warnings.warn(
                f"{program.name_of(self.fn)} has taken more than {MAX_PATHS} paths through its decisions, so further "
                "ones run eagerly, which is slow; .stats.guards of the compiled function says where Python decides",
                RuntimeWarning,
                stacklevel=5,
            )


class Snapshot(Dispatcher):
    """For `gf.compile`: one signature, and captured values as they were when `first` was traced."""

    def __init__(self, fn: Callable[..., Nested] | None, options: Options, first: Variant) -> None:
        super().__init__(fn, options)
        self.first, self._variants = first, [first]
        first.watch_arguments()

    def __call__(
        self,
        run: Run[T],
        eager: Callable[..., T] | None,
        args: Args,
        kwargs: Keywords,
        failure: Exception | None = None,
    ) -> T:
        """`failure` is what the first variant has raised, if it has been tried."""
        args += tuple(kwargs[name] for name in self.first.parameters[len(args) :] if name in kwargs)
        if failure is None:
            try:
                return run(self.first, args)
            except (PathError, LinAlgError) as error:
                failure = error
        return self._dispatch(self._variants, run, eager, args, {}, {self.first: failure})

    def _hidden(self, variant: Variant, given: Args) -> list[Array] | None:
        return None if variant.watch is not None and variant.watch.changed(True, given) else []

    def _compile(self, args: Args, kwargs: Keywords) -> tuple[Variant, list[Array]]:
        first, count = self.first.watch, len(args) - len(self.first.keywords)

        def variant(opened: set[int]) -> Variant:
            watch = Watch(snapshot=True, warned=first is not None and first.warned)
            watch.opened = opened
            return Variant(
                self.plain(), args[:count], dict(zip(self.first.keywords, args[count:])), self.options, watch
            )

        if first is not None and first.changed(True, args):  # the objects' arrays will change again
            with contextlib.suppress(GradfuseError):  # something that can be done to a constant
                return variant(set(range(len(args)))), []
        return variant(set()), []

    def traceable(self, reason: str) -> Callable[..., Nested]:
        """The plain function, as long as tracing it again would give the one that was compiled."""
        fn, watch = self.plain(), self.first.watch
        if watch is not None and (changed := watch.changed(in_arguments=False)):
            raise StalePathError(
                f"{reason}\nIt cannot be traced again, because {changed.label} has changed since gf.compile",
                "Compile again, or use gf.value_and_grad, which follows captured values.",
            )
        return fn


class Following(Dispatcher):
    """For `gf.grad` and its kin: variants for each signature, and each state of what the function captures."""

    def __init__(
        self, fn: Callable[..., Nested], options: Options, run: Run[Nested], eager: Callable[..., Nested]
    ) -> None:
        super().__init__(fn, options)
        self._run, self._eager = run, eager
        self._variants: dict[Hashable, list[Variant]] = {}
        self.last: tuple[Variant, int, list[str]] | None = None  # with the number and the names of its arguments
        self._follow: set[tuple[Hashable, ...]] = set()  # captured values that have been seen to change
        self._changed: Read | None = None
        self._restarts, self._carries = 0, False

    def __call__(self, args: Args, kwargs: Keywords) -> Nested:
        names, last = sorted(kwargs), self.last
        kwargs, failures = {name: kwargs[name] for name in names} if kwargs else kwargs, {}
        alike = last is not None and last[1] == len(args) and last[2] == names
        given = (*args, *kwargs.values()) if kwargs else args
        if last is not None and alike and (hidden := self._hidden(last[0], given)) is not None:
            try:
                return self._run(last[0], (*given, *hidden))
            except (*_MISSES, LinAlgError) as error:
                failures[last[0]] = error
        if has_tensors((args, kwargs)):
            return self._eager(*args, **kwargs)

        def run(variant: Variant, given: Args) -> Nested:
            self.last = variant, len(args), names
            return self._run(variant, given)

        variants, self._changed = self._for_signature(args, kwargs), None
        failures = {variant: error for variant, error in failures.items() if variant in variants}
        return self._dispatch(variants, run, self._eager, args, kwargs, dict(failures))

    def _for_signature(self, args: Args, kwargs: Keywords) -> list[Variant]:
        leaves, tree = trees.flatten(foreign_arrays.converted((*args, *kwargs.values())))
        tree = _by_kinds(tree)
        if any(isinstance(leaf, trees.Spec | context.Symbolic) for leaf in leaves):
            raise BadTypeError(
                "this call needs arrays, not a gf.spec or a traced value", "Pass the data, or use gf.compile."
            )
        types = tuple((program.leaf_type(leaf, "an argument"), tables.is_labelled(leaf)) for leaf in leaves)
        key = tree, tuple(kwargs), types, tuple(map(kinds.kind_of, leaves))
        with self._lock:
            variants = self._variants[key] = self._variants.pop(key, [])
            if len(self._variants) > _MOST_SIGNATURES:
                del self._variants[next(iter(self._variants))]
        return variants

    def _hidden(self, variant: Variant, given: Args) -> list[Array] | None:
        assert variant.watch is not None
        if not isinstance(hidden := variant.watch.replay(given), Read):
            return hidden
        self._changed = self._changed or hidden
        self._follow.add(hidden.path)
        return None

    def _compile(self, args: Args, kwargs: Keywords) -> tuple[Variant, list[Array]]:
        self._restarts += self._changed is not None
        if self._changed is not None and self._restarts == 2 * MAX_PATHS:
            message = f"{program.name_of(self.fn)} is compiled again each time that {self._changed.label} changes"
            warnings.warn(f"{message}, which is slow; pass it as an array argument", RuntimeWarning, stacklevel=5)
        watch = Watch(self._follow, warned=self._carries)
        try:
            variant = Variant(self.plain(), args, kwargs, self.options, watch)
        except GradfuseError:
            if not watch.hidden:
                raise
            # Something that can be done to a constant cannot be done to an input, so compile the values in.
            watch = Watch(warned=watch.warned)
            variant = Variant(self.plain(), args, kwargs, self.options, watch)
        self._carries = watch.warned
        return variant, watch.take_examples()
