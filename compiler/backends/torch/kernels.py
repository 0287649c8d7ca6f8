"""Functions on tensors that modules get copies of. `_DEVICE` is the module's own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch

from gradfuse.compiler.backends.numpy.checks import ArgumentError, array, cotangent
from gradfuse.compiler.ir import Array
from gradfuse.compiler.ir.sizes import Shape
from gradfuse.compiler.ops.contract import absorbed

Tensor: TypeAlias = Any  # PyTorch's annotations are not followed

if TYPE_CHECKING:
    _DEVICE = torch.device("cpu")


def opened_device(name: str, dtypes: tuple[str, ...]) -> Any:
    """The device, once it has shown that it is there and has these dtypes."""
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RuntimeError(f"PyTorch has no device {name!r} here ({str(error).splitlines()[0][:120]})") from None
    for dtype in dtypes:
        try:
            torch.empty(0, dtype=getattr(torch, dtype), device=device)
        except (RuntimeError, TypeError, AttributeError):
            raise RuntimeError(f"the device {name!r} has no {dtype}") from None
    return device


def in_own_dtypes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A caller's torch.autocast would change the dtypes that the module was written for."""

    @functools.wraps(function)
    def call(*args: Tensor, **kwargs: Tensor) -> Tensor:
        if _DEVICE.type == "meta" or not torch.is_autocast_enabled(_DEVICE.type):
            return function(*args, **kwargs)
        with torch.autocast(_DEVICE.type, enabled=False):
            return function(*args, **kwargs)

    return call


def to_device(value: Array) -> Tensor:
    if isinstance(value, tuple | list):
        return tuple(map(to_device, value))
    if isinstance(value, torch.Tensor):
        return value.to(_DEVICE)
    value = np.asarray(value)
    shareable = value.flags.writeable and value.flags.aligned and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if shareable else value.copy("K")).to(_DEVICE)


def to_host(value: Tensor) -> Array:
    if isinstance(value, tuple):
        return tuple(map(to_host, value))
    return value.numpy(force=True)[()] if isinstance(value, torch.Tensor) else value


def for_host(body: Callable[..., Tensor]) -> Callable[..., Array]:
    return lambda *arrays: to_host(body(*to_device(arrays)))


def tensor(value: Tensor, name: str, shape: Shape, dtype: str, sizes: Any = None) -> Tensor:
    """A checked argument, which may be a tensor or an array."""
    if not isinstance(value, torch.Tensor):
        return array(value, name, shape, dtype, sizes)
    if value.dtype != getattr(torch, dtype):
        raise ArgumentError(f"{name} must have dtype {dtype}, not {value.dtype}")
    if value.shape != shape:
        if value.ndim != len(shape) or any(a != b for a, b in zip(shape, value.shape) if not isinstance(a, str)):
            raise ArgumentError(f"{name} must have shape {shape}, not {tuple(value.shape)}")
        for size, found in zip(shape, value.shape):
            if isinstance(size, str) and sizes.setdefault(size, (found, name))[0] != found:
                raise ArgumentError(f"the size {size} is {sizes[size][0]} in {sizes[size][1]}, but {found} in {name}")
    return value.detach() if value.requires_grad else value


def tensor_cotangent(value: Tensor, name: str, shape: Shape, dtype: str) -> Tensor:
    if not isinstance(value, torch.Tensor):
        return to_device(cotangent(value, name, shape, dtype))
    if value.shape != shape or not torch.can_cast(value.dtype, getattr(torch, dtype)):
        raise ArgumentError(f"{name} must be {dtype} of shape {shape}, not {value.dtype} of {tuple(value.shape)}")
    return value.detach().to(_DEVICE, getattr(torch, dtype))


def is_clean(x: Tensor) -> bool:
    """Whether it is known to hold no NaN. Only on the CPU does looking cost no wait."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return False
    return not x.sum(dtype=torch.float32 if x.itemsize < 4 else None).isnan()


def product_or_zero(a: Tensor, b: Tensor, both: bool = False) -> Tensor:
    """a * b, but exactly 0 where a is 0, even if b is inf or NaN. With `both`, also where b is 0."""
    product = a * b
    return product if is_clean(product) else product.masked_fill_((a == 0) | (b == 0) if both else a == 0, 0)


def quotient_or_zero(a: Tensor, b: Tensor) -> Tensor:
    """a / b, but exactly 0 where a is 0."""
    quotient = a / b
    return quotient if is_clean(quotient) else quotient.masked_fill_(a == 0, 0)


def contracted_or_zero(product: Callable[..., Tensor], spec: str, a: Tensor, b: Tensor, both: bool = False) -> Tensor:
    """The einsum `product(a, b)`, where zeros in `a` silence inf and NaN in `b`. With `both`, also the reverse.

    Where it cannot look at the result first, a value is silenced if all that it is multiplied by is 0.
    """
    if a.is_cpu and not torch.compiler.is_compiling():
        if is_clean(result := product(a, b)):
            return result
        plain, x, y = (to_host(t.to(torch.promote_types(t.dtype, torch.float32))) for t in (result, a, b))
        with np.errstate(all="ignore"):
            return to_device(absorbed(plain, spec, x, y, both)).to(result.dtype)
    left, right = spec.split("->")[0].split(",")
    return product(silenced(a, left, b, right) if both else a, silenced(b, right, a, left))


def silenced(x: Tensor, labels: str, other: Tensor, others: str) -> Tensor:
    own = tuple(i for i, label in enumerate(others) if label not in labels)
    shared = [label for label in others if label in labels]
    used = (other != 0).any(own) if own else other != 0
    used = used.permute([shared.index(label) for label in labels if label in shared])
    return torch.where(used.reshape([n if label in shared else 1 for n, label in zip(x.shape, labels)]), x, 0)


def tensor_share(a: Tensor, b: Tensor) -> Tensor:
    """The slope of maximum(a, b) in a: 1 where a is larger, and a half at a tie."""
    return (a > b).to(a.dtype).masked_fill_(a == b, 0.5)


def exact_root(x: Tensor) -> Tensor:
    """PyTorch's square root on the CPU can be out in the last place, and NumPy's cannot."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return x.sqrt()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.asarray(np.sqrt(x.numpy())))


