"""The intermediate representation: typed nodes in graphs, and what every primitive must be able to say."""

from gradfuse.compiler.ir.graph import Graph, Pass
from gradfuse.compiler.ir.nodes import BACKWARD, FORWARD, RECOMPUTED, UNTAGGED, Node, Phase, Tag, now
from gradfuse.compiler.ir.op import Facts, Op, Writer
from gradfuse.compiler.ir.types import Array, Axes, DType, Params, Type

__all__ = [
    "BACKWARD",
    "FORWARD",
    "RECOMPUTED",
    "UNTAGGED",
    "Array",
    "Axes",
    "DType",
    "Facts",
    "Graph",
    "Node",
    "Op",
    "Params",
    "Pass",
    "Phase",
    "Tag",
    "Type",
    "Writer",
    "now",
]
