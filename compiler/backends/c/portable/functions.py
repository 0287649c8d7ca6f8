"""An exported function: its body, the public function round it, and the workspace that it needs."""

from __future__ import annotations

import functools
from collections import Counter

from gradfuse.compiler.backends.c.lowering import inlining
from gradfuse.compiler.backends.c.memory import is_variable
from gradfuse.compiler.backends.c.places import Buffer, Role
from gradfuse.compiler.backends.c.portable.standard import status
from gradfuse.compiler.backends.c.runtime import CALL, ask, give_up_if
from gradfuse.compiler.backends.c.schedules import Schedule
from gradfuse.compiler.backends.c.steps import Callback, Control, Region, Step
from gradfuse.compiler.backends.c.writing.functions import ARENA, FunctionBody, blocks_of
from gradfuse.compiler.backends.c.writing.units import Units
from gradfuse.compiler.backends.c.writing.variables import BAD, Variables
from gradfuse.compiler.errors import GradfuseError
from gradfuse.compiler.ir import Node, sizes
from gradfuse.compiler.ops import c_syntax as c
from gradfuse.compiler.ops.basic import GUARD, PART
from gradfuse.compiler.ops.control.raising import RAISE

_INT = c.CType("int")
_ALLOWANCE = 2  # times what is typical, for memory whose size depends on values
WORKSPACE = c.Variable("workspace", c.CType("void", pointer=True)), c.Variable("workspace_bytes", c.CType("size_t"))
_IN_HEADERS = {"f64": "double", "f32": "float", "b8": "uint8_t"}


def public_type(name: str) -> str:
    return _IN_HEADERS.get(name) or f"{'u' * (name[0] == 'u')}int{name[1:]}_t"


def _refusal(node: Node) -> GradfuseError:
    inner = (x for body in node.bodies for x in body.walk() if not inlining.is_native(x) and x.op is not RAISE)
    node = next((x for x in inner if not x.bodies), node) if node.op.structure in ("loop", "branch") else node
    if node.op is GUARD:
        cause, remedy = "Python decides here on a whole array, which C cannot check", "Use np.where in its place."
    else:
        kinds = " on complex numbers" * any(x.dtype.kind == "c" for x in node.inputs)
        empty = " on an empty array" * any(0 in x.shape for x in (node, *node.inputs))
        what = "the gradient of this line needs" if node.prefix else "this line needs"
        cause = f"{what} {node.op.describe(**node.params)}{kinds or empty}, which has no form in exported C"
        remedy = "Write the line in other terms, or use export_wheel, which can call NumPy."
    return GradfuseError(cause, remedy, node.origin)


