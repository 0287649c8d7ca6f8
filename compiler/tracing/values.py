"""The values that a trace has computed, held so that filling an array does not keep each state of it."""

from __future__ import annotations

from typing import Any

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ops.indexing import PUT_SLICE, SLICE, as_key
from gradfuse.compiler.ops.shape import BROADCAST


class Values(dict[Node, Any]):
    """An array that has been written to is dropped, and made again if it is asked for. No value is ever changed."""

    def __init__(self) -> None:
        self._undo: dict[Node, tuple[Node, Any]] = {}  # the write to each dropped array, and what that replaced
        self._unread: set[Node] = set()  # cotangents of slices, which are seldom read whole

    def __setitem__(self, node: Node, value: Any) -> None:
        if (node.op is PUT_SLICE or node.op is SLICE) and _in_large_array(node):
            array, index = node.inputs[0], node.params["index"]
            small = SLICE.infer(array.type, index=index).nbytes * tuning.SMALL_PART <= array.type.nbytes
            if small and node.op is PUT_SLICE and array.op is BROADCAST and node.params["add"]:
                self._unread.add(node)
                return
            if small and array.op is PUT_SLICE:
                if node.op is SLICE:
                    value = value.copy()  # a view would keep the whole array
                elif (before := self.pop(array, None)) is not None:
                    self._undo[array] = node, SLICE.evaluate(before, index=index).copy()
        super().__setitem__(node, value)

    def __contains__(self, node: object) -> bool:
        return super().__contains__(node) or node in self._undo or node in self._unread

    def __missing__(self, node: Node) -> Any:
        if node in self._undo:
            writes, later = [], node
            while later in self._undo and not super().__contains__(later):
                writes.append(self._undo[later])
                later = writes[-1][0]
            value = self[later].copy("K")
            for write, part in reversed(writes):
                value[as_key(write.params["index"])] = part
        else:
            self._unread.remove(node)
            value = node.op.evaluate(*(self[source] for source in node.inputs), **node.params)
        super().__setitem__(node, value)
        return value


def _in_large_array(node: Node) -> bool:
    array = node.inputs[0]
    return array.type.nbytes >= tuning.DROPPED_EXAMPLE_BYTES and not sizes.names_in((array.shape, node.params["index"]))
