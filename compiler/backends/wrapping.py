"""Breaking the generated lines that are too long."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator

from gradfuse.compiler.ops import syntax

LONGEST_LINE = 120
_TOKEN = re.compile(r"""[bfr]?"(?:[^"\\]|\\.)*"|[bfr]?'(?:[^'\\]|\\.)*'|#.*|[\w.]+|\*\*|//|[-+*/<>=!]=|\s+|.""")
_KEYWORDS = "return ", "raise ", "if ", "while ", "for ", "def ", "with "
_SIDES = "=", "+=", "-=", "*=", "/=", "in", "from"  # what stands between the expressions of a statement
_OPERATORS = (
    ("if", "else"),
    ("or",),
    ("and",),
    ("==", "!=", "<", "<=", ">", ">="),
    "|",
    "&",
    "+-",
    ("*", "/", "//", "@"),
)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


def _outermost(tokens: list[str]) -> Iterator[int]:
    """The positions of the tokens that no brackets are round."""
    depth = 0
    for i, token in enumerate(tokens):
        depth -= token in _CLOSING
        if not depth:
            yield i
        depth += token in _OPENING


def _spaces(tokens: list[str]) -> list[int]:
    return [i for i in _outermost(tokens) if tokens[i].isspace() and 0 < i < len(tokens) - 1]


def _pieces(tokens: list[str]) -> list[list[str]]:
    """What is in brackets, cut after its commas, or else before its loosest operators or between its strings."""
    spaces = _spaces(tokens)
    choices = [[i for i in spaces if tokens[i - 1] == ","]]
    choices += [[i for i in spaces if tokens[i + 1] in tuple(symbols)] for symbols in _OPERATORS]
    choices += [[i for i in spaces if tokens[i - 1][-1] in "\"'"]]
    places = next(filter(None, choices), [])
    return [tokens[start + 1 : stop] for start, stop in zip([-1, *places], [*places, len(tokens)])]


def _filled(tokens: list[str], indent: str) -> list[str]:
    """As many pieces on each line as fit."""
    pieces, lines, has_room = _pieces(tokens), list[str](), False
    if len(pieces) == 1:
        return _opened(indent, tokens, "", indent)
    for piece in pieces:
        text = "".join(piece)
        if has_room and len(f"{lines[-1]} {text}") <= LONGEST_LINE:
            lines[-1] += f" {text}"
        else:
            has_room = len(indent + text) <= LONGEST_LINE
            lines += [indent + text] if has_room else _filled(piece, indent)
    return lines


def _opened(before: str, tokens: list[str], after: str, indent: str) -> list[str]:
    """With the longest thing in brackets on lines of its own, and so on until all fits."""
    line = before + "".join(tokens) + after
    marks = [i for i in _outermost(tokens) if tokens[i] in _OPENING + _CLOSING]
    spans = [(start, stop) for start, stop in zip(marks[::2], marks[1::2]) if stop > start + 1]
    if len(line) <= LONGEST_LINE or not spans:
        return [line]
    start, stop = max(spans, key=lambda span: sum(map(len, tokens[span[0] : span[1]])))
    return [
        *_opened(before, tokens[:start], tokens[start], indent),
        *_filled(tokens[start + 1 : stop], indent + "    "),
        *_opened(indent + tokens[stop], tokens[stop + 1 :], after, indent),
    ]


def _short(token: str, width: int) -> list[str]:
    """A long string as several, side by side."""
    if token[0] not in "\"'" or len(token) <= width:
        return [token]
    pieces = [""]
    for word in re.findall(r"[!-~]{1,24}\s?|.", ast.literal_eval(token), re.DOTALL):
        if len(syntax.string(pieces[-1] + word)) > width or pieces[-1].endswith("\n"):
            pieces.append("")
        pieces[-1] += word
    return ["(", *[token for piece in pieces for token in (" ", syntax.string(piece))][1:], ")"]


def python(line: str) -> list[str]:
    """One whole statement, or a comment."""
    if len(line) <= LONGEST_LINE:
        return [line]
    text = line.lstrip()
    indent = line[: -len(text)]
    if text.startswith("#"):
        return words(line, "#     ")
    if text.startswith('"""'):
        return words(line, "")
    if text.startswith("del "):
        return [f"{indent}del {names.strip(', ')}" for names in words(text[4:], " ", LONGEST_LINE - len(indent) - 4)]
    keyword = next((word for word in _KEYWORDS if text.startswith(word)), "")
    tokens = _TOKEN.findall(text[len(keyword) :])
    if tokens[-1].startswith("#"):  # a shape, which can go
        return python(line[: -len(tokens[-1])].rstrip())
    width = max(LONGEST_LINE - len(indent) - 16, 40)
    tokens = [piece for token in tokens for piece in _short(token, width)]
    end = tokens.pop() if tokens[-1] == ":" else ""
    places = [i for i in _spaces(tokens) if tokens[i + 1] in _SIDES]
    laid: list[str] = []
    for start, stop in zip([-3, *places], [*places, len(tokens)]):
        side = tokens[start + 3 : stop]
        is_loose = _spaces(side) and sum(map(len, side)) > width // 2
        laid += [*(["(", *side, ")"] if is_loose else side), *tokens[stop : stop + 3]]
    return _opened(indent + keyword, laid, end, indent)


def words(line: str, deeper: str = "    ", width: int = LONGEST_LINE) -> list[str]:
    """Text in which any space can be the end of a line."""
    if len(line) <= width:
        return [line]
    indent = line[: -len(line.lstrip())][: width // 2] + deeper
    is_text = deeper.startswith(("#", "*"))  # each line then has its own mark, so no cut can end the comment
    return textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=is_text, break_on_hyphens=False)


def _c_line(line: str, in_macro: bool) -> str:
    if len(line) <= LONGEST_LINE:
        return line
    code, continues = line.removesuffix("\\").rstrip(), line.endswith("\\")
    is_comment = code.lstrip().startswith(("/*", "* "))
    if not is_comment:
        code = re.sub(r'"[^"]*"', lambda string: string[0].replace(" ", "\0"), code)
    end = " \\" * (in_macro or continues or code.startswith("#"))
    lines = words(code, "*   " if is_comment and not code.endswith("*/") else "    ", LONGEST_LINE - len(end))
    return f"{end}\n".join(lines).replace("\0", " ") + end * continues


def c(text: str) -> str:
    lines = text.split("\n")
    return "\n".join(_c_line(line, before.endswith("\\")) for before, line in zip(["", *lines], lines))
