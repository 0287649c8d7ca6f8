"""Random draws. One that was compiled in would be the same on every call, which is right only after a seed.

So a generator that the function has seeded just runs, a draw from any other of NumPy's goes into the graph, and the
rest are refused.
"""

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
from gradfuse.compiler.ir import Array, Graph, Node
from gradfuse.compiler.ops import draws
from gradfuse.compiler.ops.basic import IDENTITY
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.captured.generators import is_followed, is_generator, state_of
from gradfuse.compiler.tracing.captured.streams import Stream, core_of, state_array
from gradfuse.compiler.tracing.define import is_traced
from gradfuse.compiler.tracing.flow.staging import Unstageable
from gradfuse.compiler.tracing.trace import current

_MAKERS = frozenset(
    "default_rng Generator RandomState Random SeedSequence PCG64 PCG64DXSM MT19937 Philox SFC64".split()
)
_NO_DRAW = frozenset({"isinstance", "type", "get_state", "getstate"})
_DRAWS = frozenset("rvs random rand random_array random_base2 sample resample".split())  # in SciPy and pandas
_SEEDS = ("random_state", "seed", "rng")

PROGRESS_THREAD = "gradfuse progress"  # the name of a thread that draws no numbers


def is_entropy(function: object) -> bool:
    return function is os.urandom or getattr(function, "__module__", None) == "secrets"


def global_generator() -> Any:
    """The RandomState whose methods are the functions of np.random."""
    return np.random.normal.__self__  # type: ignore[attr-defined]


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
    holder, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if is_generator(holder):
        return holder
    if is_entropy(function):
        return random.SystemRandom()
    if name in _DRAWS and not _is_given_seed(kwargs) and _has_generator(function):
        return next(filter(is_generator, (getattr(holder, seed, None) for seed in _SEEDS)), global_generator())
    in_numpy = str(getattr(function, "__module__", "")).startswith("numpy.random")
    return global_generator() if in_numpy and name not in _MAKERS else None


def _is_seeded(generator: object) -> bool:
    return any(core_of(generator) is core_of(known) for known in current().seeded)


def is_plain(generator: object) -> bool:
    """Whether a generator can simply be run."""
    trace = current()
    return trace.eager or (trace.journal is None and _is_seeded(generator) and not _in_graph(generator))


def _in_graph(generator: object) -> bool:
    return bool(current().step_start) or id(core_of(generator)) in current().streams


def stream_of(generator: Any, first: Array = None) -> Stream:
    """A generator's state in the graph. It is taken to be older than all the loops and arms that are open."""
    trace, key = current(), id(core_of(generator))
    if trace.eager or key not in trace.streams:
        if first is None and not trace.eager and not _is_seeded(generator):
            if trace.follow_generator is None or (first := trace.follow_generator(generator)) is None:
                raise _refusal()
            first._view.cell.born = first._view.cell.since = 0
        elif first is None:
            first = trace.lift(state_array(generator))
            first._view.cell.born = first._view.cell.since = 0
        trace.streams[key] = Stream(generator, first, state_of(generator))
    return trace.streams[key]


def taped(node: Node) -> tuple[Graph, list[Node]]:
    """What a node on a tape follows from, and the values among that which are differentiated."""
    graph = Graph.reaching((), [node])
    return graph, [x for x in graph.nodes if x.op is IDENTITY]


def _require_plain(generator: object) -> None:
    if not is_plain(generator):
        raise _refusal()


def _refusal() -> BaseException:
    if current().journal is not None:
        return Unstageable("it draws random numbers")
    return GradfuseError(
        "this random draw cannot be traced, and as a constant it would be the same on every call",
        "Draw with a method of a NumPy generator, or draw outside and pass the numbers as an argument.",
    )


