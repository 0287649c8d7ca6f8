"""Elementwise primitives. Operands broadcast, and already have the dtypes of the loop that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from gradfuse.compiler.ir import Array, Axes, DType, Facts, Node, Op, Type, Writer, sizes
from gradfuse.compiler.ir.sizes import Dim
from gradfuse.compiler.ops import c_forms, floats, syntax
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import fill_value, value_of
from gradfuse.compiler.ops.c_forms import Form, helper, operator
from gradfuse.compiler.ops.rows import lined_up

Rule: TypeAlias = "Callable[..., Array] | None"  # (g, out, *inputs) -> cotangent; None where the slope is 0

_REMEMBERED_TYPES = 256
_DEEPEST_SQUARE = 10  # how far below a root a square is looked for


def broadcast_labels(shape: sizes.Shape, result: sizes.Shape) -> tuple[int | None, ...]:
    """For each axis of an operand, the result's axis, or None where the operand is stretched."""
    offset = len(result) - len(shape)
    return tuple(None if size == 1 else offset + axis for axis, size in enumerate(shape))


class Elementwise(Op):
    """`function` on each element, with one derivative rule for each input. No rules means no known derivative.

    `c` has its C forms. `on_floats` is its form on Python floats, or "symbol" if its operator never raises there.
    `cheap` says that it takes no longer than an addition. `formula(sympy, *inputs)` says what it means, for
    `gf.to_sympy` and the proof of its rules.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        *rules: Rule,
        name: str = "",
        symbol: str = "",
        dtype: Callable[..., DType] | None = None,
        c: Form | list[Form] | None = None,
        on_floats: Callable[..., float] | Literal["symbol"] | None = None,
        cheap: bool = False,
        formula: Callable[..., object] | None = None,
        **facts: Unpack[Facts],
    ) -> None:
        super().__init__(name or function.__name__, **facts)
        self.function, self.rules, self.symbol = function, rules, symbol
        self.formula, self.on_floats, self.is_ufunc = formula, on_floats, isinstance(function, np.ufunc)
        self.slowness = 1.0 if cheap or symbol not in ("", "**") else 6.0
        self.c = {kind: form.only(kind) for form in ([c] if isinstance(c, Form) else c or ()) for kind in form.kinds}
        self._types: dict[tuple[Type, ...], Type] = {}
        self._dtype = functools.cache(dtype or self._loop_dtype)
        if isinstance(function, np.ufunc):
            BY_UFUNC.setdefault(function, self)

    def _loop_dtype(self, *dtypes: DType) -> DType:
        if isinstance(self.function, np.ufunc):
            return self.function.resolve_dtypes((*dtypes, None))[-1]
        return np.result_type(*dtypes)

    def infer(self, *inputs: Any, **params: Any) -> Type:
        if (type := self._types.get(inputs)) is None:
            shapes = [x.shape for x in inputs]
            type = Type(sizes.broadcast(*shapes), self._dtype(*[x.dtype for x in inputs]))
            if all(map(sizes.is_static, shapes)):  # named sizes may need guards
                self._types = self._types if len(self._types) < _REMEMBERED_TYPES else {}
                self._types[inputs] = type
        return type

    def evaluate(self, *inputs: Array, **params: Any) -> Array:
        return self.function(*inputs, **params)

    def has_rule(self, i: int) -> bool:
        return bool(self.rules) and not hasattr(self.rules[i], "refuses")

    def vjp(self, i: int, *args: Array, **params: object) -> Array | None:
        if not self.rules:
            return super().vjp(i, *args, **params)
        rule = self.rules[i]
        return None if rule is None else rule(*args, **params)

    def differentiable(self, node: Node, i: int) -> bool:
        return node.type.inexact and (not self.rules or self.rules[i] is not None)

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        if self.symbol and len(inputs) == 2:
            return syntax.binary(inputs[0], self.symbol, inputs[1])
        if self.symbol:
            return syntax.unary(self.symbol, inputs[0])
        keywords = {key: writer.literal(value) for key, value in node.params.items()}
        return syntax.call(writer.function(self.function), *inputs, **keywords)

    def c_form(self, node: Node) -> Form | None:
        dtype = node.inputs[-1].dtype
        alike = all(source.dtype == dtype for source in node.inputs) and node.dtype in (dtype, bool)
        return self.c.get(dtype.kind) if alike and not node.params else None

    def scratch(self, node: Node) -> int:
        if self.is_ufunc:
            return 0
        # Masks, or a formula's terms.
        return 3 * node.type.elements if self.slowness == 1 else 8 * node.type.nbytes

    def axes(self, node: Node) -> Axes:
        return Axes(tuple(broadcast_labels(x.shape, node.shape) for x in node.inputs), tuple(range(node.ndim)))

    def batch(self, node: Node, size: Dim, *inputs: Array) -> Array:
        return self(*(lined_up(x, one, node.ndim) for x, one in zip(inputs, node.inputs)), **node.params)


class Cast(Elementwise):
    def infer(self, x: Type, *, dtype: DType) -> Type:
        return Type(x.shape, dtype)

    def evaluate(self, x: Array, *, dtype: DType) -> Array:
        return np.asarray(x).astype(dtype)[()]

    def render(self, writer: Writer, node: Node, *inputs: str) -> str:
        (x,) = inputs
        if node.ndim:
            return syntax.method(x, "astype", syntax.dtype_name(node.dtype))
        if node.dtype.kind in "iu":  # a constructor would refuse what a cast wraps round
            return syntax.method(syntax.call("np.asarray", x), "astype", syntax.dtype_name(node.dtype)) + "[()]"
        return syntax.call(f"np.{node.dtype.name}", x)

    def c_form(self, node: Node) -> Form | None:
        return c_forms.cast(node.inputs[0].dtype, node.dtype)

    def scratch(self, node: Node) -> int:
        return 0


class Where(Elementwise):
    def c_form(self, node: Node) -> Form | None:
        condition, a, b = node.inputs
        return self.c.get(a.dtype.kind) if condition.dtype == bool and a.dtype == b.dtype else None

    def scratch(self, node: Node) -> int:
        return 0


class AbsorbingMultiply(Elementwise):
    BOTH = helper("absorb_both", 3)

    def c_form(self, node: Node) -> Form | None:
        if not node.params:
            return super().c_form(node)
        return self.BOTH if node.dtype.kind == "f" and all(x.dtype == node.dtype for x in node.inputs) else None


class Divide(Elementwise):
    def may_saturate(self, node: Node, i: int) -> bool:
        return i == 1


class Power(Elementwise):
    def may_overflow(self, node: Node) -> bool:
        return fill_value(node.inputs[1]) not in (2, 3, 4, 0.5, -1)

    def may_saturate(self, node: Node, i: int) -> bool:
        return i == 1 or (exponent := fill_value(node.inputs[1])) is None or bool(exponent.real < 0)


BY_UFUNC: dict[np.ufunc, Elementwise] = {}


def for_ufunc(ufunc: np.ufunc) -> Elementwise:
    """A ufunc's primitive. One that has no rule still runs wherever no gradient flows through it."""
    return BY_UFUNC.get(ufunc) or Elementwise(ufunc)


