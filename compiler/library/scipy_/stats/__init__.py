"""scipy.stats."""

from gradfuse.compiler.library.scipy_.stats import multivariate, summaries, univariate

__all__ = ["multivariate", "summaries", "univariate"]
