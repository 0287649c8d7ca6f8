"""The PyTorch op: a custom operator, which `torch.compile` keeps whole, inside an `autograd.Function` for its rules."""

from __future__ import annotations

import functools
import threading
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gradfuse.compiler.errors import BadTypeError
from gradfuse.compiler.ir import DType, Type
from gradfuse.compiler.tracing import trees
from gradfuse.compiler.tracing.trees import Nested
from gradfuse.runtime import tracebacks
from gradfuse.runtime.frameworks.flat import Flat, Signature, inexact, signatures
from gradfuse.runtime.variant import Options

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float32 float64 complex64 complex128".split()
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
# An operator takes no Python objects. A key is new in each process, so no compiled graph on disk can meet a stale one.
_FUNCTIONS: weakref.WeakValueDictionary[str, Flat] = weakref.WeakValueDictionary()
_KEYS: weakref.WeakKeyDictionary[Flat, str] = weakref.WeakKeyDictionary()


def _key(flat: Flat) -> str:
    if flat not in _KEYS:
        _FUNCTIONS[_KEYS.setdefault(flat, f"{flat!r} {uuid.uuid4().hex}")] = flat
    return _KEYS[flat]


def _type(tensor: torch.Tensor) -> Type:
    if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
        found = tensor.dtype if tensor.dtype not in _DTYPES else tensor.layout
        raise BadTypeError(f"NumPy has no form of a tensor of {found}", "Pass a dense tensor of float32 or float64.")
    return Type(tuple(map(int, tensor.shape)), _DTYPES[tensor.dtype])


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))


@torch.library.custom_op("gradfuse::call", mutates_args=())  # type: ignore[untyped-decorator]
def _run(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    results = _FUNCTIONS[key]([x.numpy(force=True) for x in tensors])  # which copies only from another device
    return [torch.from_numpy(x).to(_device(tensors)) for x in results]


@_run.register_fake  # type: ignore[untyped-decorator]
def _(tensors: Sequence[torch.Tensor], key: str) -> list[torch.Tensor]:
    with ThreadPoolExecutor(1) as apart:  # where tensors that the function captures are not made fake too
        types = apart.submit(lambda: _FUNCTIONS[key].results).result()
    return [torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device=_device(tensors)) for x in types]


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(flat: Flat, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run(tensors, _key(flat)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.flat, ctx.types = inputs[0], list(map(_type, output))
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x, type in zip(output, ctx.types) if not type.inexact))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        varied = tuple(i for i, wanted in enumerate(ctx.needs_input_grad[1:]) if wanted)
        seeds = {i: type for i, type in inexact(ctx.types).items() if cotangents[i] is not None}
        found, given = {}, ctx.saved_tensors
        if seeds and varied:  # PyTorch's gradient in a complex number is the conjugate of ours
            pullback = ctx.flat.pullback(varied, seeds, conjugated=True)
            results = _Call.apply(pullback, *given, *(cotangents[i] for i in seeds))
            found = {i: x.to(given[i].device) for i, x in zip(varied, results)}
        return None, *map(found.get, range(len(given)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        varied, read = tuple(i for i in inexact(ctx.flat.given) if tangents[i] is not None), inexact(ctx.types)
        slopes = _Call.apply(ctx.flat.pushforward(varied, read), *ctx.saved_tensors, *(tangents[i] for i in varied))
        return tuple(map(dict(zip(read, slopes)).get, range(len(ctx.types))))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], flat: Flat, *tensors: torch.Tensor) -> tuple[Any, Any]:
        results = _Call.apply(flat.batched(tuple(axes[1:]), int(info.batch_size)), *tensors)
        return results, (0,) * len(results)


def _with_plain_dicts(tree: trees.Tree) -> trees.Tree:
    """`torch.compile` hands dicts over in a class of its own, which cannot be filled."""
    is_frozen = tree.kind == "dict" and tree.cls.__module__.startswith("torch.fx.")
    return tree._replace(cls=dict if is_frozen else tree.cls, children=tuple(map(_with_plain_dicts, tree.children)))


def _same(dtype: DType) -> DType:
    return dtype


def _outline(tree: trees.Tree, objects: list[Any]) -> Nested:
    """A nesting as literals, which Dynamo can hold as a constant. A class or static value is a place in `objects`."""
    found = tree.cls.value if tree.kind == "static" else tree.cls
    objects += [] if any(x is found for x in objects) else [found]
    place = next(i for i, x in enumerate(objects) if x is found)
    return tree.kind, place, tree.keys, tuple(_outline(child, objects) for child in tree.children)


def _filled(outline: Nested, objects: list[Any], tensors: list[torch.Tensor]) -> Nested:
    """`Tree.build`, in Python that Dynamo can follow."""
    kind, place, keys, children = outline
    if kind in ("leaf", "static"):
        return tensors.pop(0) if kind == "leaf" else objects[place]
    items = [_filled(child, objects, tensors) for child in children]
    if kind in ("tuple", "list"):
        return tuple(items) if kind == "tuple" else items
    return dict(zip(keys, items)) if kind == "dict" else objects[place](**dict(zip(keys, items)))


def wrapped(fn: Callable[..., Nested], options: Options) -> Callable[..., Nested]:
    find, latest, objects = signatures(), threading.local(), list[Any]()

    @tracebacks.shortened
    def results(args: Nested, kwargs: Nested) -> tuple[torch.Tensor, ...]:
        leaves, tree = trees.flatten((args, kwargs), arrays=torch.Tensor)
        weak = tuple(i for i, leaf in enumerate(leaves) if type(leaf) in (float, complex))
        tensors = [x if torch.is_tensor(x) else torch.as_tensor(np.require(x, requirements=["C", "W"])) for x in leaves]
        types = tuple(map(_type, tensors))

        def nested(arrays: Sequence[object]) -> Nested:
            return _with_plain_dicts(tree).build(iter(arrays))

        signature = find((tree, types, weak), lambda: Signature(fn, options, nested, types, weak, _same))
        found: tuple[torch.Tensor, ...] = _Call.apply(signature.flat, *tensors)
        latest.tree = signature.tree
        return found

    def outline() -> Nested:
        return _outline(latest.tree, objects)

    # Dynamo must not look inside these, where it would meet the compiler. It runs the first on stand-ins.
    torch.compiler.allow_in_graph(results)
    torch.compiler.assume_constant_result(outline)

    @functools.wraps(fn, updated=())
    def op(*args: Nested, **kwargs: Nested) -> Nested:
        found = results(args, kwargs)
        if torch.compiler.is_compiling():
            return _filled(outline(), objects, list(found))
        return latest.tree.build(iter(found))

    return op
