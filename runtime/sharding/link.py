"""Talking to a Dask cluster whose workers may be lost at any moment, without ever waiting for one that is gone."""

from __future__ import annotations

import asyncio
import concurrent.futures
import copy
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

import dask
from dask.utils import parse_timedelta
from distributed import KilledWorker

from gradfuse.compiler.errors import GradfuseError
from gradfuse.runtime.sharding.failures import blamed, naming

T = TypeVar("T")

_POLL_SECONDS = 0.25
_SPARE_TRIES = 8  # in one call, beyond one for each worker
_CANCELLED = asyncio.CancelledError, concurrent.futures.CancelledError


class Lost(Exception):
    """Work that has to be set up again, because a worker or its data went away."""

    def __init__(self, reason: str, shards: Iterable[int] = ()) -> None:
        super().__init__(reason)
        self.shards = set(shards)


def new_key() -> str:
    # All keys fall in one task group, which lives on. The scheduler keeps a record of every group that it has had.
    return f"gradfuse-{uuid.uuid4().hex}"


def _patience() -> float:
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


def _stranded(keys: list[Any], dask_scheduler: Any) -> list[int]:
    """Runs on the scheduler: the places of the keys that wait for a task which no worker may run."""
    found = []
    for place, key in enumerate(keys):
        stack = [dask_scheduler.tasks[key]] if key in dask_scheduler.tasks else []
        seen = set(stack)
        while stack and stack[-1].state != "no-worker":
            fresh = set(stack.pop().waiting_on or ()) - seen
            seen |= fresh
            stack += fresh
        if stack:
            found.append(place)
    return found


class Link:
    def __init__(self, client: Any) -> None:
        self.client, self._most_workers = client, 0

    def require_open(self) -> None:
        if self.client.status in ("closing", "closed"):
            raise GradfuseError("the Dask client is closed", "Call sharded_value_and_grad again, with an open one.")

    def workers(self) -> dict[str, int]:
        """Each worker's threads, by address. If there is none, one gets some time to start."""
        patience = _patience()
        deadline = time.monotonic() + patience
        while True:
            self.require_open()
            if found := self.client.nthreads():
                self._most_workers = max(self._most_workers, len(found))
                return dict(sorted(found.items()))
            if time.monotonic() > deadline:
                raise GradfuseError(
                    f"the cluster has had no worker for {patience:g} seconds",
                    "Start one, wait for it with client.wait_for_workers(1), and call again.",
                )
            time.sleep(_POLL_SECONDS)

    def retrying(self, attempt: Callable[[], T]) -> T:
        tries = 0
        while True:
            try:
                return attempt()
            except Lost as lost:
                tries += 1
                if tries > _SPARE_TRIES + self._most_workers:
                    place = f"{naming(lost.shards)}: " if lost.shards else ""
                    raise GradfuseError(
                        f"{place}gave up after {tries} tries; in the last, {lost}",
                        "See the workers' logs. If they run out of memory, use smaller shards or a memory_budget.",
                    ) from None
            time.sleep(_POLL_SECONDS / 4)  # for the news to reach the scheduler and the client

    def _await(self, start: Callable[[], Awaitable[T]], check: Callable[[], None]) -> T:
        """Run something on the client's event loop, with a `check` now and then that can end the wait."""

        async def run() -> T | Lost:  # not raised, since asyncio logs that if no one is waiting any more
            try:
                return await start()
            except _CANCELLED:
                return Lost("data that it needs was lost or cancelled")
            except KilledWorker:
                return Lost("its workers died")

        self.require_open()
        running = asyncio.run_coroutine_threadsafe(run(), self.client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([running], _POLL_SECONDS).done:
                check()
        finally:
            running.cancel()
        if isinstance(result := running.result(), Lost):
            raise Lost(*result.args)  # a new one, which this frame does not hold in a cycle
        return result

    def _require(self, needed: Iterable[str]) -> None:
        if gone := set(needed) - self.workers().keys():
            raise Lost(f"the worker {min(gone)} was lost")

    def scatter(self, values: Sequence[Any], worker: str) -> list[Any]:
        data = {new_key(): value for value in values}
        try:
            futures = self._await(
                lambda: self.client.scatter(data, workers=[worker], asynchronous=True), lambda: self._require([worker])
            )
        except (OSError, KeyError) as error:  # what Dask raises if the worker goes during the call, or before
            raise Lost(f"the worker {worker} took no data ({error!r})") from None
        return [futures[key] for key in data]

    def submit(self, worker: str, function: Callable[..., Any], *args: Any) -> Any:
        """The task is tied to the worker, or else the scheduler would move data about to even out the load."""
        return self.client.submit(function, *args, key=new_key(), workers=[worker])

    def gather(self, futures: list[Any], needed: Iterable[str] = ()) -> list[Any]:
        """The results, unless one of the `needed` workers is lost first."""

        async def results() -> list[Any]:
            for future in futures:  # unlike the wait inside `gather`, this one leaves nothing behind if it is given up
                await future.exception(asynchronous=True)
            return list(await self.client.gather(futures, asynchronous=True))

        return self._await(results, lambda: self._require(needed))

    def finish(self, futures: list[tuple[int, Any]], needed: Iterable[str] = ()) -> None:
        """Wait for futures, each with the number of its shard, and leave their results where they are."""
        deadline = time.monotonic() + _patience()

        async def errors() -> list[Any]:
            return [await future.exception(asynchronous=True) for _, future in futures]

        def check() -> None:
            nonlocal deadline
            self._require(needed)
            if time.monotonic() > deadline:
                deadline += _patience()
                if places := self.client.run_on_scheduler(_stranded, [future.key for _, future in futures]):
                    raise GradfuseError(
                        f"{naming({futures[place][0] for place in places})}: no worker is left that may compute it",
                        "Submit it with allow_other_workers=True, or start a worker that fits its restrictions.",
                    )

        for (number, _), error in zip(futures, self._await(errors, check)):
            if isinstance(error, KilledWorker):
                raise Lost("its workers died", [number])
            if error is not None:
                raise blamed(_own_copy(error), [number])
        if cancelled := [number for number, future in futures if future.cancelled()]:
            raise Lost("data that it is computed from was lost or cancelled", cancelled)


def _own_copy(error: BaseException) -> BaseException:
    """The future keeps its error, and its owner may look at it."""
    try:
        return copy.copy(error).with_traceback(error.__traceback__)
    except Exception:
        return error
