"""Traced values in strings. Text that is only shown needs no value; text that the program goes on to use does."""

from __future__ import annotations

import ast
import enum
import functools
import itertools
import linecache
import re
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from gradfuse.compiler import origin
from gradfuse.compiler.errors import EscapeError
from gradfuse.compiler.ir import Array, Node, context
from gradfuse.compiler.ir.sizes import Size
from gradfuse.compiler.ops.control.raising import decoded
from gradfuse.compiler.tracing.ledger import Ledger

_SHOWING = frozenset(
    "print pprint debug info warning warn error exception critical log write echo set_description set_postfix".split()
)
_BUILDING = frozenset("str repr format join ljust rjust center strip upper lower".split())
_LOOKING_UP = frozenset("get pop setdefault index count getattr hasattr hash startswith endswith".split())
LABEL = re.compile(r"(<traced value #\d+>)")
_FIELD = re.compile(r"%(?:\(([^)]*)\))?([-#0 +*.\d]*[a-zA-Z%])")
_PARTS = (
    ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.Tuple, ast.List, ast.Starred, ast.keyword, ast.GeneratorExp,
    ast.ListComp, ast.Attribute,
)  # fmt: skip


AS_TEXT = "text"  # the form of a field that holds bytes


class Message(str):
    """Text that only a call knows. It passes for a label, which a `raise` fills in; to look into it takes a guard."""

    _node: Node

    @staticmethod
    def of(trace: Ledger, node: Node) -> str:
        if trace.eager:
            return decoded(trace.values[node])
        message = Message(f"<traced value #{len(trace.fields)}>")
        message._node, trace.fields[str.__str__(message)] = node, (node, False, AS_TEXT)
        return message

    def decided(self) -> str:
        trace = context.ACTIVE.get()
        return decoded(trace.decide(self._node)) if isinstance(trace, Ledger) else str.__str__(self)

    def _looking(name: str) -> Callable[..., Any]:  # type: ignore[misc]  # noqa: N805
        return lambda self, *args: getattr(self.decided(), name)(*args)

    __hash__ = str.__hash__
    __eq__, __ne__, __contains__, __getitem__ = map(_looking, ("__eq__", "__ne__", "__contains__", "__getitem__"))
    startswith, endswith, find, lower, upper, split = map(
        _looking, "startswith endswith find lower upper split".split()
    )


class Fate(enum.IntEnum):
    """What becomes of a string."""

    SHOWN = 0
    UNKNOWN = 1
    DECIDES = 2


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "id", None) or getattr(call.func, "attr", ""))


