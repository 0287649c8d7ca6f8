"""One trace of a function, compiled and loaded."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradfuse.compiler import pipeline
from gradfuse.compiler.codegen import module as codegen
from gradfuse.compiler.errors import BadTypeError, GradfuseError
from gradfuse.compiler.ir import Graph
from gradfuse.compiler.program import trace_program
from gradfuse.compiler.tracing.captured import Watch
from gradfuse.runtime import modules

MAX_PATHS = 8  # through one function's decisions; further ones run eagerly


def warn_eager(name: str) -> None:
    warnings.warn(
        f"{name} has taken more than {MAX_PATHS} paths through its decisions, so further ones run eagerly, "
        "which is slow; use np.where in place of `if` on computed values",
        RuntimeWarning,
        stacklevel=4,
    )


@dataclass(frozen=True)
class Options:
    argnums: Any = 0
    has_aux: bool = False
    backend: str = "numpy"
    memory_budget: int | str | None = None
    optimize: bool = True

    def __post_init__(self) -> None:
        if self.backend != "numpy":
            raise GradfuseError(f"there is no backend {self.backend!r}", 'Use backend="numpy".')
        if self.memory_budget is not None:
            raise GradfuseError("this version cannot place checkpoints", "Leave memory_budget out.")


@dataclass(frozen=True)
class Stats:
    """What compiling did."""

    peak_bytes: int  # the most that one call holds at once, its results included; a named size counts as 1,024
    disconnected: list[str]  # the parameters that the result does not depend on
    nodes: dict[str, int]  # the size of the graph after each pass

    def __str__(self) -> str:
        lines = [f"peak bytes    {self.peak_bytes:,}", f"disconnected  {', '.join(self.disconnected) or 'none'}"]
        return "\n".join([*lines, "nodes", *(f"  {name:18}{count:>8,}" for name, count in self.nodes.items())])


class Variant:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        watch: Watch,
        observe: pipeline.Observer | None = None,
    ) -> None:
        program = trace_program(fn, args, kwargs, options.argnums, options.has_aux, watch)
        nodes: dict[str, int] = {}

        def count(name: str, graph: Graph) -> None:
            nodes[name] = len(graph)
            if observe is not None:
                observe(name, graph)

        graphs = pipeline.lower(program, options.optimize, count)
        self.text = codegen.generate(program, graphs)
        self.graph = graphs.value if graphs.value_and_grad is None else graphs.value_and_grad
        self.stats = Stats(self.text.peak_bytes, graphs.disconnected, nodes)
        self.watch: Watch | None = watch
        self.name, self.place, self.parameters = program.name, program.place, [a.name for a in program.arguments]
        self.single = any(node.dtype.char in "efF" for node in program.graph.nodes)
        self.no_gradient = "" if graphs.value_and_grad else codegen.why_no_gradient(program)
        self.module = modules.execute(self.text.source, self.text.stored, self.text.live)

    def require_gradient(self) -> None:
        if self.no_gradient:
            raise BadTypeError(self.no_gradient, origin=self.place)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": None, "watch": None, "graph": str(self.graph)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.module = modules.execute(self.text.source, self.text.stored, self.text.live)
