"""Values and addresses as C, each computed in the outermost loop that it can be."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradfuse.compiler.backends.c.lowering import forms
from gradfuse.compiler.backends.c.lowering.forms import Form, c_type
from gradfuse.compiler.backends.c.places import START, Affine, Buffer, Element, Lookup, Wrap
from gradfuse.compiler.backends.c.steps import Apply, Number, Position, Value, elements
from gradfuse.compiler.backends.c.writing.ordering import stride
from gradfuse.compiler.backends.c.writing.text import Scope, quoted
from gradfuse.compiler.origin import Origin


class Term(NamedTuple):
    """A value in C: a name or a literal, the depth of the loop that it belongs to, and whether it is a vector."""

    text: str
    level: int
    vector: bool = False


class Values:
    """Writes `lines[level]`, which come at the top of the loop of that depth.

    `variables` and `levels` give each loop's C variable and depth. A loop that is in neither was merged away.
    """

    def __init__(self, scope: Scope, depth: int, by_value: set[Buffer]) -> None:
        self.scope, self.by_value = scope, by_value
        self.lines: list[list[str]] = [[] for _ in range(depth + 1)]
        self.variables: dict[int, str] = {}
        self.levels: dict[int, int] = {}
        self.vector: int | None = None
        self.lanes = ""
        self.checks = False  # whether it has used `bad`
        self.quiet = False  # for one statement with no loops, which needs no comments and no variables for loads
        self._known: dict[Any, Term] = {}
        self._origin: Origin | None = None

    def level(self, loops: frozenset[int]) -> int:
        return max((self.levels.get(loop, 0) for loop in loops), default=0)

    def announce(self, origin: Origin) -> None:
        if origin.file and not self.quiet and origin[:5] != (self._origin or ())[:5]:
            self._origin = origin
            self.lines[-1].append(quoted(origin))

    def type(self, dtype: Any, vector: bool) -> str:
        return c_type(dtype) if not vector else ("m" if dtype.kind == "b" else "v") + self.lanes

    def define(self, name: str, dtype: Any, value: Term) -> Term:
        name = self.scope.take(name)
        self.lines[value.level].append(f"const {self.type(dtype, value.vector)} {name} = {value.text};")
        return value._replace(text=name)

    def affine(self, value: Affine, lane: bool = False) -> str:
        """With `lane`, for one lane of the vector loop."""
        words = [] if value.constant == 0 else [self.scope.size(value.constant)]
        for term, factor in reversed(value.terms):
            if type(term) is not int or term in self.variables:
                text = self._term(term, lane)
                words.insert(0, text if factor == 1 else f"{self.scope.size(factor)} * {text}")
        return " + ".join(words).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"

    def _term(self, term: Any, lane: bool) -> str:
        if term == START:
            return "first"
        if type(term) is int:
            return f"({self.variables[term]} + lane)" if lane and term == self.vector else self.variables[term]
        if isinstance(term, Lookup) and term.size is None:
            return self.value(term.source).text
        varies = self.vector in term.loops()
        if term not in self._known:
            if isinstance(term, Wrap):
                text = f"wrapped({self.affine(term.position, varies)}, {self.scope.size(term.size)})"
            else:
                position = self.place(term.source, lane=True) if varies else self.value(term.source).text
                text, self.checks = f"checked({position}, {self.scope.size(term.size)}, &bad)", True
            if varies:
                return text
            self._known[term] = self.define("at", Position.dtype, Term(text, self.level(term.loops())))
        return self._known[term].text

    def place(self, element: Element, lane: bool = False) -> str:
        name = self.scope.name(element.buffer)
        return name if element.buffer in self.by_value else f"{name}[{self.affine(element.offset(), lane)}]"

    def address(self, element: Element, offset: Affine | None = None) -> str:
        text = self.affine(element.offset() if offset is None else offset)
        name = self.scope.name(element.buffer)
        return name if text == "0" else f"{name} + {text}" if " " not in text else f"&{name}[{text}]"

    def is_contiguous(self, element: Element) -> bool:
        indirect = any(self.vector in term.loops() for term in element.indirect())
        return self.vector is not None and not indirect and stride(element, self.vector) == 1

    def load(self, element: Element) -> Term:
        """Not kept in a variable."""
        level, truth = self.level(element.loops()), element.dtype.kind == "b"
        if self.vector is None or self.vector not in element.loops():
            return Term(self.place(element) + " != 0" * truth, level)
        if self.is_contiguous(element):
            text = f"load{'_mask' * truth}_{self.lanes}({self.address(element)}, lanes)"
        elif stride(element, self.vector) == 1 and not truth:
            offset = element.offset()
            wrap = next(term for term in offset.indirect() if self.vector in term.loops())
            assert isinstance(wrap, Wrap)
            row = self.address(element, offset.added(Affine.of(wrap).scaled(-1)))
            text = (
                f"load_wrapped_{self.lanes}({row}, {self.affine(wrap.position)}, {self.scope.size(wrap.size)}, lanes)"
            )
        else:
            text = f"LANEWISE({self.lanes}, {self.place(element, lane=True)})" + " != 0" * truth
        return Term(text, level, True)

    def splat(self, term: Term, dtype: Any) -> str:
        return term.text if term.vector else f"splat{'_mask' * (dtype.kind == 'b')}_{self.lanes}({term.text})"

    def applied(self, form: Form, operands: list[Term], dtypes: list[Any]) -> Term:
        vector = any(operand.vector for operand in operands)
        text = form.vector if vector else form.text
        mixes = "(" not in text and dtypes[-1].kind == "f"  # C's operators take a scalar beside a vector
        words = [
            self.splat(operand, dtype) if vector and not mixes else operand.text
            for operand, dtype in zip(operands, dtypes)
        ]
        scalar = self.lanes if vector else c_type(dtypes[-1])
        text = text.format(*words, t="v" * vector + scalar, v=f"v{scalar}", s=scalar, f="f" * (scalar == "f32"))
        return Term(text, max(operand.level for operand in operands), vector)

    def computed(self, value: Apply) -> Term:
        operands = [self.value(operand) for operand in value.operands]
        self.announce(value.origin)
        return self.applied(value.form, operands, [operand.dtype for operand in value.operands])

    def value(self, value: Value) -> Term:
        if isinstance(value, Number):
            return Term(forms.literal(value.data.array), 0)
        if value not in self._known:
            if isinstance(value, Apply):
                found = self.define(value.name, value.dtype, self.computed(value))
            elif isinstance(value, Position):
                found = self.define(
                    "position", value.dtype, Term(self.affine(value.value), self.level(value.value.loops()))
                )
            elif value.dtype.kind != "b" and (value.buffer in self.by_value or self.quiet):
                found = Term(self.place(value), 0)
            else:
                level = self.level(value.loops())
                suffix = next((f"_{self.variables[i]}" for i, own in self.levels.items() if own == level), "_0")
                found = self.define(self.scope.name(value.buffer) + suffix, value.dtype, self.load(value))
            self._known[value] = found
        return self._known[value]

    def written(self, element: Element, value: Term | None) -> None:
        """Forget what was read from a buffer, and note what this element now holds, if that is known."""
        for key in list(self._known):
            read = elements(key.source if isinstance(key, Lookup) else key) if not isinstance(key, Wrap) else []
            if any(source.buffer is element.buffer for source in read):
                del self._known[key]
        if value is not None:
            self._known[element] = value