class _Source:
    """A file's syntax tree, in which a string is followed from where it is made."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}

    def fate_at(self, start: tuple[int, int], end: tuple[int, int]) -> Fate:
        around = [
            node
            for node in self._parents
            if isinstance(node, ast.expr | ast.AugAssign)
            and (node.lineno, node.col_offset) <= start
            and end <= (node.end_lineno or 0, node.end_col_offset or 0)
        ]
        if not around:
            return Fate.UNKNOWN
        node = around[-1]  # the innermost
        fate = Fate.SHOWN if isinstance(node, ast.Call) and _called(node) in _SHOWING else self._fate(node, set())
        return Fate.SHOWN if fate is Fate.UNKNOWN and self._is_in_exception(node) else fate

    def _is_in_exception(self, node: ast.AST) -> bool:
        while node is not self._tree and not isinstance(node, ast.ClassDef):
            node = self._parents[node]
        return any(ast.unparse(base).endswith(("Error", "Exception", "Warning")) for base in getattr(node, "bases", ()))

    def _fate(self, node: ast.AST, seen: set[ast.AST]) -> Fate:
        if node in seen:
            return Fate.SHOWN
        seen.add(node)
        match parent := self._parents[node]:
            case ast.Raise() | ast.Expr():
                return Fate.SHOWN
            case ast.Assert() if node is parent.msg:
                return Fate.SHOWN
            case ast.Compare() | ast.Subscript() | ast.Set() | ast.SetComp() | ast.Match():
                return Fate.DECIDES
            case ast.Dict() if node in parent.keys:
                return Fate.DECIDES
            case ast.Assign(targets=[ast.Name(name)]) | ast.AugAssign(target=ast.Name(name)):
                return self._fate_of_name(self._scope(parent), name, seen)
            case ast.Call():
                return self._fate_in_call(parent, node, seen)
            case ast.IfExp() if node is not parent.test:
                return self._fate(parent, seen)
        return self._fate(parent, seen) if isinstance(parent, _PARTS) else Fate.UNKNOWN

    def _fate_in_call(self, call: ast.Call, node: ast.AST, seen: set[ast.AST]) -> Fate:
        name = _called(call)
        if name in _LOOKING_UP:
            return Fate.DECIDES
        if name in _BUILDING or isinstance(self._parents[call], ast.Raise):
            return self._fate(call, seen)
        own = [part for part in self._parents if isinstance(part, ast.FunctionDef) and part.name == name]
        if len(own) == 1 and node in call.args:
            names = [arg.arg for arg in own[0].args.args if arg.arg not in ("self", "cls")]
            if (position := [*call.args].index(node)) < len(names):  # type: ignore[arg-type]
                return self._fate_of_name(own[0], names[position], seen)
        return Fate.SHOWN if name in _SHOWING else Fate.UNKNOWN

    def _scope(self, node: ast.AST) -> ast.AST:
        while node is not self._tree and not isinstance(node, ast.FunctionDef):
            node = self._parents[node]
        return node

    def _fate_of_name(self, scope: ast.AST, name: str, seen: set[ast.AST]) -> Fate:
        def fates() -> Iterator[Fate]:
            for node in ast.walk(scope):
                if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
                    yield Fate.UNKNOWN
                elif isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                    yield self._fate(node, seen)

        return max(fates(), default=Fate.SHOWN)


_source = functools.lru_cache(maxsize=8)(_Source)


@functools.lru_cache(maxsize=1024)
def _fate(code: CodeType, file: str, offset: int) -> Fate:
    line, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    try:
        return _source("".join(linecache.getlines(file))).fate_at((line or 0, column or 0), (last or 0, end or 0))
    except SyntaxError:  # the file has changed
        return Fate.UNKNOWN


def interpolated(template: str, values: Array, caller: FrameType) -> str:
    """`template % values`, field by field, as `%d` and `%f` would ask a traced value for its number."""
    rest = iter(values if isinstance(values, tuple) else (values,))

    def field(match: re.Match[str]) -> str:
        key, spec = match[1], "%" + match[2]
        if spec == "%%":
            return "%"
        given = [next(rest) for _ in range(spec.count("*"))]
        value = next(rest) if key is None else values[key]
        spec = spec.replace("*", "{}").format(*given)
        if isinstance(value, Size):
            return str(value.traced().text(spec, caller, repr(value)))
        if hasattr(type(value), "text") and isinstance(value, context.Symbolic):
            return str(value.text(spec, caller))  # type: ignore[attr-defined]
        return spec % (value,)

    return _FIELD.sub(field, template)


def written(read: Callable[[], Node], label: str, form: str, python: bool, caller: FrameType) -> str:
    """The text for a traced value: `label` in a message, and else an integer's value, behind a guard.

    `form` is a field for `%` or for `str.format`, and `python` says that the value is a Python number.
    """
    trace, frame = context.ACTIVE.get(), origin.asking(caller)
    if frame is None or not isinstance(trace, Ledger):
        return label
    fate = _fate(frame.f_code, frame.f_code.co_filename, frame.f_lasti)
    if trace.journal is not None and (fate is Fate.SHOWN or (fate is Fate.UNKNOWN and read().type.inexact)):
        label = f"<traced value #{len(trace.fields)}>"  # a `raise` puts the call's value in its place
        trace.fields[label] = read(), python, form
        return label
    if fate is Fate.SHOWN:
        return label
    node = read()
    if not node.type.inexact or trace.is_constant(node):
        value = trace.decide(node).item() if python else trace.decide(node)
        return form % (value,) if form[0] == "%" else form.format(value)
    if fate is Fate.DECIDES:
        raise EscapeError(
            "the text of a traced float is compared or used as a key, but it changes from call to call",
            "Compare the number itself, or do this outside the function.",
        )
    return f"{label[:-1]} #{node.serial}>"  # so that no cache takes two values for one
