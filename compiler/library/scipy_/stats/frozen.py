"""Distributions that hold their parameters, as `stats.norm(mu, sd)` does."""

from __future__ import annotations

from typing import Any

from gradfuse.compiler.errors import WAY_ON, GradfuseError
from gradfuse.compiler.tracing.python import hooks


def unsupported(name: str, method: str) -> GradfuseError:
    return GradfuseError(
        f"scipy.stats.{name}.{method} cannot be called with traced values",
        f"Write out its formula with NumPy and scipy.special, or {WAY_ON}",
    )


class Frozen:
    """Stands for a frozen distribution with traced parameters, which SciPy's own cannot hold."""

    def __init__(self, name: str, methods: dict[str, Any]) -> None:
        self._name = name
        vars(self).update(methods)

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        raise unsupported(self._name, method)


def held(frozen: Any, name: str) -> Any:
    """A parameter of one of SciPy's frozen distributions, which is watched like any other captured value."""
    return hooks.use(hooks.attribute(frozen, name))
