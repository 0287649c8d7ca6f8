"""Which conditionals and loops go into the graph, and why the others are left to Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

from gradfuse.compiler import tuning
from gradfuse.compiler.ir import Array, Node
from gradfuse.compiler.origin import Origin


class Site(NamedTuple):
    """An `if` or a loop, known by the code of its first arm or its body."""

    code: CodeType
    origin: Origin


class Note(NamedTuple):
    """A decision or a loop that Python runs while it traces, as in `model.py:12`, and why."""

    line: str
    reason: str


# These three pass through the user's `except Exception`, and through ours.


class Unstageable(BaseException):
    """The innermost conditional or loop cannot go into the graph. `at_first` if later steps of a loop might."""

    def __init__(self, reason: str, at_first: bool = False) -> None:
        self.reason, self.at_first = reason, at_first


class Prepare(BaseException):
    """`holder` must take another form before the conditionals and loops that it is older than can be traced.

    `change` gives it that form, and returns what undoes that.
    """

    def __init__(self, holder: object, change: Callable[[], Callable[[], object]]) -> None:
        self.holder, self.change = holder, change


class Restart(BaseException):
    """What a site left behind turns out to be needed, so the whole trace starts again with that site in Python."""

    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


class Staging:
    """`refused` are the sites that earlier attempts at this trace found wanting; None if there are no others."""

    def __init__(
        self,
        refused: dict[Site, str] | None = None,
        announce: Callable[[str], None] | None = None,
        why_not: str = "",
        ours: bool = False,
    ) -> None:
        self.ours = ours  # the code is that of our solvers, none of which may be left to Python
        self.fewest_steps = 2 if ours else tuning.FEWEST_STEPS  # a shorter loop is unrolled
        self.restarts, self.refused = refused is not None, refused or {}
        self.enabled, self.why_not = self.restarts and not why_not, why_not
        self.announce = announce or (lambda text: None)
        self.used = False  # the trace holds a staged site
        self.tried = False
        self.open: list[Site] = []
        self.tested: list[tuple[Node, bool]] = []  # the tests of the open arms, and how each came out
        self.loops = 0  # how many of those are loops
        self.reasons: dict[Origin, str] = {}  # for the guards that sites fell back on
        self.unrolled: list[tuple[Origin, str]] = []
        self.checks: list[Callable[[], None]] = []  # each raises Restart if what a site assumed has since changed
        self.stale: dict[int, tuple[Array, Restart]] = {}  # by id, plain arrays whose twin has been written to
        self.twins: dict[int, tuple[tuple[Array, Restart], ...]] = {}  # by id, what each plain array may be
        self.raised: BaseException | None = None  # by the last `raise` statement
        self._failures: Counter[Site] = Counter()
        self._reasons: dict[Site, str] = {}

    def objection(self, site: Site) -> str:
        """Why a site is not worth trying, if it is not."""
        if site in self.open:
            raise Restart(site, "it calls itself")
        hopeless = not self.loops and self._failures[site] >= 2
        return self.refused.get(site) or (self._reasons[site] if hopeless else "")

    def failed(self, site: Site, reason: str) -> None:
        self.reasons[site.origin] = self._reasons[site] = reason
        self._failures[site] += not self.loops  # inside a loop, the fault may be that loop's

    def check(self, since: int = 0) -> None:
        for check in self.checks[since:]:
            check()