def absorbing_multiply(a: Array, b: Array, both: bool = False) -> Array:
    """a * b, but exactly 0 where a is 0, even if b is inf or NaN. With `both`, also where b is 0."""
    product = np.asarray(a * b)
    if np.isnan(np.vdot(product, product)):
        np.copyto(product, 0, where=(a == 0) | (b == 0) if both else a == 0)
    return product[()]


def absorbing_divide(a: Array, b: Array) -> Array:
    """a / b, but exactly 0 where a is 0, even if b is 0 or NaN."""
    quotient = np.asarray(np.divide(a, b))
    if np.isnan(np.vdot(quotient, quotient)):
        np.copyto(quotient, 0, where=a == 0)
    return quotient[()]


def share(a: Array, b: Array) -> Array:
    """The slope of maximum(a, b) in a: 1 where a is larger, and a half at a tie."""
    slope = np.asarray(a > b, np.result_type(a, b))
    if np.count_nonzero(tied := a == b):
        np.copyto(slope, 0.5, where=tied)
    return slope[()]


def real_part(z: Array) -> Array:
    return np.real(z).copy()


def imaginary_part(z: Array) -> Array:
    return np.imag(z).copy()


def complex_from(real: Array, imaginary: Array) -> Array:
    """real + 1j * imaginary, without the product that would spread an inf or NaN."""
    z = np.empty(np.broadcast(real, imaginary).shape, np.result_type(real, imaginary, 1j))
    z.real, z.imag = real, imaginary
    return z[()]


