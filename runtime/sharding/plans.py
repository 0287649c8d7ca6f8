"""The modules that serve the shards for one signature of the parameters: as few as will do."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.captured.thinning import Read
from gradfuse.compiler.tracing.captured.watch import Watch
from gradfuse.compiler.tracing.trees import Spec, Tree
from gradfuse.runtime.sharding import tasks
from gradfuse.runtime.sharding.failures import blamed
from gradfuse.runtime.sharding.link import Link
from gradfuse.runtime.sharding.placement import Placement
from gradfuse.runtime.sharding.tasks import Schema
from gradfuse.runtime.variant import MAX_PATHS, Options, Variant

Outline = tuple[tuple[Spec, ...], dict[str, int]]  # specs, and the largest value of each name in them


def outlines(forms: dict[int, Schema]) -> dict[int, Outline]:
    """Specs that fit all shards of one nesting and dtypes. Sizes that differ in step share a name."""
    groups: dict[Any, list[int]] = {}
    for number, form in sorted(forms.items()):
        kinds = tuple((spec.kind, spec.dtype, len(spec.shape)) for spec in form.specs)
        groups.setdefault((form.tree, kinds), []).append(number)
    found: dict[int, Outline] = {}
    for numbers in groups.values():
        names: dict[tuple[int, ...], str] = {}
        specs = []
        for alike in zip(*[forms[number].specs for number in numbers]):
            shape = [
                lengths[0] if len(set(lengths)) == 1 else sizes.Size(names.setdefault(lengths, f"n{len(names) or ''}"))
                for lengths in zip(*[spec.shape for spec in alike])
            ]
            specs.append(dataclasses.replace(alike[0], shape=tuple(shape)))
        found |= dict.fromkeys(numbers, (tuple(specs), {name: max(lengths) for lengths, name in names.items()}))
    return found


class Shipment:
    """A module, and a loaded copy of it on each worker that needs one."""

    def __init__(self, module: tasks.Package) -> None:
        self.module, self._pickled = module, cloudpickle.dumps(module)
        self.loaded: dict[str, Any] = {}
        self._sent: Any = None

    def deliver(self, link: Link, needs: dict[str, int]) -> None:
        """`needs` has a shard's number for each worker. Each gets its own key, since Dask drops spare copies."""
        self.loaded = {w: future for w, future in self.loaded.items() if w in needs and future.status == "finished"}
        if missing := [worker for worker in needs if worker not in self.loaded]:
            sent, self._sent = self._sent, None  # if loading fails, the next try sends it again
            if sent is None or sent.status != "finished":
                [sent] = link.scatter([self._pickled], missing[0])
            loading = {worker: link.submit(worker, tasks.load, sent) for worker in missing}
            link.finish([(needs[worker], future) for worker, future in loading.items()], missing)
            self.loaded, self._sent = self.loaded | loading, sent


@dataclasses.dataclass
class Request:
    """One call's parameters, and what has been traced for them."""

    params: Any
    traces: dict[Any, Shipment | GradfuseError] = dataclasses.field(default_factory=dict)
    offered: dict[int, set[Shipment]] = dataclasses.field(default_factory=dict)  # by shard


class Plan:
    def __init__(self, fn: Callable[..., Any], options: Options, placement: Placement) -> None:
        self._fn, self._options, self._placement = fn, options, placement
        self._outlines, self._warned = outlines(placement.forms), False
        self.shipments: list[list[Shipment]] = [[] for _ in placement.sources]  # what each shard tries, in order

    def _all(self) -> list[Shipment]:
        return list(dict.fromkeys(shipment for tried in self.shipments for shipment in tried))

    def is_stale(self) -> bool:
        """Whether something that the function captures has changed since it was traced."""
        watches = [shipment.module.variant.watch for shipment in self._all()]
        return any(watch is not None and isinstance(watch.replay(), Read) for watch in watches)

    def deliver(self) -> None:
        needs: dict[Shipment, dict[str, int]] = {}
        for number, home in enumerate(self._placement.homes):
            for shipment in self.shipments[number]:
                needs.setdefault(shipment, {}).setdefault(home, number)
        for shipment, workers in needs.items():
            shipment.deliver(self._placement.link, workers)

    def _compile(self, params: object, tree: Tree, leaves: Any, bounds: dict[str, int]) -> Shipment | GradfuseError:
        options = dataclasses.replace(self._options, max_sizes=bounds or None)
        try:
            variant = Variant(self._fn, (params, *tree.build(iter(leaves))), {}, options, Watch(snapshot=True))
            variant.require_gradient()
            if variant.draws:
                raise GradfuseError(
                    "a sharded function cannot draw random numbers", "Put them in the data.", variant.place
                )
        except GradfuseError as error:
            return error
        for shipment in self._all():
            known = shipment.module
            if known.shard == tree and known.variant.text.source == variant.text.source:
                return shipment
        return Shipment(tasks.Package(variant, trees.flatten(params)[1], tree, options.has_aux))

    def _candidates(self, number: int, call: Request) -> Iterator[Shipment | GradfuseError]:
        """Traces from the most general to the most particular: for any length, for this shape, and for this data."""
        form = self._placement.forms[number]
        specs, bounds = self._outlines[number]
        ladder = [((form.tree, specs), specs, bounds), ((form.tree, form.specs), form.specs, {})]
        own: list[Any] = [(number, self._placement.plain[number].items, {})] if number in self._placement.plain else []
        for key, leaves, largest in [*ladder, *own]:
            if key not in call.traces:
                call.traces[key] = self._compile(call.params, form.tree, leaves, largest)
            yield call.traces[key]

    def extend(self, number: int, call: Request) -> bool:
        """Give a shard a module that it has not tried in this call, if there is one."""
        tried, offered = self.shipments[number], call.offered.setdefault(number, set())
        offered.update(tried)
        for found in self._candidates(number, call):
            if isinstance(found, Shipment) and found not in offered:
                tried.append(found)
                self._limit(tried)
                return True
        if isinstance(found, Shipment):
            return False
        if "a gf.spec has no values" in found.cause:
            found = GradfuseError(
                "Python needs a value here that depends on the shard's data, which stays on its worker",
                "Use np.where in place of the decision, or pass the shards as tuples of NumPy arrays.",
                found.origin,
            )
        raise blamed(found, [number])

    def _limit(self, tried: list[Shipment]) -> None:
        if len(tried) <= MAX_PATHS:
            return
        del tried[0]
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{program.name_of(self._fn)} has taken more than {MAX_PATHS} paths through its decisions, and each "
                "new one is compiled and shipped, which is slow; use np.where in place of `if` on computed values",
                RuntimeWarning,
                stacklevel=5,
            )
