"""A nest as C loops."""

from __future__ import annotations

from collections.abc import Collection

from gradfuse.compiler.backends.c.lowering import forms
from gradfuse.compiler.backends.c.places import Buffer
from gradfuse.compiler.backends.c.steps import Apply, Nest, Statement
from gradfuse.compiler.backends.c.writing import stages
from gradfuse.compiler.backends.c.writing.ordering import Cut, Loop, Order, ordered
from gradfuse.compiler.backends.c.writing.text import Scope, indented
from gradfuse.compiler.backends.c.writing.values import Term, Values
from gradfuse.compiler.ir import sizes

_RUN = 16  # additions in a row, before the sum so far joins a compensated total; NumPy's runs are as long
_MOST_UNROLLED = 128  # instructions
_STAGE_COST = 32  # about one exp or tanh
_WIDEST = 8  # lanes
_LOOP_NAMES = "ijkmpq"


def bounds(scope: Scope, loop: Loop) -> tuple[str, str]:
    if loop.scale is None:
        return "0", scope.size(loop.size)
    factor = "" if loop.scale == 1 else f"{scope.size(loop.scale)} * "
    return f"{factor}first", f"{factor}last"


def plain_loop(variable: str, start: str, stop: str, body: list[str], step: str = "") -> list[str]:
    advance = f"{variable} += {step}" if step else f"{variable}++"
    return [f"for (i64 {variable} = {start}; {variable} < {stop}; {advance}) {{", *indented(body), "}"]


def name_loops(values: Values, loops: list[Loop]) -> None:
    for level, loop in enumerate(loops, 1):
        values.variables[loop.number] = values.scope.take(_LOOP_NAMES[(level - 1) % len(_LOOP_NAMES)])
        values.levels[loop.number] = level


def initialised(values: Values, loops: list[Loop], statement: Statement) -> list[str]:
    """Loops that give a reduction's target its first value."""
    assert statement.first is not None
    lines = [f"{values.place(statement.target)} = {values.value(statement.first).text};"]
    for loop in reversed(loops):
        if loop.number in statement.target.loops():
            lines = plain_loop(values.variables[loop.number], *bounds(values.scope, loop), lines)
    return lines


