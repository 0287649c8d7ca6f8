"""Values and addresses as C, each computed in the outermost loop that it can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradfuse.compiler.backends.c.places import START, Affine, AffineTerm, Buffer, Element, Lookup, Wrap
from gradfuse.compiler.backends.c.steps import Apply, Number, Position, Value, elements
from gradfuse.compiler.backends.c.writing.ordering import stride
from gradfuse.compiler.backends.c.writing.variables import BAD, FIRST, Variables
from gradfuse.compiler.backends.comments import Headings
from gradfuse.compiler.ir import DType, Tag
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.c_forms import Form, Operands


class Term(NamedTuple):
    """A value in C, the depth of the loop that it belongs to, and whether it is a vector."""

    tree: c.Expr
    level: int
    vector: bool = False


class Terms:
    """Writes `statements[level]`, which come at the top of the loop of that depth.

    `counters` and `levels` give each loop's C variable and depth. A loop that is in neither was merged away.
    """

    def __init__(self, variables: Variables, depth: int) -> None:
        self.variables = variables
        self.statements: list[list[c.Statement]] = [[] for _ in range(depth + 1)]
        self.counters: dict[int, c.Expr] = {}
        self.levels: dict[int, int] = {}
        self.vector: int | None = None
        self.lanes = ""
        self.checks = False  # whether it has used `BAD`
        self.quiet = False  # for one statement with no loops, which needs no comments and no variables for loads
        self._known: dict[Value | Wrap | Lookup, Term] = {}
        self._readers: dict[Buffer, list[Value | Wrap | Lookup]] = {}
        self._headings = Headings()

    def level(self, loops: frozenset[int]) -> int:
        return max((self.levels.get(loop, 0) for loop in loops), default=0)

    def announce(self, tag: Tag) -> None:
        if not self.quiet and self._headings.due(tag):
            self.statements[-1].append(c.Heading(tag))

    def type(self, dtype: DType, vector: bool) -> str:
        return c.type_name(dtype) if not vector else ("m" if dtype.kind == "b" else "v") + self.lanes

    def define(self, name: str, dtype: DType, value: Term) -> Term:
        variable = self.variables.new(name, c.CType(self.type(dtype, value.vector), const=True))
        self.statements[value.level].append(c.Declare(variable, value.tree))
        return value._replace(tree=variable)

    def affine(self, value: Affine, lane: bool = False) -> c.Expr:
        """With `lane`, for one lane of the vector loop."""
        total: c.Expr = c.ZERO
        for term, factor in value.terms:
            if not isinstance(term, int) or term in self.counters:
                total = c.plus(total, c.times(self.variables.size(factor), self._term(term, lane)))
        return c.plus(total, self.variables.size(value.constant))

    def _term(self, term: AffineTerm, lane: bool) -> c.Expr:
        if term is START:
            return FIRST
        if isinstance(term, int):
            return c.plus(self.counters[term], c.LANE) if lane and term == self.vector else self.counters[term]
        if term.size is None:
            assert isinstance(term, Lookup)
            return self.value(term.source).tree
        varies, size = self.vector in term.loops(), self.variables.size(term.size)
        if term not in self._known:
            if isinstance(term, Wrap):
                tree = c.call("wrapped", self.affine(term.position, varies), size)
            else:
                position = self.place(term.source, lane=True) if varies else self.value(term.source).tree
                tree, self.checks = c.call("checked", position, size, c.Unary("&", BAD)), True
            if varies:
                return tree
            self._note(term, self.define("at", Position.dtype, Term(tree, self.level(term.loops()))))
        return self._known[term].tree

    def place(self, element: Element, lane: bool = False) -> c.Expr:
        variable = self.variables.of(element.buffer)
        return c.Item(variable, self.affine(element.offset(), lane)) if variable.type.pointer else variable

    def address(self, element: Element, offset: Affine | None = None) -> c.Expr:
        index, variable = self.affine(element.offset() if offset is None else offset), self.variables.of(element.buffer)
        return c.Unary("&", c.Item(variable, index)) if isinstance(index, c.Binary) else c.plus(variable, index)

    def is_contiguous(self, element: Element, step: int = 1) -> bool:
        indirect = any(self.vector in term.loops() for term in element.indirect())
        return self.vector is not None and not indirect and stride(element, self.vector) == step

    def load(self, element: Element) -> Term:
        """Not kept in a variable."""
        level, truth = self.level(element.loops()), element.dtype.kind == "b"
        if self.vector is None or self.vector not in element.loops():
            return Term(c.nonzero(self.place(element)) if truth else self.place(element), level)
        if self.is_contiguous(element):
            return Term(c.call(f"load{'_mask' * truth}_{self.lanes}", self.address(element), c.LANES), level, True)
        for step, name in (2, "alternate"), (-1, "reversed"):
            if self.is_contiguous(element, step) and not truth:
                return Term(c.call(f"load_{name}_{self.lanes}", self.address(element), c.LANES), level, True)
        if stride(element, self.vector) == 1 and not truth:
            offset = element.offset()
            wrap = next(term for term in offset.indirect() if self.vector in term.loops())
            assert isinstance(wrap, Wrap)
            row = self.address(element, offset.added(Affine.of(wrap).scaled(-1)))
            turn = self.affine(wrap.position), self.variables.size(wrap.size)
            return Term(c.call(f"load_wrapped_{self.lanes}", row, *turn, c.LANES), level, True)
        gathered = c.call("LANEWISE", c.Literal(self.lanes), self.place(element, lane=True))
        return Term(c.nonzero(gathered) if truth else gathered, level, True)

    def splat(self, term: Term, dtype: DType) -> c.Expr:
        return term.tree if term.vector else c.call(f"splat{'_mask' * (dtype.kind == 'b')}_{self.lanes}", term.tree)

    def applied(self, form: Form, operands: Sequence[Term], dtypes: Sequence[DType]) -> Term:
        vector = any(operand.vector for operand in operands)
        trees = [self.splat(x, dtype) if vector and not form.mixes else x.tree for x, dtype in zip(operands, dtypes)]
        tree = form.build(Operands(self.lanes if vector else c.type_name(dtypes[-1]), vector), *trees)
        return Term(tree, max(operand.level for operand in operands), vector)

    def computed(self, value: Apply) -> Term:
        operands = [self.value(operand) for operand in value.operands]
        self.announce(value.tag)
        return self.applied(value.form, operands, [operand.dtype for operand in value.operands])

    def value(self, value: Value) -> Term:
        if isinstance(value, Number):
            return Term(c.number(value.data.array), 0)
        if value not in self._known:
            if isinstance(value, Apply):
                term = self.computed(value)  # as one element of an array, if that has its name
                name = f"{value.name}_{self._suffix(term.level)}" if self.variables.has(value.name) else value.name
                found = self.define(name, value.dtype, term)
            elif isinstance(value, Position) and self.quiet and isinstance(self.affine(value.value), c.Variable):
                found = Term(self.affine(value.value), 0)
            elif isinstance(value, Position):
                position = Term(self.affine(value.value), self.level(value.value.loops()))
                found = self.define("position", value.dtype, position)
            elif value.dtype.kind != "b" and (self.quiet or not self.variables.of(value.buffer).type.pointer):
                found = Term(self.place(value), 0)
            else:
                suffix = self._suffix(self.level(value.loops()))
                found = self.define(f"{self.variables.of(value.buffer).name}_{suffix}", value.dtype, self.load(value))
            self._note(value, found)
        return self._known[value]

    def _suffix(self, level: int) -> str:
        counter = next((self.counters.get(i) for i, own in self.levels.items() if own == level), None)
        return counter.name if isinstance(counter, c.Variable) else "0"

    def written(self, element: Element, value: Term | None) -> None:
        """Forget what was read from a buffer, and note what this element now holds, if that is known."""
        for key in self._readers.pop(element.buffer, ()):
            self._known.pop(key, None)
        if value is not None:
            self._note(element, value)

    def _note(self, key: Value | Wrap | Lookup, value: Term) -> None:
        self._known[key] = value
        for source in [] if isinstance(key, Wrap) else elements(key.source if isinstance(key, Lookup) else key):
            self._readers.setdefault(source.buffer, []).append(key)
