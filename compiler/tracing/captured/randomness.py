"""Random draws. One that was compiled in would be the same on every call, so only seeded ones are allowed."""

from __future__ import annotations

import contextlib
import inspect
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.tracing.captured.generators import is_generator, state_of
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.trace import current

_MAKERS = frozenset(
    "default_rng Generator RandomState Random SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64".split()
)
_NO_DRAW = frozenset({"get_state", "getstate"})
_DRAWS = frozenset("rvs random rand random_array random_base2 sample resample".split())  # in SciPy and pandas
_SEEDS = ("random_state", "seed", "rng")

PROGRESS_THREAD = "gradfuse progress"  # the name of a thread that draws no numbers


def _numpy_random() -> Any:
    return sys.modules.get("numpy.random")


def is_entropy(function: object) -> bool:
    return function is os.urandom or getattr(function, "__module__", None) == "secrets"


def _is_given_seed(kwargs: dict[str, Any]) -> bool:
    return any(kwargs.get(name) is not None for name in _SEEDS)


def _has_generator(function: Any) -> bool:
    """Whether a library's function takes a seed, or its object holds one. `signal.resample` does neither."""
    holder = getattr(function, "__self__", None)
    if any(is_generator(getattr(holder, name, None)) for name in _SEEDS):
        return True
    return inspect.isbuiltin(function) or not inspect.signature(function).parameters.keys().isdisjoint(_SEEDS)


def _source(function: object, kwargs: dict[str, Any]) -> Any:
    """The generator that a call draws from, if any."""
    holder = getattr(function, "__self__", None)
    if is_generator(holder):
        return holder
    in_numpy = str(getattr(function, "__module__", "")).startswith("numpy.random")
    unseeded = getattr(function, "__name__", "") in _DRAWS and not _is_given_seed(kwargs) and _has_generator(function)
    if is_entropy(function):
        return random.SystemRandom()
    if unseeded and hasattr(holder, "rng"):  # a quasi-Monte Carlo engine
        return holder.rng  # type: ignore[union-attr]
    if unseeded or (in_numpy and getattr(function, "__name__", "") not in _MAKERS):
        return _global_generator()
    return None


def _require_seeded(generator: object) -> None:
    trace = current()
    if trace.journal is not None:
        raise Unstageable("it draws random numbers")
    if not trace.eager and not any(generator is known for known in trace.seeded):
        raise GradfuseError(
            "a random draw would be compiled in as a constant, the same on every call",
            "Draw the noise outside and pass it as an argument, or seed a generator inside the function.",
        )


def check(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a call that draws from, or is handed, a generator that the function has not seeded."""
    if getattr(function, "__name__", "") in ("isinstance", *_NO_DRAW):
        return
    for value in (_source(function, kwargs), *args, *kwargs.values()):
        if is_generator(value):
            _require_seeded(value)


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a library's function on plain values, and keep track of the generators that it seeds."""
    name, seeded = getattr(function, "__name__", ""), current().seeded
    has_seed = any(value is not None for value in (*args[:1], kwargs.get("entropy"), kwargs.get("a"), kwargs.get("x")))
    has_seed = has_seed or _is_given_seed(kwargs) or "key" in kwargs or "bit_generator" in kwargs
    if name == "seed" and (generator := _source(function, kwargs)) is not None:
        seeded[:] = [known for known in seeded if known is not generator] + [generator] * has_seed
    check(function, args, kwargs)
    result = function(*args, **kwargs)
    if name == "spawn" and is_generator(getattr(function, "__self__", None)):
        seeded += result
    elif name in _MAKERS and has_seed and is_generator(result):
        seeded.append(result)
    elif _is_given_seed(kwargs) and hasattr(result, "rng"):
        seeded.append(result.rng)
    return result


def call_other(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    """`run` a call whose draws have no telling names, and see whether it has moved a generator."""
    holder, torch = getattr(function, "__self__", None), sys.modules.get("torch")
    if torch is not None and getattr(function, "__name__", "") == "manual_seed":
        current().seeded.append(holder if is_generator(holder) else torch.default_generator)
        return run()
    generators = [value for value in (*args, *kwargs.values()) if is_generator(value)]
    generators += [] if torch is None else [torch.default_generator]
    if getattr(function, "__module__", None) == "statistics":
        generators.append(random.random.__self__)  # type: ignore[attr-defined]
    before = list(map(state_of, generators))
    result = run()
    _require_unmoved(list(zip(generators, before)))
    return result


def _require_unmoved(states: list[tuple[object, bytes]]) -> None:
    for generator, before in states:
        if state_of(generator) != before:
            _require_seeded(generator)


def _global_generator() -> object:
    """The RandomState whose methods are the functions of np.random."""
    return np.random.normal.__self__  # type: ignore[attr-defined]


def _global_state() -> Any:
    if (module := _numpy_random()) is None:
        return None
    return [np.asarray(part).tobytes() for part in module.get_state(legacy=False)["state"].values()]


@contextlib.contextmanager
def no_hidden_draws() -> Iterator[None]:
    """Catch a draw by code that is not routed: from a captured generator, or NumPy's if no other thread could have."""
    ours = sum(thread.name == PROGRESS_THREAD for thread in threading.enumerate())
    before = _global_state() if threading.active_count() - ours <= 1 else None
    yield
    if watch := current().watch:
        _require_unmoved(watch.generators)
    # SciPy draws too, to estimate norms, so a change alone proves nothing.
    if before is not None and current().may_draw and before != _global_state():
        _require_seeded(_global_generator())
