"""A function's schedule as boxes: from the IR on the NumPy back end, and from the loop nests on the native one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradfuse.compiler.backends.c import steps as native
from gradfuse.compiler.backends.c.places import Buffer
from gradfuse.compiler.backends.c.schedules import Schedule
from gradfuse.compiler.backends.numpy.expressions import Scope
from gradfuse.compiler.backends.numpy.statements import Body
from gradfuse.compiler.ir import Graph, Node, Tag
from gradfuse.compiler.ops import syntax
from gradfuse.compiler.ops.basic import PART
from gradfuse.compiler.ops.control.cond import COND
from gradfuse.compiler.origin import Origin
from gradfuse.compiler.passes.memory.storage import Storage
from gradfuse.runtime.display.text import counted


@dataclass(eq=False)
class Box:
    """An operation; or, with `children`, a group whose `role` is "fused", "loop" or "branch"."""

    title: str
    detail: str
    role: str
    tags: list[Tag] = field(default_factory=list)
    inputs: list[Box] = field(default_factory=list)
    children: list[Box] = field(default_factory=list)
    kept: bool = False  # it belongs to the forward pass, and the backward pass reads its memory
    held: int | None = None  # the most bytes alive while it runs, for a step of the function itself

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(tag.origin for tag in self.tags))

    @property
    def label(self) -> list[str]:
        places = [tag.label for tag in self.tags[:1] if tag.origin.file]
        return [f"{self.title} {self.detail}".strip(), *places, *["kept for the backward pass"] * self.kept]

    @property
    def hint(self) -> str:
        return syntax.printable(", ".join(self.label))


def leaves(boxes: Sequence[Box]) -> Iterator[Box]:
    for box in boxes:
        yield from leaves(box.children) if box.children else [box]


def _arms(node: Node, group: Box, given: list[Box | None]) -> list[Box | None]:
    """A box for the test, a group for each arm that does something, and a box where they meet."""
    test = Box("test", "", node.phase.value, [node], list(filter(None, given[:1])))
    ends: list[Box | None] = [test]
    group.children.append(test)
    for title, arm in zip(("if true", "else"), node.bodies):
        children, made = _from_nodes(arm, dict(zip(arm.inputs, given[1:])))
        group.children += [Box(title, "", "branch", [node], children=children)] if children else []
        ends += [made[output] for output in arm.outputs]
    group.children.append(Box("merge", "", node.phase.value, [node], list(dict.fromkeys(filter(None, ends)))))
    return [group.children[-1]] * len(node.type.parts)


def _inside(node: Node, group: Box, given: list[Box | None]) -> list[Box | None]:
    """Fill a group from a node's bodies, and return the boxes of its results."""
    results: list[Box | None] = []
    if node.op is COND:
        return _arms(node, group, given)
    lined_up = len(node.bodies) == 1  # then the body's last inputs are the node's
    for body in node.bodies:
        fed = dict(zip(body.inputs[::-1], given[::-1])) if lined_up else {}
        children, made = _from_nodes(body, dict.fromkeys(body.inputs) | fed)
        group.children += children
        results = [made[output] for output in body.outputs]
    group.children = group.children or [Box("copy", "", node.phase.value, [node])]
    first = next(leaves([group]))
    if not lined_up or group.role == "branch":
        first.inputs += [box for box in given if box and box not in first.inputs]
    return results + [[*leaves([group])][-1]] * (len(node.type.parts) - len(results))


def _from_nodes(graph: Graph, made: dict[Node, Box | None]) -> tuple[list[Box], dict[Node, Box | None]]:
    boxes: list[Box] = []
    results: dict[Node, list[Box | None]] = {}
    for node in graph.nodes:
        if node in made:
            continue
        given = [made[source] for source in node.inputs]
        if node.op is PART:
            made[node] = results[node.inputs[0]][node.params["index"]] if node.inputs[0] in results else given[0]
        elif node.op.bodies:
            boxes.append(group := Box(node.op.title(node), "", node.op.structure, [node]))
            made[node], results[node] = group, _inside(node, group, given)
        elif not node.inputs and not node.ndim:  # plain numbers would only crowd the drawing
            made[node] = None
        else:
            title = f"{node.name} = " * bool(node.name) + node.op.name
            inputs = list(dict.fromkeys(filter(None, given)))
            made[node] = step = Box(title, str(node.type), node.phase.value, [node], inputs)
            boxes.append(step)
    storage = Storage(graph)
    for source in (x for node in graph.nodes if node.phase.value != "forward" for x in node.inputs):
        buffer = storage.buffer(source)
        if buffer is not None and buffer.phase.value == "forward" and (box := made[buffer]):
            box.kept = box.role == "forward"
    return boxes, made


def from_graph(graph: Graph, scope: Scope, saved: Sequence[int]) -> list[Box]:
    """`saved` are the positions of the outputs that another function, `backward`, reads."""
    given = {node: Box(node.name or "input", str(node.type), "input") for node in graph.inputs}
    boxes, made = _from_nodes(graph, dict(given))
    storage = Storage(graph)
    for position in saved:
        if (buffer := storage.buffer(graph.outputs[position])) and (box := made[buffer]):
            box.kept = box.role == "forward"
    for node, held in Body(scope, graph, [scope.names.take("x") for _ in graph.inputs]).write().held.items():
        if box := made[node]:
            box.held = held
    return [*given.values(), *boxes]