def _handed(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
    """The generators that a call draws from, or is given."""
    if getattr(function, "__name__", "") in _NO_DRAW:
        return []
    return [x for x in (_source(function, kwargs), *args, *kwargs.values()) if is_generator(x)]


def draws_in_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call must be traced for the sake of its draws, even if all that it is given is plain."""
    is_theirs = str(getattr(function, "__module__", "")).startswith("scipy")
    return is_theirs and any(is_followed(x) and not is_plain(x) for x in _handed(function, args, kwargs))


def call_drawing(function: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    """`run` such a call. A sampler that makes no draw where we can see it has its randomness from elsewhere."""
    before, result = current().drew, run()
    if current().drew == before and (generator := _source(function, kwargs)) is not None:
        _require_plain(generator)
    return result


def check(function: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a call that cannot be looked into, if it draws from a generator or is handed one."""
    for generator in _handed(function, args, kwargs):
        _require_plain(generator)


def own_method(function: Any) -> Callable[..., Any] | None:
    """What to call for a method of one of NumPy's generators, or for what makes one. None for any other function."""
    name, holder = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if not str(getattr(function, "__module__", None) or type(holder).__module__).startswith("numpy.random"):
        return None
    if name in _MAKERS:
        return lambda *args, **kwargs: _made(function, args, kwargs)
    generator = _source(function, {})
    if not is_followed(generator) or name in _NO_DRAW or name.startswith("_") or not hasattr(generator, _own(name)):
        return None

    def method(*args: Any, **kwargs: Any) -> Any:
        if name in ("seed", "set_state"):
            return _reseeded(generator, function, args, kwargs)
        current().drew += 1
        if is_plain(generator) and not is_traced((args, list(kwargs.values()))):
            return call(function, args, kwargs)
        return table.call_plain(table.DRAWING, generator, name, args, kwargs)

    return method


def _own(name: str) -> str:
    return "random" if name in ("ranf", "sample") else name


def _made(maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = [x for x in (*args, *kwargs.values()) if x is not None]
    trace = current()
    if len(given) == 1 and is_traced(given) and maker.__name__ in ("default_rng", "RandomState") and not trace.eager:
        stream_of(made := maker(0), table.call_plain(table.SEEDING, given[0], maker.__name__))
        return made
    made = maker(*args, **kwargs)
    if not given:
        trace.fresh.append(made)
    elif not is_generator(given[0]) or _is_seeded(given[0]) or _is_reusable(given[0]):
        trace.seeded.append(made)
        if (trace.journal is not None or trace.step_start) and is_followed(made):  # each step starts anew
            stream_of(made, trace.lift(state_array(made)))
    return made


def _is_reusable(generator: object) -> bool:
    """A seed sequence gives the same generator each time."""
    return isinstance(generator, np.random.SeedSequence) and not any(generator is x for x in current().fresh)


def _reseeded(generator: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    trace, given = current(), [x for x in (*args, *kwargs.values()) if x is not None]
    if not given and not trace.eager:
        raise GradfuseError("a generator cannot be seeded from the system's entropy here", "Make a new one instead.")
    if trace.eager or not (is_traced(given) or trace.journal is not None or _in_graph(generator)):
        trace.seeded.append(generator)
        return function(*args, **kwargs)  # type: ignore[no-any-return]
    if function.__name__ != "seed":
        _require_plain(generator)
    return stream_of(generator).move_on(table.call_plain(table.SEEDING, given[0], "RandomState"))


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a library's function on plain values, and keep track of the generators that it seeds."""
    name, seeded = getattr(function, "__name__", ""), current().seeded
    has_seed = any(value is not None for value in (*args[:1], kwargs.get("a"), kwargs.get("x")))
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
            _require_plain(generator)


def require_no_draws(what: str) -> None:
    """For a caller that would run the function a second time, and so draw other numbers."""
    trace = current()
    if trace.drew and (trace.eager or any(not trace.is_constant(x.state.node) for x in trace.streams.values())):
        raise GradfuseError(f"{what} cannot take a function that draws random numbers", "Pass them as an argument.")


def _global_state() -> bytes | None:
    return draws.packed(draws.state_dict(np.random)) if "numpy.random" in sys.modules else None


@contextlib.contextmanager
def no_hidden_draws() -> Iterator[None]:
    """Catch a draw by code that is not routed: from a captured generator, or NumPy's if no other thread could have."""
    ours = sum(thread.name == PROGRESS_THREAD for thread in threading.enumerate())
    before = _global_state() if threading.active_count() - ours <= 1 else None
    yield
    trace = current()
    _require_unmoved(trace.watch.generators if trace.watch else [])
    _require_unmoved([(x.generator, x.before) for x in trace.streams.values() if x.generator is not global_generator()])
    # SciPy draws too, to estimate norms, so a change alone proves nothing.
    if before is not None and trace.may_draw and before != _global_state():
        _require_plain(global_generator())