class Kernel:
    """`started` are the targets that a region has already set to zero."""

    def __init__(
        self, scope: Scope, nest: Nest, cut: Cut | None, by_value: set[Buffer], started: Collection[Buffer] = ()
    ) -> None:
        self.scope, self.nest, self.started = scope, nest, started
        self.order: Order = ordered(nest, cut)
        self.loops, self.depth = self.order.loops, len(self.order.loops)
        self.values = values = Values(scope, self.depth, by_value)
        name_loops(values, self.loops)
        if self.order.vector is not None:
            values.vector, values.lanes = self.order.vector.number, nest.lanes
        self._prologue: list[str] = []
        self._after: list[list[str]] = [[] for _ in range(self.depth + 1)]  # for each level, below its inner loop
        self._run_starts: list[str] = []
        self._run_ends: list[str] = []
        self._stage_cost = 0
        for statement in nest.statements:
            self._statement(statement)

    def _combined(self, statement: Statement, a: Term, b: Term) -> Term:
        dtype = statement.target.dtype
        form = forms.named(statement.combine, dtype)
        assert form is not None
        return self.values.applied(form, [a, b], [dtype, dtype])

    def _store(self, statement: Statement, value: Term, combine: bool, level: int) -> list[str]:
        values, target, dtype = self.values, statement.target, statement.target.dtype
        in_vector = values.vector is not None and values.levels[values.vector] <= level
        if in_vector and values.is_contiguous(target) and dtype.kind == "f":
            total = self._combined(statement, values.load(target), value) if combine else value
            return [f"store_{values.lanes}({values.address(target)}, lanes, {values.splat(total, dtype)});"]
        place = values.place(target, lane=True)
        one = Term(f"{value.text}[lane]" + " != 0" * (dtype.kind == "b"), level) if value.vector else value
        if combine and statement.combine == "add" and dtype.kind != "b":
            line = f"{place} += {one.text};"
        else:
            line = f"{place} = {(self._combined(statement, Term(place, level), one) if combine else one).text};"
        return [f"EACH_LANE({values.lanes}) {line}" if in_vector else line]

    def _statement(self, statement: Statement) -> None:
        values, target = self.values, statement.target
        self._end_long_stage(statement)
        value = values.value(statement.value)
        values.announce(statement.origin)
        kept = values.level(target.loops())
        fresh = statement.first is not None and target.buffer not in self.started
        direct = fresh and all(loop.number in target.loops() for loop in self.loops[:kept])
        if fresh and not (direct and kept < self.depth):
            self._prologue += initialised(values, self.loops, statement)
        if statement.combine and kept < self.depth and not target.indirect():
            total = self._accumulated(statement, value, kept)
            self._after[kept] += self._store(statement, total, not direct, kept)
        elif target.buffer in self.nest.writes:
            values.lines[-1] += [stages.BREAK] * self._would_stall(statement)
            values.lines[-1] += self._store(statement, value, bool(statement.combine), self.depth)
        values.written(target, None if statement.combine or target.indirect() else value)

    def _end_long_stage(self, statement: Statement) -> None:
        cost = statement.value.form.cost if isinstance(statement.value, Apply) else 0
        long = self._stage_cost >= _STAGE_COST // 2 and self._stage_cost + cost > _STAGE_COST
        if long and self._additions(self.loops[-1:]) >= _RUN // 2:
            self.values.lines[-1].append(stages.BREAK)
            self._stage_cost = 0
        self._stage_cost += cost

    def _would_stall(self, statement: Statement) -> bool:
        """Whether it adds to a vector that straddles one just stored, which a processor must wait for."""
        values, target = self.values, statement.target
        if not statement.adds or self.order.vector is not self.loops[-1] or not values.is_contiguous(target):
            return False
        earlier = (s.target for s in self.nest.statements[: self.nest.statements.index(statement)])
        gaps = [other.offset().added(target.offset().scaled(-1)) for other in earlier if other.buffer is target.buffer]
        return any(not gap.terms and type(gap.constant) is int and 0 < abs(gap.constant) < _RUN for gap in gaps)

    def _accumulated(self, statement: Statement, value: Term, level: int) -> Term:
        """Reduce over the loops within `level`, in a register."""
        values, dtype = self.values, statement.target.dtype
        vector = values.vector is not None
        across = values.vector is not None and values.levels[values.vector] > level
        type, name = values.type(dtype, vector), self.scope.take("total")
        first = Term("0" if statement.first is None else values.value(statement.first).text, 0)
        start, total = values.splat(first, dtype) if vector else first.text, Term(name, level, vector)
        if vector:
            value = Term(values.splat(value, dtype), value.level, True)
        if across:
            value = value._replace(text=f"padded_{values.lanes}({value.text}, lanes, {first.text})")
        values.lines[level].append(f"{type} {name} = {start};")
        if statement.combine == "add" and dtype.kind == "f" and self._additions(self.loops[level:]) > 2 * _RUN:
            error, run = self.scope.take("error"), self.scope.take("run")
            values.lines[level].append(f"{type} {error} = {start};")
            self._run_starts.append(f"{type} {run} = {start};")
            values.lines[-1].append(f"{run} += {value.text};")
            self._run_ends.append(f"accumulate_{type}(&{name}, &{error}, {run});")
            self._after[level].append(f"{name} = corrected_{type}({name}, {error});")
        elif statement.combine == "add" and dtype.kind != "b":
            values.lines[-1].append(f"{name} += {value.text};")
        else:
            values.lines[-1].append(f"{name} = {self._combined(statement, total, value).text};")
        return Term(f"across_{statement.combine}_{values.lanes}({name})", level) if across else total

    def _additions(self, loops: list[Loop]) -> float:
        """The most iterations of these loops."""
        total = 1.0
        for loop in loops:
            width = self.nest.width if loop is self.order.vector else 1
            total *= loop.most / width if type(loop.most) is int else float("inf")
        return total

    def _rest(self, loop: Loop) -> str:
        """The lanes of the last vector: a constant wherever that can be known."""
        start, length = bounds(self.scope, loop)
        if loop.scale is not None:
            static = sizes.is_static((loop.size, loop.most))
            if static and loop.size % loop.most == 0:
                length = str(loop.most)
            elif static and loop.most % _WIDEST == 0:  # then only the last block has a rest
                length = str(loop.size)
            else:
                length = f"({length} - {start})"
        return f"{length} % WIDTH_{self.values.lanes}"

    def _loop(self, loop: Loop, start: str, stop: str, body: list[str]) -> list[str]:
        variable = self.values.variables[loop.number]
        if loop is not self.order.vector:
            inside = self.order.vector is not None and loop is self.loops[-1]
            return ["UNROLLED"] * inside + plain_loop(variable, start, stop, body)
        vectors = self._additions([loop])
        cost = vectors * sum(statement.cost for statement in self.nest.statements)
        few = self.depth > 1 and vectors <= 8 and cost <= _MOST_UNROLLED  # then sums across rows stay in registers
        arguments = f"{self.values.lanes}, {variable}, {start}, {stop}, {self._rest(loop)}"
        return [f"FOR_{'FEW_' * few}VECTORS({arguments}, {{", *indented(body), "})"]

    def _innermost(self, loop: Loop, start: str, stop: str) -> list[str]:
        """The innermost loop, in pieces if it has stages or long sums."""
        body, vector = self.values.lines[-1], loop is self.order.vector
        in_stages = vector and stages.BREAK in body
        if not in_stages and not (self._run_starts and self._additions([loop]) > _RUN):
            return [*self._run_starts, *self._loop(loop, start, stop, stages.joined(body)), *self._run_ends]
        piece, width = self.scope.take("piece"), f"WIDTH_{self.values.lanes}"
        step = f"{_RUN} * {width}" if vector else str(_RUN)
        arrays, parts = stages.staged(body, "slot", _RUN) if in_stages else ([], [stages.joined(body)])
        head = [f"const u64 slot = (u64)({self.values.variables[loop.number]} - {piece}) / {width};"] * bool(arrays)
        end = f"least({piece} + {step}, {stop})"
        loops = [line for part in parts for line in self._loop(loop, piece, end, head + part)]
        return plain_loop(piece, start, stop, [*self._run_starts, *arrays, *loops, *self._run_ends], step)

    def lines(self) -> list[str]:
        start, stop = bounds(self.scope, self.loops[-1])
        tile = self.scope.take("tile") if self.order.tile else ""
        part = (tile, f"least({tile} + {self.order.tile}, {stop})") if tile else (start, stop)
        body = self._innermost(self.loops[-1], *part)
        for level in reversed(range(1, self.depth)):
            loop = self.loops[level - 1]
            body = self._loop(loop, *bounds(self.scope, loop), [*self.values.lines[level], *body, *self._after[level]])
        if tile:
            body = plain_loop(tile, start, stop, body, str(self.order.tile))
        return [*self._prologue, *self.values.lines[0], *body, *self._after[0]]
