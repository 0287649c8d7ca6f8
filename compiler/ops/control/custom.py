"""A result whose derivative the user has given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, Node, Op, Params, Type
from gradfuse.compiler.ops.shape import zeros_like

Rule: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array | None]]


class Uncovered:
    """The cotangent of a traced value that a function with a rule captures. It is an error only if it is needed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise GradfuseError(
            f"{self.name} reads a differentiated value that its rule does not cover",
            "Pass that value as an argument, and not among nondiff_argnums.",
        )


class Custom(Op):
    """Passes its first `results` inputs on. The gradient goes round them, by `rule`, to the next `arguments` inputs.

    Any further inputs are what the rule reads. `rule(cotangents, further)` gives the arguments' cotangents, and
    `linear` says that those are known to be linear in `cotangents`.
    """

    reverse_only = True

    def infer(self, *inputs: Type, results: int, **rest: object) -> Type:
        return Type.several(inputs[:results])

    def evaluate(self, *inputs: Array, results: int, **rest: object) -> tuple[Array, ...]:
        return inputs[:results]

    def differentiable(self, node: Node, i: int) -> bool:
        return bool(0 <= i - node.params["results"] < node.params["arguments"])

    def distinct(self, node: Node) -> bool:
        return not node.params.get("linear")

    def rule(self, params: Params) -> Rule:
        rule: Rule = params["rule"]
        return rule

    def vjps(self, g: Sequence[Array | None], out: Sequence[Array], *inputs: Array, **params: int) -> list[Array]:
        cotangents = [zeros_like(result) if part is None else part for part, result in zip(g, out)]
        return [None] * len(out) + list(self.rule(params)(cotangents, inputs[len(out) + params["arguments"] :]))


def _recounted(rule: Graph, numbers: Iterator[int]) -> Graph:
    """A rule whose open loops count their steps under new names, since each cotangent may take another number."""

    def renamed(_: Node, node: Node) -> Node | None:
        if "count" not in node.params or len(node.type.parts) > node.params["carries"]:
            return None
        params = node.params | {"count": f"{node.params['count']}_{next(numbers)}"}
        return Node(node.op, node.inputs, params, node.type, node, node.name)

    return rule.rewritten(renamed)


class RecordedCustom(Custom):
    """Here the rule is a body, with an output for each argument in `given`.

    The last `uncovered` arguments are values that the function `owner` captures.
    """

    bodies = ("rule",)

    def rule(self, params: Params) -> Rule:
        body: Graph = params["rule"]

        def replay(cotangents: Sequence[Array], further: Sequence[Array]) -> list[Array | None]:
            trace = cotangents[0]._trace()
            own = _recounted(body, params["replays"]) if body.pinned else body
            kept = len(trace.pinned)
            found = dict(zip(params["given"], trace.call(own, [*cotangents, *further])))
            trace.forget_guards(kept)  # its results need all of it, and may be part of another body
            covered = [found.get(i) for i in range(params["arguments"] - params["uncovered"])]
            return covered + [Uncovered(params["owner"])] * params["uncovered"]

        return replay

    def pinned(self, node: Node) -> bool:
        return False  # its rule runs only in an adjoint

    def repeats(self, node: Node) -> float:
        return 0


CUSTOM = Custom("custom")
RECORDED_CUSTOM = RecordedCustom("custom_vjp")
