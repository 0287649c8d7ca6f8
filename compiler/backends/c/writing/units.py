"""The small C functions that nests and regions become. Those that do the same are written once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gradfuse.compiler.backends.c.memory import Scratch
from gradfuse.compiler.backends.c.places import Buffer
from gradfuse.compiler.backends.c.steps import Mapped, Nest, Number, Region
from gradfuse.compiler.backends.c.writing.calls import mapped_calls, product_calls
from gradfuse.compiler.backends.c.writing.nest_loops import NestLoops
from gradfuse.compiler.backends.c.writing.ordering import Cut
from gradfuse.compiler.backends.c.writing.variables import BAD, FIRST, LAST, CNames, Variables
from gradfuse.compiler.ops import c_syntax as c

_GIVEN = c.Variable("given", c.CType("Word", const=True, pointer=True))
_SCRATCH, _SUMS = (c.Variable(name, c.CType("char", pointer=True)) for name in ("scratch", "sums"))


class Unit(NamedTuple):
    """A function's name, what a caller passes to it, and whether it returns true for a bad index."""

    name: str
    buffers: list[Buffer]
    sizes: list[str]
    checks: bool

    def call(self, variables: Variables, nest: Nest, *more: c.Expr) -> c.Call:
        given = [variables.value(x) if nest.takes_value(x) else variables.pointer(x) for x in self.buffers]
        return c.call(self.name, *given, *map(variables.named_size, self.sizes), *more)


def scratch_offsets(variables: Variables, scratch: Scratch) -> tuple[dict[Buffer, c.Expr], c.Expr]:
    offsets = {buffer: c.integer(offset) for buffer, offset in scratch.arena.offsets.items()}
    end = c.integer(scratch.arena.size)
    for buffer in scratch.varying:
        offsets[buffer], end = end, c.plus(end, c.call("in_lines", variables.byte_count(buffer)))
    return offsets, end


def _essence(variables: Variables, trees: Sequence[c.Tree]) -> Hashable:
    """A function without its names and remarks: equal for functions that do the same."""
    numbers = {variable: i for i, variable in enumerate(variables.made)}

    def bare(item: object) -> Hashable:
        if isinstance(item, c.Variable):
            return numbers.get(item, item.name), item.type
        if isinstance(item, c.Tree):
            return type(item), *[bare(getattr(item, name)) for name in item.__match_args__ if name != "note"]
        return tuple([bare(x) for x in item if not isinstance(x, c.Remark)]) if type(item) is tuple else item

    return bare(tuple(trees))


def _results(step: Nest | Region) -> str:
    """What a function is called after: the last things that it writes."""
    nests = [step] if isinstance(step, Nest) else step.members
    stores = [x for nest in nests for x in nest.statements if x.target.buffer in step.writes]
    names = list(dict.fromkeys(x.target.buffer.name or "copy" for x in stores))[-2:] or ["nothing"]
    verb = "fill" if all(isinstance(x.value, Number) for x in stores) else "add to" * all(x.adds for x in stores)
    return f"{verb} {' and '.join(names) if len(''.join(names)) <= 24 else names[-1]}"


class Units:
    def __init__(self) -> None:
        self.written: dict[Hashable, c.Function] = {}
        self._told, self._names = 0, CNames()

    def news(self) -> list[c.Function]:
        """Those that were written since it was last asked."""
        found, self._told = list(self.written.values())[self._told :], len(self.written)
        return found

    def _add(
        self, variables: Variables, step: Nest | Region, parameters: Sequence[c.Variable], body: Sequence[c.Statement]
    ) -> str:
        if (key := _essence(variables, [*parameters, *body])) not in self.written:
            name = f"{self._names.take(_results(step))}_{'loop' if isinstance(step, Nest) else 'blocks'}"
            result = c.CType("int" if isinstance(body[-1], c.Return) else "void")
            self.written[key] = c.Function(result, name, tuple(parameters), tuple(body))
        return self.written[key].name

    def nest(self, nest: Nest, cut: Cut | None = None, region: Region | None = None) -> Unit:
        def type_of(buffer: Buffer) -> c.CType:
            name = c.type_name(buffer.item)
            return c.CType(name) if nest.takes_value(buffer) else c.CType(name, buffer not in nest.writes, True, True)

        variables, started = Variables(type_of), region.sums if region else ()
        buffers = list(dict.fromkeys(x.buffer for x in nest.accesses() if x.buffer in nest.buffers))
        for buffer in sorted(buffers, key=lambda buffer: not buffer.name):  # the user's names have first choice
            variables.of(buffer)
        if nest.is_product:
            body, checks = product_calls(variables, nest, cut, started), False
        elif isinstance(nest, Mapped):
            body, checks = mapped_calls(variables, nest, cut), True
        else:
            loops = NestLoops(variables, nest, cut, started)
            body, checks = loops.statements(), loops.terms.checks
        parameters = [*map(variables.of, buffers), *variables.sizes.values()]
        if region is not None:
            parameters += [FIRST] if region.is_even else [FIRST, LAST]
            body[:0] = [c.Declare(LAST, c.plus(FIRST, c.integer(region.step)))] * region.is_even
        body = [c.Declare(BAD, c.ZERO), *body, c.Return(BAD)] if checks else body
        return Unit(self._add(variables, nest, parameters, body), buffers, list(variables.sizes), checks)

    def region(self, region: Region, scratch: Scratch) -> Unit:
        """The function for one block. It finds the caller's buffers, and then its sizes, in `given`."""
        variables = Variables(lambda buffer: c.CType(c.type_name(buffer.item), pointer=True))
        calls: list[c.Statement] = []
        used: dict[Buffer, None] = {}
        for nest, loop in region.members.items():
            unit = self.nest(nest, Cut(loop, region.step), region)
            call = unit.call(variables, nest, *([FIRST] if region.is_even else [FIRST, LAST]))
            calls.append(c.Assign(BAD, call, "|") if unit.checks else c.Do(call))
            used |= dict.fromkeys(unit.buffers)
        checks = any(isinstance(call, c.Assign) for call in calls)
        offsets, _ = scratch_offsets(variables, scratch)
        given = [buffer for buffer in used if buffer not in offsets and buffer not in scratch.sums.offsets]

        def word(i: int, member: str) -> c.Expr:
            return c.Member(c.Item(_GIVEN, c.integer(i)), member)

        body: list[c.Statement] = [
            c.Declare(x, word(i, "size")) for i, x in enumerate(variables.sizes.values(), len(given))
        ]
        for buffer in used:
            x = variables.of(buffer)
            if buffer in offsets:
                body.append(c.Declare(x, c.Cast(x.type, c.plus(_SCRATCH, offsets[buffer])), str(buffer.held)))
            elif buffer in scratch.sums.offsets:
                body.append(c.Declare(x, c.Cast(x.type, c.plus(_SUMS, c.integer(scratch.sums.offsets[buffer])))))
            else:
                body.append(c.Declare(x, word(given.index(buffer), "array")))
        body += [*[c.Declare(BAD, c.ZERO)] * checks, *calls, c.Return(BAD if checks else c.ZERO)]
        name = self._add(variables, region, [_GIVEN, FIRST, LAST, _SCRATCH, _SUMS], body)
        return Unit(name, given, list(variables.sizes), checks)
