"""`scipy.interpolate`."""

from gradfuse.compiler.library.scipy_.interpolate import bsplines, grids, lookup, scattered, splines

__all__ = ["bsplines", "grids", "lookup", "scattered", "splines"]
