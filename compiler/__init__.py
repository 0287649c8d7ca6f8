"""Private. Tracing, the adjoint, the passes and code generation; imports nothing from the runtime."""
