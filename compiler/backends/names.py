"""The one allocator of identifiers in generated code."""

from __future__ import annotations

import heapq
import keyword
import unicodedata

# What generated functions refer to. The module's other names start with an underscore, which no variable does.
_RESERVED = frozenset(
    (
        "np math scipy functools contextlib importlib os collections dataclasses abs bool complex dict float "
        "int len list map zip max min range reversed slice tuple type forward backward value_and_grad "
        "ArgumentError PathError object warnings"
    ).split()
)
_LONGEST = 40


def identifier(text: str) -> str:
    """Any text as something that can be a variable."""
    cleaned = "".join(c if ("a" + c).isidentifier() else "_" for c in unicodedata.normalize("NFKC", text))
    name = "_".join(filter(None, cleaned.split("_")))[:_LONGEST] or "item"
    name = name if name.isidentifier() else f"item_{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in _RESERVED else name


class Names:
    """A name that is released, such as a loop's counter, is handed out again."""

    def __init__(self) -> None:
        self._live: dict[str, tuple[str, int]] = {}
        self._free: dict[str, list[int]] = {}
        self._issued: dict[str, int] = {}
        self._stems: dict[str, str] = {}

    def take(self, wanted: str) -> str:
        stem = self._stems.get(wanted) or self._stems.setdefault(wanted, identifier(wanted))
        while True:
            if free := self._free.get(stem):
                number = heapq.heappop(free)
            else:
                number = self._issued[stem] = self._issued.get(stem, -1) + 1
            name = f"{stem}{'' if stem == 't' else '_'}{number}" if number else stem
            if name not in self._live:
                self._live[name] = stem, number
                return name

    def release(self, name: str) -> None:
        stem, number = self._live.pop(name)
        heapq.heappush(self._free.setdefault(stem, []), number)
