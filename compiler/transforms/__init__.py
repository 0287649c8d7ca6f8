"""Derivatives and batches that are taken inside the current trace, so that they compose into one graph."""
