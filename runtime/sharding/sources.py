"""The forms in which shards are given, read into one: a list of members for each shard."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Future

from gradfuse.compiler.errors import BadTypeError, GradfuseError, ShapeError
from gradfuse.compiler.tracing import trees
from gradfuse.runtime.sharding import tasks
from gradfuse.runtime.sharding.failures import blamed
from gradfuse.runtime.sharding.link import Link

_FORMS = "Pass a list of shards, as in [(x0, y0), (x1, y1)], or a tuple of Dask arrays."


def is_remote(value: Any) -> bool:
    return isinstance(value, Future) or bool(dask.is_dask_collection(value))


class Source(NamedTuple):
    """What a shard is made from, and made from again if its worker is lost."""

    members: tuple[Any, ...]
    whole: bool = False  # the one member is a future or a delayed value for the whole tuple

    @property
    def places(self) -> tuple[int, ...]:
        """Where the members are that Dask holds or computes."""
        return tuple(place for place, member in enumerate(self.members) if is_remote(member))

    @property
    def futures(self) -> list[Any]:
        return [member for member in self.members if isinstance(member, Future)]


def _snapshot(members: Iterable[Any], memo: dict[int, Any]) -> tuple[Any, ...]:
    """The members, with copies of those that the caller could change. What shards share is copied once."""
    result = []
    for member in members:
        if not is_remote(member):
            for path, part in trees.flatten(member)[1].walk():
                if part.kind == "static" and is_remote(part.cls.value):
                    raise BadTypeError(
                        f"a {type(member).__name__} holds a future or a Dask collection, at {path}",
                        "Make that a member of the shard's tuple, or wrap the container in dask.delayed.",
                    )
            member = copy.deepcopy(member, memo)
        result.append(member)
    return tuple(result)


def listed(shards: Any) -> list[Any]:
    if isinstance(shards, da.Array):
        return [shards]
    numeric = isinstance(shards, np.ndarray) and shards.dtype != object
    if numeric or is_remote(shards) or isinstance(shards, str | Mapping) or not isinstance(shards, Iterable):
        raise BadTypeError(f"shards cannot be a {type(shards).__name__}", _FORMS)
    items = list(shards)
    if not items:
        raise GradfuseError("there are no shards", _FORMS)
    return items


def _with_rows(items: list[Any]) -> list[Any]:
    return [item for item in items if isinstance(item, da.Array) and item.ndim]


def count(items: list[Any]) -> int:
    arrays = _with_rows(items)
    return int(arrays[0].numblocks[0]) if arrays else len(items)


def client_of(items: list[Any]) -> Any:
    """The client that the first future among the shards belongs to, if there is one."""
    futures = (member for item in items for member in tasks.arguments(item) if isinstance(member, Future))
    return next((future.client for future in futures), None)


def _with_known_chunks(array: Any, link: Link) -> Any:
    if not any(math.isnan(size) for size in array.shape):
        return array
    blocks = array.to_delayed()
    wanted = [dask.delayed(np.shape)(block) for block in blocks.flat]

    def measure() -> list[Any]:
        futures = link.client.compute(wanted)
        link.finish(list(zip(np.indices(blocks.shape)[0].ravel().tolist(), futures)))
        return link.gather(futures)

    shapes = np.reshape(link.retrying(measure), (*blocks.shape, array.ndim))
    chunks = []
    for axis in range(array.ndim):
        line = tuple(slice(None) if other == axis else 0 for other in range(array.ndim))
        chunks.append(tuple(shapes[(*line, axis)].tolist()))
    return da.Array(array.dask, array.name, tuple(chunks), dtype=array.dtype)


def _row_chunks(items: list[Any], link: Link) -> list[Source]:
    """The first array's row chunks set the shards. What has no rows goes whole to each."""
    items = [_with_known_chunks(item, link) if isinstance(item, da.Array) else item for item in items]
    rows = _with_rows(items)[0].chunks[0]
    columns = []
    for place, item in enumerate(items):
        if not _with_rows([item]):
            if not is_remote(item) and getattr(item, "shape", ())[:1] == (sum(rows),):
                raise BadTypeError(
                    f"member {place} has as many rows as the Dask arrays, but is a {type(item).__name__}",
                    "To split it too, wrap it in dask.array.from_array. To give every shard all of it, "
                    "wrap it in dask.delayed.",
                )
            columns.append(_snapshot([item], {}) * len(rows))
        elif len(item) != sum(rows):
            raise ShapeError(
                f"member {place} has {len(item)} rows, but the first Dask array has {sum(rows)}",
                "Give the Dask arrays the same rows. To give every shard all of one, pass it as a NumPy array.",
            )
        else:
            whole_rows = item.rechunk((rows, *[(size,) for size in item.shape[1:]]), method="tasks")
            columns.append(tuple(whole_rows.to_delayed().flat))
    return [Source(members) for members in zip(*columns)]


def read(items: list[Any], link: Link) -> list[Source]:
    if _with_rows(items):
        return _row_chunks(items, link)
    sources = []
    memo: dict[int, Any] = {}
    for number, item in enumerate(items):
        try:
            source = Source(_snapshot(tasks.arguments(item), memo), is_remote(item))
            if any(future.client is not link.client for future in source.futures):
                raise GradfuseError("its future belongs to another client", "Pass the client that made the futures.")
        except GradfuseError as error:
            raise blamed(error, [number]) from None
        sources.append(source)
    return sources
