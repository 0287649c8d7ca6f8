"""State that a function hands on to its next call: outside values that it both reads and writes."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Hashable

from gradfuse.compiler import origin
from gradfuse.compiler.tracing.captured.kept import Change


class Accesses:
    """The order of the reads and writes of captured holders. A key of None stands for all of a holder."""

    def __init__(self) -> None:
        self._read: dict[int, set[Hashable]] = collections.defaultdict(set)
        self._uses: collections.Counter[int] = collections.Counter()
        self._replaced: set[tuple[int, Hashable]] = set()  # written before anything could have read it
        self._lines: dict[tuple[int, Hashable], origin.Origin] = {}

    def read(self, holder: object, key: Hashable = None) -> None:
        self._read[id(holder)].add(key)

    def used(self, holder: object) -> None:
        """A container or array is passed on, which counts as reading it unless `unused` follows."""
        self._uses[id(holder)] += 1

    def unused(self, holder: object) -> None:
        """It has only been given another name, or is where a result goes."""
        if id(holder) in self._uses:
            self._uses[id(holder)] = max(self._uses[id(holder)] - 1, 0)

    def wrote(self, holder: object, key: Hashable, updated: bool) -> None:
        if (id(holder), key) not in self._lines:
            self._lines[id(holder), key] = origin.caller()
            if not updated and not self.was_read(holder, key):
                self._replaced.add((id(holder), key))

    def was_replaced(self, holder: object, key: Hashable) -> bool:
        return (id(holder), key) in self._replaced

    def was_read(self, holder: object, key: Hashable) -> bool:
        """Whether the function may have seen what was there when it was called."""
        if self.was_replaced(holder, key):
            return False
        read = self._read.get(id(holder), set())
        return bool(self._uses[id(holder)] or None in read or key in read or (key is None and read))

    def line(self, change: Change) -> origin.Origin | None:
        return self._lines.get((id(change.holder), change.key)) or self._lines.get((id(change.holder), None))


def warn(label: str, place: origin.Origin) -> None:
    warnings.warn_explicit(
        f"the function reads {label} and changes it for its next call, but compiled code does not: each call starts "
        "from the same value. Pass the state as an argument, and return the new one with has_aux=True",
        RuntimeWarning,
        place.file,
        place.line,
    )
