"""Print coverage.md from the table of traced functions. `make docs` runs this."""

import importlib

import numpy as np

from gradfuse.compiler.ops.elementwise import BY_UFUNC
from gradfuse.compiler.tracing import table

NAMESPACES = (
    "builtins math cmath statistics numpy numpy:ndarray numpy:ufunc numpy.linalg numpy.fft numpy.emath "
    "numpy.lib.stride_tricks numpy.polynomial.polynomial numpy.polynomial.chebyshev numpy.polynomial.legendre "
    "numpy.polynomial.hermite numpy.polynomial.hermite_e numpy.polynomial.laguerre scipy.special scipy.linalg "
    "scipy.stats scipy.fft scipy.signal scipy.ndimage scipy.integrate scipy.interpolate scipy.optimize "
    "scipy.spatial scipy.spatial.distance scipy.spatial.transform:Rotation scipy.sparse scipy.sparse.linalg"
).split()

INTRODUCTION = """# Coverage

These functions have a traced form, with a derivative wherever their result is a float. An argument that one of them
does not handle is an error. Any other NumPy or SciPy function is traced through its own Python source if that works,
and is otherwise emitted as it stands, which is an error only if a gradient flows through it.

`make docs` generates this page from the code. [Limits](conventions.md#limits) lists the exceptions.

| Namespace | Names |
|---|---|"""

OTHERS = """
Any other distribution, and the moments, `entropy`, `expect` and `nnlf` of all, are traced through SciPy's own formulas.

## Other packages

`make test-libraries` differentiates 288 documented calls, which are in `tests/libraries`, and holds each against
the plain call and central differences at two points. 277 are right, and the rest are refused at their line.
[Other people's libraries](libraries.md) says how this works, and what to do about a refusal.

| Package | Works | Refused |
|---|---|---|
| SciPy, beyond the above | Filter design, `gaussian_kde`, tests and summaries, `procrustes` | `ConvexHull`, \
`RigidTransform`, `solve_discrete_are`, `tanhsinh`, `differentiate.derivative` |
| scikit-learn | Metrics, kernels, scalers, pipelines, fits of linear models and PCA, predictions of linear models, \
networks, mixtures and Gaussian processes | Predictions of `SVR` and `KNeighborsRegressor` |
| pandas | See [the list](libraries.md#pandas) | |
| statsmodels | Likelihoods and scores, least-squares fits, formulas, autocorrelations, filters | `ARIMA.loglike` |
| astropy | Quantities, models, statistics, cosmology, separations, `LombScargle` | `spherical_to_cartesian` |
| pint, unyt | Arithmetic, conversions and NumPy's functions on quantities | |
| pvlib | Irradiance, cell temperature, tracking, the single diode | |
| lmfit | Line shapes, models, parameters with constraints | |
| colour | Colour spaces, differences, adaptation, appearance models | `sd_to_XYZ` |
| scikit-image | Colour spaces, filters, `resize`, similarity, moments, deconvolution | |
| xarray | Arithmetic by name, `sel`, `weighted`, `rolling`, `groupby`, `integrate` | `interp` |
| numpy-financial, fluids, python-control | Rates and values; friction, drag, atmosphere; transfer functions | |"""


def namespace(path):
    module, _, member = path.partition(":")
    found = np.emath if module == "numpy.emath" else importlib.import_module(module)
    return getattr(found, member) if member else found


def is_traced(value):
    if isinstance(value, np.ufunc):
        return table.lookup(value) is not None or bool(value in BY_UFUNC and BY_UFUNC[value].rules)
    return table.lookup(value) is not None


def main():
    spaces = {path: namespace(path) for path in NAMESPACES}
    table.load_pending()
    from gradfuse.compiler.library.scipy_.stats import continuous, discrete

    print(INTRODUCTION)
    for path, space in spaces.items():
        public = sorted(name for name in getattr(space, "__all__", None) or dir(space) if not name.startswith("_"))
        names = [name for name in public if is_traced(getattr(space, name, None))]
        print(f"| `{path.replace(':', '.')}` | {', '.join(names)} |")
    multivariate = "dirichlet, multinomial, multivariate_normal, multivariate_t"
    print(f"| `scipy.stats` multivariate densities | {multivariate} |")
    univariate = ", ".join(sorted(continuous.FAMILIES | discrete.FAMILIES))
    print(f"| `scipy.stats` densities and tails, frozen or not | {univariate} |")
    print(OTHERS)
