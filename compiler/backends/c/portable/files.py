"""The two files of an export, assembled by the Jinja templates."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.backends import comments, wrapping
from gradfuse.compiler.backends.c import schedules, support
from gradfuse.compiler.backends.c.lowering.graphs import UnsupportedError
from gradfuse.compiler.backends.c.places import Buffer, Role
from gradfuse.compiler.backends.c.portable.functions import WORKSPACE, Exported, public_type
from gradfuse.compiler.backends.c.portable.standard import standard
from gradfuse.compiler.backends.c.writing import printer
from gradfuse.compiler.backends.c.writing.source import heading
from gradfuse.compiler.backends.c.writing.units import Units
from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy.module import ModuleWriter
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.text import filled, indented, templates
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Graph, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import PART, Data
from gradfuse.compiler.ops.linalg.orthogonal import SCIPY_SVD, SVD
from gradfuse.compiler.ops.linalg.spectral import EIGH, SCIPY_EIGH
from gradfuse.compiler.tracing.program import Program

STATUSES = {
    "OK": "success",
    "BAD_ARGUMENT": "a pointer is null, or a size is negative or past its bound",
    "BAD_SIZE": "the sizes do not fit the function, as when an array is too short",
    "BAD_INDEX": "an index is out of range",
    "BAD_MATRIX": "a matrix is singular, not positive definite or not finite",
    "NO_ROOM": "the workspace is too small, or malloc failed",
    "RAISED": "the Python function raises an exception for these arguments",
    "OTHER_PATH": "these arguments take another path than the one that was compiled",
    "NEEDS_PYTHON": "a rare case that only the Python module handles, such as a solver that fails",
}
_TYPES = {f"{kind}{bits}" for kind in "iu" for bits in (8, 16, 32, 64)} | {"f64", "f32", "b8"}


class Files(NamedTuple):
    source: str
    header: str


class _Declared(NamedTuple):
    prototype: str
    parameters: list[str]  # a line about each


def _table(name: str, array: Array, linkage: str = "static ") -> str:
    items = np.ascontiguousarray(array).reshape(-1)
    items = items.view(items.real.dtype) if items.dtype.kind == "c" else items
    numbers = [printer.expression(c.number(x)) for x in items] or ["0"]
    return "\n".join([f"{linkage}const {c.type_name(items.dtype)} {name}[] = {{", *indented(filled(numbers)), "};"])


def _patterns(program: Program, name: str) -> Iterator[tuple[str, Array]]:
    """Where the entries of each sparse result lie."""
    found = [tree.cls for _, tree in program.result.walk() if tree.kind == "sparse"]
    for i, pattern in enumerate(found, 1):
        stem = f"{name}_pattern{f'_{i}' * (len(found) > 1)}"
        yield f"{stem}_row_starts", pattern.starts.array.astype(np.int64)
        yield f"{stem}_columns", pattern.indices.array.astype(np.int64)


def _declared(program: Program, function: Exported, public: c.Function) -> _Declared:
    given = [path for argument in program.arguments for path in argument.tree.paths(argument.name)]
    varied = [path for argument in program.differentiated for path in argument.tree.paths(argument.name)]
    meanings = [*given, *program.result.paths("the result"), *(f"the gradient in {path}" for path in varied)]
    rows = [("in", "a size", "")] * len(function.known)
    rows += [("in" if x.role is Role.GIVEN else "out", str(x.type), path) for x, path in zip(function.passed, meanings)]
    names = [parameter.name for parameter in public.parameters[: -len(WORKSPACE)]]
    widths = max(map(len, names)), max(len(row[1]) for row in rows)
    lines = (
        f"{name:{widths[0]}}  {way:3}  {type:{widths[1]}}  {path * (path != name)}"
        for name, (way, type, path) in zip(names, rows)
    )
    return _Declared(printer.heading(public), [comments.C.safe(line) for line in lines])


def _exported(writer: ModuleWriter, name: str, graph: Graph, units: Units, budget: int | None) -> Exported:
    program = writer.program
    for node in graph.outputs:
        if not sizes.names_in(node.shape) <= set(writer.named):
            cause = "the size of this result depends on values, so a caller in C could not make room for it"
            raise GradfuseError(cause, "Return an array of a fixed size, with a mask.", node.origin)
    try:
        schedule = schedules.within(writer.titled(graph, name), budget, lambda _: 0)
    except UnsupportedError as error:
        raise GradfuseError(f"{program.name} cannot be exported to C, because {error}", "", program.place) from None
    for buffer in schedule.results:
        buffer.name = buffer.name or "result"
    return Exported(name, schedule, units, writer.named, writer.bounds)


def _warn_of_signs(value: Graph) -> None:
    for node in value.walk():
        if (
            node.op is PART
            and node.inputs[0].op in (EIGH, SCIPY_EIGH, SVD, SCIPY_SVD)
            and node.ndim == node.inputs[0].inputs[0].ndim
        ):
            message = "in exported C these vectors may have other signs than in Python; check that this is harmless"
            warnings.warn_explicit(message, RuntimeWarning, node.origin.file, node.origin.line)
            return


def generate(program: Program, graphs: Graphs, bounds: dict[str, int], budget: int | None, name: str) -> Files:
    """`support.PORTABLE` must be set."""
    writer, units = ModuleWriter(program, graphs, bounds, Prelude()), Units()
    _warn_of_signs(graphs.value)
    wanted = {"value_and_grad": graphs.value_and_grad, "value": graphs.value}
    functions = [_exported(writer, key, graph, units, budget) for key, graph in wanted.items() if graph is not None]
    numbers: dict[Data, str] = {}
    tables: dict[Buffer, str] = {}
    for data, buffer in (pair for function in functions for pair in function.schedule.shared.constants.items()):
        tables[buffer] = numbers.setdefault(data, f"TABLE_{len(numbers) + 1}")
    trees: list[c.Function] = []
    for function in functions:
        inner = function.inner(tables)
        trees += [*units.news(), inner, function.workspace()]
    public = [standard(function.public(name)) for function in functions]
    code = [printer.function(standard(tree)) for tree in trees]
    code += [printer.function(tree, "") for tree in public]
    words = set(re.findall(r"\w+", "\n".join(code)))
    patterns = dict(_patterns(program, name))
    constants = [_table(table, data.array) for data, table in numbers.items() if table in words]
    constants += [_table(table, array, "") for table, array in patterns.items()]
    shared = support.used_by(["whole_bytes()", *code])
    sized = public[0].parameters[: len(writer.named)]
    declared = [_declared(program, *pair) for pair in zip(functions, public)]
    context = {
        "name": name,
        "heading": heading(program),
        "stamp": hashlib.sha256(ascii([declared, code, constants]).encode()).hexdigest()[:8],
        "statuses": STATUSES,
        "sizes": [parameter.name for parameter in sized],
        "functions": [function.name for function in functions],
        "declared": declared,
        "is_open": any(function.is_open() for function in functions),
        "patterns": patterns,
        "types": {
            x: public_type(x)
            for x in sorted(_TYPES.intersection(re.findall(r"\w+", "".join([*shared, *code, *constants]))))
        },
        "pieces": [*shared, *constants, *code],
    }

    def rendered(template: str) -> str:
        text = templates().get_template(template).render(context)
        return wrapping.c(text.replace("MODEL__", f"{name.upper()}_"))

    return Files(rendered("export.c.j2"), rendered("export.h.j2"))
