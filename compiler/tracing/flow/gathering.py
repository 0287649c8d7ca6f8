"""Comprehensions, and the builtins that run through one, as loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradfuse.compiler.tracing.flow import branches, errors, loops
from gradfuse.compiler.tracing.flow.holes import UNSET
from gradfuse.compiler.tracing.python import hooks

Emit = Callable[[object], None]
Run = Callable[[Emit, Callable[[], object]], object]  # emits the items, until its second argument gives True


def listed(run: Run) -> Any:
    items: list[object] = []
    run(lambda item: hooks.latest(items).append(item), lambda: False)
    return hooks.use(items)


def mapped(function: Callable[[Any], object], iterable: object) -> Any:
    return listed(lambda emit, _: loops.each(iterable, lambda item: emit(function(item))))  # type: ignore[arg-type]


def folded(run: Run, combine: Callable[[object, object], object], start: object) -> Any:
    state = [start]

    def emit(item: object) -> None:
        hooks.latest(state)[0] = combine(hooks.use(state[0]), item)

    run(emit, lambda: False)
    return hooks.use(state[0])


def found(run: Run, wanted: bool) -> object:
    """Whether an item's truth is `wanted`. No item after that one is computed."""
    state = [False]

    def emit(item: object) -> None:
        hooks.latest(state)[0] = branches.test(item) if wanted else branches.negated(item)

    run(emit, lambda: state[0])
    return branches.test(state[0])


def first(run: Run, default: object = UNSET) -> object:
    state = [False, default]

    def emit(item: object) -> None:
        hooks.latest(state)[:] = True, item

    def exhausted() -> None:
        raise errors.raising(StopIteration)

    run(emit, lambda: state[0])
    if default is UNSET:
        branches.branch(state[0], None, exhausted)
    return hooks.peek(state[1])
