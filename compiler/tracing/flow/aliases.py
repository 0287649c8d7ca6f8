"""A value that a conditional or a loop gives is a new array or object, where Python would hand on one of several.

The difference shows only if one of them is then changed. That is noticed here, and sends the site back to Python.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow.journal import Contents
from gradfuse.compiler.tracing.flow.staging import Restart, Site
from gradfuse.compiler.tracing.kinds import Assumed, peek, rely
from gradfuse.compiler.tracing.shadows import owner
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Store: TypeAlias = "Cell | Array"  # the memory of a traced or a plain array


def shared(site: Site) -> Restart:
    return Restart(site, "an array or object that it may hand on is changed in place, and has another name too")


def store_of(value: object) -> Store | None:
    if isinstance(value, Tracer):
        return None if peek(value.scalar) else value._view.cell
    return owner(value) if isinstance(value, np.ndarray) else None


def keep_unchanged(holder: object, site: Site) -> None:
    trace, before = current(), Contents.of(holder)

    def check() -> None:
        if trace.shadows.covers(holder) or not before.same(Contents.of(holder)):
            raise shared(site)

    trace.staging.checks.append(check)


def entangle(results: Sequence[tuple[Tracer, Iterable[Store]]], old: Iterable[Store], site: Site) -> None:
    """Each result may be any of its stores, of which only the `old` can still be reached otherwise."""
    restart, reachable = shared(site), {id(store) for store in old}
    found = [(result._view.cell, {id(store): store for store in stores}) for result, stores in results]
    for cell, stores in found:
        for store in (store for key, store in stores.items() if key in reachable):
            cell.twins += ((store, restart),)
            if isinstance(store, Cell):
                store.twins += ((cell, restart),)
            elif store.flags.writeable:
                keep_unchanged(store, site)
    for (cell, stores), (other, others) in itertools.permutations([pair for pair in found if pair[1]], 2):
        if cell is not other and not stores.keys().isdisjoint(others):
            cell.twins += ((other, restart),)


def follow_kinds(result: Tracer, sources: Iterable[object]) -> None:
    """A scalar argument could be a 0-d array, which `+=` on the result would change."""
    assumed = [x for x in sources if isinstance(x, Tracer) and isinstance(x.scalar, Assumed)]
    if assumed:
        result._view.cell.link(assumed[0]._view.cell)
        rely(*(x.scalar for x in assumed[1:] if x._view.cell.links is not result._view.cell.links))
