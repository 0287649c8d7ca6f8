"""Which worker holds each shard, and putting shards back when that changes."""

from __future__ import annotations

import collections
import math
import time
from typing import Any

from gradfuse.compiler.errors import GradfuseError
from gradfuse.runtime.sharding import tasks
from gradfuse.runtime.sharding.failures import blamed, naming
from gradfuse.runtime.sharding.link import Link
from gradfuse.runtime.sharding.sources import Source, is_remote
from gradfuse.runtime.sharding.tasks import Leaves, Schema

_LOOK_SECONDS = 1.0  # between looks for new workers, which cost a round trip each


def assign(threads: dict[str, int], holders: list[list[str]], tied: list[bool]) -> list[str]:
    """A worker for each shard: one of its `holders` if that has room, or if the shard is `tied` to them."""
    share = len(holders) / sum(threads.values())
    load: collections.Counter[str] = collections.Counter()

    def take(workers: list[str]) -> str:
        chosen = min(workers, key=lambda worker: (load[worker] + 1) / threads[worker])
        load[chosen] += 1
        return chosen

    homes = {}
    for number in sorted(range(len(holders)), key=lambda number: not tied[number]):
        alive = [worker for worker in holders[number] if worker in threads]
        if roomy := [worker for worker in alive if tied[number] or load[worker] < math.ceil(share * threads[worker])]:
            homes[number] = take(roomy)
    # Neighbours go together, so that most of the sum is made before anything is sent.
    rest = [number for number in range(len(holders)) if number not in homes]
    homes |= zip(rest, sorted(take(list(threads)) for _ in rest))
    return [homes[number] for number in range(len(holders))]


class Placement:
    def __init__(self, link: Link, sources: list[Source]) -> None:
        self.link, self.sources = link, sources
        self.forms: dict[int, Schema] = {}
        self.plain: dict[int, Leaves] = {}  # the shards that the client has a copy of
        self.held: dict[int, Any] = {}  # a future for each shard
        self.homes = [""] * len(sources)
        self._workers: dict[str, int] = {}
        self._next_look = 0.0
        # A shard stays where its owner put it, but a future that many share must not draw them all to one worker.
        uses = collections.Counter(future.key for source in sources for future in source.futures)
        self._tied = [any(uses[future.key] == 1 for future in source.futures) for source in sources]
        for number, source in enumerate(sources):
            if not source.places:
                try:
                    leaves, self.forms[number] = tasks.take_apart(source.members)
                except GradfuseError as error:
                    raise blamed(error, [number]) from None
                self.plain[number] = Leaves(leaves)

    def doubt(self) -> None:
        """Make `settle` ask the scheduler, however recently it did."""
        self._next_look = 0.0

    def settle(self) -> None:
        """Bring every shard into the memory of a live worker."""
        self.held = {number: future for number, future in self.held.items() if future.status == "finished"}
        complete = len(self.held) == len(self.sources)
        if complete and time.monotonic() < self._next_look:
            return
        workers = self.link.workers()
        if not complete or workers != self._workers:
            self.held = {number: future for number, future in self.held.items() if self.homes[number] in workers}
            self._place(workers)
        self._workers, self._next_look = workers, time.monotonic() + _LOOK_SECONDS

    def _inputs(self, numbers: list[int]) -> dict[int, list[Any]]:
        """Finished futures for these shards' remote members."""
        if lost := [n for n in numbers if any(future.cancelled() for future in self.sources[n].futures)]:
            raise GradfuseError(
                f"{naming(lost)}: the data is gone, because its future was cancelled, or the only copy was on a "
                "worker that was lost",
                "Scatter it again and make a new function. Plain arrays and delayed values survive a lost worker.",
            )
        members = {n: [self.sources[n].members[place] for place in self.sources[n].places] for n in numbers}
        given = {id(future) for number in numbers for future in self.sources[number].futures}
        lazy = {id(member): member for group in members.values() for member in group if id(member) not in given}
        computed: dict[int, Any] = {}
        # One kind at a time: given arrays among delayed values, Dask returns the futures in another order.
        for kind in dict.fromkeys(map(type, lazy.values())):
            alike = [member for member in lazy.values() if type(member) is kind]
            computed |= zip(map(id, alike), self.link.client.compute(alike))
        inputs = {n: [computed.get(id(member), member) for member in group] for n, group in members.items()}
        self.link.finish([(number, future) for number, group in inputs.items() for future in group])
        return inputs

    def _holders(self, inputs: dict[int, list[Any]]) -> list[list[str]]:
        """For each shard, the workers that have it, or else the most of the members that are its own."""
        futures = [future for group in inputs.values() for future in group]
        who_has = self.link.client.who_has(futures) if futures else {}
        uses = collections.Counter(future.key for future in futures)
        holders = []
        for number, home in enumerate(self.homes):
            own = [future.key for future in inputs.get(number, ()) if uses[future.key] == 1]
            found = [worker for key in own for worker in who_has.get(key, ())]
            counts = collections.Counter([home] if number in self.held else found)
            holders.append(sorted(worker for worker, count in counts.items() if count == max(counts.values())))
        return holders

    def _take_in(self, number: int, home: str, inputs: list[Any]) -> Any:
        source, local = self.sources[number], None
        if len(inputs) < len(source.members):
            [local] = self.link.scatter([Leaves([None if is_remote(m) else m for m in source.members])], home)
        return self.link.submit(home, tasks.take_in, source.whole, local, source.places, *inputs)

    def _place(self, workers: dict[str, int]) -> None:
        link, everything = self.link, range(len(self.sources))
        inputs = self._inputs([number for number in everything if number not in self.held and number not in self.plain])
        homes = assign(workers, self._holders(inputs), self._tied)
        placed = {}
        for number, home in enumerate(homes):
            if number in inputs:
                placed[number] = self._take_in(number, home, inputs[number])
            elif number not in self.held:
                placed[number] = link.submit(home, tasks.move, *link.scatter([self.plain[number]], home))
            elif home != self.homes[number]:
                placed[number] = link.submit(home, tasks.move, self.held[number])
        link.finish(list(placed.items()), workers)

        for home in set(homes):
            if new := [number for number in placed if homes[number] == home and number not in self.forms]:
                [forms] = link.gather([link.submit(home, tasks.describe, *[placed[n] for n in new])], homes)
                self.forms |= zip(new, forms)
        self.held, self.homes = self.held | placed, homes
