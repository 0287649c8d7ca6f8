"""What is known of traced whole numbers: their form as sums of unknowns, and their bounds.

That is how `x[i : i + 3]` has three elements, `a[i, :j] @ b[:j]` has one length, and `x[t - 1]` needs no check.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradfuse.compiler.ir import Node, now, sizes
from gradfuse.compiler.ir.sizes import Dim, Size
from gradfuse.compiler.ops.basic import CONSTANT, INPUT, SIZE
from gradfuse.compiler.ops.control.counts import INDEX
from gradfuse.compiler.ops.elementwise import ADD, CAST, MAXIMUM, MINIMUM, MULTIPLY, NEGATIVE, SUBTRACT, for_ufunc

_LONGEST = 1 << 48  # no axis is longer
_DEEPEST = 40  # nodes that a form is followed through
_SYMBOLS = {ADD: "+", SUBTRACT: "-", MULTIPLY: "*", MAXIMUM: "max", MINIMUM: "min"}


@dataclass(eq=False)
class Unknown:
    """It lies above each of `lows` and below each of `highs`, and equals one of `cases` if there are any.

    Those mention only older unknowns. `size` is its value, if that follows from sizes that are not measured.
    """

    lows: list[Form] = field(default_factory=list)
    highs: list[Form] = field(default_factory=list)
    cases: list[Form] = field(default_factory=list)
    size: Dim | None = None
    age: int = field(default_factory=now)


class Form(NamedTuple):
    """`constant`, plus a multiple of each unknown, oldest first."""

    constant: int = 0
    terms: tuple[tuple[Unknown, int], ...] = ()

    def plus(self, other: Form | int, factor: int = 1) -> Form:
        other, terms = Form(other) if isinstance(other, int) else other, dict(self.terms)
        for unknown, k in other.terms:
            terms[unknown] = terms.get(unknown, 0) + factor * k
        kept = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].age)
        return Form(self.constant + factor * other.constant, tuple(kept))

    def minus(self, other: Form | int) -> Form:
        return self.plus(other, -1)

    def least(self, depth: int = 12) -> float:
        if not self.terms:
            return self.constant
        (unknown, k), rest = self.terms[-1], Form(self.constant, self.terms[:-1])

        def at(values: Sequence[Form]) -> list[float]:
            return [rest.plus(value, k).least(depth - 1) for value in values] if depth else []

        return max([*at(unknown.lows if k > 0 else unknown.highs), min(at(unknown.cases), default=-math.inf)])

    def most(self) -> float:
        return -Form().minus(self).least()

    def at_most(self, other: Form | int) -> bool:
        return Form().plus(other).minus(self).least() >= 0

    def unclamped(self) -> Form:
        """Its value wherever that is positive: `n - 1` for `max(n - 1, 0)`."""
        cases = self.terms[0][0].cases if self.constant == 0 and [k for _, k in self.terms] == [1] else []
        return next((other for zero, other in itertools.permutations(cases, 2) if zero == Form()), self)

    def as_size(self) -> Dim | None:
        if any(unknown.size is None for unknown, _ in self.terms):
            return None
        terms = [unknown.size if k == 1 else k * unknown.size for unknown, k in self.terms]  # type: ignore[operator]
        terms += [self.constant] * bool(self.constant or not terms)
        return sum(terms[1:], terms[0])  # type: ignore[arg-type, return-value]


def _of(unknown: Unknown) -> Form:
    return Form(0, ((unknown, 1),))


def _between(low: float, high: float) -> Unknown:
    return Unknown(*([Form(int(end))] if math.isfinite(end) else [] for end in (low, high)))  # type: ignore[arg-type]


class Indices:
    def __init__(self) -> None:
        self._forms: dict[Node, Form] = {}
        self._unknowns: dict[Hashable, Form] = {}
        self._numbers: dict[Node, int] = {}  # equal for nodes that compute the same
        self._numbered: dict[Hashable, int] = {}
        self.names: dict[Form, str] = {}  # of the sizes that have been measured

    def _number(self, node: Node, depth: int = 6) -> int:
        if node not in self._numbers:
            opaque = node.op is INPUT or node.op.bodies or not depth
            inputs = () if opaque else [self._number(source, depth - 1) for source in node.inputs]
            key = node if opaque else (node.op, node.settings, *inputs)
            self._numbers[node] = self._numbered.setdefault(key, len(self._numbered))
        return self._numbers[node]

    def bound(self, node: Node, lows: Sequence[Form], highs: Sequence[Form]) -> None:
        """Say where a node lies, before anything has asked."""
        self._forms[node] = self._unknowns.setdefault(self._number(node), _of(Unknown([*lows], [*highs])))

    def of(self, value: Node | Dim, depth: int = _DEEPEST) -> Form:
        if isinstance(value, Size):
            return value.built(self._named, Form, self.combined)
        if not isinstance(value, Node):
            return Form(int(value))
        if value not in self._forms:
            found = self._read(value, depth - 1) if depth and value.type == INDEX else None
            self._forms[value] = found or self._unknowns.setdefault(self._number(value), _of(Unknown()))
        return self._forms[value]

    def _named(self, name: str) -> Form:
        return self._unknowns.setdefault(name, _of(Unknown([Form()], [Form(_LONGEST)], size=Size(name))))

    def name(self, form: Form, name: str) -> None:
        self.names[form], self._unknowns[name] = name, form

    def _read(self, node: Node, depth: int) -> Form | None:
        op, dtype = node.op, node.inputs[0].dtype if node.inputs else node.dtype
        if op is CONSTANT or op is SIZE:
            return self.of(node.params["size"] if op is SIZE else node.params["data"].array)
        if op is CAST and (dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize < 8)):
            ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            return self._unknowns.setdefault(self._number(node), _of(_between(*ends)))
        if op is NEGATIVE:
            return Form().minus(self.of(node.inputs[0], depth))
        symbol = _SYMBOLS.get(op) or {for_ufunc(np.floor_divide): "//", for_ufunc(np.remainder): "%"}.get(op)  # type: ignore[call-overload]
        return symbol and self.combined(self.of(node.inputs[0], depth), symbol, self.of(node.inputs[1], depth))  # type: ignore[no-any-return]

    def combined(self, a: Form, symbol: str, b: Form) -> Form:
        if symbol in "+-":
            return a.plus(b, 1 if symbol == "+" else -1)
        if symbol == "*" and not (a.terms and b.terms):
            return Form().plus(a, b.constant) if a.terms else Form().plus(b, a.constant)
        if symbol in ("max", "min") and (a.at_most(b) or b.at_most(a)):
            return b if a.at_most(b) == (symbol == "max") else a
        if symbol == "//" and not b.terms and b.constant and not any(k % b.constant for _, k in a.terms):
            return Form(a.constant // b.constant, tuple((unknown, k // b.constant) for unknown, k in a.terms))
        key = (symbol, a, b) if symbol in ("//", "%") else (symbol, frozenset((a, b)))
        if key not in self._unknowns:
            self._unknowns[key] = _of(self._unknown(a, symbol, b))
        return self._unknowns[key]

    @staticmethod
    def _unknown(a: Form, symbol: str, b: Form) -> Unknown:
        ends = (a.least(), a.most()), (b.least(), b.most())
        if symbol in ("max", "min"):
            found = Unknown([a, b], [], [a, b]) if symbol == "max" else Unknown([], [a, b], [a, b])
        elif symbol == "*":
            corners = [x * y if x and y else 0 for x, y in itertools.product(*ends)]
            found = _between(min(corners), max(corners))
        elif ends[1][0] < 1:
            found = Unknown()
        elif symbol == "%":
            found = Unknown([Form()], [b.minus(1)])
        else:
            low, high = (end // b.constant if math.isfinite(end) and not b.terms else end for end in ends[0])
            found = _between(low if not b.terms else min(low, 0), high if not b.terms else max(high, 0))
            found.highs += [a] * (ends[0][0] >= 0)
        x, y = a.as_size(), b.as_size()
        if x is not None and y is not None and symbol != "%" and (symbol != "//" or ends[1][0] >= 1):
            pick = {"max": sizes.larger, "min": sizes.smaller}.get(symbol)
            found.size = pick(x, y) if pick else x * y if symbol == "*" else x // y
        return found
