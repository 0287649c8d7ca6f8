"""How `gf.check` hears of the derivatives that a function takes while it runs as plain Python."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trees import Nested


class Differentiated(NamedTuple):
    """Stands for a derivative that has no object of its own."""

    fn: Callable[..., Nested]
    argnums: ArgNums
    has_aux: bool


# It is given what is about to run, and the arguments: a lazy function, a compiled one for its gradient, the plain form
# of one for its value, or a `Differentiated`.
Observer: TypeAlias = Callable[[Nested, tuple[Nested, ...], dict[str, Nested]], None]

OBSERVERS: dict[int, Observer] = {}  # by thread; a warm call only tests whether this is empty


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    OBSERVERS[threading.get_ident()] = observer
    try:
        yield
    finally:
        del OBSERVERS[threading.get_ident()]


def tell(function: Nested, args: tuple[Nested, ...], kwargs: dict[str, Nested]) -> None:
    """The observer does not hear of the calls that it makes itself."""
    if (observer := OBSERVERS.pop(thread := threading.get_ident(), None)) is not None:
        try:
            observer(function, args, kwargs)
        finally:
            OBSERVERS[thread] = observer