def _nest_box(nest: native.Nest) -> Box:
    applied = [x for s in nest.statements for x in native.parts(s.value) if isinstance(x, native.Apply)]
    tags = [x.tag for x in applied] + [statement.tag for statement in nest.statements]
    names = ", ".join(dict.fromkeys(s.target.buffer.name for s in nest.statements if s.target.buffer.name))
    count = len(set(applied)) + sum(bool(statement.combine) for statement in nest.statements)
    work = "product" if nest.is_product else "copy" if not count else "1 op" if count == 1 else f"{count} fused ops"
    work = "routine" if isinstance(nest, native.Mapped) else work
    space = f"over {'×'.join(map(str, nest.space))}" if nest.space else "scalar"
    return Box(f"{names} = " * bool(names) + work, space, tags[-1].phase.value, tags[::-1])


def _from_steps(steps: Sequence[native.Step], writers: dict[Buffer, Box]) -> list[Box]:
    boxes = []
    for step in steps:
        if isinstance(step, native.Region):
            box = Box(f"fused: {step.step} of {step.size} at a time", "", "fused")
            box.children = _from_steps(list(step.members), writers)
        elif isinstance(step, native.Control):
            kind = "branch" if isinstance(step, native.Branch) else "loop"
            box = Box(kind, "", kind, [step.head.tag])
            box.children = [child for body in step.bodies for child in _from_steps(body, writers)]
        else:
            if isinstance(step, native.Nest):
                box = _nest_box(step)
            elif isinstance(step, native.Callback):
                last = step.graph.nodes[-1]
                box = Box(", ".join(step.ops) or "call", "in NumPy", last.phase.value, [last])
            else:
                assert isinstance(step, native.Code)
                box = Box(step.title or "statement", "in C", step.tag.phase.value, [step.tag])
            read = [buffer for buffer in sorted(step.buffers, key=lambda x: x.serial) if buffer in writers]
            box.inputs = list(dict.fromkeys(writers[buffer] for buffer in read))
            for buffer in read:
                late = box.role != "forward" and writers[buffer].role == "forward"
                writers[buffer].kept |= late and bool(buffer.shape) and buffer.window is None
            writers |= dict.fromkeys(step.writes, box)
        boxes.append(box)
    return boxes


def _most_inside(schedule: Schedule, step: native.Step) -> int:
    """The bytes that a step holds beyond the buffers that were there before it, or that it leaves behind."""
    if isinstance(step, native.Region):
        return schedule.memory.scratch[step].bytes
    if isinstance(step, native.Control):
        return max((level for body in step.bodies for level in _levels(schedule, body)), default=0)
    return step.scratch if isinstance(step, native.Code) else 0


def _levels(schedule: Schedule, steps: Sequence[native.Step]) -> Iterator[int]:
    live = 0
    for step in steps:
        live += sum(buffer.held.nbytes + buffer.owns for buffer in schedule.memory.born[step])
        yield live + _most_inside(schedule, step)
        live -= sum(buffer.held.nbytes + buffer.owns for buffer in schedule.memory.dying[step])


def from_schedule(schedule: Schedule, saved: Sequence[int]) -> list[Box]:
    given = {buffer: Box(buffer.name or "input", str(buffer.type), "input") for buffer in schedule.arguments}
    writers = dict(given)
    boxes = _from_steps(schedule.steps, writers)
    for buffer in writers.keys() & {schedule.results[position] for position in saved}:
        writers[buffer].kept |= bool(buffer.shape)
    results = sum(buffer.type.nbytes for buffer in schedule.results)  # a C function allocates them first
    for box, level in zip(boxes, _levels(schedule, schedule.steps)):
        box.held = results + level
    return [*given.values(), *boxes]


def summarised(boxes: Sequence[Box], most: int) -> list[Box]:
    """One box for each source line and role; or for several of them, if that still gives more than `most`."""
    members: dict[object, list[Box]] = {}
    for box in leaves(boxes):
        members.setdefault((box.role, *(origin[:2] for origin in box.origins[:1])), []).append(box)
    groups, merged = list(members.values()), dict[Box, Box]()
    stride = math.ceil(len(groups) / most)
    for start in range(0, len(groups), stride):
        group = [box for part in groups[start : start + stride] for box in part]
        tags = [tag for box in group for tag in box.tags]
        whole = Box(tags[0].origin.label if tags else "inputs", counted(len(group), "node"), group[0].role, tags)
        whole.kept = any(box.kept for box in group)
        merged |= dict.fromkeys(group, whole)
    sources: dict[Box, dict[Box, None]] = {whole: {} for whole in merged.values()}
    for box, whole in merged.items():
        sources[whole] |= dict.fromkeys(merged[source] for source in box.inputs if source in merged)
    for whole, inputs in sources.items():
        whole.inputs = [source for source in inputs if source is not whole]
    return list(sources)
