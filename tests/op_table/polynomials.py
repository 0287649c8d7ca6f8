import numpy as np
from numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

from op_table import Case, between, real

FIXED = np.poly1d([1.0, -2.0, 0.5])


def objects(c, x):
    p = np.poly1d(c)
    q = (2 * p - FIXED) * p / 3 + c[0]
    return (
        FIXED(x),
        p(x),
        p(1.5),
        np.polyval(p, [1, 2]),
        q.deriv()(x),
        q.integ(k=c[1]).coeffs,
        (-(p**2))[1],
        p(FIXED)(x),
        np.poly1d(c, r=True).c,
    )


def family(module, prefix, cls):
    val, val2d, vander, der, integral, mul, add = (
        getattr(module, prefix + name) for name in ["val", "val2d", "vander", "der", "int", "mul", "add"]
    )
    fixed = cls([1, 2, 3], domain=[0, 3])

    def calls(c, x):
        p = cls(c, domain=[0, 3])
        return (
            val(x, c),
            val(x, [1, 2, 3]),
            val(0.5, c),
            val2d(x, x[::-1], c.reshape(2, 2)),
            vander(x, 3),
            der(c, 2, scl=x[0]),
            integral(c, k=x[0], lbnd=x[1]),
            integral(c[:1], 2),
            mul(c, x),
            add([1, 2], c),
            getattr(module, prefix + "line")(x[0], x[1]),
            fixed(x),
            p(x),
            p.deriv()(0.5),
            p.integ()(x),
            (2 * p + fixed).coef,
        )

    return Case(prefix, calls, real(4), real(2))


CASES = [
    Case(
        "arithmetic",
        lambda p, q: (
            np.polyval(p, q),
            np.polyval([1, 2, 3], q[0]),
            np.polyval([p[0], 2], np.arange(3)),
            [f(a, b) for f in (np.polyadd, np.polysub, np.polymul) for a, b in ((p, q), ([0, 1], p))],
            [np.polyder(p, 2), np.polyder(p, 9), np.polyint(p), np.polyint(p, 2, q), np.poly(p)],
        ),
        real(5),
        between(1, 2, 3),
    ),
    # In float32, rounding decides the length of NumPy's remainder.
    Case(
        "polydiv",
        lambda p, q: [np.polydiv(p, q), np.polydiv(q, p), np.polydiv(p, q[:1])],
        real(5),
        between(1, 2, 3),
        single=False,
    ),
    Case(
        "fit",
        lambda x, y, w: (
            np.polyfit(x, y, 2),
            np.polyfit(np.arange(6), np.c_[y, x], 1, w=w, cov=True),
            chebyshev.chebfit(x, y, 2, w=w),
            np.polynomial.Legendre.fit(x, y, 2)(0.3),
        ),
        between(-1, 1, 6),
        real(6),
        between(1, 2, 6),
        tolerance=10,
    ),
    Case(
        "roots",
        lambda r, c: (np.sort(np.roots(np.poly(np.cumsum(r)))), np.sort(np.roots([1, c, 5]))),
        between(1, 2, 3),
        real(),
        tolerance=30,
    ),
    Case("poly1d", objects, real(3), real(2)),
    family(polynomial, "poly", np.polynomial.Polynomial),
    family(chebyshev, "cheb", np.polynomial.Chebyshev),
    family(legendre, "leg", np.polynomial.Legendre),
    family(hermite, "herm", np.polynomial.Hermite),
    family(hermite_e, "herme", np.polynomial.HermiteE),
    family(laguerre, "lag", np.polynomial.Laguerre),
]
