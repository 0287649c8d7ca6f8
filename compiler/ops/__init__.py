"""The primitives. Each has its type, derivative, batching, cost, NumPy form and C form in one place."""
