"""Primitives that hold a body: a graph that they run many times, or perhaps not at all."""
