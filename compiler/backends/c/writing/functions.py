"""The body of one of a module's C functions, from its schedule."""

from __future__ import annotations

from collections.abc import Sequence

from gradfuse.compiler.backends.c.memory import Scratch, is_variable
from gradfuse.compiler.backends.c.places import Buffer, Element, Role, product
from gradfuse.compiler.backends.c.runtime import ask, give_up_if
from gradfuse.compiler.backends.c.schedules import Schedule
from gradfuse.compiler.backends.c.steps import (
    Address,
    Apply,
    Branch,
    Callback,
    Code,
    Contents,
    Control,
    Extent,
    Nest,
    Region,
    Step,
    Switch,
)
from gradfuse.compiler.backends.c.writing.units import Units, scratch_offsets
from gradfuse.compiler.backends.c.writing.values import Terms
from gradfuse.compiler.backends.c.writing.variables import BAD, Variables
from gradfuse.compiler.backends.comments import Headings, region_heading
from gradfuse.compiler.ir import Tag, sizes
from gradfuse.compiler.ops import c_syntax as c

ARENA = c.Variable("arena", c.CType("char", pointer=True))
_NEEDED = {  # by the macros of `runtime.h`
    "POLL": c.Declare(c.Variable("ticks", c.INDEX), c.integer(1 << 20)),
    "PILED": c.Declare(c.Variable("pile", c.CType("Pile")), c.Braces((c.ZERO,))),
}


def _type_code(buffer: Buffer) -> c.Expr:
    return c.Literal(c.type_name(buffer.type.dtype).upper())


def _type_of(buffer: Buffer) -> c.CType:
    return c.CType(c.type_name(buffer.item), buffer.role is Role.GIVEN, not is_variable(buffer))


def blocks_of(variables: Variables, region: Region, scratch: Scratch) -> c.Expr:
    layout = region.step, region.grain, region.sums_grain, region.most_tasks, int(region.alternates)
    memory = scratch_offsets(variables, scratch)[1], c.integer(scratch.sums.size)
    return c.Braces((variables.size(region.size), *map(c.integer, layout), *memory), "Blocks")


