"""The ops that have a form on tensors, other than the elementwise ones. A form reads each input once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from gradfuse.compiler.backends.numpy.expressions import Expressions
from gradfuse.compiler.backends.torch import indexing, kernels, products
from gradfuse.compiler.ir import DType, Node
from gradfuse.compiler.ops import syntax

Form: TypeAlias = Callable[[Expressions, Node], str]

_FORMS: dict[str, tuple[Form, str]] = {}  # by the op's name, with the kinds of first input that it takes


def dtype_name(dtype: DType) -> str:
    return f"torch.{dtype.name}"


def form_of(node: Node) -> Form | None:
    form, kinds = _FORMS.get(node.op.name, (None, ""))
    return form if not node.inputs or node.inputs[0].dtype.kind in kinds else None


def _form(names: str, kinds: str = "biufc") -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(names.split(), (form, kinds)))
        return form

    return register


def _call(names: str, kinds: str, pattern: str) -> None:
    """In the pattern, {0} is the first input, and a name is a parameter, `op` or `dtype`."""

    def form(w: Expressions, node: Node) -> str:
        params = {key: w.scope.literal(value) for key, value in node.params.items()}
        inputs = (syntax.operand(w.read(x)) for x in node.inputs)
        return pattern.format(*inputs, **params | {"op": node.op.name, "dtype": dtype_name(node.dtype)})

    _form(names, kinds)(form)


_form("slice slice_at")(indexing.read_slice)
_form("gather")(indexing.gather)
_call("contiguous even_ties", "biufc", "{0}.clone(memory_format=torch.contiguous_format)")
_call("broadcast", "biufc", "{0}.expand({shape})")
_call("roll", "biufc", "{0}.roll({shift}, {axis})")
_call("arange", "", "torch.arange({size}, device=_DEVICE)")
_call("cumsum cumprod", "iufc", "{0}.{op}({axis}, dtype={dtype})")
_call("running_maximum", "biuf", "{0}.cummax(-1).values")
_call("running_minimum", "biuf", "{0}.cummin(-1).values")
_call("running_logaddexp", "f", "{0}.logcumsumexp(-1)")
_call("argmax argmin", "iuf", "{0}.{op}({axis})")
_call("argsort", "iuf", "{0}.argsort(stable=True)")
_call("fft ifft fft2 ifft2 rfft", "fc", "torch.fft.{op}({0}, norm={norm}).resolve_conj()")
_call("irfft", "c", "torch.fft.irfft({0}, {n}, norm={norm})")
_call("resized", "fc", "torch.nn.functional.pad({0}[..., :{n}], (0, {n}))[..., :{n}].clone()")
_call("squared_distances", "f", "({0}[..., None, :] - {1}[..., None, :, :]).square_().sum(-1)")
_call("weighted_differences", "f", "({1}[..., None, :] - {2}[..., None, :, :]).mul_({0}[..., None]).sum(-2)")
_call("power_table", "f", "{0}[..., None].pow(torch.arange({length}, device=_DEVICE))")


@_form("cast")
def _cast(w: Expressions, node: Node) -> str:
    (x,) = node.inputs
    text = w.read(x)
    if x.dtype.kind == "c" and node.dtype.kind in "iuf":
        text = f"{syntax.operand(text)}.real"
    return syntax.method(
        text, "to", dtype_name(node.dtype), *["copy=True"] * (x.dtype.kind == "c" or x.type == node.type)
    )


@_form("narrow")
def _narrow(w: Expressions, node: Node) -> str:
    return syntax.method(w.read(node.inputs[0]), "to", f"torch.{node.params['to']}")


@_form("range")
def _range(w: Expressions, node: Node) -> str:
    step = node.params["step"]
    steps = syntax.call("torch.arange", "0", w.scope.literal(node.params["size"] * step), str(step), device="_DEVICE")
    return steps if (start := w.read(node.inputs[0], weak=True)) == "0" else syntax.binary(steps, "+", start)


@_form("reshape")
def _reshape(w: Expressions, node: Node) -> str:
    (x,) = node.inputs
    text = products.reshaped(w.scope, w.read(x), x.shape, node.shape)
    return text if x.ndim else syntax.method(text, "clone")  # an array that is made from a scalar may be overwritten


@_form("transpose")
def _transpose(w: Expressions, node: Node) -> str:
    return products.permuted(w.read(node.inputs[0]), node.params["axes"])


@_form("concatenate stack")
def _joined(w: Expressions, node: Node) -> str:
    axis = [str(node.params["axis"])] if node.params.get("axis") else []
    return syntax.call(
        "torch.cat" if node.params else "torch.stack", syntax.tuple_of(list(map(w.read, node.inputs))), *axis
    )


@_form("sum prod")
@_form("max min any all", "biuf")
def _reduce(w: Expressions, node: Node) -> str:
    x, name, axes = w.read(node.inputs[0]), node.op.name, node.params["axes"]
    if not axes:
        return syntax.method(x, "clone")
    if node.dtype.kind == "b":
        name = "any" if name in ("sum", "max", "any") else "all"
    keeps = {"dtype": dtype_name(node.dtype)} if name in ("sum", "prod") and node.dtype.kind in "iu" else {}
    if name == "prod":
        return functools.reduce(lambda text, axis: syntax.method(text, name, str(axis), **keeps), sorted(axes)[::-1], x)
    along = [w.scope.literal(axes[0] if len(axes) == 1 else axes)] if node.ndim else []
    return syntax.method(x, {"max": "amax", "min": "amin"}.get(name, name), *along, **keeps)


@_form("contract", "fc")
def _contract(w: Expressions, node: Node) -> str:
    return products.product(w.scope, node, *map(w.read, node.inputs))


@_form("absorbing_contract", "fc")
def _absorbing_contract(w: Expressions, node: Node) -> str:
    plain, spec = f"lambda _a, _b: {products.product(w.scope, node, '_a', '_b')}", syntax.string(node.params["spec"])
    both = {"both": "True"} if node.params.get("both") else {}
    return syntax.call(w.scope.function(kernels.contracted_or_zero), plain, spec, *map(w.read, node.inputs), **both)


@_form("searchsorted", "iuf")
def _search(w: Expressions, node: Node) -> str:
    ordered, x = map(w.read, node.inputs)
    return syntax.call(w.scope.function(kernels.places_among), ordered, x, str(node.params["right"]))


@_form("sliding_window_view")
def _windows(w: Expressions, node: Node) -> str:
    text, ndim = w.read(node.inputs[0]), node.inputs[0].ndim
    for width, axis in zip(node.params["window_shape"], node.params["axis"]):
        text = syntax.method(text, "unfold", str(axis % ndim), w.scope.literal(width), "1")
    return text


def _kernel(name: str, function: Callable[..., object], kinds: str = "fc") -> None:
    def form(w: Expressions, node: Node) -> str:
        keywords = {key: w.scope.literal(value) for key, value in node.params.items()}
        return syntax.call(w.scope.function(function), *map(w.read, node.inputs), **keywords)

    _form(name, kinds)(form)


_kernel("overlap_add", kernels.folded_windows)
_kernel("start_averaging", kernels.start_averaging)
_kernel("finish_averaging", kernels.finish_averaging, "O")
