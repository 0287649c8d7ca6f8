"""A tree of C as text. Nothing reads that text again but the C compiler, and people."""

from __future__ import annotations

from collections.abc import Iterable

from gradfuse.compiler.backends import comments, wrapping
from gradfuse.compiler.backends.text import filled, fits, indented
from gradfuse.compiler.ops import c_syntax as c

_CHOICE, _LOGIC, _BITS, _COMPARISON, _SUM, _PRODUCT, _UNARY, _ATOM = range(8)
_LEVELS = {
    **dict.fromkeys(("||", "&&"), _LOGIC),
    **dict.fromkeys("&|^", _BITS),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _COMPARISON),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}


def _listed(items: Iterable[c.Expr]) -> str:
    return ", ".join(map(expression, items))


def _with_level(tree: c.Expr) -> tuple[str, int]:
    match tree:
        case c.Variable(text, _) | c.Literal(text):
            return text, _ATOM
        case c.Binary(left, symbol, right):
            level = _LEVELS[symbol]
            chains = level >= _SUM or (isinstance(left, c.Binary) and left.symbol == symbol and level < _COMPARISON)
            tight = _PRODUCT if level == _BITS else level + 1  # compilers warn of comparisons and sums there
            return f"{expression(left, level if chains else tight)} {symbol} {expression(right, tight)}", level
        case c.Call(function, arguments, _):
            return f"{function}({_listed(arguments)})", _ATOM
        case c.Item(array, index):
            return f"{expression(array, _ATOM)}[{expression(index)}]", _ATOM
        case c.Unary(symbol, operand):
            return symbol + expression(operand, _ATOM), _UNARY
        case c.Choice(test, then, otherwise):
            return f"{expression(test, _LOGIC)} ? {expression(then, _LOGIC)} : {expression(otherwise)}", _CHOICE
        case c.Cast(type, operand):
            return f"({_declaration('', type).strip()}){expression(operand, _UNARY)}", _UNARY
        case c.Member(record, name):
            return f"{expression(record, _ATOM)}.{name}", _ATOM
        case c.Braces(items, name, member):
            return f"{f'({name})' * bool(name)}{{{f'.{member} = ' * bool(member)}{_listed(items)}}}", _ATOM
    raise AssertionError(f"{tree} is no C")


def expression(tree: c.Expr, least: int = _CHOICE) -> str:
    """In parentheses, unless it binds at least as tightly as `least`."""
    text, level = _with_level(tree)
    return text if level >= least else f"({text})"


def _declaration(name: str, type: c.CType) -> str:
    stars = "*" * type.pointer + "restrict " * type.restrict
    return f"{'const ' * type.const}{type.name} {stars}{name}{'' if type.length is None else f'[{type.length}]'}"


def _simple(tree: c.Statement) -> str:
    """A statement that holds no others, without its semicolon."""
    match tree:
        case c.Declare(c.Variable(name, type), value, _):
            return _declaration(name, type) + ("" if value is None else f" = {expression(value)}")
        case c.Assign(c.Variable(name, type), c.Literal("1"), "+" | "-" as symbol) if type == c.INDEX:
            return name + 2 * symbol
        case c.Assign(target, value, symbol):
            return f"{expression(target)} {symbol}= {expression(value)}"
        case c.Do(call):
            return expression(call)
        case c.Return(value):
            return f"return {expression(value)}"
    raise AssertionError(f"{tree} is no simple statement")


def _wrapped(line: str) -> list[str]:
    first, *rest = [line] if fits(line) else filled(line.split(", "))
    return [first, *indented(rest)]


def _braced(head: str, body: c.Block, end: str = "}") -> list[str]:
    return [f"{head} {{", *indented(block(body)), end]


def _lines(tree: c.Statement) -> list[str]:
    match tree:
        case c.Heading(tag):
            return [comments.C.comment(comments.heading(tag))]
        case c.Comment(text):
            return _wrapped(comments.C.comment(text))
        case c.Gap():
            return [""]
        case c.Declare(_, _, note):
            return [f"{_simple(tree)};{f' {comments.C.comment(note)}' * bool(note)}"]
        case c.If(test, (c.Do() | c.Return() as only,), ()):
            return _wrapped(f"if ({expression(test)}) {_simple(only)};")
        case c.If(test, then, otherwise):
            lines = _braced(f"if ({expression(test)})", then)
            return [*lines[:-1], *_braced("} else", otherwise)] if otherwise else lines
        case c.Switch(number, cases):
            lines = [line for i, case in enumerate(cases) for line in _braced(f"case {i}:", case, "} break;")]
            return [f"switch ({expression(number)}) {{", *lines, "}"]
        case c.While(test, body):
            return _braced(f"while ({expression(test)})", body)
        case c.For(start, test, advance, body, unrolled):
            head = f"for ({_simple(start)}; {expression(test)}; {_simple(advance)})"
            return ["UNROLLED"] * unrolled + _braced(head, body)
        case c.ForVectors(lanes, variable, start, stop, rest, body, unrolled):
            macro = "FOR_FEW_VECTORS" if unrolled else "FOR_VECTORS"
            return _braced(f"{macro}({lanes}, {_listed((variable, start, stop, rest))},", body, "})")
        case c.EachLane(lanes, statement):
            return [f"EACH_LANE({lanes}) {_simple(statement)};"]
    return _wrapped(f"{_simple(tree)};")


def block(statements: c.Block) -> list[str]:
    lines = [line for statement in statements for line in _lines(statement)]
    return lines[lines[:1] == [""] :]


def heading(tree: c.Function, linkage: str = "") -> str:
    """A function's type, name and parameters."""
    start = f"{linkage} {_declaration(tree.name, tree.result)}(".lstrip()
    first, *rest = [_declaration(x.name, x.type) for x in tree.parameters] or ["void"]
    return "\n    ".join(filled([start + first, *rest])) + ")"


def function(tree: c.Function, linkage: str = "static") -> str:
    return wrapping.c("\n".join(_braced(heading(tree, linkage), tree.body)))
