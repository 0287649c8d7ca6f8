"""The JAX op: one primitive, which XLA runs as a call-back on its own buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array, Type
from gradfuse.compiler.tracing import program, trees
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import tracebacks
from gradfuse.runtime.frameworks.flat import Flat, Signature, inexact, signatures
from gradfuse.runtime.variant import Options

_CALL = Primitive("gradfuse")
_CALL.multiple_results = True


def _shapes(flat: Flat) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(type.shape, type.dtype) for type in flat.results]


def _checked(flat: Flat, arrays: Sequence[Array]) -> list[Array]:
    results = flat([np.asarray(x) for x in arrays])
    if [Type(x.shape, x.dtype) for x in results] != flat.results:
        cause = f"the shapes that {flat!r} returns depend on values, and JAX must know them beforehand"
        raise GradfuseError(cause, "Return arrays of fixed shapes.", program.place_of(flat.fn))
    return results


def _in_place(*arrays: Array, flat: Flat) -> Any:
    def fill(context: object, results: Sequence[Array], *given: Array) -> None:
        for buffer, result in zip(results, _checked(flat, given)):
            np.asarray(buffer)[...] = result

    return buffer_callback(fill, _shapes(flat))(*arrays)


def _on_the_host(*arrays: Array, flat: Flat) -> Any:
    return jax.pure_callback(lambda *given: _checked(flat, given), _shapes(flat), *arrays)


def _eagerly(*arrays: Array, flat: Flat) -> list[Array]:
    return [jax.device_put(x, may_alias=True) for x in flat([np.asarray(x) for x in arrays])]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Array], *, flat: Flat) -> tuple[list[Array], list[Array]]:
    results = _CALL.bind(*arrays, flat=flat)
    varied = tuple(i for i in inexact(flat.given) if type(tangents[i]) is not ad.Zero)
    read, slopes = inexact([Type(x.shape, x.dtype) for x in results]), {}
    if varied and read:
        pushed = _CALL.bind(*arrays, *(tangents[i] for i in varied), flat=flat.pushforward(varied, read))
        slopes = dict(zip(read, pushed))
    return results, [
        slopes[i] if i in slopes else ad.Zero(jax.typeof(x).to_tangent_aval()) for i, x in enumerate(results)
    ]


def _transposed(cotangents: Sequence[Array], *arrays: Array, flat: Flat) -> list[Array | None]:
    """A pushforward has a pullback for this. Anything else that is linear has its own derivative, at 0."""
    linear = tuple(i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    seeds = list(map(ad.instantiate_zeros, cotangents))
    if flat.transposed is not None and min(linear) >= (count := len(flat.transposed().given) - len(seeds)):
        found = dict(enumerate(_CALL.bind(*arrays[:count], *seeds, flat=flat.transposed()), count))
    else:
        given = [np.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(arrays)]
        read = inexact(flat.results)
        found = dict(zip(linear, _CALL.bind(*given, *(seeds[i] for i in read), flat=flat.pullback(linear, read))))
    return [found[i] if i in linear else None for i in range(len(arrays))]


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], *, flat: Flat) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    results = _CALL.bind(*arrays, flat=flat.batched(tuple(axes), size))
    return results, [0] * len(results)


_CALL.def_impl(_eagerly)
_CALL.def_abstract_eval(lambda *_, flat: [jax.core.ShapedArray(x.shape, x.dtype) for x in flat.results])
mlir.register_lowering(_CALL, mlir.lower_fun(_on_the_host, multiple_results=True))
mlir.register_lowering(_CALL, mlir.lower_fun(_in_place, multiple_results=True), platform="cpu")
ad.primitive_jvps[_CALL] = _jvp
ad.primitive_transposes[_CALL] = _transposed
batching.primitive_batchers[_CALL] = _batched


def wrapped(fn: Callable[..., Nested], options: Options) -> Callable[..., Nested]:
    find = signatures()

    @tracebacks.shortened
    @functools.wraps(fn, updated=())
    def op(*args: Nested, **kwargs: Nested) -> Nested:
        leaves, nesting = jax.tree.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) or trees.is_leaf(leaf)]
        arrays = [jax.numpy.asarray(leaves[i]) for i in places]
        types = tuple(program.leaf_type(trees.Spec(x.shape, x.dtype), "an argument") for x in arrays)
        weak = tuple(i for i, x in enumerate(arrays) if x.weak_type and not x.ndim and types[i].inexact)
        statics = tuple(None if i in places else trees.Static(leaf) for i, leaf in enumerate(leaves))

        def nested(given: Sequence[Array]) -> Nested:
            own = iter(given)
            return jax.tree.unflatten(nesting, [next(own) if x is None else x.value for x in statics])

        wide = bool(jax.config.jax_enable_x64)  # a call-back runs on another thread, where the setting may differ
        stored = functools.partial(_stored, wide=wide)
        signature = find(
            (nesting, statics, types, weak, wide), lambda: Signature(fn, options, nested, types, weak, stored)
        )
        results = _CALL.bind(*arrays, flat=signature.flat)
        return signature.tree.build(iter(results))

    return op


def _stored(dtype: np.dtype[Any], wide: bool) -> np.dtype[Any]:
    is_halved = not wide and dtype.itemsize == (16 if dtype.kind == "c" else 8)
    return np.dtype(f"{dtype.kind}{dtype.itemsize // 2}") if is_halved else dtype
