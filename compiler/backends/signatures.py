"""What a module says of itself, in either language."""

from __future__ import annotations

from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.program import Program


def why_no_gradient(program: Program) -> str:
    if program.argnums is None:
        return f"{program.name} was compiled with argnums=None, which gives the value alone"
    found = trees.describe(program.value, (node.type for node in program.graph.outputs))
    return (
        f"{program.name} returns {found}, and a gradient needs one real scalar; "
        "sum it, use gf.jacobian, or use `out, saved = forward(*args)` and `backward(saved, cotangent)`; "
        "has_aux=True allows further results"
    )


def signature(program: Program) -> list[str]:
    chosen = {id(argument) for argument in program.differentiated}
    lines = [
        f"{a.name}: {trees.describe(a.tree, (node.type for node in a.leaves))}"
        + "  (differentiated)" * (id(a) in chosen)
        for a in program.arguments
    ]
    return [*lines, f"-> {trees.describe(program.result, (node.type for node in program.graph.outputs))}"]


def title(program: Program) -> str:
    name = f"{program.name} from {program.place.label}" if program.place.file else program.name
    return f"Value of {name}" if program.argnums is None else f"Value and gradient of {name}"