class Exported(FunctionBody):
    """`named` are the sizes that the caller gives."""

    def __init__(self, name: str, schedule: Schedule, units: Units, named: list[str], bounds: dict[str, int]) -> None:
        super().__init__(schedule, units, dict.fromkeys(named, (0, 0)), bounds, [])
        self.name, self.passed = name, [*schedule.arguments, *schedule.results]
        self.parameters = [*map(self.variables.named_size, named), *map(self.variables.of, self.passed)]

    def _callback(self, step: Callback) -> list[c.Statement]:
        """What would raise in Python ends the call. Warnings are left out."""
        reasons = []
        for node in (node for node in step.graph.nodes if node.inputs and node.op is not PART or node.op is RAISE):
            if node.op is RAISE:
                reasons += ["RAISED"] * (node.params["warns"] is None)
            elif node.op is GUARD and not node.inputs[0].ndim:
                reasons.append("OTHER_PATH")
            elif node.op.rare or node.params.get("rare"):
                reasons.append("NEEDS_PYTHON")
            else:
                raise _refusal(node)
        ends = [c.Return(status(reason)) for reason in reasons[:1]]
        return [*self._announced(step.graph.nodes[-1]), *self._births(step), *ends]

    def _blocks_call(self, call: c.Call) -> c.Statement:
        return c.If(call, (c.Return(c.Choice(c.Literal("call->is_full"), status("NO_ROOM"), status("BAD_INDEX"))),))

    def inner(self, tables: dict[Buffer, str]) -> c.Function:
        variables, head = self.variables, list[c.Statement]()
        for buffer in self.schedule.shared.constants.values():
            buffer.name = buffer.name or "constant"
            head.append(self._declared(buffer, c.Literal(tables[buffer])))
        head += self._conditions()
        if self.memory.arena.offsets:
            head.append(c.Declare(ARENA, ask("allocate", self.memory.arena.size)))
        body = self._steps(self.schedule.steps)
        found = [variable for name, variable in variables.sizes.items() if name not in self.known]
        head += [c.Declare(variable, c.ZERO) for variable in [*found, *[BAD] * self._checks]]
        return c.Function(_INT, self.name, (CALL, *self.parameters), (*head, *body, c.Return(status("OK"))))

    def public(self, prefix: str) -> c.Function:
        """It takes a scalar argument by value, and has the types of <stdint.h>."""
        parameters, given, checks = list[c.Variable](), list[c.Expr](), list[c.Expr]()
        for size, variable in zip(self.known, self.parameters):
            parameters.append(variable := c.Variable(variable.name, c.CType("int64_t")))
            given.append(variable)
            checks.append(c.Binary(variable, "<", c.ZERO))
            checks += [c.Binary(variable, ">", c.integer(self.bounds[size]))] if size in self.bounds else []
        for buffer, variable in zip(self.passed, self.parameters[len(self.known) :]):
            by_value = buffer.role is Role.GIVEN and not buffer.shape and not buffer.is_complex
            type = c.CType(public_type(variable.type.name), variable.type.const and not by_value, not by_value)
            parameters.append(variable := c.Variable(variable.name, type))
            given.append(c.Unary("&", variable) if by_value else variable)
            missing: c.Expr = c.Unary("!", variable)
            for size in sorted(sizes.names_in(buffer.shape)):  # an empty array needs no memory
                missing = c.Binary(missing, "&&", c.Binary(parameters[list(self.known).index(size)], ">", c.ZERO))
            checks += [missing] * (not by_value and 0 not in buffer.shape)
        call = c.Variable("call", c.CType("Call"))
        body: list[c.Statement] = [give_up_if(_any(checks), "BAD_ARGUMENT")] if checks else []
        body += [
            c.Declare(call, c.call("begin_call", *WORKSPACE)),
            c.Return(c.call("end_call", c.Unary("&", call), c.call(self.name, c.Unary("&", call), *given))),
        ]
        return c.Function(_INT, f"{prefix}_{self.name}", (*parameters, *WORKSPACE), tuple(body))

    def is_open(self) -> bool:
        """Whether the memory that it needs depends on the values of its arguments."""
        buffers = [x for born in self.memory.born.values() for x in born]
        found = sizes.names_in((*(x.shape for x in buffers), *(region.size for region in self.memory.scratch)))
        return bool(found - self.known.keys()) or any(x.type.dtype.kind == "O" for x in buffers)

    def workspace(self) -> c.Function:
        """A freed block serves only for another of its size, so it needs the most that are alive at once of each."""
        variables = Variables(lambda _: _INT)
        parameters, total = tuple(map(variables.named_size, self.known)), variables.new("bytes", c.CType("f64"))
        alive, most = Counter[c.Expr](), Counter[c.Expr]()

        def size(buffer: Buffer) -> c.Expr:
            if is_variable(buffer):
                return c.integer(2 * buffer.owns)  # a stack of checkpoints
            if sizes.names_in(buffer.shape) <= self.known.keys():
                return variables.byte_count(buffer)
            return c.integer(_ALLOWANCE * buffer.type.nbytes)

        def follow(steps: list[Step]) -> None:
            nonlocal most
            for step in steps:
                born, dying = (
                    [x for x in side[step] if x.owns or not sizes.is_static(x.shape)]
                    for side in (self.memory.born, self.memory.dying)
                )
                alive.update(map(size, born))
                most |= alive
                for body in step.bodies if isinstance(step, Control) else ():
                    follow(body)
                alive.subtract(map(size, dying))

        follow(self.schedule.steps)
        most.update([c.integer(self.memory.arena.size)] if self.memory.arena.offsets else [])
        regions = dict.fromkeys(self._region_bytes(variables, region) for region in self.memory.scratch)
        body: list[c.Statement] = [c.Declare(total, c.ZERO)]
        body += [c.Assign(total, c.call("fmax", total, c.call("block_bytes", x))) for x in regions]
        body += [c.Assign(total, c.times(c.integer(k), c.call("block_bytes", x)), "+") for x, k in most.items()]
        return c.Function(total.type, f"{self.name}_bytes", parameters, (*body, c.Return(total)))

    def _region_bytes(self, variables: Variables, region: Region) -> c.Expr:
        scratch = self.memory.scratch[region]
        if sizes.names_in((region.size, *(x.shape for x in scratch.varying))) <= self.known.keys():
            return c.call("region_bytes", blocks_of(variables, region, scratch))
        return c.times(c.Literal("THREADS"), c.integer(_ALLOWANCE * scratch.bytes))


def _any(tests: list[c.Expr]) -> c.Expr:
    return functools.reduce(lambda found, test: c.Binary(found, "||", test), tests)