def sign_or_nan(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


def earlier_least(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b < a, b, a)


def earlier_greatest(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b > a, b, a)


def whole_division(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """0 where b is 0, as in NumPy."""
    return torch.where(b == 0, 0, function(a, torch.where(b == 0, 1, b)))


def reversing(x: Tensor, key: tuple[Any, ...]) -> tuple[Tensor, list[int]]:
    """PyTorch has no negative steps. This is the view with positive ones, and the axes to flip in it."""
    items: list[int | slice] = []
    flipped = []
    for item, size in zip(key, x.shape):
        if isinstance(item, slice) and (item.step or 1) < 0:
            flipped.append(len([other for other in items if isinstance(other, slice)]))
            picked = range(size)[item][::-1]
            item = slice(picked[0], picked[-1] + 1, picked.step) if len(picked) else slice(0, 0)
        items.append(item)
    return x[tuple(items)], flipped


def reversed_part(x: Tensor, *key: Any) -> Tensor:
    view, flipped = reversing(x, key)
    return view.flip(flipped)


def put_reversed(x: Tensor, value: Tensor, add: bool, *key: Any) -> None:
    view, flipped = reversing(x, key)
    (view.add_ if add else view.copy_)(value.expand(view.shape).flip(flipped))


def at_front(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.movedim(axes, tuple(range(len(axes))))


def grid(picks: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(pick.reshape([-1] + [1] * (len(picks) - 1 - i)) for i, pick in enumerate(picks))


def take_at(x: Tensor, axes: tuple[int, ...], picks: tuple[Tensor, ...], shape: Shape) -> Tensor:
    """A slice whose positions are on the device. A plain subscript would wait to read them."""
    return at_front(x, axes)[grid(picks)].movedim(tuple(range(len(axes))), axes).reshape(shape)


def place_at(x: Tensor, axes: tuple[int, ...], picks: tuple[Tensor, ...], value: Tensor, add: bool) -> None:
    shape = [picks[axes.index(axis)].numel() if axis in axes else size for axis, size in enumerate(x.shape)]
    at_front(x, axes).index_put_(grid(picks), at_front(value.reshape(shape), axes), add)


def scatter_into(x: Tensor, value: Tensor, axis: int, indices: tuple[Tensor, ...], add: bool, repeats: bool) -> None:
    """x[:, i, j] = value, or np.add.at. With `repeats`, all writes to one place are given the value of the last."""
    picks, end = torch.broadcast_tensors(*indices)[0].shape, axis + len(indices)
    value = value.expand((*x.shape[:axis], *picks, *x.shape[end:]))
    value = at_front(value, tuple(range(axis, axis + len(picks))))
    if repeats:
        slots = torch.arange(math.prod(x.shape[axis:end]), device=x.device)
        places = slots.reshape(x.shape[axis:end])[indices].flatten()
        last = slots.scatter_reduce(0, places, torch.arange(len(places), device=x.device), "amax", include_self=False)
        value = value.flatten(0, len(picks) - 1)[last[places]].reshape(value.shape)
    at_front(x, tuple(range(axis, end))).index_put_(indices, value, add)


def places_among(ordered: Tensor, x: Tensor, right: bool) -> Tensor:
    """searchsorted, with NaN last as in NumPy."""
    numbers = (~ordered.isnan()).sum()
    known = ordered.nan_to_num(math.inf, math.inf, -math.inf).contiguous()
    found = torch.searchsorted(known, x.contiguous(), right=right).minimum(numbers)
    return torch.where(x.isnan(), len(ordered) if right else numbers, found)


def folded_windows(windows: Tensor, axis: int) -> Tensor:
    """Add up windows, which lie along the last axis, where they overlap. `axis` is the result's, from the end."""
    shape, width = list(windows.shape[:-1]), windows.shape[-1]
    count = shape[axis]
    shape[axis] += width - 1
    result = windows.new_zeros(shape)
    for i in range(min(width, count)):
        if width <= count:
            result.narrow(axis, i, count).add_(windows[..., i])
        else:
            result.narrow(axis, i, width).add_(windows.select(axis - 1, i).movedim(-1, axis))
    return result


def stacked(rows: list[Tensor], shape: Shape, dtype: Any) -> Tensor:
    return torch.stack(rows) if rows else torch.empty(shape, dtype=dtype, device=_DEVICE)


def start_averaging(*gradients: Tensor) -> tuple[Tensor, Any]:
    """Begin to average a bucket over all ranks. torch.compile finds its own place to wait."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise RuntimeError("all_reduce=True needs a process group: call torch.distributed.init_process_group first")
    bucket = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(torch.distributed.get_world_size())
    return bucket, torch.distributed.all_reduce(bucket, async_op=not torch.compiler.is_compiling())


def finish_averaging(started: tuple[Tensor, Any], shapes: tuple[Shape, ...]) -> list[Tensor]:
    bucket, work = started
    if not torch.compiler.is_compiling():
        work.wait()
    parts = bucket.split([math.prod(shape) for shape in shapes])  # type: ignore[type-var]
    return [part.reshape(shape).clone() for part, shape in zip(parts, shapes)]
