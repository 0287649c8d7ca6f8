"""The ops of a loop under a memory budget."""

from __future__ import annotations

from collections.abc import Collection

from gradfuse.compiler.ir import Node, Op, Type, sizes

STEPS = sizes.Size(f"{sizes.COMPUTED}steps", typical=1)  # the length of a segment, which is never 0


class Segments(Op):
    """A loop that is run a segment of steps at a time: `body` is the loop over the size `steps`.

    The last result is the checkpoints: the carries at the start of each segment. There is room for `slots` of them,
    and for what the backward pass needs of `ratio` steps in the place of each.
    """

    bodies: tuple[str, ...] = ("body",)

    def infer(self, *inputs: Type, results: Type, **rest: object) -> Type:
        return results

    def own_sizes(self, node: Node) -> Collection[str]:
        return STEPS.names

    def repeats(self, node: Node) -> float:
        return sizes.typical(node.params["length"])

    def cost(self, node: Node) -> float:
        return float(node.params["seconds"])

    def recomputation(self, node: Node) -> float:
        return float(node.params.get("repeated", 0))

    def title(self, node: Node) -> str:
        return f"loop: {node.params['length']} steps, {node.params['slots']} checkpoints"


class Revolve(Segments):
    """The same in reverse. The checkpoints are the first input, and `advance` moves one of them on.

    `body` takes one, redoes its segment and differentiates it.
    """

    bodies = ("advance", "body")

    def pinned(self, node: Node) -> bool:
        return bool(node.params["body"].pinned)


SEGMENTS = Segments("segments")
REVOLVE = Revolve("revolve")
