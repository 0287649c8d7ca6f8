"""How generated C reaches the runtime: through the table `gf` of `runtime.h`."""

from __future__ import annotations

from gradfuse.compiler.ops import c_syntax as c

CALL = c.Variable("call", c.CType("Call", pointer=True))


def pure(name: str, *arguments: c.Expr | int) -> c.Call:
    """A function that needs nothing of the call under way."""
    return c.call(f"gf->{name}", *arguments)


def ask(name: str, *arguments: c.Expr | int) -> c.Call:
    return pure(name, CALL, *arguments)


def give_up_if(test: c.Expr, reason: str) -> c.If:
    """C words no errors: it leaves the call to the NumPy form, which raises. Exported C returns the reason."""
    return c.If(test, (c.Do(c.call("GIVE_UP", c.Literal(reason))),))
