"""The objects among a call's arguments: random generators, and those whose parameters are inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.tracing import objects, table, trees
from gradfuse.compiler.tracing.captured import randomness
from gradfuse.compiler.tracing.captured.streams import Source, core_of, kind_of
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.trees import Route, Tree


class Given:
    def __init__(self, watch: Watch | None) -> None:
        self._watch = watch
        self._statics: dict[int, Route] = {}
        self._opened: list[tuple[Route, Tree, Any, Any]] = []  # each with the caller's object, and the function's copy

    def note(self, position: int, name: str, tree: Tree, value: object, seen: object) -> None:
        """An argument, and what the function sees of it."""
        for (inner, part), (path, _) in zip(tree.routes(), tree.walk(name)) if self._watch else ():
            assert self._watch is not None
            route = (("tuple", position), *inner)
            if isinstance(part.cls, trees.Static):
                self._statics.setdefault(id(part.cls.value), route)
                self._watch.argument(part.cls.value, path, route)
            elif (
                part.kind == "leaf"
                and "object" not in dict(inner)
                and table.is_subclassed(array := trees.reached(value, inner))
            ):
                self._watch.argument(array, path, route)
                self._watch.attributes(array)
            elif part.kind == "object":
                self._opened.append((route, part, trees.reached(value, inner), trees.reached(seen, inner)))
                self._watch.argument(self._opened[-1][3], path, route, self._opened[-1][2])

    def source_of(self, generator: object, fresh: Sequence[object]) -> Source | None:
        """None for a generator of unknown origin, such as a copy."""
        bits, watch = kind_of(generator)[1], self._watch
        if id(generator) in self._statics:
            return Source("argument", self._statics[id(generator)], bits)
        if generator is randomness.global_generator():
            return Source("global", None, bits)
        if any(core_of(generator) is core_of(made) for made in fresh):
            return Source("fresh", None, bits)
        for known in generator, core_of(generator):
            if watch is not None and watch.knows(known):
                return (
                    Source("passed", watch.label(known), bits) if watch.passing(known) else Source("held", known, bits)
                )
        return None

    def place_results(self, tree: Tree, result: object) -> None:
        """Find the argument from which each object in a result takes its settings."""
        if self._watch is not None:
            self._watch.returned(tree, result)
        for inner, part in tree.routes():
            if part.kind == "object":
                found = trees.reached(result, inner)
                part.cls.origin = self._origin(part, objects.settings(found))
                for *_, copy in self._opened if part.cls.origin is None and self._watch else ():
                    self._watch.whole(copy)  # type: ignore[union-attr]

    def _origin(self, part: Tree, settings: dict[Any, Any]) -> tuple[Route, bool] | None:
        for route, given, original, _ in self._opened:
            if (given.cls, given.keys) == (part.cls, part.keys):
                theirs = objects.settings(original)
                for as_gradient in False, True:
                    if theirs.keys() == settings.keys() and all(
                        settings[key] is (None if as_gradient and isinstance(x, float | np.floating) else x)
                        for key, x in theirs.items()
                    ):
                        return route, as_gradient
        return None