class FunctionBody:
    """`known` gives the sizes that a call starts with: each is an axis of an argument, or an argument itself (-1)."""

    def __init__(
        self,
        schedule: Schedule,
        units: Units,
        known: dict[str, tuple[int, int]],
        bounds: dict[str, int],
        reported: list[str],
    ) -> None:
        self.schedule, self.units, self.known, self.bounds, self.reported = schedule, units, known, bounds, reported
        self.variables, self.memory = Variables(_type_of), schedule.memory
        self._callbacks = {callback: i for i, callback in enumerate(schedule.callbacks)}
        self._undeclared: set[Buffer] = set()  # results whose shapes are not known at the start
        self._headings, self._checks = Headings(), False

    def _resolved(self, tree: c.Tree) -> c.Tree | None:
        match tree:
            case Address(buffer):
                return self.variables.pointer(buffer)
            case Contents(element) if element.buffer.shape:
                return Terms(self.variables, 0).place(element)
            case Contents(element):
                return self.variables.value(element.buffer)
            case Extent(size):
                return self.variables.size(size)
        return None

    def _declared(self, buffer: Buffer, source: c.Expr, shows_shape: bool = False) -> c.Statement:
        return c.Declare(self.variables.of(buffer), source, "" if shows_shape and buffer.shape else str(buffer.type))

    def _passed(self, function: str, position: int, buffer: Buffer) -> c.Statement:
        """An argument or a result."""
        return self._declared(
            buffer, ask(function, position, _type_code(buffer), *self.variables.shape(buffer.shape)), True
        )

    def _announced(self, tag: Tag) -> list[c.Statement]:
        return [c.Gap(), c.Heading(tag)] if self._headings.due(tag) else []

    def _births(self, step: Step, later: Sequence[Buffer] = ()) -> list[c.Statement]:
        """Declare the buffers that a step is the first to use, but for those in `later`."""
        found: list[c.Statement] = []
        for buffer in self.memory.born[step]:
            if buffer in later:
                continue
            if is_variable(buffer):
                found.append(c.Declare(self.variables.of(buffer)))
            elif (offset := self.memory.arena.offsets.get(buffer)) is not None:
                found.append(self._declared(buffer, c.call("IN_ARENA", offset, buffer.type.nbytes)))
            else:
                found.append(self._declared(buffer, ask("allocate", self.variables.byte_count(buffer))))
        for position, buffer in enumerate(self.schedule.results) if self._undeclared else ():
            if buffer in self._undeclared and buffer in step.buffers and buffer not in later:
                self._undeclared.remove(buffer)
                found.append(self._passed("result", position, buffer))
        return found

    def _scalar(self, nest: Nest) -> list[c.Statement]:
        (statement,), terms = nest.statements, Terms(self.variables, 0)
        terms.quiet, value, target = True, statement.value, statement.target
        if isinstance(value, Apply):
            found = terms.computed(value).tree
        else:
            found = (terms.load(value) if isinstance(value, Element) else terms.value(value)).tree
        new = [target.buffer] if target.buffer in self.memory.born[nest] and is_variable(target.buffer) else []
        symbol = "" if not statement.combine else "|" if target.dtype.kind == "b" else "+"
        store = c.Declare(terms.place(target), found) if new else c.Assign(terms.place(target), found, symbol)
        self._checks |= terms.checks
        body = [*terms.statements[0], store, *[give_up_if(BAD, "BAD_INDEX")] * terms.checks]
        return [*self._announced(statement.tag), *self._births(nest, new), *body]

    def _nest(self, nest: Nest) -> list[c.Statement]:
        unit = self.units.nest(nest)
        head = [*self._announced(nest.statements[-1].tag), *self._births(nest)]
        call = unit.call(self.variables, nest)
        return [*head, give_up_if(call, "BAD_MATRIX" if nest.is_call else "BAD_INDEX") if unit.checks else c.Do(call)]

    def _region(self, region: Region) -> list[c.Statement]:
        scratch, variables = self.memory.scratch[region], self.variables
        unit = self.units.region(region, scratch)
        self._headings.forget()
        title = region_heading(region.step, (statement.tag for nest in region.members for statement in nest.statements))
        head = [c.Gap(), c.Comment(title), *self._births(region)]
        untyped = c.CType("void", pointer=True)
        pointers = (
            c.Cast(untyped, variables.pointer(x)) if x.role is Role.GIVEN else variables.pointer(x)
            for x in unit.buffers
        )
        given = [c.Braces((pointer,)) for pointer in pointers]
        given += [c.Braces((variables.named_size(name),), member="size") for name in unit.sizes]
        blocks = blocks_of(variables, region, scratch)
        sums = []
        for buffer in (x for x, fresh in region.sums.items() if fresh and x in region.direct):
            head.append(c.Do(c.call("memset", variables.pointer(buffer), 0, buffer.type.nbytes)))
        for buffer, fresh in region.copied.items():
            numbers = scratch.sums.offsets[buffer], product(buffer.shape), buffer.type.dtype.itemsize, int(not fresh)
            sums.append(c.Braces((variables.pointer(buffer), *map(variables.size, numbers))))
        words = c.Braces(tuple(given or [c.Braces((c.ZERO,))]), "Word[]")
        described = c.Braces(tuple(sums), "Sum[]") if sums else c.NULL
        return [*head, self._blocks_call(ask("in_blocks", c.Literal(unit.name), words, blocks, len(sums), described))]

    def _blocks_call(self, call: c.Call) -> c.Statement:
        return c.Do(call)

    def _callback(self, step: Callback) -> list[c.Statement]:
        variables = self.variables
        head = [*self._announced(step.graph.nodes[-1]), c.Comment(f"NumPy: {', '.join(step.ops)}")]
        calls = [
            ask("hand_over", variables.pointer(buffer), _type_code(buffer), *variables.shape(node.shape))
            for buffer, node in zip(step.inputs, step.graph.inputs)
        ]
        calls += [ask("hand_size", variables.named_size(name)) for name in step.given]
        calls.append(ask("run_numpy", self._callbacks[step]))
        found = [c.Assign(variables.named_size(name), ask("take_size")) for name in step.found]
        births = self._births(step)
        takes = [ask("take", variables.pointer(x), _type_code(x), variables.byte_count(x)) for x in step.outputs]
        return [*head, *map(c.Do, calls), *found, *births, *map(c.Do, takes), c.Do(ask("release_lock"))]

    def _control(self, step: Control) -> list[c.Statement]:
        head = [*self._announced(step.head.tag), *self._births(step)]
        parts = [c.replaced(tree, self._resolved) for tree in step.head.trees]
        bodies = []
        for body in step.bodies:
            bodies.append(tuple(self._steps(body)))
            self._headings.forget()
        match parts:
            case [c.Expr() as number] if isinstance(step, Switch):
                return [*head, c.Switch(number, tuple(bodies))]
            case [c.Expr() as test]:
                return [*head, c.If(test, *bodies) if isinstance(step, Branch) else c.While(test, *bodies)]
            case [c.Statement() as start, c.Expr() as test, c.Statement() as advance]:
                return [*head, c.For(start, test, advance, bodies[0])]
        raise AssertionError(f"{parts} is the head of no loop")

    def _steps(self, steps: list[Step]) -> list[c.Statement]:
        found: list[c.Statement] = []
        for step in steps:
            if isinstance(step, Nest):
                found += self._nest(step) if step.space or step.is_call else self._scalar(step)
            elif isinstance(step, Region):
                found += self._region(step)
            elif isinstance(step, Callback):
                found += self._callback(step)
            elif isinstance(step, Control):
                found += self._control(step)
            elif isinstance(step, Code):
                found += [*self._announced(step.tag), *self._births(step)]
                found += [c.replaced(tree, self._resolved) for tree in step.trees if isinstance(tree, c.Statement)]
            dying = self.memory.dying[step]
            found += [c.Do(ask("free", self.variables.of(x))) for x in dying if not sizes.is_static(x.shape)]
        return found

    def _conditions(self) -> list[c.Statement]:
        size = self.variables.size
        tests = (c.Binary(size(a), c.OPPOSITE[symbol], size(b)) for a, symbol, b in self.schedule.shared.conditions)
        return [give_up_if(test, "BAD_SIZE") for test in tests]

    def statements(self, most_threads: int) -> list[c.Statement]:
        variables, schedule = self.variables, self.schedule
        head: list[c.Statement] = []
        for name, (position, axis) in self.known.items():
            bound = self.bounds.get(name, c.Literal("INT64_MAX"))
            head.append(c.Declare(variables.named_size(name), ask("size", position, axis, bound)))
        head += [self._passed("argument", position, buffer) for position, buffer in enumerate(schedule.arguments)]
        for position, buffer in enumerate(schedule.shared.constants.values()):
            buffer.name = buffer.name or "constant"
            head.append(self._declared(buffer, ask("constant", position)))
        head += self._conditions()
        for position, buffer in enumerate(schedule.results):
            buffer.name = buffer.name or "t"
            if sizes.names_in(buffer.shape) <= self.known.keys():
                head.append(self._passed("result", position, buffer))
            else:
                self._undeclared.add(buffer)
        head.append(c.Do(ask("begin", most_threads)))
        if self.memory.arena.offsets:
            head.append(c.Declare(ARENA, ask("allocate", self.memory.arena.size)))
        body = self._steps(schedule.steps)
        for position, name in enumerate(self.reported, len(schedule.results)):
            result = c.Cast(c.CType("i64", pointer=True), ask("result", position, c.Literal("I64"), 0, c.NULL))
            body.append(c.Assign(c.Unary("*", result), variables.named_size(name)))
        zeroed = [variable for name, variable in variables.sizes.items() if name not in self.known] + [
            BAD
        ] * self._checks
        called = {tree.function for tree in c.walk(body) if isinstance(tree, c.Call)}
        head += [declaration for macro, declaration in _NEEDED.items() if macro in called]
        return [*head, *(c.Declare(variable, c.ZERO) for variable in zeroed), *body]
