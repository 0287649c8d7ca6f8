"""The entries of a sparse Jacobian or Hessian, inside the current trace."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from gradfuse.compiler import tuning
from gradfuse.compiler.autodiff import derivatives, fission
from gradfuse.compiler.autodiff.batching import map_rows
from gradfuse.compiler.autodiff.calls import Call
from gradfuse.compiler.autodiff.closures import derived, tidy
from gradfuse.compiler.autodiff.jacobians import differentiated
from gradfuse.compiler.autodiff.sparsity import colouring
from gradfuse.compiler.autodiff.sparsity.colouring import Colouring
from gradfuse.compiler.autodiff.sparsity.dependence import Matrix
from gradfuse.compiler.autodiff.sparsity.following import jacobian_pattern
from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import Array, Graph, Node, context
from gradfuse.compiler.ops.basic import Data
from gradfuse.compiler.passes.loops.tidy import has_loops, tidy_loops
from gradfuse.compiler.tracing.define import asarray, cast, full
from gradfuse.compiler.tracing.patterns import Pattern
from gradfuse.compiler.tracing.program import ArgNums
from gradfuse.compiler.tracing.trace import current


def _on_arrays(graph: Graph) -> Graph:
    """Steps that do not wait for each other are followed all at once, which is far quicker."""

    def spread(part: Graph) -> Graph:
        return tidy(fission.spread(tidy_loops(part, final=False, batch=True), fission.Policy(True)))

    with context.untraced():
        return graph.everywhere(spread) if has_loops(graph) else graph


def pattern_in(
    graph: Graph, sources: Sequence[int], captures: Sequence[Node | None], most: int | None = None
) -> Matrix:
    return jacobian_pattern(_on_arrays(graph), sources, captures, most)


def _seeds(colours: Array, like: Sequence[Node]) -> list[Node]:
    """A row for each colour, cut into arrays like these."""
    count, ends = int(colours.max()) + 1, np.cumsum([node.type.elements for node in like])
    lift = np.asarray if count <= tuning.CONSTANT_SEEDS else asarray
    rows = (lift(np.arange(count)[:, None]) == part for part in np.split(colours, ends[:-1]))
    return [asarray(ones.astype(node.dtype).reshape((count, *node.shape))).node for ones, node in zip(rows, like)]


def _products(colours: Array, like: Sequence[Node], product: Callable[[list[Node]], list[Node]]) -> list[Array]:
    if colours.max(initial=-1) < 0:
        return []
    parts = [current().wrap(node) for node in map_rows(product, _seeds(colours, like))]
    return [np.concatenate([part.reshape(part.shape[0], -1) for part in parts], 1).ravel()]


def entries_of(call: Call, colours: Colouring) -> Array:
    """The values of the pattern's entries, in its order."""
    positions, dtype = range(len(call.values)), np.result_type(*(node.dtype for node in (*call.sources, *call.values)))

    def compute() -> list[Node]:
        pushed = _products(colours.columns, call.sources, lambda seeds: call.push(seeds, positions)[1])
        pulled = _products(colours.rows, call.values, lambda seeds: call.pull(dict(zip(positions, seeds)))[1])
        places = colours.places.astype(np.int32 if colours.places.max(initial=0) < 2**31 else np.int64)
        return [(cast(np.concatenate(pushed + pulled)[places], dtype) if len(places) else full(0, 0, dtype)).node]

    with call.deriving():
        return current().wrap(derived(compute)[0])


def _blocks(pattern: Matrix, values: Array, call: Call) -> list[list[Any]]:
    """A matrix for each value and each source."""

    def spans(nodes: Sequence[Node]) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *(x.type.elements for x in nodes)]))))

    def matrix(rows: slice, columns: slice) -> Any:
        part = numbered[rows, columns]
        entries = values if part.nnz == pattern.nnz else values[part.data - 1]
        indices, starts = (Data(x.astype(np.int32)) for x in (part.indices, part.indptr))
        return Pattern(indices, starts, part.shape).holding(entries)

    numbered = scipy.sparse.csr_array((np.arange(1, pattern.nnz + 1), pattern.indices, pattern.indptr), pattern.shape)
    return [[matrix(rows, columns) for columns in spans(call.sources)] for rows in spans(call.values)]


def _matrices(call: Call, has_aux: bool, is_symmetric: bool) -> Any:
    if any(node.dtype.kind == "c" for node in (*call.sources, *call.values)):
        raise BadTypeError("sparse=True is for real arguments and results", "Use real and imaginary parts.", call.place)
    whole, count = call.closure.graph, len(call.sources)
    outputs = call.run()
    graph = Graph(whole.inputs, whole.nodes, whole.outputs[: len(call.values)])
    with call.deriving():
        pattern = pattern_in(graph, range(count), [*[None] * count, *call.closure.captures])
    pattern = pattern.multiply(pattern.T).tocsr().sorted_indices() if is_symmetric else pattern  # each covers the truth
    values = entries_of(call, (colouring.symmetric if is_symmetric else colouring.general)(pattern))
    found = call.value.build((call.nested(row) for row in _blocks(pattern, values, call)), statics=False)
    return (found, call.as_result(outputs)[1]) if has_aux else found


def jacobian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> Any:
    """Nested as a dense one is, with a matrix for each block: a row for each element of the result."""
    return _matrices(differentiated(fn, args, kwargs, argnums, has_aux), has_aux, False)


def hessian(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: ArgNums, has_aux: bool
) -> Any:
    @functools.wraps(fn, (), ())
    def spread(*args: object, **kwargs: object) -> Any:  # which a reverse loop would no longer allow
        call = differentiated(fn, args, kwargs, argnums, has_aux)
        call.closure = call.closure.after(_on_arrays)
        return call.as_result(call.run())

    @functools.wraps(fn, (), ())
    def gradient(*args: object, **kwargs: object) -> Any:
        result, slopes = derivatives.value_and_grad(spread, args, kwargs, argnums, has_aux)
        return (slopes, result[1]) if has_aux else slopes

    return _matrices(differentiated(gradient, args, kwargs, argnums, has_aux), has_aux, True)
