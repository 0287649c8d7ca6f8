"""Time by user line, from a copy of the generated functions that reads the clock wherever the user's line changes."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradfuse.compiler.backends import comments
from gradfuse.compiler.ir import FORWARD, Graph
from gradfuse.compiler.origin import NOWHERE, Origin
from gradfuse.runtime import tensors
from gradfuse.runtime.variant import C_FUNCTIONS, Variant

_TIMED = frozenset({"value", "value_and_grad", "forward", "backward"})
_CALIBRATIONS, _TICKS = 5, 200


class OutOfTimeError(Exception):
    """The timed copy has run past its deadline."""


class Place(NamedTuple):
    """A line of the user's, in one of the two passes."""

    origin: Origin
    backward: bool = False


def _places(source: str, user_lines: Iterable[Origin]) -> list[Place]:
    """By line number. Code under no heading belongs to the pass that the code before it does."""
    lines, places = source.split("\n"), [Place(NOWHERE)]
    for text, tags in zip(lines, comments.read(lines, user_lines, comments.PYTHON)):
        if text.startswith("def "):
            places.append(Place(NOWHERE, text.startswith(("def backward(", "def _numpy_backward("))))
        else:
            places.append(
                Place(tags[-1].origin, tags[-1].phase is not FORWARD) if tags else Place(NOWHERE, places[-1].backward)
            )
    return places


class TimedCopy:
    """A variant's NumPy functions, with a `_tick(slot)` after each run of statements from one place.

    No trace or profile hook is set, so a debugger or a coverage run goes on as before.
    """

    def __init__(self, variant: Variant) -> None:
        source = variant.text.source
        self._places = _places(source, variant.user_lines)
        self._slots: dict[Place, int] = {Place(NOWHERE): 0}
        functions = [
            node
            for node in ast.parse(source).body
            if isinstance(node, ast.FunctionDef) and node.name.removeprefix("_numpy_") in _TIMED
        ]
        for function in functions:
            function.body = self._with_ticks(function.body, function)
        self.functions = vars(variant.module) | dict.fromkeys(C_FUNCTIONS, lambda *args: None)
        exec(compile(ast.Module([*functions], []), variant.module.__file__ or "", "exec"), self.functions)

    def _tick_for(self, statement: ast.stmt) -> ast.stmt:
        slot = self._slots.setdefault(self._places[statement.lineno], len(self._slots))
        tick = ast.Expr(ast.Call(ast.Name("_tick", ast.Load()), [ast.Constant(slot)], []))
        return ast.fix_missing_locations(ast.copy_location(tick, statement))

    def _with_ticks(self, block: list[ast.stmt], head: ast.stmt) -> list[ast.stmt]:
        timed: list[ast.stmt] = []
        pending = head  # the last statement whose time has not been booked
        for statement in block:
            jumps = hasattr(statement, "body") or isinstance(statement, ast.Return)
            if jumps or self._places[statement.lineno] != self._places[pending.lineno]:
                timed.append(self._tick_for(pending))
            for part in "body", "orelse":
                if inner := getattr(statement, part, None):
                    setattr(statement, part, self._with_ticks(inner, statement))
            timed.append(statement)
            pending = statement
        return [*timed, self._tick_for(pending)]

    def seconds(self, call: Callable[[], object], deadline: float = math.inf) -> dict[Place, float]:
        """The time at each place during one `call` of `self.functions`, less that of reading the clock."""
        spare, clock = len(self._slots), tensors.clock(self.functions)
        spent, counts, last = [0.0] * (spare + 1), [0] * (spare + 1), 0.0

        def tick(slot: int) -> None:
            nonlocal last
            now = clock()
            spent[slot] += now - last
            counts[slot] += 1
            if now > deadline:
                raise OutOfTimeError
            last = clock()

        self.functions["_tick"], cost = tick, math.inf
        for _ in range(_CALIBRATIONS):
            spent[spare], last = 0.0, clock()
            for _ in range(_TICKS):
                tick(spare)
            cost = min(cost, spent[spare] / _TICKS)
        last = clock()
        result = call()
        tick(0)
        del result  # freeing it is no part of the call
        # A line that takes less time than the clock does is too quick to measure, and yet it did run.
        return {
            place: max(spent[slot] - cost * counts[slot], spent[slot] / 100)
            for place, slot in self._slots.items()
            if counts[slot]
        }


def estimated_seconds(graph: Graph) -> dict[Place, float]:
    """The time at each place by the compiler's cost model, which needs no run."""
    found: dict[Place, float] = defaultdict(float)
    for node in graph.nodes:
        inside = [item for body in node.bodies for item in estimated_seconds(body).items()]
        shares = inside or [(Place(node.origin, node.phase is not FORWARD), 1.0)]
        scale = node.op.cost(node) / (sum(share for _, share in shares) or 1)
        for place, share in shares if node.inputs else ():
            found[place] += share * scale
    return found
