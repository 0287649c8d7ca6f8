"""A nest as C loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from gradfuse.compiler import tuning
from gradfuse.compiler.backends.c.places import Buffer
from gradfuse.compiler.backends.c.steps import Apply, Nest, Store
from gradfuse.compiler.backends.c.writing import stages
from gradfuse.compiler.backends.c.writing.ordering import Cut, Level, Order, ordered
from gradfuse.compiler.backends.c.writing.values import Term, Terms
from gradfuse.compiler.backends.c.writing.variables import FIRST, LAST, Variables
from gradfuse.compiler.ir import sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.elementwise import ADD

_RUN = 16  # additions in a row, before the sum so far joins a compensated total; NumPy's runs are as long
_WIDEST = 16  # lanes
_LOOP_NAMES = "ijkmpq"


def bounds(variables: Variables, loop: Level) -> tuple[c.Expr, c.Expr]:
    if loop.scale is None:
        return c.ZERO, variables.size(loop.size)
    return c.times(variables.size(loop.scale), FIRST), c.times(variables.size(loop.scale), LAST)


def name_loops(terms: Terms, loops: Sequence[Level]) -> dict[int, c.Variable]:
    names = (_LOOP_NAMES[level % len(_LOOP_NAMES)] for level in range(len(loops)))
    counters = {loop.number: terms.variables.new(name, c.INDEX) for loop, name in zip(loops, names)}
    terms.counters, terms.levels = dict(counters), {number: level for level, number in enumerate(counters, 1)}
    return counters


def within(
    variables: Variables, counters: dict[int, c.Variable], loops: Sequence[Level], body: c.Statement
) -> c.Statement:
    for loop in reversed(loops):
        body = c.counting(counters[loop.number], *bounds(variables, loop), [body])
    return body


def initialised(terms: Terms, counters: dict[int, c.Variable], loops: Sequence[Level], statement: Store) -> c.Statement:
    """Loops that give a reduction's target its first value."""
    assert statement.first is not None
    own = [loop for loop in loops if loop.number in statement.target.loops()]
    return within(
        terms.variables, counters, own, c.Assign(terms.place(statement.target), terms.value(statement.first).tree)
    )


