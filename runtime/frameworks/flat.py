"""A function from arrays to arrays, whose derivatives and batches are such functions too.

A framework needs only one op, which runs one of these. Each of its rules is that op again, so they compose freely.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import numpy as np

from gradfuse.compiler.autodiff import derivatives, mapping
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, DType, Type, context
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.attempts import attempted
from gradfuse.compiler.tracing.captured import randomness
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.define import asarray
from gradfuse.compiler.tracing.flow import lists
from gradfuse.compiler.tracing.python import hooks
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime.lazy import Lazy
from gradfuse.runtime.variant import Options

Arrays: TypeAlias = Sequence[Array]
Positions: TypeAlias = tuple[int, ...]

_MOST_SIGNATURES = 256
_ANY_ARRAYS = inspect.signature(lambda *array: None)


class _Lazy(Lazy):
    def _traced(self, args: tuple[Nested, ...], kwargs: dict[str, Nested]) -> Nested:
        results = self._settings[0](*args)
        randomness.require_no_draws("an op of PyTorch or JAX")
        return results


def _replaced(arrays: Arrays, positions: Positions, new: Arrays) -> list[Array]:
    return list((dict(enumerate(arrays)) | dict(zip(positions, new))).values())


class Flat:
    """`traced(*arrays)` gives a list of arrays, for arguments of the types `given`."""

    def __init__(
        self, fn: Callable[..., Nested], options: Options, traced: Callable[..., list[Array]], given: Sequence[Type]
    ) -> None:
        self.fn, self._options, self._traced, self.given = fn, options, traced, tuple(given)
        self._lazy = _Lazy(fn, options, traced)
        self._lazy.__signature__ = _ANY_ARRAYS  # type: ignore[attr-defined]
        self._derived: dict[Hashable, Flat] = {}
        self._results: list[Type] | None = None
        self.transposed: Callable[[], Flat] | None = None  # of a pushforward, the pullback

    def __repr__(self) -> str:
        return program.name_of(self.fn)

    def __call__(self, arrays: Arrays) -> list[Array]:
        results = [np.asarray(x) for x in self._lazy(*arrays)]
        return [x if x.flags.c_contiguous else x.copy() for x in results]

    @property
    def results(self) -> list[Type]:
        """The results' types, found with no data. A decision that Python takes is then tried on made-up numbers."""
        if self._results is None:
            try:
                self._results = self._types([trees.Spec(type.shape, type.dtype) for type in self.given])
            except GradfuseError as error:
                if "gf.spec has no values" not in error.cause:
                    raise
                draws = (np.random.default_rng(0).uniform(0.25, 1, type.shape) for type in self.given)
                self._results = self._types([np.asarray(x, type.dtype) for x, type in zip(draws, self.given)])
        return self._results

    def _types(self, examples: Sequence[object]) -> list[Type]:
        with context.untraced():
            watch, most = Watch(warned=True), self._options.max_nodes
            trace = functools.partial(program.trace_program, self._lazy, examples, {}, None, False, watch, most)
            outputs = attempted(trace, watch).graph.outputs
        for node in outputs:
            if not all(type(size) is int for size in node.shape):
                cause = "the size of this result depends on values, and an op must know its shapes beforehand"
                raise GradfuseError(cause, "Return an array of a fixed size, with a mask.", node.origin)
        return [node.type for node in outputs]

    def _kept(self, key: Hashable, traced: Callable[..., list[Array]], given: Callable[[], Sequence[Type]]) -> Flat:
        if key not in self._derived:
            self._derived.setdefault(key, Flat(self.fn, self._options, traced, given()))
        return self._derived[key]

    def _of(self, arrays: Arrays, varied: Positions, read: Positions) -> Callable[..., list[Array]]:
        """Some results, as a function of some arguments."""

        @functools.wraps(self.fn, updated=())
        def part(*own: Array) -> list[Array]:
            results = self._traced(*_replaced(arrays, varied, own))
            return [results[i] for i in read]

        part.__signature__ = _ANY_ARRAYS  # type: ignore[attr-defined]
        return part

    def pullback(self, varied: Positions, seeds: dict[int, Type], conjugated: bool = False) -> Flat:
        """From the arguments and the cotangents of some results, those of the `varied` arguments."""
        count = len(self.given)

        def turned(arrays: Arrays) -> list[Array]:
            return [np.conjugate(x) if conjugated and x.dtype.kind == "c" else x for x in arrays]

        def traced(*arrays: Array) -> list[Array]:
            part = self._of(arrays[:count], varied, tuple(seeds))
            return turned(derivatives.vjp(part, [arrays[i] for i in varied], False)[1](turned(arrays[count:])))

        return self._kept(("pull", varied, tuple(seeds), conjugated), traced, lambda: [*self.given, *seeds.values()])

    def pushforward(self, varied: Positions, read: dict[int, Type]) -> Flat:
        """From the arguments and the tangents of the `varied` ones, those of some results."""
        count = len(self.given)

        def traced(*arrays: Array) -> list[Array]:
            part = self._of(arrays[:count], varied, tuple(read))
            return list(derivatives.jvp(part, [arrays[i] for i in varied], arrays[count:], False)[1])

        flat = self._kept(
            ("push", varied, tuple(read)), traced, lambda: [*self.given, *(self.given[i] for i in varied)]
        )
        flat.transposed = functools.partial(self.pullback, varied, read)
        return flat

    def batched(self, axes: tuple[int | None, ...], size: int) -> Flat:
        """For many rows, which lie along these axes of the arguments and the first axis of each result."""

        def traced(*arrays: Array) -> list[Array]:
            return list(mapping.vmap(self._traced, arrays, {}, axes, 0))

        def given() -> list[Type]:
            pairs = zip(self.given, axes)
            return [x if k is None else Type((*x.shape[:k], size, *x.shape[k:]), x.dtype) for x, k in pairs]

        return self._kept(("batch", axes, size), traced, given)


