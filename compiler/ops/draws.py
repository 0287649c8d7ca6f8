"""A random draw as a pure op: from a generator's state, the next state and the numbers.

So a draw that is computed again gives the same numbers, and one in a loop or an arm is followed like any other write.
A generator's `kind` is the name of its class and that of its bit generator.
"""

from __future__ import annotations

import functools
import struct
import threading
from typing import Any, NamedTuple

import numpy as np

from gradfuse.compiler.ir import Node, Op, Type, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import PathError

Kind = tuple[str, str]
Options = tuple[tuple[str, Any], ...]


class Call(NamedTuple):
    """One of a generator's methods. `names` are those of its arguments that are inputs of the node."""

    method: str
    options: Options
    names: tuple[str, ...] = ()


def state_dict(generator: Any) -> dict[str, Any]:
    """`generator` may also be a bit generator, or the module `np.random`."""
    if hasattr(generator, "get_state"):
        return generator.get_state(legacy=False)  # type: ignore[no-any-return]
    return getattr(generator, "bit_generator", generator).state  # type: ignore[no-any-return]


def packed(part: Any) -> bytes:
    if isinstance(part, dict):
        return b"".join(map(packed, part.values()))
    if isinstance(part, int | float):
        return part.to_bytes(16, "little") if isinstance(part, int) else struct.pack("d", part)
    return b"" if isinstance(part, str) else part.tobytes()  # type: ignore[no-any-return]


def restore(generator: Any, state: Any) -> None:
    data = state.tobytes()

    def unpacked(like: Any) -> Any:
        nonlocal data
        if isinstance(like, dict | str):
            return like if isinstance(like, str) else {key: unpacked(part) for key, part in like.items()}
        own, data = data[: len(packed(like))], data[len(packed(like)) :]
        if isinstance(like, int | float):
            return int.from_bytes(own, "little") if isinstance(like, int) else struct.unpack("d", own)[0]
        return np.frombuffer(own, like.dtype).copy()

    if hasattr(generator, "set_state"):
        generator.set_state(unpacked(state_dict(generator)))
    else:
        getattr(generator, "bit_generator", generator).state = unpacked(state_dict(generator))


def states_of(generators: tuple[Any, ...], names: tuple[str, ...]) -> list[Any]:
    """Each generator's state as an array. `names` are those of their bit generators."""
    states = list(map(state_dict, generators))
    if tuple(state["bit_generator"] for state in states) != names:
        raise PathError(f"the function was compiled to draw from {', '.join(names)}")
    usual = np.random.random.__self__  # type: ignore[attr-defined]
    if len({id(usual if x is np.random else getattr(x, "bit_generator", x)) for x in generators}) < len(generators):
        raise PathError("two generators that were apart when the function was compiled are now the same")
    return [np.frombuffer(packed(state), np.int64).copy() for state in states]


def advanced(result: Any, generators: tuple[Any, ...], states: tuple[Any, ...]) -> Any:
    """Only a call that has come to its end moves the generators on."""
    for generator, state in zip(generators, states):
        restore(generator, state)
    return result


@functools.lru_cache(maxsize=64)
def spare(kind: Kind, thread: int) -> list[Any]:
    """A generator to draw with, and the state that it was left in."""
    return [getattr(np.random, kind[0])(getattr(np.random, kind[1])()), b""]


def draw(state: Any, *given: Any, kind: Kind, calls: tuple[Any, ...], steps: int | None = None) -> tuple[Any, ...]:
    """With `steps`, the calls are made in turn that many times, and each one's results are stacked."""
    held = spare(kind, threading.get_ident())
    if held[1] != state.tobytes():
        restore(held[0], state)
    held[1] = b""
    methods = [
        functools.partial(getattr(held[0], method), **dict(options), **dict(zip(names, given)))
        for method, options, names in calls
    ]
    rows = [[method() for method in methods] for _ in range(1 if steps is None else steps)]
    held[1] = packed(state_dict(held[0]))
    results = [np.asarray(x)[()] for x in (rows[0] if steps is None else zip(*rows))]
    return np.frombuffer(held[1], np.int64).copy(), *results


def seeded(seed: Any, maker: str) -> Any:
    return np.frombuffer(packed(state_dict(getattr(np.random, maker)(seed))), np.int64).copy()


class Draw(Op):
    """`results` has the shape and the dtype of what each call gives, stacked if there are `steps`."""

    slowness = 16.0

    def infer(self, state: Type, *given: Type, results: tuple[Any, ...], **rest: object) -> Type:
        return Type.several([state, *(Type(*result) for result in results)])

    def evaluate(self, *inputs: Any, results: tuple[Any, ...], **params: Any) -> tuple[Any, ...]:
        return draw(*inputs, **params)

    def differentiable(self, node: Node, i: int) -> bool:
        return False

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        keywords = {key: writer.literal(value) for key, value in node.params.items() if key != "results"}
        return syntax.call(writer.function(draw), *inputs, **keywords)


DRAW = Draw("draw")
