"""The adjoint, forward mode, batching and Jacobians. All add to the current trace, so they compose."""

from gradfuse.compiler.autodiff import cond, scan  # noqa: F401  (they register their rules)
