"""The lines of one of a module's C functions, from its plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradfuse.compiler.backends.c.lowering.forms import c_type
from gradfuse.compiler.backends.c.memory import is_variable
from gradfuse.compiler.backends.c.places import Buffer, Element, Role
from gradfuse.compiler.backends.c.plans import Plan
from gradfuse.compiler.backends.c.steps import Apply, Block, Callback, Line, Nest, Region, Step
from gradfuse.compiler.backends.c.writing import units
from gradfuse.compiler.backends.c.writing.text import Scope, comment, indented, quoted
from gradfuse.compiler.backends.c.writing.units import Units, byte_count, wrapped
from gradfuse.compiler.backends.c.writing.values import Values
from gradfuse.compiler.backends.numpy.module import size_names
from gradfuse.compiler.ir import Graph, sizes
from gradfuse.compiler.ops.control.loop import own_sizes
from gradfuse.compiler.origin import Origin


def _type_code(buffer: Buffer) -> str:
    return c_type(buffer.type.dtype).upper()


class Writer:
    """`known` gives the sizes that a call starts with: each is an axis of an argument, or an argument itself (-1)."""

    def __init__(
        self, plan: Plan, units: Units, known: dict[str, tuple[int, int]], bounds: dict[str, int], reported: list[str]
    ) -> None:
        self.plan, self.units, self.known, self.bounds, self.reported = plan, units, known, bounds, reported
        self.scope, self.memory = Scope(), plan.memory
        self._callbacks = {callback: i for i, callback in enumerate(plan.callbacks)}
        self._undeclared: set[Buffer] = set()  # results whose shapes are not known at the start
        self._origin: Origin | None = None

    def pointer(self, buffer: Buffer) -> str:
        return "&" * is_variable(buffer) + self.scope.name(buffer)

    def value(self, buffer: Buffer) -> str:
        return "*" * (not is_variable(buffer)) + self.scope.name(buffer)

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, Buffer):
            return self.pointer(operand)
        if isinstance(operand, Element):
            return self.value(operand.buffer) if not operand.buffer.shape else self._values().place(operand)
        return self.scope.size(operand)

    def _values(self, *buffers: Buffer) -> Values:
        return Values(self.scope, 0, set(filter(is_variable, buffers)))

    def _declared(self, buffer: Buffer, source: str, const: bool = False) -> str:
        note = f" {comment(str(buffer.type))}" if "(i64[])" not in source else ""
        return f"{'const ' * const}{c_type(buffer.type.dtype)} *{self.scope.name(buffer)} = {source};{note}"

    def _result(self, buffer: Buffer) -> str:
        position = self.plan.results.index(buffer)
        return self._declared(
            buffer, f"gf->result(call, {position}, {_type_code(buffer)}, {self.scope.shape(buffer.shape)})"
        )

    def _announced(self, origin: Origin) -> list[str]:
        if not origin.file or origin[:5] == (self._origin or ())[:5]:
            return []
        self._origin = origin
        return ["", quoted(origin)]

    def _births(self, step: Step, later: Sequence[Buffer] = ()) -> list[str]:
        """Declare the buffers that a step is the first to use, but for those in `later`."""
        lines = []
        for buffer in self.memory.born[step]:
            if buffer in later:
                continue
            if is_variable(buffer):
                lines.append(f"{c_type(buffer.type.dtype)} {self.scope.name(buffer)};")
            elif buffer in self.memory.arena.offsets:
                lines.append(
                    self._declared(buffer, f"IN_ARENA({self.memory.arena.offsets[buffer]}, {buffer.type.nbytes})")
                )
            else:
                lines.append(self._declared(buffer, f"gf->allocate(call, {byte_count(self.scope, buffer)})"))
        for buffer in self.plan.results:
            if buffer in self._undeclared and buffer in step.buffers and buffer not in later:
                self._undeclared.remove(buffer)
                lines.append(self._result(buffer))
        return lines

    def _scalar(self, nest: Nest) -> list[str]:
        (statement,), values = nest.statements, self._values(*nest.buffers)
        values.quiet = True
        found = values.computed(statement.value) if isinstance(statement.value, Apply) else None
        found = found or (
            values.load(statement.value) if isinstance(statement.value, Element) else values.value(statement.value)
        )
        target = statement.target
        new = [target.buffer] if target.buffer in self.memory.born[nest] and is_variable(target.buffer) else []
        place = f"{c_type(target.dtype)} " * len(new) + values.place(target)
        symbol = "=" if not statement.combine else "|=" if target.dtype.kind == "b" else "+="
        lines = [*values.lines[0], f"{place} {symbol} {found.text};"]
        if values.checks:
            lines.append("if (bad) gf->leave_to_numpy(call);")
        return [*self._announced(statement.origin), *self._births(nest, new), *lines]

    def _nest(self, nest: Nest) -> list[str]:
        use = self.units.nest(nest)
        head = [*self._announced(nest.statements[-1].origin), *self._births(nest)]
        text = f"{use.name}({', '.join(units.arguments_of(self.scope, nest, use, self.pointer, self.value))})"
        return head + wrapped(f"if ({text}) gf->leave_to_numpy(call);" if use.checks else f"{text};")

    def _region(self, region: Region) -> list[str]:
        scratch, scope = self.memory.scratch[region], self.scope
        use, self._origin = self.units.region(region, scratch), None
        origins = (s.origin for nest in region.members for s in nest.statements if s.origin.file)
        places = ", ".join(dict.fromkeys(origin.role + origin.label for origin in origins))
        head = ["", *wrapped(comment(f"In blocks of {region.step}: {places}")), *self._births(region)]
        given = [
            f"{{(void *){self.pointer(x)}}}" if x.role is Role.GIVEN else f"{{{self.pointer(x)}}}" for x in use.buffers
        ]
        given += [f"{{.size = {scope.named_size(name)}}}" for name in use.sizes]
        layout = (
            scope.size(region.size),
            region.step,
            region.grain,
            region.sums_grain,
            region.most_tasks,
            int(region.alternates),
        )
        memory = units.scratch_offsets(scope, scratch)[1], scratch.sums.size
        words = [
            f"(Word[]){{{', '.join(given) or '{0}'}}}",
            f"(Blocks){{{', '.join(map(str, (*layout, *memory)))}}}",
            units.sum_descriptions(region, scratch, self.pointer),
        ]
        return head + wrapped(f"gf->in_blocks(call, {use.name}, {', '.join(words)});")

    def _callback(self, step: Callback) -> list[str]:
        scope, number = self.scope, self._callbacks[step]
        names = ", ".join(dict.fromkeys(described(step)))
        lines = [*self._announced(step.graph.nodes[-1].origin), comment(f"NumPy: {names}")]
        for buffer, node in zip(step.inputs, step.graph.inputs):
            lines.append(
                f"gf->hand_over(call, {self.pointer(buffer)}, {_type_code(buffer)}, {scope.shape(node.shape)});"
            )
        lines += [f"gf->hand_size(call, {scope.named_size(name)});" for name in given_sizes(step)]
        lines.append(f"gf->run_numpy(call, {number});")
        lines += [f"{scope.named_size(name)} = gf->take_size(call);" for name in step.found]
        lines += self._births(step)
        for buffer in step.outputs:
            lines.append(f"gf->take(call, {self.pointer(buffer)}, {_type_code(buffer)}, {byte_count(scope, buffer)});")
        return [*lines, "gf->release_lock(call);"]

    def _line(self, line: Line) -> list[str]:
        return line.text.format(*map(self._operand, line.operands)).splitlines()

    def _steps(self, steps: list[Step]) -> list[str]:
        lines = []
        for step in steps:
            if isinstance(step, Nest):
                lines += self._nest(step) if step.space else self._scalar(step)
            elif isinstance(step, Region):
                lines += self._region(step)
            elif isinstance(step, Callback):
                lines += self._callback(step)
            elif isinstance(step, Line):
                lines += [*self._announced(step.origin), *self._births(step), *self._line(step)]
            elif isinstance(step, Block):
                lines += [*self._announced(step.head.origin), *self._births(step), f"{self._line(step.head)[0]} {{"]
                body = self._steps(step.body)
                lines += [*indented(body[body[:1] == [""] :]), "}"]
                self._origin = None
            for buffer in self.memory.dying[step]:
                if not sizes.is_static(buffer.shape):
                    lines.append(f"gf->free(call, {self.scope.name(buffer)});")
        return lines

    def lines(self, most_threads: int) -> list[str]:
        scope, plan, head = self.scope, self.plan, []
        for name, (position, axis) in self.known.items():
            bound = self.bounds.get(name, "INT64_MAX")
            head.append(f"const i64 {scope.named_size(name)} = gf->size(call, {position}, {axis}, {bound});")
        for position, buffer in enumerate(plan.arguments):
            source = f"gf->argument(call, {position}, {_type_code(buffer)}, {scope.shape(buffer.shape)})"
            head.append(self._declared(buffer, source, const=True))
        for position, buffer in enumerate(plan.shared.constants.values()):
            buffer.name = buffer.name or "constant"
            head.append(self._declared(buffer, f"gf->constant(call, {position})", const=True))
        for a, symbol, b in plan.shared.conditions:
            head.append(f"if (!({scope.size(a)} {symbol} {scope.size(b)})) gf->leave_to_numpy(call);")
        for buffer in plan.results:
            buffer.name = buffer.name or "t"
            if sizes.names_in(buffer.shape) <= self.known.keys():
                head.append(self._result(buffer))
            else:
                self._undeclared.add(buffer)
        head.append(f"gf->begin(call, {most_threads});")
        if self.memory.arena.offsets:
            head.append(f"char *arena = gf->allocate(call, {self.memory.arena.size});")
        body = self._steps(plan.steps)
        for position, name in enumerate(self.reported, len(plan.results)):
            body.append(f"*(i64 *)gf->result(call, {position}, I64, 0, NULL) = {scope.named_size(name)};")
        found = [f"i64 {variable} = 0;" for name, variable in scope.sizes.items() if name not in self.known]
        return [*head, *found, *["int bad = 0;"] * any("&bad" in line for line in body), *body]


def own_sizes_within(graph: Graph) -> set[str]:
    bodies = [node.params["body"] for node in graph.nodes if "body" in node.params]
    return set().union(*map(own_sizes, bodies), *map(own_sizes_within, bodies))


def given_sizes(step: Callback) -> list[str]:
    return sorted(size_names(step.graph).difference(step.found, own_sizes_within(step.graph)))


def described(step: Callback) -> list[str]:
    """The ops of a call to NumPy."""
    return [node.op.describe(**node.params) for node in step.graph.nodes if node.inputs and node.op.name != "part"]
