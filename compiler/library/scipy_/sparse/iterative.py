"""Iterative linear solvers, and `LinearOperator`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import linalg

from gradfuse.compiler.errors import GradfuseError, ShapeError
from gradfuse.compiler.ir import Array, DType, sizes
from gradfuse.compiler.library import foreign
from gradfuse.compiler.library.scipy_._solving import Arguments, solver
from gradfuse.compiler.library.scipy_.sparse.matrix import SparseMatrix
from gradfuse.compiler.library.scipy_.sparse.stored import is_sparse
from gradfuse.compiler.solvers.functions import Function, held
from gradfuse.compiler.solvers.krylov import LinearSystem
from gradfuse.compiler.tracing import table
from gradfuse.compiler.tracing.define import asarray, cast, inexact, is_traced
from gradfuse.compiler.tracing.python import hooks, routing
from gradfuse.compiler.tracing.recording import Recording

_METHODS = "cg", "cgs", "bicgstab", "minres", "gmres", "lgmres", "gcrotmk", "tfqmr"


def _operator(
    shape: Any, matvec: Any, rmatvec: Any = None, matmat: Any = None, dtype: Any = None, rmatmat: Any = None
) -> Any:
    """SciPy would find the dtype by a product that cannot hold traced values."""
    if dtype is None:
        trial = Recording()
        dtype = np.result_type(hooks.use(routing.route(matvec)(np.zeros(shape[1]))).dtype)
        trial.forget()
    return linalg.LinearOperator(shape, matvec, rmatvec, matmat, dtype, rmatmat)


def _as_operator(A: Any) -> Any:
    a = A if isinstance(A, SparseMatrix) else np.atleast_2d(asarray(A))
    return linalg.LinearOperator(a.shape, lambda x: a @ x, lambda x: np.conj(a.T @ np.conj(x)), dtype=a.dtype)


def _acting(method: Callable[..., Any], operator: Any, x: object, /) -> Any:
    """An operator may hold traced values where none can be seen, and then needs a traced vector."""
    if not is_traced(x):
        with contextlib.suppress(GradfuseError):
            return method(operator, x)
    if not asarray(x).ndim:
        product, dtype = routing.route(operator.matvec), np.result_type(operator.dtype, asarray(x).dtype)
        return linalg.LinearOperator(operator.shape, lambda vector: x * product(vector), dtype=dtype)
    return routing.routed_copy(method)(operator, asarray(x))


table.register(linalg.LinearOperator, _operator)
table.EAGER.add(id(linalg.LinearOperator))
table.register(linalg.aslinearoperator, _as_operator)
for _name in "matvec", "rmatvec", "dot", "__mul__", "__rmul__", "__matmul__":
    _method = getattr(linalg.LinearOperator, _name)
    table.register(_method, functools.partial(_acting, _method))
    table.EAGER.add(id(_method))


def _product(matrix: Any) -> tuple[Callable[[Array], Array], sizes.Shape, DType]:
    if is_sparse(matrix):
        square = matrix.shape[0] == matrix.shape[-1]
        return SparseMatrix.of(matrix).for_products() if square else matrix.dot, matrix.shape, matrix.dtype
    if hasattr(matrix, "matvec"):
        return (
            lambda x: hooks.use(routing.route(matrix.matvec)(x)),
            matrix.shape,
            np.dtype(getattr(matrix, "dtype", None)),
        )
    array = np.atleast_2d(asarray(matrix)).copy()
    return lambda x: array @ x, array.shape, array.dtype


def _traced(arguments: Arguments, product: Callable[[Array], Array], b: Array) -> Function:
    return arguments.traced(lambda x: cast(asarray(product(x)), b.dtype).reshape(b.shape), x=b.node.type)


def _preconditioner(arguments: Arguments, b: Array) -> Function | None:
    """It has no say in the solution, so one that cannot be traced, such as incomplete factors, is called back."""
    if (given := arguments["M"]) is None:
        return None
    product, shape, _ = _product(given)
    if not all(map(sizes.agree, shape, b.shape * 2)):
        raise ShapeError("matrix and preconditioner have different shapes")
    try:
        return held(_traced(arguments, product, b))
    except GradfuseError:
        return _traced(arguments, lambda x: foreign.call_back(given.matvec, [x]), b)


@solver(*(getattr(linalg, name) for name in _METHODS))
def iterate(arguments: Arguments) -> Any:
    arguments.refuse("callback", "outer_v", "CU")
    (product, shape, dtype), b = _product(arguments["A"]), inexact(arguments["b"])
    if len(shape) != 2 or not sizes.agree(*shape) or b.shape[1:] not in ((), (1,)) or not sizes.agree(shape[0], b.size):
        raise ShapeError(f"shapes of A {shape} and b {b.shape} are incompatible, or A is not square")
    b = cast(b, np.result_type(dtype if dtype.kind in "fc" else float, b.dtype)).ravel().copy()
    options = {key: value for key, value in arguments.call(A=None, M=None).kwargs.items() if key not in ("A", "b", "M")}
    options["rtol"] = arguments.number("rtol")
    if arguments["x0"] is not None and not isinstance(arguments["x0"], str):
        options["x0"] = held(asarray(arguments["x0"], b.dtype).reshape(b.shape).copy())
    problem = LinearSystem(
        arguments.function, _traced(arguments, product, b), b, _preconditioner(arguments, b), options
    )
    return arguments.solved(problem.call(), problem, (b.node.type, int), {(0,): "x", (1,): "info"})
