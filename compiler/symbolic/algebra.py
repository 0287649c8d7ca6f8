"""Arithmetic on arrays of formulas that stops before they get out of hand."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair

from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Array
from gradfuse.compiler.symbolic import forms
from gradfuse.compiler.symbolic.exact import Formula, exact

MOST_STEPS = 10_000  # operations on single elements
MOST_PARTS = 20_000  # symbols, numbers and operations in one formula, written out
MOST_PARTS_IN_ALL = 100_000
DEEPEST = 100  # SymPy's printers recurse
_MOST_OPERANDS = 60_000  # of all the formulas on the way: a sum that grows by a term is made anew each time
_FUNCTION_STEPS = 3  # that a function or comparison costs beyond a sum or product
_SMALL = 8  # parts, in an argument that is not abbreviated
_MODEST = 256  # a larger number is abbreviated too, or SymPy would work out gamma(10**6)
_BITS = 8  # of an exact number, that count as a part


def too_large(cause: str) -> GradfuseError:
    return GradfuseError(
        f"the formulas would be too large: {cause}",
        "Use smaller arrays or fewer steps, or read the generated source instead.",
    )


class _Extent(NamedTuple):
    parts: int
    depth: int


def as_formulas(value: object) -> Array:
    """An array of numbers or of formulas, or a single formula, as an object array."""
    if isinstance(value, sp.Basic):
        array = np.empty((), object)
        array[()] = value
        return array
    array = np.asarray(value)
    if array.dtype == object:
        return array
    return np.fromiter(map(exact, array.flat), object, array.size).reshape(array.shape)


def _rebuilt(like: Formula, args: list[Formula]) -> Formula:
    """`like` with other arguments, and no simplification that looks inside them."""
    if isinstance(like, sp.Piecewise | ExprCondPair):
        return sp.Basic.__new__(type(like), *args)
    if isinstance(like, sp.And | sp.Or | sp.Not | sp.Tuple):
        return like.func(*args)
    if like.is_Add or like.is_Mul:  # in SymPy's own order, so that the result equals what a user writes
        parts = [part for arg in args for part in like.make_args(arg)]
        number = like.func(*(part for part in parts if part.is_Number))
        args = sorted((part for part in parts if not part.is_Number), key=functools.cmp_to_key(sp.Basic.compare))
        args = args if number is like.identity else [number, *args]
    return like.func(*args, evaluate=False)


def _is_plainly_positive(x: Formula) -> bool:
    if x.is_Add or x.is_Mul:
        return all(map(_is_plainly_positive, x.args))
    return isinstance(x, sp.exp) or bool(x.is_Atom and x.is_positive)


class Algebra:
    """Makes formulas, and keeps count. `real` says that no value in the graph is complex.

    SymPy's automatic simplification can take exponential time on a deep formula. So a large argument of a function
    is abbreviated to a symbol, and `written_out` puts it back.
    """

    def __init__(self, real: bool) -> None:
        self._real, self._steps, self._operands = real, 0, 0
        self._extents: dict[int, tuple[Formula, _Extent]] = {}  # by id: comparing equal trees would walk them
        self._abbreviations: dict[Formula, Formula] = {}
        self._meanings: dict[Formula, Formula] = {}
        self._written: dict[Formula, Formula] = {}

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise too_large(f"they take more than {MOST_STEPS:,} operations on single elements")

    def extent(self, formula: Formula) -> _Extent:
        if formula.is_Symbol and formula in self._meanings:
            return self.extent(self._meanings[formula])
        if not formula.args:
            bits = formula.p.bit_length() + formula.q.bit_length() if formula.is_Rational else 0
            return _Extent(1 + max(bits - 64, 0) // _BITS, 1)
        if id(formula) not in self._extents:
            inner = [self.extent(arg) for arg in formula.args]
            self._operands += len(inner)
            found = _Extent(1 + sum(x.parts for x in inner), 1 + max(x.depth for x in inner))
            self._extents[id(formula)] = formula, found
        return self._extents[id(formula)][1]

    def checked(self, formula: Formula) -> Formula:
        parts, depth = self.extent(formula)
        if parts > MOST_PARTS:
            raise too_large(f"one has more than {MOST_PARTS:,} symbols, numbers and operations")
        if depth > DEEPEST:
            raise too_large(f"one nests more than {DEEPEST} deep")
        if self._operands > _MOST_OPERANDS:
            raise too_large(f"the steps towards them have more than {_MOST_OPERANDS:,} operands")
        return formula

    def _abbreviated(self, x: Formula) -> Formula:
        small = x.is_Symbol or self.extent(x).parts <= _SMALL
        if small and all(abs(number.p) <= _MODEST * number.q for number in x.atoms(sp.Rational)):
            return x
        if x not in self._abbreviations:
            known = {"positive" if _is_plainly_positive(x) else "real": True} if self._real else {}
            symbol = self._abbreviations[x] = sp.Dummy(**known)
            self._meanings[symbol] = x
        return self._abbreviations[x]

    def written_out(self, formula: Formula) -> Formula:
        if not formula.args:
            return self.written_out(self._meanings[formula]) if formula in self._meanings else formula
        if formula not in self._written:
            args = [self.written_out(arg) for arg in formula.args]
            self._written[formula] = formula if tuple(args) == formula.args else _rebuilt(formula, args)
        return self._written[formula]

    def apply(self, form: forms.Form, *inputs: Formula, **params: object) -> Formula:
        self.spend(_FUNCTION_STEPS)
        return form(*map(self._abbreviated, inputs), **params)

    def form(self, name: str) -> forms.Form:
        """An elementwise op's form, made safe for large inputs."""
        form = forms.form_of(name)
        assert form is not None
        return form if name in forms.DIRECT else functools.partial(self.apply, form)

    def each(self, form: forms.Form, *arrays: Array) -> Array:
        """`form` on each element of arrays that broadcast."""
        together = np.broadcast(*arrays)
        self.spend(together.size)
        results = (self.checked(form(*elements)) for elements in together)
        return np.fromiter(results, object, together.size).reshape(together.shape)

    def reduce(self, form: forms.Form, x: Array, axes: tuple[int, ...]) -> Array:
        """`form(*elements)` over some axes."""
        self.spend(x.size)
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        result = np.empty(moved.shape[: x.ndim - len(axes)], object)
        for index in np.ndindex(result.shape):
            result[index] = self.checked(form(*moved[(*index, ...)].flat))
        return result