class NestLoops:
    """`started` are the targets that a region has already set to zero."""

    def __init__(self, variables: Variables, nest: Nest, cut: Cut | None, started: Collection[Buffer] = ()) -> None:
        self.variables, self.nest, self.started = variables, nest, started
        self.order: Order = ordered(nest, cut)
        self.loops, self.depth = self.order.loops, len(self.order.loops)
        self.terms = terms = Terms(variables, self.depth)
        self.counters = name_loops(terms, self.loops)
        if self.order.vector is not None:
            terms.vector, terms.lanes = self.order.vector.number, nest.lanes
        self._width = c.Literal(f"WIDTH_{terms.lanes}")
        self._prologue: list[c.Statement] = []
        self._after: list[list[c.Statement]] = [[] for _ in range(self.depth + 1)]  # for each level, below its loop
        self._run_starts: list[c.Statement] = []
        self._run_ends: list[c.Statement] = []
        self._stage_cost = 0
        self._parts: list[c.Expr] = []
        for statement in nest.statements:
            self._statement(statement)

    def _combined(self, statement: Store, a: Term, b: Term) -> Term:
        dtype = statement.target.dtype
        assert statement.combine is not None
        return self.terms.applied(statement.combine.c[dtype.kind], [a, b], [dtype, dtype])

    def _update(self, statement: Store, total: Term, value: Term) -> c.Statement:
        if statement.combine is ADD and statement.target.dtype.kind != "b":
            return c.Assign(total.tree, value.tree, "+")
        return c.Assign(total.tree, self._combined(statement, total, value).tree)

    def _is_paired(self, statement: Store) -> bool:
        """Whether it writes a part of a complex number, beside the statement that writes the other."""
        part, statements = statement.target.part, self.nest.statements
        at = statements.index(statement) + (-1 if part else 1)
        return part is not None and [x.target for x in statements[at : at + 1]] == [
            replace(statement.target, part=1 - part)
        ]

    def _store(self, statement: Store, value: Term, combine: bool, level: int) -> c.Statement:
        terms, target, dtype = self.terms, statement.target, statement.target.dtype
        in_vector = terms.vector is not None and terms.levels[terms.vector] <= level
        if in_vector and terms.is_contiguous(target) and dtype.kind == "f":
            total = self._combined(statement, terms.load(target), value) if combine else value
            return c.Do(c.call(f"store_{terms.lanes}", terms.address(target), c.LANES, terms.splat(total, dtype)))
        if in_vector and not combine and terms.is_contiguous(target, 2) and self._is_paired(statement):
            self._parts.append(terms.splat(value, dtype))
            if not target.part:
                return c.Gap()
            start = terms.address(replace(target, part=0))
            return c.Do(c.call(f"store_pairs_{terms.lanes}", start, c.LANES, *self._parts[-2:]))
        place, lane = terms.place(target, lane=True), c.Item(value.tree, c.LANE)
        one = Term(c.nonzero(lane) if dtype.kind == "b" else lane, level) if value.vector else value
        store = self._update(statement, Term(place, level), one) if combine else c.Assign(place, one.tree)
        return c.EachLane(terms.lanes, store) if in_vector else store

    def _statement(self, statement: Store) -> None:
        terms, target = self.terms, statement.target
        self._end_long_stage(statement)
        value = terms.value(statement.value)
        terms.announce(statement.tag)
        kept = terms.level(target.loops())
        fresh = statement.first is not None and target.buffer not in self.started
        direct = fresh and all(loop.number in target.loops() for loop in self.loops[:kept])
        if fresh and not (direct and kept < self.depth):
            self._prologue.append(initialised(terms, self.counters, self.loops, statement))
        if statement.combine and kept < self.depth and not target.indirect():
            total = self._accumulated(statement, value, kept)
            self._after[kept].append(self._store(statement, total, not direct, kept))
        elif target.buffer in self.nest.writes:
            terms.statements[-1] += [stages.BREAK] * self._would_stall(statement)
            terms.statements[-1].append(self._store(statement, value, bool(statement.combine), self.depth))
        terms.written(target, None if statement.combine or target.indirect() else value)

    def _end_long_stage(self, statement: Store) -> None:
        cost = statement.value.form.cost if isinstance(statement.value, Apply) else 0
        long = self._stage_cost >= tuning.C_STAGE_COST // 2 and self._stage_cost + cost > tuning.C_STAGE_COST
        if long and self._additions(self.loops[-1:]) >= _RUN // 2:
            self.terms.statements[-1].append(stages.BREAK)
            self._stage_cost = 0
        self._stage_cost += cost

    def _would_stall(self, statement: Store) -> bool:
        """Whether it adds to a vector that straddles one just stored, which a processor must wait for."""
        target = statement.target
        if not statement.adds or self.order.vector is not self.loops[-1] or not self.terms.is_contiguous(target):
            return False
        earlier = (s.target for s in self.nest.statements[: self.nest.statements.index(statement)])
        gaps = [other.offset().added(target.offset().scaled(-1)) for other in earlier if other.buffer is target.buffer]
        return any(not gap.terms and type(gap.constant) is int and 0 < abs(gap.constant) < _RUN for gap in gaps)

    def _accumulated(self, statement: Store, value: Term, level: int) -> Term:
        """Reduce over the loops within `level`, in a register."""
        terms, dtype = self.terms, statement.target.dtype
        assert statement.combine is not None
        vector = terms.vector is not None
        across = terms.vector is not None and terms.levels[terms.vector] > level
        type = c.CType(terms.type(dtype, vector))
        total = self.variables.new("total", type)
        first = Term(c.ZERO, 0) if statement.first is None else terms.value(statement.first)
        start = terms.splat(first, dtype) if vector else first.tree
        if vector:
            value = Term(terms.splat(value, dtype), value.level, True)
        if across:
            value = value._replace(tree=c.call(f"padded_{terms.lanes}", value.tree, c.LANES, first.tree))
        terms.statements[level].append(c.Declare(total, start))
        if statement.combine is ADD and dtype.kind == "f" and self._additions(self.loops[level:]) > 2 * _RUN:
            error, run = self.variables.new("error", type), self.variables.new("run", type)
            terms.statements[level].append(c.Declare(error, start))
            self._run_starts.append(c.Declare(run, start))
            terms.statements[-1].append(c.Assign(run, value.tree, "+"))
            self._run_ends.append(
                c.Do(c.call(f"accumulate_{type.name}", c.Unary("&", total), c.Unary("&", error), run))
            )
            self._after[level].append(c.Assign(total, c.call(f"corrected_{type.name}", total, error)))
        else:
            terms.statements[-1].append(self._update(statement, Term(total, level, vector), value))
        if across:
            return Term(c.call(f"across_{statement.combine.name}_{terms.lanes}", total), level)
        return Term(total, level, vector)

    def _additions(self, loops: list[Level]) -> float:
        """The most iterations of these loops."""
        total = 1.0
        for loop in loops:
            width = self.nest.width if loop is self.order.vector else 1
            total *= loop.most / width if type(loop.most) is int else float("inf")
        return total

    def _rest(self, loop: Level) -> c.Expr:
        """The lanes of the last vector: a constant wherever that can be known."""
        start, length = bounds(self.variables, loop)
        if loop.scale is not None:
            static = sizes.is_static((loop.size, loop.most))
            if static and loop.size % loop.most == 0:
                length = self.variables.size(loop.most)
            elif static and loop.most % _WIDEST == 0:  # then only the last block has a rest
                length = self.variables.size(loop.size)
            else:
                length = c.Binary(length, "-", start)
        return c.Binary(length, "%", self._width)

    def _loop(self, loop: Level, start: c.Expr, stop: c.Expr, body: Sequence[c.Statement]) -> c.Statement:
        counter = self.counters[loop.number]
        if loop is not self.order.vector:
            inside = self.order.vector is not None and loop is self.loops[-1]
            return replace(c.counting(counter, start, stop, body), unrolled=inside)
        vectors = self._additions([loop])
        cost = vectors * self.nest.cost
        few = (
            self.depth > 1 and vectors <= tuning.C_FEW_VECTORS and cost <= tuning.C_MOST_UNROLLED
        )  # then sums across rows stay in registers
        return c.ForVectors(self.terms.lanes, counter, start, stop, self._rest(loop), tuple(body), few)

    def _innermost(self, loop: Level, start: c.Expr, stop: c.Expr) -> list[c.Statement]:
        """The innermost loop, in pieces if it has stages or long sums."""
        body, vector = self.terms.statements[-1], loop is self.order.vector
        in_stages = vector and stages.BREAK in body
        if not in_stages and not (self._run_starts and self._additions([loop]) > _RUN):
            return [*self._run_starts, self._loop(loop, start, stop, stages.joined(body)), *self._run_ends]
        piece = self.variables.new("piece", c.INDEX)
        step = c.times(c.integer(_RUN), self._width) if vector else c.integer(_RUN)
        arrays, parts = stages.staged(self.variables, body, _RUN) if in_stages else ([], [stages.joined(body)])
        done = c.Cast(c.CType("u64"), c.Binary(self.counters[loop.number], "-", piece))
        head: list[c.Statement] = [c.Declare(stages.SLOT, c.Binary(done, "/", self._width))] if arrays else []
        end = c.call("least", c.plus(piece, step), stop)
        loops = [self._loop(loop, piece, end, head + part) for part in parts]
        return [c.counting(piece, start, stop, [*self._run_starts, *arrays, *loops, *self._run_ends], step)]

    def statements(self) -> list[c.Statement]:
        start, stop = bounds(self.variables, self.loops[-1])
        tile, length = self.variables.new("tile", c.INDEX) if self.order.tile else None, c.integer(self.order.tile)
        part = (tile, c.call("least", c.plus(tile, length), stop)) if tile else (start, stop)
        body = self._innermost(self.loops[-1], *part)
        for level in reversed(range(1, self.depth)):
            loop, inside = self.loops[level - 1], [*self.terms.statements[level], *body, *self._after[level]]
            body = [self._loop(loop, *bounds(self.variables, loop), inside)]
        if tile:
            body = [c.counting(tile, start, stop, body, length)]
        return [*self._prologue, *self.terms.statements[0], *body, *self._after[0]]
