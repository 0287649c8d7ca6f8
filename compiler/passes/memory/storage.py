"""What each node allocates when NumPy runs it: its result, unless that is a view, and what it needs on the way."""

from __future__ import annotations

import numpy as np

from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.contract import Contract, terms
from gradfuse.compiler.ops.elementwise import Elementwise
from gradfuse.compiler.ops.moving import keeps_axis
from gradfuse.compiler.ops.reduce import Reduce
from gradfuse.compiler.ops.shape import BROADCAST, RESHAPE, TRANSPOSE
from gradfuse.compiler.tracing.cells import Strides, dense_strides, order_of, reshaped_strides

_ALWAYS_BUFFERS = np.lib.NumpyVersion(np.__version__) < "2.3.0"  # in a reduction
_UFUNC_BUFFER = 8192  # elements, for each operand that NumPy must cast or cannot walk in one run


class Storage:
    """Follows strides through the graph, because they decide which reshapes copy. Arguments count as C-ordered."""

    def __init__(self, graph: Graph) -> None:
        self.bytes: dict[Node, int] = {}  # of the nodes that allocate their result
        self._buffers: dict[Node, Node] = {}
        self._strides: dict[Node, Strides] = {}
        for node in graph.nodes:
            if not node.ndim:
                continue
            if node.op.view and (strides := self._view_strides(node)) is not None:
                self._strides[node] = strides
                if node.inputs[0] in self._buffers:
                    self._buffers[node] = self._buffers[node.inputs[0]]
            else:
                self._strides[node] = dense_strides(node.shape, self._order(node)) if node.ndim > 1 else (1,)
                if node.inputs or node.params.keys().isdisjoint(("data", "type")) and node.params:
                    self.bytes[node], self._buffers[node] = node.type.nbytes, node

    def buffer(self, node: Node) -> Node | None:
        """The node that allocated a value's memory; None for scalars, arguments and constants."""
        return self._buffers.get(node)

    def _view_strides(self, node: Node) -> Strides | None:
        if node.op is PART:
            return None
        source = node.inputs[0]
        strides = self._strides.get(source, ())
        if node.op is RESHAPE:
            return reshaped_strides(source.shape, strides, node.shape) if source.ndim else None
        if node.op is TRANSPOSE:
            return tuple(strides[axis] for axis in node.params["axes"])
        if node.op is BROADCAST:
            return (0,) * (node.ndim - source.ndim) + tuple(s * (n != 1) for s, n in zip(strides, source.shape))
        if "index" not in node.params:  # sliding windows run along some of the axes a second time
            return (*strides, *(strides[axis] for axis in node.params.get("axis", ())))
        kept = (s * item.step for s, item in zip(strides, node.params["index"]) if keeps_axis(item))
        return tuple(kept)

    def _order(self, node: Node) -> tuple[int, ...]:
        if isinstance(node.op, Elementwise):
            full = (x for x in node.inputs if x.shape == node.shape and all(self._strides[x]))
            orders = {order_of(node.shape, self._strides[x]) for x in full}
            return orders.pop() if len(orders) == 1 else ()
        if isinstance(node.op, Contract):
            left, right, result = terms(node.params["spec"])
            groups = {label: (label in left) - (label in right) for label in result}
            sides = [group for group in dict.fromkeys(groups.values()) if group]
            return tuple(sorted(range(node.ndim), key=lambda axis: [0, *sides].index(groups[result[axis]])))
        return ()

    @staticmethod
    def can_overwrite(node: Node) -> bool:
        return node.op.updates or (isinstance(node.op, Elementwise) and node.op.is_ufunc)

    def scratch(self, node: Node) -> int:
        """Bytes that are alive only while the node is computed."""
        if isinstance(node.op, Elementwise) and node.ndim:
            dense, awkward = dense_strides(node.shape) if node.ndim > 1 else (1,), 0
            for x in node.inputs:
                awkward += x.ndim > 0 and (x.shape != node.shape or self._strides[x] != dense)
            return node.op.scratch(node) + (
                awkward and awkward * min(node.type.elements, _UFUNC_BUFFER) * node.dtype.itemsize
            )
        reduces = _ALWAYS_BUFFERS and isinstance(node.op, Contract | Reduce)
        buffer = reduces and min(node.inputs[0].type.elements, _UFUNC_BUFFER) * node.dtype.itemsize
        if isinstance(node.op, Contract):
            return buffer + node.op.scratch(node) + sum(self._copied_operand(node, i) for i in range(2))
        return buffer + node.op.scratch(node)

    def _copied_operand(self, node: Node, i: int) -> int:
        """`@` needs each operand's summed axes, and its other axes, to merge into one with a stride that BLAS takes."""
        *labels, result = terms(node.params["spec"])
        x, mine, other = node.inputs[i], labels[i], labels[1 - i]
        stride = {label: s for label, s, size in zip(mine, self._strides.get(x, ()), x.shape) if size != 1}
        length = dict(zip(mine, map(sizes.typical, x.shape)))
        groups = [
            [c for c in order if c in stride]
            for order in ([c for c in labels[0] if c not in result], [c for c in result if c not in other])
        ]
        merges = all(stride[a] == stride[b] * length[b] for group in groups for a, b in zip(group, group[1:]))
        unit = not all(groups) or any(stride[group[-1]] == 1 for group in groups)
        return 0 if merges and unit else x.type.nbytes