class Signature:
    """A function for one nesting and one set of types. `nested(arrays)` makes its positional and keyword arguments.

    `weak` are the positions of the Python floats, and `stored` gives the dtype in which a framework holds a result.
    """

    tree: trees.Tree  # of the result, once the function has run or been asked for its types

    def __init__(
        self,
        fn: Callable[..., Nested],
        options: Options,
        nested: Callable[[Arrays], tuple[Nested, Nested]],
        given: Sequence[Type],
        weak: Positions,
        stored: Callable[[DType], DType],
    ) -> None:
        def traced(*arrays: Array) -> list[Array]:
            numbers = [
                program.call_routed(complex if arrays[i].dtype.kind == "c" else float, [arrays[i]], {}) for i in weak
            ]
            result = program.call_routed(fn, *nested(_replaced(arrays, weak, numbers)))
            leaves, self.tree = trees.flatten(program.with_float_value(lists.spelled_out(result), False))
            if any(isinstance(leaf, context.Composite) for leaf in leaves) or not leaves:
                found = "a sparse matrix" if leaves else "no array"
                raise GradfuseError(
                    f"{program.name_of(fn)} returns {found}", "Return dense arrays.", program.place_of(fn)
                )
            results = [asarray(hooks.use(leaf)) for leaf in leaves]
            return [x if x.dtype == stored(x.dtype) else x.astype(stored(x.dtype)) for x in results]

        self.flat = Flat(fn, options, traced, given)


def signatures() -> Callable[[Hashable, Callable[[], Signature]], Signature]:
    """A cache: `find(key, make)`."""
    known: dict[Hashable, Signature] = {}

    def find(key: Hashable, make: Callable[[], Signature]) -> Signature:
        if (found := known.get(key)) is None:
            found = known.setdefault(key, make())
            for old in list(known)[:-_MOST_SIGNATURES]:
                known.pop(old, None)
        return found

    return find


def inexact(types: Sequence[Type]) -> dict[int, Type]:
    return {i: type for i, type in enumerate(types) if type.inexact}
