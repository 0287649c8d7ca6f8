"""A value that a conditional or a loop gives is a new array or object, where Python would hand on one of several.

The difference shows only if one of them is then changed. That is noticed here, and sends the site back to Python.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from gradfuse.compiler import origin
from gradfuse.compiler.ir import Array
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.cells import Cell
from gradfuse.compiler.tracing.flow.journal import Contents
from gradfuse.compiler.tracing.flow.staging import Restart, Site
from gradfuse.compiler.tracing.kinds import Assumed, peek, rely
from gradfuse.compiler.tracing.shadows import owner
from gradfuse.compiler.tracing.trace import current
from gradfuse.compiler.tracing.tracer import Tracer

Store: TypeAlias = "Cell | Array"  # the memory of a traced or a plain array
Twins: TypeAlias = "tuple[tuple[Store, Restart], ...]"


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


def _twins(store: Store) -> Twins:
    return store.twins if isinstance(store, Cell) else current().staging.twins.get(id(store), ())


def _set_twins(store: Store, twins: Twins) -> None:
    if isinstance(store, Cell):
        store.twins = twins
    else:
        current().staging.twins[id(store)] = twins


def _add_twin(store: Store, twin: Store, restart: Restart) -> None:
    """An array that is older than an open trial forgets its twin when that ends."""
    before, innermost = _twins(store), current().journal
    for journal in innermost.chain() if innermost else ():
        if journal.is_old(store):
            journal.at_end.setdefault(id(store), lambda: _set_twins(store, before))
    _set_twins(store, (*before, (twin, restart)))


def with_twins(*stores: Store | None) -> dict[int, Store]:
    """By id, all that some arrays may be."""
    given = [store for store in stores if store is not None]
    return {id(store): store for store in (*given, *(twin for store in given for twin, _ in _twins(store)))}


def overlap(a: Store | None, b: Store | None) -> bool:
    """Whether two arrays may be one."""
    return id(a) in with_twins(b) or id(b) in with_twins(a)


def entangle(
    results: Sequence[tuple[Tracer, Iterable[Store | None]]],
    is_old: Callable[[Store], bool],
    together: Callable[[int, int], bool],
    site: Site,
) -> None:
    """Each result may be any of its stores, of which only the old can still be reached otherwise.

    Two results with a store in common need not have it at once, as after a swap. `together` says if they can.
    """
    restart = shared(site)
    found = [(i, result._view.cell, with_twins(*stores)) for i, (result, stores) in enumerate(results)]
    pairs = itertools.combinations([entry for entry in found if entry[2]], 2)
    twins: list[tuple[Cell, Store]] = [
        (cell, other)
        for (i, cell, stores), (j, other, others) in pairs
        if not stores.keys().isdisjoint(others) and together(i, j)
    ]
    twins += [(cell, store) for _, cell, stores in found for store in stores.values() if is_old(store)]
    for cell, store in twins:
        _add_twin(cell, store, restart)
        _add_twin(store, cell, restart)
        if not isinstance(store, Cell) and store.flags.writeable:
            keep_unchanged(store, site)


def part_of(array: Array, key: object) -> Array:
    """`array[key]`, for a plain array and a traced key. Where that is a view, it is one of a constant copy.

    If either is then changed, the trace starts again, and here takes the array itself for a traced one.
    """
    trace, root = current(), owner(array)
    part = table.call(operator.getitem, array, key)
    if not isinstance(part, Tracer) or not part.ndim or part._view.parent is None or not array.flags.writeable:
        return part
    if trace.eager:
        items = key if type(key) is tuple else (key,)
        return array[tuple(operator.index(item) if isinstance(item, Tracer) else item for item in items)]
    restart = Restart(Site(part_of.__code__, origin.caller()), "a view of a plain array, or that array, is changed")
    if restart.site in trace.staging.refused or not trace.staging.restarts:
        return trace.shadows.promote(array)[key]
    cell, node, contents = part._view.cell, part._view.cell.node, hash(array.tobytes())

    def check() -> None:
        if cell.node is not node or cell.conflict or trace.shadows.covers(root) or hash(array.tobytes()) != contents:
            raise restart

    trace.staging.checks.append(check)
    if trace.staging.enabled:
        _add_twin(cell, root, restart)
    return part


def follow_kinds(result: Tracer, sources: Iterable[object]) -> None:
    """A scalar argument could be a 0-d array, which `+=` on the result would change."""
    assumed = [x for x in sources if isinstance(x, Tracer) and isinstance(x.scalar, Assumed)]
    if assumed:
        result._view.cell.link(assumed[0]._view.cell)
        rely(*(x.scalar for x in assumed[1:] if x._view.cell.links is not result._view.cell.links))
