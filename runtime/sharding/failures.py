"""Errors that name a shard, and their way from a worker to the caller."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Iterable
from typing import NamedTuple

import cloudpickle  # type: ignore[import-untyped]

from gradfuse.compiler.errors import GradfuseError

_MOST_NAMED = 8


def naming(numbers: Iterable[int]) -> str:
    names = [f"shard {number}" for number in sorted(numbers)]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def blamed(error: BaseException, numbers: Iterable[int]) -> BaseException:
    """The error, with the shards at the start of its message, or in a note if its class writes its own."""
    label, args = naming(numbers), error.args
    if isinstance(error, GradfuseError):
        error.cause = f"{label}: {error.cause}"
    elif isinstance(error, OSError) and error.strerror:
        error.strerror = f"{label}: {error.strerror}"
    elif isinstance(error, ImportError):
        error.msg = f"{label}: {error.msg}"
    else:
        error.args = (f"{label}: {error}",)
        with contextlib.suppress(Exception):  # its `__str__` may need the arguments that it had
            if label in str(error):
                return error
        error.args = args
        error.add_note(f"This happened in {label}.")
    return error


class Failure(NamedTuple):
    """An error as a result, so that the lowest shard's is raised, and not the first to arrive."""

    pickled: bytes
    builtin: type[Exception]  # stands in for a class that does not survive pickling
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return cls(pickled, builtin, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))

    def error(self, number: int) -> BaseException:
        error: Exception = RuntimeError(self.summary)
        with contextlib.suppress(Exception):
            error = self.builtin(self.summary)
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"On the worker:\n{self.traceback.rstrip()}")
        return blamed(error, [number])