def absorb(a: Array, b: Array, both: bool = False) -> Array:
    """`absorbing_multiply` on traced arrays of any dtypes."""
    dtype = np.result_type(a.dtype, b.dtype)
    return ABSORBING_MULTIPLY(a.astype(dtype), b.astype(dtype), **({"both": True} if both else {}))


def nonzero_or_one(x: Array) -> Array:
    """A divisor for rules whose slope is 0 at 0."""
    return np.where(x == 0, 1, x)


def larger_share(g: Array, a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":  # ordered by real part, then by imaginary part
        return absorb(np.where(a == b, 0.5, a > b).astype(g.dtype), g)
    return absorb(SHARE(a, b), g)


def _squared(node: Node, depth: int) -> list[Node]:
    """If the node is a weighted sum of squares, what is squared in it."""
    op, inputs = node.op, node.inputs
    if node.dtype.kind != "f" or not depth:
        return []
    if op.squared_distance:
        return [node]
    if op is SQUARE or (op is POWER and fill_value(inputs[1]) == 2):
        return [inputs[0]]
    if op is MAXIMUM and 0 in map(fill_value, inputs):  # a² + b² - 2ab, kept from rounding below 0
        return [x for x in inputs if x.op in (ADD, SUBTRACT)]
    if op is DIVIDE or (op.linear and len(inputs) == 1 and op is not NEGATIVE):
        return _squared(inputs[0], depth - 1)
    if op is ADD:
        found: list[Node] = []
        while node.op is ADD and (term := _squared(node.inputs[1], depth - 1)):  # Python's sum makes a long chain
            found, node = found + term[:1], node.inputs[0]
        first = [] if node.op is ADD else _squared(node, depth - 1)
        return found + first if first or fill_value(node) == 0 else []
    if op.bilinear and inputs[0] is inputs[1]:
        return [inputs[0]] if (axes := op.axes(node)) and axes.inputs[0] == axes.inputs[1] else []
    for x, other in (inputs, inputs[::-1]) if op.bilinear else ():
        is_form = other.op.bilinear and x in other.inputs  # as in (d @ m) * d
        found, weight = ([x], other.inputs[other.inputs[0] is x]) if is_form else (_squared(x, depth - 1), other)
        # A weight that varies could be the zero, at an infinite slope. Between points it is nearly always the distance.
        between_points = any(base.op is SUBTRACT or base.op.squared_distance for base in found)
        if found and (between_points if (known := value_of(weight)) is None else is_form or np.all(known >= 0)):
            return found
    return []


def is_sum_of_squares(node: Node) -> bool:
    """Whether its form says that it can only touch 0. Its root is then a norm, with a kink and no infinite slope."""
    return bool(_squared(node, _DEEPEST_SQUARE))


def _norm_root(g: Array, out: Array, x: Array) -> Array:
    return absorb(out != 0, 0.5 * g / nonzero_or_one(out))


def _power_in_base(g: Array, out: Array, x: Array, p: Array) -> Array:
    if value_of(p.node) is None:  # then the slope has one in p, also where p is 0
        return g * absorb(p, x ** np.where((p == 0) & (x == 0), 1, p - 1))
    if fill_value(p.node) == 0.5 and is_sum_of_squares(x.node):
        return _norm_root(g, out, x)
    return g * p * x ** np.where(p == 0, 1, p - 1)


def _real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def passed(g: Array, *_: Array, **params: object) -> Array:
    return g


CAST = Cast(np.astype, passed, name="cast", cheap=True, linear=True)
ADD = Elementwise(
    np.add,
    passed,
    passed,
    symbol="+",
    on_floats="symbol",
    c=[operator("+"), operator("|", "b")],
    linear=True,
    commutative=True,
)
SUBTRACT = Elementwise(
    np.subtract, passed, lambda g, out, a, b: -g, symbol="-", on_floats="symbol", c=operator("-"), linear=True
)
MULTIPLY = Elementwise(
    np.multiply,
    lambda g, out, a, b: g * b,
    lambda g, out, a, b: g * a,
    symbol="*",
    on_floats="symbol",
    c=[operator("*"), operator("&", "b")],
    bilinear=True,
    commutative=True,
)
# Never a / b**2, which overflows long before the quotient does.
DIVIDE = Divide(
    np.divide,
    lambda g, out, a, b: g / b,
    lambda g, out, a, b: -(g / b * out),
    symbol="/",
    on_floats=floats.divide,
    c=operator("/", "f", 8),
)
NEGATIVE = Elementwise(
    np.negative,
    lambda g, out, x: -g,
    symbol="-",
    on_floats="symbol",
    c=Form("fiu", lambda _, x: c.Unary("-", x)),
    linear=True,
)
SQUARE = Elementwise(
    np.square, lambda g, out, x: 2 * g * x, cheap=True, c=Form("fiu", lambda _, x: c.Binary(x, "*", x))
)
SQRT = Elementwise(
    np.sqrt,
    lambda g, out, x: _norm_root(g, out, x) if is_sum_of_squares(x.node) else 0.5 * g / out,
    on_floats=floats.sqrt,
    c=helper("sqrt", 12),
)
POWER = Power(
    np.power,
    _power_in_base,
    lambda g, out, x, p: g * (out * np.log(nonzero_or_one(x))),
    symbol="**",
    on_floats=floats.power,
    c=helper("pow", 60),
)
EXP = Elementwise(
    np.exp, lambda g, out, x: g * out, on_floats=floats.exp, c=helper("exp", 20), overflows=True, saturates=True
)
LOG = Elementwise(np.log, lambda g, out, x: g / x, on_floats=floats.log, c=helper("log", 20))
MAXIMUM = Elementwise(
    np.maximum,
    lambda g, out, a, b: larger_share(g, a, b),
    lambda g, out, a, b: larger_share(g, b, a),
    on_floats=floats.maximum,
    c=[helper("maximum", 2), c_forms.extreme(">"), operator("|", "b")],
    cheap=True,
    discards=True,
)
MINIMUM = Elementwise(
    np.minimum,
    lambda g, out, a, b: larger_share(g, b, a),
    lambda g, out, a, b: larger_share(g, a, b),
    on_floats=floats.minimum,
    c=[helper("minimum", 2), c_forms.extreme("<"), operator("&", "b")],
    cheap=True,
    discards=True,
)
WHERE = Where(
    np.where,
    None,
    lambda g, out, c, a, b: absorb(c, g),
    lambda g, out, c, a, b: absorb(~c, g),
    dtype=lambda c, a, b: a,
    c=[helper("where", 1), Form("iub", lambda _, *values: c.Choice(*values))],
    cheap=True,
    discards=True,
    linear=True,
)
SHARE = Elementwise(share, None, None, cheap=True, on_floats=floats.share_of, c=helper("share", 3))
ABSORBING_MULTIPLY = AbsorbingMultiply(
    absorbing_multiply,
    lambda g, out, a, b, both=False: absorb(g, b, both),
    lambda g, out, a, b, both=False: absorb(a, g, True),
    on_floats=floats.absorb,
    c=helper("absorb", 2),
    cheap=True,
    discards=True,
    plain=MULTIPLY,
)
ABSORBING_DIVIDE: Elementwise = Divide(
    absorbing_divide,
    lambda g, out, a, b: ABSORBING_DIVIDE(g, b),
    lambda g, out, a, b: -absorb(out, ABSORBING_DIVIDE(g, b), True),
    on_floats=floats.absorb_divide,
    c=helper("absorb_divide", 9),
    cheap=True,
    discards=True,
    plain=DIVIDE,
)
# The square root of a sum of squares: a norm, whose slope is 0 at 0.
NORM_ROOT = Elementwise(
    np.sqrt,
    _norm_root,
    name="norm_root",
    c=helper("sqrt", 12),
    discards=True,
)
REAL = Elementwise(real_part, passed, dtype=_real_dtype, discards=True, linear=True)
IMAG = Elementwise(
    imaginary_part, lambda g, out, z: COMPLEX(np.zeros((), g.dtype), -g), dtype=_real_dtype, discards=True, linear=True
)
COMPLEX: Elementwise = Elementwise(
    complex_from,
    lambda g, *_: np.real(g),
    lambda g, *_: -np.imag(g),
    dtype=lambda a, b: np.result_type(a, b, 1j),
    linear=True,
)
EQUAL = Elementwise(np.equal, symbol="==", c=operator("==", "fiub"))
