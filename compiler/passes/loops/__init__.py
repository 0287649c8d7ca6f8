"""Passes that make loops, and that move work into and out of their bodies."""
