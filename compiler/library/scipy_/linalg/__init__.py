"""scipy.linalg.

`overwrite_*` only permits what is never done here. `check_finite` is not acted on: an inf or NaN spreads to the
result, as it does in np.linalg.
"""

from gradfuse.compiler.library.scipy_.linalg import decompositions, functions, solvers, structured

__all__ = ["decompositions", "functions", "solvers", "structured"]
