"""scipy.stats."""

from gradfuse.compiler.library.scipy_.stats import densities, moments, multivariate, summaries, univariate

__all__ = ["densities", "moments", "multivariate", "summaries", "univariate"]
