"""The module of tensor code: the NumPy back end's five functions, with arguments and results on a device."""

from __future__ import annotations

import functools
from dataclasses import replace

from gradfuse.compiler.backends.graphs import Graphs
from gradfuse.compiler.backends.numpy import interface
from gradfuse.compiler.backends.numpy import module as numpy_module
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.numpy.module import Module, ModuleWriter
from gradfuse.compiler.backends.numpy.prelude import Prelude
from gradfuse.compiler.backends.torch import kernels
from gradfuse.compiler.backends.torch.expressions import TensorScope
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Graph, Node, sizes
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.tracing.program import Program

peak_bytes = functools.partial(numpy_module.peak_bytes, scope_class=TensorScope)


class _Writer(ModuleWriter):
    scope_class = TensorScope

    def __init__(self, program: Program, graphs: Graphs, bounds: dict[str, int], prelude: Prelude) -> None:
        super().__init__(program, graphs, bounds, prelude)
        self.scopes: dict[Graph, TensorScope] = {}

    def _body(self, scope: Scope, graph: Graph, variables: list[str], head: list[str]) -> tuple[list[str], list[str]]:
        assert isinstance(scope, TensorScope)
        self.scopes.setdefault(graph, scope)
        lines, texts = super()._body(scope, graph, variables, head)
        result = self._last.expressions.result  # type: ignore[attr-defined]
        return lines, [
            result(node, text, text in texts[:i]) for i, (node, text) in enumerate(zip(graph.outputs, texts))
        ]

    def is_quiet(self, graph: Graph) -> bool:
        return bool(self.scopes[graph].on_host)

    def check_array(self, scope: Scope, variable: str, path: str, node: Node) -> str:
        shape, named = interface.shape_source(node), [] if sizes.is_static(node.shape) else ["_sizes"]
        given = variable, syntax.string(path), shape, syntax.string(node.dtype.name), *named
        text, program = syntax.call(scope.function(kernels.tensor), *given), self.program
        if path not in (*program.quantities, *program.scalars, *program.columns):
            return text
        return syntax.choice(f"torch.is_tensor({variable})", text, super().check_array(scope, variable, path, node))

    def check_cotangent(self, scope: Scope, variable: str, path: str, node: Node) -> str:
        types = scope.literal(node.shape), syntax.string(node.dtype.name)
        return syntax.call(scope.function(kernels.tensor_cotangent), variable, syntax.string(path), *types)


def _dtypes(graphs: Graphs) -> tuple[str, ...]:
    parts = (part for node in graphs.main.walk() for part in node.type.parts or [node.type])
    return tuple(sorted({part.dtype.name for part in parts if part.dtype.kind in "biufc"}))


def _require_device(device: str, dtypes: tuple[str, ...]) -> None:
    try:
        kernels.opened_device(device, dtypes)
    except RuntimeError as error:
        raise GradfuseError(str(error), 'Choose another device, such as "cpu", or another dtype.') from None


def generate(program: Program, graphs: Graphs, bounds: dict[str, int], device: str, autocast: str | None) -> Module:
    prelude, dtypes = Prelude(), (*_dtypes(graphs), *filter(None, [autocast]))
    _require_device(device, dtypes)
    writer = _Writer(program, graphs, bounds, prelude)
    opened = syntax.call(prelude.function(kernels.opened_device), *map(Scope(prelude).literal, (device, dtypes)))
    prelude.definitions.append(f"_DEVICE = {opened}")
    functions, peak = writer.functions()
    for name in "value", "value_and_grad", "forward", "backward":
        prelude.definitions.append(f"{name} = {prelude.function(kernels.in_own_dtypes)}({name})")
    module = numpy_module.assemble(writer, [*functions, writer.arguments()], peak)
    scopes = writer.scopes.values() if graphs.value_and_grad is None else [writer.scopes[graphs.main]]
    on_host = {name: None for scope in scopes for name in scope.on_host}
    return replace(module, numpy_calls=tuple(on_host), waits=tuple({x: None for scope in scopes for x in scope.waits}))
