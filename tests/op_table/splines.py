import numpy as np
from scipy import interpolate
from scipy.interpolate import CubicSpline, interp1d

from op_table import Case, between, positive, real

KNOTS = np.array([0.0, 0.7, 1.1, 2.0, 3.2])
VALUES = np.sin(np.outer([1, 2], KNOTS))
CAPTURED = [
    interp1d(KNOTS, VALUES[0], fill_value="extrapolate"),
    interp1d(KNOTS, VALUES, "quadratic", bounds_error=False, fill_value=(1.0, [2.0, 3.0])),
    interp1d(KNOTS, VALUES.T, "nearest", 0, bounds_error=False, fill_value=0),
    CubicSpline(KNOTS, VALUES, axis=1),
    interpolate.Akima1DInterpolator(KNOTS * 3 - 2, VALUES[0]),
    interpolate.make_interp_spline(KNOTS, VALUES, 4, axis=1),
]


def tables(gaps, y, at):
    x = np.cumsum(gaps)
    return (
        interp1d(x[::-1], y, fill_value="extrapolate")(at),
        interp1d(x, y[0], bounds_error=False, fill_value=(y[1, 0], 2.0))(at),
        interp1d(KNOTS * 3 - 2, y.T, "cubic", axis=0)(at),
        interp1d(KNOTS * 3 - 2, y[0])(at[0, 0]),
    )


def cubics(gaps, y, at):
    x = np.cumsum(gaps.astype(float))
    spline = CubicSpline(x, y, axis=1)
    return (
        spline(at),
        spline(at, 2),
        spline.derivative()(at[0, 0]),
        spline.antiderivative(2)(at),
        spline.integrate(at[0, 0], 2.0),
        [CubicSpline(x[:n], y[0, :n])(at) for n in (2, 3)],
        CubicSpline(x, y[0], bc_type=((2, y[1, 0]), "clamped"))(at),
        CubicSpline(x, y[0], bc_type=("not-a-knot", (2, y[1, 0])))(at),
        CubicSpline(x[:3], y.T[[0, 1, 0]] * 1j, bc_type="periodic")(at),
        CubicSpline(x, y[0, [0, 1, 2, 3, 0]], bc_type="periodic")(at),
    )


def other_splines(gaps, y, at):
    x = np.cumsum(gaps.astype(float))
    return (
        interpolate.PchipInterpolator(x, y.T)(at),
        interpolate.CubicHermiteSpline(x, y[0], y[1])(at),
        interpolate.PPoly(y[:, 1:], x[::-1])(at),
    )


SHEET = np.cos(np.add.outer(KNOTS, 2 * KNOTS[:4]))
GRIDS = [
    interpolate.RegularGridInterpolator((KNOTS, KNOTS[3::-1]), SHEET, method, bounds_error=False, fill_value=fill)
    for method, fill in [("linear", None), ("nearest", 2.0), ("cubic", 0.0)]
]
SURFACE = interpolate.RectBivariateSpline(KNOTS, KNOTS[:4], SHEET, ky=2)


def b_splines(gaps, y, at):
    x = np.cumsum(gaps.astype(float))
    spline = interpolate.make_interp_spline(x, y, 2, axis=1)
    return (
        spline(at),
        spline.derivative()(at, 1),
        spline.integrate(at[0, 0], 2.0),
        interpolate.make_interp_spline(KNOTS, y[0], bc_type=("natural", [(1, y[1, 0])]))(at / 3),
        interpolate.splev(at, (np.arange(8.0) - 1, y[1], 2), ext=3),
    )


def akima(gaps, y, at):
    x = np.cumsum(gaps.astype(float))
    return [interpolate.Akima1DInterpolator(x, y.T, method=how, extrapolate=True)(at) for how in ("akima", "makima")]


def grids(z, at):
    return (
        interpolate.interpn((KNOTS, KNOTS[:4]), z, at.astype(float), bounds_error=False, fill_value=None),
        interpolate.RectBivariateSpline(KNOTS, KNOTS[:4], z, ky=2).ev(at[:, 0], at[:, 1], dx=1),
    )


CASES = [
    Case(
        "captured_grids", lambda at: ([f(at.astype(float)) for f in GRIDS], SURFACE.ev(*at.T)), between(-0.5, 2.5, 6, 2)
    ),
    Case("grids", grids, real(5, 4), between(-0.5, 2.5, 3, 2)),
    Case("captured", lambda at: ([f(at) for f in CAPTURED], CAPTURED[3](at, nu=1)), between(-1, 4, 3, 4)),
    *(
        Case(f.__name__, f, positive(5), real(2, 5), between(0, 7, 3, 2))
        for f in (tables, cubics, other_splines, b_splines, akima)
    ),
]
