"""Data parallelism on Dask: the value and gradient of a sum over shards that stay on the workers."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

try:
    import dask.array  # noqa: F401
    from distributed import Client, default_client
except ImportError as error:
    raise ImportError(
        f'gradfuse.distributed needs Dask ({error}). In a clone of gradfuse, run: pip install ".[distributed]"'
    ) from error

from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import context
from gradfuse.compiler.tracing import program, tables, trees
from gradfuse.runtime.forks import Locking
from gradfuse.runtime.sharding import sources, step, tasks
from gradfuse.runtime.sharding.link import Link
from gradfuse.runtime.sharding.local import Local
from gradfuse.runtime.sharding.placement import Placement
from gradfuse.runtime.sharding.plans import Plan, Request
from gradfuse.runtime.variant import Options

__all__ = ["sharded_value_and_grad"]

_MOST_SIGNATURES = 16


class Sharded(Locking):
    """The function of the parameters that `sharded_value_and_grad` returns."""

    def __init__(self, fn: Callable[..., Any], shards: list[Any], client: object, options: Options) -> None:
        super().__init__()
        self._fn, self._options = fn, options
        self._plans: dict[Any, Plan] = {}
        self._placement: Placement | None = None
        self._shut_down: Callable[[], Any] | None = None
        if client is None:
            local = Local(sources.count(shards))
            client, self._shut_down = local.client, weakref.finalize(self, local.close)
            atexit.register(self._shut_down)  # ahead of Dask's own handlers, which stop its event loop
        self.client, link = client, Link(client)
        try:
            self._placement = Placement(link, sources.read(shards, link))
            link.retrying(self._placement.settle)
        except BaseException:
            self.close()
            raise

    def __call__(self, params: object) -> tuple[Any, Any]:
        """`(value, gradient)`, or `((value, aux), gradient)` with `has_aux`, each summed over the shards."""
        leaves, tree = trees.flatten(params)
        if context.ACTIVE.get() is not None or any(isinstance(x, trees.Spec | context.Symbolic) for x in leaves):
            raise BadTypeError("a sharded function cannot be traced", "Call it on arrays, from plain Python.")
        name = program.argument_names(self._fn, 1)[0]
        types = tuple(map(program.leaf_type, leaves, tree.paths(name)))
        program.require_floats(name, tree, types, program.place_of(self._fn))
        with self._lock:
            if self._placement is None:
                raise GradfuseError("this sharded function is closed", "Call sharded_value_and_grad again.")
            plan = self._plan(self._placement, (tree, types, tuple(map(tables.is_labelled, leaves))))
            total = self._total(self._placement, plan, params, tasks.Leaves([tasks.regular(x) for x in leaves]))

        # What arrives lies in a message's buffer, which may be read-only.
        terms = iter([term.copy("K") if isinstance(term, np.ndarray) else term for term in total.terms])
        value, gradient = next(terms), tree.build(terms, statics=False, example=params)
        if self._options.has_aux and total.aux is not None:
            return (value, total.aux.build(terms)), gradient
        return value, gradient

    def _plan(self, placement: Placement, signature: object) -> Plan:
        plan = self._plans.pop(signature, None)
        if plan is None or plan.is_stale():
            plan = Plan(self._fn, self._options, placement)
        self._plans[signature] = plan
        if len(self._plans) > _MOST_SIGNATURES:
            del self._plans[next(iter(self._plans))]
        return plan

    def _total(self, placement: Placement, plan: Plan, params: object, leaves: tasks.Leaves) -> tasks.Total:
        call = Request(params)
        for number, tried in enumerate(plan.shipments):
            if not tried:
                plan.extend(number, call)
        while True:
            total = step.run(placement, plan, leaves)
            if total.errors:
                raise total.errors[min(total.errors)].error(min(total.errors))
            if not total.misses:
                return total
            for number, miss in sorted(total.misses.items()):
                if not plan.extend(number, call):
                    raise miss.error(number)

    def close(self) -> None:
        """Free the shards and modules on the workers, and shut the cluster down if this function started it."""
        with self._lock:
            if self._placement is not None:
                self._placement.held.clear()
            self._placement, self._plans = None, {}
            if self._shut_down is not None:
                atexit.unregister(self._shut_down)
                self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shards = "closed" if self._placement is None else f"over {len(self._placement.sources)} shards"
        return f"<value and gradient of {program.name_of(self._fn)}, {shards}>"


def _checked_options(options: dict[str, Any]) -> Options:
    others = "argnums", "max_sizes", "device", "autocast", "all_reduce"
    allowed = [field.name for field in dataclasses.fields(Options) if field.name not in others]
    if unknown := sorted(options.keys() - allowed):
        raise BadTypeError(
            f"sharded_value_and_grad has no option {unknown[0]}",
            f"Its options are {', '.join(allowed)}. It differentiates the first argument, and measures the shards.",
        )
    if options.get("backend") == "torch":
        raise BadTypeError("shards are summed as NumPy arrays", "Spread PyTorch's work with all_reduce=True instead.")
    return Options(**options)


def sharded_value_and_grad(fn: Callable[..., Any], shards: object, client: object = None, **options: object) -> Sharded:
    """A function of the parameters that gives the sum over shards of `fn(params, *shard)`, and its gradient.

    `shards` is a list of tuples, where a tuple or any of its members may be a Dask future or a delayed value; or a
    tuple of Dask arrays, whose row chunks are the shards. Plain arrays are copied now. With no `client`, it uses the
    futures' client, or the default one, or starts a local cluster, which `close()` or a `with` block shuts down.
    `options` are those of `gf.compile`, less `argnums` and `max_sizes`.
    """
    if not callable(fn):
        raise BadTypeError(f"a function is needed, not a {type(fn).__name__}", "Pass the function first.")
    checked, items = _checked_options(options), sources.listed(shards)
    if client is None:
        client = sources.client_of(items)
    if client is None:
        with contextlib.suppress(ValueError):  # there is none
            client = default_client()
    if client is not None and not isinstance(client, Client):
        raise BadTypeError(f"client must be a Dask Client, not a {type(client).__name__}", "Wrap it in Client(...).")
    if client is not None and client.asynchronous:
        raise BadTypeError("an asynchronous client cannot be used", "Make one without asynchronous=True.")
    return Sharded(fn, items, client, checked)
