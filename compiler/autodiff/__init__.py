"""The adjoint, forward mode, batching and Jacobians. All add to the current trace, so they compose."""
