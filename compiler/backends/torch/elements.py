"""Elementwise ops as PyTorch's functions, for the kinds of dtype in which those mean what NumPy's do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradfuse.compiler.backends.torch import kernels
from gradfuse.compiler.ir import Node
from gradfuse.compiler.ops.elementwise import Elementwise


class Form(NamedTuple):
    """`how` is an operator, a method, a kernel, or an expression with a {} for each operand, which it reads once."""

    how: str | Callable[..., object]
    in_place: bool = False  # a method that has a twin with an underscore


_FORMS: dict[tuple[str, str], Form] = {}


def _add(kinds: str, forms: dict[str, str | Callable[..., object]], in_place: bool = False) -> None:
    _FORMS.update({(name, kind): Form(how, in_place) for name, how in forms.items() for kind in kinds})


def _methods(kinds: str, names: str, in_place: bool = True) -> None:
    """A name is both the op's and the method's, or is written op:method."""
    _add(kinds, {word.partition(":")[0]: word.rpartition(":")[2] for word in names.split()}, in_place)


_add("biufc", {"add": "+", "multiply": "*", "equal": "==", "not_equal": "!=", "where": "torch.where({}, {}, {})"})
_add("biuf", {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="})
_add("biu", {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "invert": "~"})
_add("iufc", {"subtract": "-", "negative": "-"})
_add("fc", {"divide": "/", "absorbing_multiply": kernels.product_or_zero, "absorbing_divide": kernels.quotient_or_zero})
_add("iuf", {"power": "**"})
_add("iu", dict.fromkeys(("floor_divide", "remainder", "fmod"), kernels.whole_division))
_methods("biufc", "isnan isinf isfinite logical_and logical_or logical_xor logical_not positive:clone", False)
_methods("biuf", "maximum minimum first_maximum:maximum fmax fmin conjugate:clone real_part:clone", False)
_methods("iufc", "square")
_methods("iuf", "absolute:abs")
_methods("iu", "sign")
_methods("fc", "exp log sin cos reciprocal")
_methods("c", "sqrt")
_methods(
    "f",
    """fabs:abs exp2 expm1 log2 log10 log1p tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
    arctanh arctan2 hypot floor ceil trunc rint:round copysign nextafter fmod remainder floor_divide deg2rad rad2deg
    radians:deg2rad degrees:rad2deg logistic:sigmoid expit:sigmoid erf erfc math_erf:erf math_erfc:erfc gammaln:lgamma
    math_lgamma:lgamma psi:digamma xlogy scipy_exp2:exp2 scipy_expm1:expm1 scipy_log1p:log1p""",
)
_methods("f", "logaddexp logaddexp2", False)
_add("f", {name: f"torch.special.{name}({{}})" for name in "log_ndtr ndtri erfcx entr i0e i1e".split()})
_add(
    "f",
    {
        "sqrt": kernels.exact_root,
        "norm_root": kernels.exact_root,
        "share": kernels.tensor_share,
        "sign": kernels.sign_or_nan,
        "first_least": kernels.earlier_least,
        "first_greatest": kernels.earlier_greatest,
        "ndtr": "torch.erfc(torch.mul({}, -(0.5**0.5))).mul_(0.5)",  # PyTorch's own loses the lower tail
        "xlog1py": "torch.special.xlog1py({}, {})",
        "complex_from": "torch.complex({}, {})",
    },
)
_methods("c", "absolute:abs conjugate:conj_physical", False)
_add("c", {"real_part": "torch.real({}).clone()", "imaginary_part": "torch.imag({}).clone()"})


def form_of(node: Node) -> Form | None:
    dtype, operands = node.inputs[-1].dtype, node.inputs[node.op.name == "where" :]
    alike = isinstance(node.op, Elementwise) and all(x.dtype == dtype for x in operands)
    return _FORMS.get((node.op.name, dtype.kind)) if alike else None
