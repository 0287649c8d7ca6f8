"""A function that can only be called, whose derivatives are central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Node, Type, Writer
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.opaque import Invocation, Opaque


def differences(function: Callable[..., Any], inputs: Any, path: Any, step: float | None, elementwise: bool) -> Any:
    """Each result's slopes in the inputs that `path` lists, one after another, with their axes after its own."""
    if not path:
        found = function(*inputs)
        return list(map(np.asarray, found if isinstance(found, tuple) else (found,)))
    i, x = path[-1], np.asarray(inputs[path[-1]])
    step = step or float(np.finfo(x.dtype).eps) ** (1 / (2 + len(path)))
    widths = step * np.where(x == 0, 1, np.maximum(abs(x), 1e-3 * abs(x).max(initial=0)))

    def along(place: Any) -> list[Any]:
        high, low = x.copy(), x.copy()
        high[place], low[place] = x[place] + widths[place], x[place] - widths[place]
        above, below = (
            differences(function, (*inputs[:i], side[()], *inputs[i + 1 :]), path[:-1], step, elementwise)
            for side in (high, low)
        )
        return [np.subtract(a, b, dtype=np.result_type(a, 0.0)) / (high - low)[place] for a, b in zip(above, below)]

    if elementwise:
        return along(...)
    return [np.stack(rows, -1).reshape(rows[0].shape + x.shape) for rows in zip(*map(along, np.ndindex(x.shape)))]


def slopes(function: Callable[..., Any], inputs: Any, path: Any, step: Any, elementwise: bool, dtypes: Any) -> Any:
    found = [x.astype(dtype)[()] for x, dtype in zip(differences(function, inputs, path, step, elementwise), dtypes)]
    return tuple(found) if len(found) > 1 else found[0]


class Differenced(Opaque):
    """The call itself if `path` is empty, and else its derivative in those inputs."""

    def infer(self, *inputs: Type, call: Invocation, path: tuple[int, ...], elementwise: bool, **rest: Any) -> Type:  # type: ignore[override]
        more = () if elementwise else tuple(size for i in path for size in inputs[i].shape)
        types = [Type((*type.shape, *more), type.dtype) for type in call.results.parts or [call.results]]
        return Type.several(types) if call.results.parts else types[0]

    def evaluate(self, *inputs: object, path: tuple[int, ...], step: Any, elementwise: bool, **called: Any) -> Any:  # type: ignore[override]
        def function(*given: object) -> Any:
            return Opaque.evaluate(self, *given, **called)

        dtypes = [dtype for _, dtype in called["expected"]]
        return slopes(function, inputs, path, step, elementwise, dtypes)

    def has_rule(self, i: int) -> bool:
        return True

    def vjp(self, i: int, g: Any, out: Any, *inputs: Array, **params: Any) -> Array:
        if inputs[i].dtype.kind == "c":
            raise GradfuseError("gf.black_box takes no differences in a complex number", "Pass its two parts apart.")
        found = self(*inputs, **params | {"path": (*params["path"], i)})
        pairs: Sequence[tuple[Array, Array]] = list(zip(g, found)) if isinstance(g, tuple) else [(g, found)]
        terms = [a * b if params["elementwise"] else np.tensordot(a, b, a.ndim) for a, b in pairs if a is not None]
        return sum(terms[1:], terms[0])

    def describe(self, **params: Any) -> str:
        return "differences of " * bool(params["path"]) + super().describe(**params)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        params = node.params
        if not params["path"]:
            return super().render(writer, node, *inputs)
        names = [f"_x{i}" for i in range(len(inputs))]
        function = f"lambda {', '.join(names)}: {super().render(writer, node, *names)}"
        options = params["path"], params["step"], params["elementwise"], tuple(dtype for _, dtype in params["expected"])
        return syntax.call(
            writer.function(slopes), function, syntax.tuple_of(list(inputs)), *map(writer.literal, options)
        )


DIFFERENCED = Differenced("black_box")
