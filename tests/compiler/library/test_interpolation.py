"""B-splines, grids, rotations in time, resampling and rank filters, against SciPy at their hard points."""

import itertools

import numpy as np
import pytest
from scipy import interpolate, ndimage, signal
from scipy.spatial.transform import Rotation, Slerp

import gradfuse as gf

RNG = np.random.default_rng(0)
X = np.array([0.0, 0.5, 1.25, 2.0, 2.5, 3.5, 4.0])
Y, Z = RNG.standard_normal((7, 2)), RNG.standard_normal((7, 6))
AT = np.array([-0.5, 0, 0.3, 1.25, 1.7, 3.75, 4, 4.5])  # outside, at the ends, on a knot and between knots


def same(fn, *args, tolerance=1e-10):
    found, wanted = gf.compile(fn, *args, argnums=None)(*args), fn(*args)
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("k", range(6))
def test_interpolating_splines(k):
    def fn(x, y, at):
        f = interpolate.make_interp_spline(x, y.T, k, axis=1)
        calculus = f.antiderivative(2).c, f.derivative(k // 2)(at), f.integrate(-1, 3), f.integrate(5, 1, False)
        return *f.tck[:2], f(at), f(at[2]), f(at, 1, False), f(at, k + 1), f(at + 0.1, 0, "periodic"), *calculus

    same(fn, X, Y, AT)


def test_end_conditions_and_given_knots():
    def fn(y):
        knots = np.r_[[0.0] * 3, 0.7, 1.5, 2.2, 3, [4.0] * 3]
        ends = ["clamped", "natural", ([(1, y[0]), (2, y[1])], None), ("natural", [(3, y[2])])]
        splines = [interpolate.make_interp_spline(X, y, bc_type=end) for end in ends]
        return [f(AT) for f in (*splines, interpolate.make_interp_spline(X, y, 2, knots))]

    same(fn, Y)


def test_repeated_knots_and_splev():
    def fn(c, at):
        tck = np.array([0, 0, 0, 1.25, 1.25, 1.25, 2, 4, 4, 4]), c[:, 0], 2
        curve = interpolate.splev(at, (tck[0], [c[:, 0], c[:, 1]], 2), 1)
        return interpolate.BSpline(*tck)(at), *curve, *[interpolate.splev(at, tck, ext=ext) for ext in (0, 1, 3)]

    same(fn, Y, AT)
    same(lambda at: [interpolate.splev(at, interpolate.splrep(X, Y[:, 0], s=0.5))], AT)
    smooth = interpolate.UnivariateSpline(X, Y[:, 0], s=0.5, ext="const")
    same(lambda at: [smooth(at), smooth(at, 1, "zeros")], AT)


@pytest.mark.parametrize("method", ["linear", "nearest", "slinear", "cubic", "quintic"])
def test_grids(method):
    def fn(z, at):
        f = interpolate.RegularGridInterpolator((X[::-1], X[:6]), z, method, bounds_error=False, fill_value=7.0)
        return f((at[:, None], at)), f([at[2], at[4]]), f((at[2], at[4])), f([[np.nan, at[2]], [1, 0.25]])

    # SciPy fits the higher degrees by an iterative solver.
    same(fn, np.stack([Z, Z**2], -1), AT, tolerance=1e-10 if method in ("linear", "nearest") else 1e-3)


def test_other_methods_run_where_no_gradient_is_wanted():
    def fn(at):
        return interpolate.interpn((X, X[:6]), Z, at, "pchip"), interpolate.splev(at, (np.arange(10.0), X, 2), 1, 3)

    same(fn, np.ones((3, 2)))
    with pytest.raises(gf.GradfuseError, match="no derivative for scipy.interpolate.interpn"):
        gf.grad(lambda at: fn(at)[0].sum())(np.ones((3, 2)))


def test_a_point_outside_a_grid_is_an_error():
    f = gf.compile(lambda at: interpolate.interpn((X, X[:6]), Z, at)[0], np.ones(2))
    with pytest.raises(ValueError, match="out of bounds"):
        f(np.array([1.0, 3.6]))


def test_a_captured_grid_is_followed():
    table = interpolate.RegularGridInterpolator((X.copy(),), X**2)
    slope = gf.grad(lambda x: table(x)[0])
    assert slope(np.array([0.2])) == 0.5
    table.values[:] *= 2
    assert slope(np.array([0.2])) == 1
    table.grid[0][:] *= 2
    assert slope(np.array([0.2])) == 0.5


@pytest.mark.parametrize(("kx", "ky"), [(1, 2), (3, 3), (4, 5)])
def test_surfaces(kx, ky):
    def fn(z, at):
        f = interpolate.RectBivariateSpline(X, X[:6], z, kx=kx, ky=ky)
        return f(at, at[1:]), f(at[2], at[4]), f.ev(at, at[::-1], dy=1), f(at[2], at[:, None], grid=False)

    same(fn, Z, AT)


@pytest.mark.parametrize("y", [Y[:2], Y[:3], np.array([0.0, 0, 0, 1, 2, 3, 3])])
def test_akima_with_few_points_or_straight_runs(y):
    same(lambda y: [interpolate.Akima1DInterpolator(X[: len(y)], y)(AT)], y)


def test_euler_angles_in_every_order():
    orders = ["".join(axes) for axes in itertools.product("xyz", repeat=3) if axes[0] != axes[1] != axes[2]]
    orders += [order.upper() for order in orders]
    same(lambda q: [Rotation.from_quat(q).as_euler(order, True) for order in orders], RNG.standard_normal((20, 4)))
    with pytest.raises(ValueError, match="gimbal lock"):
        gf.grad(lambda v: Rotation.from_rotvec(v).as_euler("zxz").sum())(np.array([0, 0, 0.3]))


def test_slerp():
    fixed = Slerp(X, Rotation.from_rotvec(Z[:, :3]))

    def fn(v, at):
        return Slerp(X, Rotation.from_rotvec(v))(at).as_quat(), fixed(at[1]).as_quat()

    same(fn, Z[:, 3:], AT[1:-1])
    gf.testing.assert_gradients(lambda v, at: sum(map(np.sum, fn(v, at))), Z[:, 3:], AT[[2, 4]], argnums=(0, 1))


@pytest.mark.parametrize(("count", "num"), [(6, 4), (6, 9), (6, 6), (5, 2), (5, 8), (2, 4), (7, 1)])
def test_resampling_is_no_random_draw(count, num):
    def fn(x):
        windowed = signal.resample(x.T, num, X[:count], 1, ("kaiser", 2.0))
        return signal.resample(x, num), *windowed, signal.resample(x * (1 + 2j), num), signal.resample(X, num)

    same(fn, Y[:count])
    gf.testing.assert_gradients(lambda x: np.sum(np.sin(signal.resample(x, num))), Y[:count])


@pytest.mark.parametrize("mode", ["reflect", "constant", "nearest", "mirror", "wrap"])
def test_rank_filters(mode):
    def fn(z):
        return (
            ndimage.median_filter(z, (2, 3), mode=mode, cval=0.5),
            ndimage.median_filter(z[0], 4, mode=mode, origin=-1),
            ndimage.percentile_filter(z, -30, footprint=[[1, 0, 1], [1, 1, 0]], mode=mode),
            ndimage.percentile_filter(z, 100, 2, mode=mode),
            ndimage.rank_filter(z, -2, 4, mode=mode, origin=1, axes=0),
            ndimage.minimum_filter(z, (3, 2), mode=[mode, "wrap"]),
            ndimage.maximum_filter(z, 4, mode=mode, axes=1),
        )

    same(fn, Z)
    gf.testing.assert_gradients(lambda z: sum(np.sum(np.sin(y)) for y in fn(z)), Z)
