"""The support code in templates/c: whole files for the native back end, and single definitions for exported C."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from gradfuse.compiler.backends import wrapping
from gradfuse.compiler.backends.text import templates

PORTABLE = ContextVar("gradfuse_portable", default=False)  # whether the C that is being written is for export

_FLOATS = "f64", "f32"
# The files that exported C draws on, with the types that each is written for. The first definition of a name counts.
_FILES = {
    "portable/basics": ("",),
    "portable/calls": ("",),
    "portable/special": ("",),
    "portable/numbers": _FLOATS,
    "portable/matrices": _FLOATS,
    "portable/sorting": (*_FLOATS, "i64", "i32"),
    "lines": _FLOATS,
    "exponential": ("f64",),
    **dict.fromkeys(("special", "elementwise", "memory", "loops", "sorting", "runtime"), ("",)),
}
_IN_LIBM = {"abs": "fabs"} | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2")}
_IN_LIBM |= {x: x for x in "copysign cos cosh erf erfc exp expm1 fma fmod hypot log log10 log1p log2 pow".split()}
_IN_LIBM |= {x: x for x in "rint sin sinh sqrt tan tanh".split()}
_AS_ISO_C = {  # in order. A vector becomes its one lane, and advice to the compiler goes.
    r"ROUTINE\((\w+), ": r"static int \1(i64 count, i64 n, i64 columns, ",
    r"\bINLINE ": "static inline ",
    r"\b(MATH|COLD) ": "static ",
    r"__attribute__\(\(\w+\)\) |UNROLLED |\[l\]": "",
    r"\b(RARELY|USUALLY|any_v?f\d\d)\(": "(",
    r"\bsplat_f64\(": "(f64)(",
    r"(?<![^\W_])vf64": "f64",
    r"~\(": "!(",
    r"\bRATIO\((\w+), (\w+)\)": r"(POLYNOMIAL(f64, \1_ABOVE_f64, \2) / POLYNOMIAL(f64, \1_BELOW_f64, \2))",
    r"\bgemm_f64\b": "dgemm_",
    r"\bgemm_f32\b": "sgemm_",
}
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


@functools.cache
def _text(name: str, type: str = "") -> str:
    """With `type`, a file is written once for several types, and has T for that."""
    environment = templates()
    assert environment.loader is not None
    text = environment.loader.get_source(environment, f"c/{name}.h")[0]
    return re.sub(r'(?<!")(\b|(?<=_)|(?<=\b[vm])|(?<=_v))T\b', type, text) if type else text


@functools.cache
def header(name: str, type: str = "") -> str:
    return wrapping.c(_text(name, type))


def in_libm(name: str) -> str:
    """What the C library calls a function of the support code, if it has it. Else the same name."""
    stem, _, type = name.rpartition("_")
    return _IN_LIBM[stem] + "f" * (type == "f32") if stem in _IN_LIBM and type in _FLOATS else name


def _pieces(text: str) -> Iterator[str]:
    """The top-level definitions, each with the comment that is right above it."""
    piece, conditions = "", 0
    for line in text.splitlines(keepends=True):
        piece += line
        conditions += line.startswith("#if") - line.startswith("#endif")
        code = _COMMENT.sub("", piece).strip()
        is_closed = "/*" not in code and code.count("{") == code.count("}") and code.count("(") == code.count(")")
        if not code and not line.strip():
            piece = ""
        elif (
            code and is_closed and not conditions and not code.endswith("\\") and (code[-1] in ";})" or code[0] == "#")
        ):
            yield piece.strip("\n")
            piece = ""


def _defined(piece: str) -> list[str]:
    code = _COMMENT.sub("", piece).strip()
    if code.startswith("#"):
        return re.findall(r"^(?:#define|static int) (\w+)", code, re.MULTILINE)
    if code.startswith("enum"):
        return re.findall(r"(\w+)(?: = [^,]+)?(?:,| \})", code)
    if code.startswith("typedef"):
        return re.findall(r"^typedef \w+ (\w+)\(", code) or re.findall(r"(\w+);$", code)
    return re.findall(r"^static [^(=]*?(\w+)(?:\(|\[\] =)", code)


def _with_unused_parameters_named(piece: str) -> str:
    if not (match := re.search(r"^static [^(=]*\(([^)]*)\) \{", piece, re.MULTILINE)) or piece.startswith("#"):
        return piece
    body = piece[match.end() :]
    unused = [x for x in re.findall(r"(\w+)(?:,|$)", match[1]) if not re.search(rf"\b{x}\b", _COMMENT.sub("", body))]
    note = ("\n    " if body[0] == "\n" else " ") + ", ".join(f"(void){name}" for name in unused) + ";"
    return piece[: match.end()] + note * bool(unused) + body


@functools.cache
def _definitions() -> dict[str, str]:
    found: dict[str, str] = {}
    for file, type in ((file, type) for file, types in _FILES.items() for type in types):
        text = _text(file, type)
        for pattern, replacement in _AS_ISO_C.items():
            text = re.sub(pattern, replacement, text)
        for piece in _pieces(text):
            names = [name for name in _defined(piece) if in_libm(name) == name]
            piece = _with_unused_parameters_named(re.sub(r"\w+(?=\()", lambda word: in_libm(word[0]), piece))
            found = dict.fromkeys(names, piece) | found
    return found


def is_defined(name: str) -> bool:
    return name in _definitions()


def takes_spare(routine: str) -> bool:
    """Whether an exported routine's last parameter is memory to work in."""
    return "f64 *spare) {" in _definitions()[routine]


def used_by(code: Iterable[str]) -> list[str]:
    """The definitions that some exported code needs, each after those that it needs itself."""
    known, seen, ordered = _definitions(), set[str](), list[str]()

    def visit(text: str) -> None:
        for name in re.findall(r"\b[A-Z]\w+|\b[a-z]\w*(?=\()", _COMMENT.sub("", text)):
            if name in known and known[name] not in seen:
                seen.add(known[name])
                visit(known[name])
                ordered.append(known[name])

    for text in code:
        visit(text)
    return ordered
