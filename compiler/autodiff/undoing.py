"""A loop that writes little to an array and reads much of it tapes what it overwrites, and not what it reads.

The reverse loop starts from the finished array, undoes each write, and reads again.
"""

from __future__ import annotations

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Graph, Node, Type
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.scan import SCAN
from gradfuse.compiler.ops.moving import PUT_AT, SLICE_AT, moving_shape
from gradfuse.compiler.tracing.trace import current


def _traffic(loop: Node, index: int) -> tuple[int, int] | None:
    """The most elements of a carry that one op reads, and that one writes. None unless it is only updated."""
    body: Graph = loop.params["body"]
    users, version, read, written = body.users(), body.outputs[index], 0, 0
    while True:
        for user in users[version]:
            if user.op.view or (user.op is SCAN and version in user.inputs[user.params["carries"] :]):
                read = max(read, (version if user.op is SCAN else user).type.elements)
        if version is body.inputs[index]:
            return read, written
        if version.op is PUT_AT:
            written = max(written, Type(moving_shape(version.shape, version.params["index"]), version.dtype).elements)
            version = version.inputs[0]
            continue
        inner, at = (version.inputs[0], version.params["index"]) if version.op is PART else (version, 0)
        if inner.op is not SCAN or at >= inner.params["carries"] or not (found := _traffic(inner, at)):
            return None
        version, read, written = inner.inputs[at], max(read, found[0]), max(written, found[1])


def is_worth_undoing(loop: Node, index: int) -> bool:
    read, written = _traffic(loop, index) or (0, 0)
    return read > tuning.UNDONE_READS * written > 0


class Undoing:
    """For one reverse sweep. `arrays` has each array's version at the sweep's place, and what brings that back."""

    def __init__(self) -> None:
        self.arrays: dict[Node, Node] = {}
        self._overwritten: dict[Node, Node] = {}

    def has(self, node: Node) -> bool:
        return node in self.arrays or (node.op.view and node.op is not PART and self.has(node.inputs[0]))

    def read(self, node: Node) -> Node:
        """A forward value, from an array that has been brought back if it is a view of one."""
        if not self.arrays or not self.has(node):
            return node
        return self.arrays.get(node) or current().add(
            node.op, (self.read(node.inputs[0]), *node.inputs[1:]), node.params
        )

    def undo(self, node: Node) -> None:
        if node.op is PUT_AT and node in self.arrays:
            (before, _, *positions), index = node.inputs, node.params["index"]
            old = self._overwritten[node] = current().add(SLICE_AT, (before, *positions), {"index": index})
            after = self.arrays.pop(node)
            self.arrays[before] = current().add(PUT_AT, (after, old, *positions), {"index": index, "add": False})

    def in_time(self, whole: Graph) -> Graph:
        """A body and its adjoint, with each part read before it is overwritten, so that no write needs a copy."""
        nodes = (x for node in whole.nodes for x in (self._overwritten.get(node), node) if x)
        return Graph(whole.inputs, list(dict.fromkeys(nodes)), whole.outputs)
