"""Joining steps, so that what passes between them stays in registers or in cache."""
