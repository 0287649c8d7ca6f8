"""Recordings that are cleaned by the passes, and then put back into the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradfuse.compiler.ir import FORWARD, Graph, Node, Tag
from gradfuse.compiler.passes.cleanup import cse, dce
from gradfuse.compiler.passes.loops.roll import roll
from gradfuse.compiler.passes.loops.tidy import merge_loops, tidy_loops
from gradfuse.compiler.passes.memory.recompute import recompute_checkpointed
from gradfuse.compiler.passes.simplify import simplify
from gradfuse.compiler.tracing.recording import Closure, Recording
from gradfuse.compiler.tracing.trace import Trace, current


def rolled(recording: Recording, own: Sequence[Node], outputs: Sequence[Node]) -> Closure:
    return recording.close(own, outputs).after(lambda graph: roll(merge_loops(graph), recording.loops))


def tidy(graph: Graph) -> Graph:
    """The passes that keep a graph's derivatives as well as its value."""
    graph = dce(cse(simplify(cse(graph), final=False)))
    return tidy_loops(graph, final=False, batch=False)


def apart(compute: Callable[[], Sequence[Node]], own: Sequence[Node] = ()) -> Closure:
    """What `compute` makes, recorded in a trace of its own. It must run none of the user's code."""
    trace = Trace(implied=True)
    trace.tag = current().tag
    with trace.active():
        recording = Recording()
        return rolled(recording, own, compute())


def _as_forward(graph: Graph) -> Graph:
    return graph.rewritten(lambda _, x: x.tagged(Tag(x.origin, FORWARD, x.checkpoint, x.about)) if x.backward else None)


def derived(compute: Callable[[], Sequence[Node]], reverse: bool = False) -> list[Node]:
    """What `compute` makes with derivative rules, cleaned and added to the current trace.

    There it is forward code: later passes take liberties with a backward pass, on the grounds that nothing reads it.
    `reverse` says that it is a reverse sweep, which computes the inner values of `gf.checkpoint` calls again.
    """
    if current().eager:
        return list(compute())
    closure = apart(compute).after(tidy)
    closure = closure.after(recompute_checkpointed) if reverse else closure
    return closure.after(lambda graph: graph.everywhere(_as_forward)).inline()
