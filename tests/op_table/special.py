"""scipy.special, and its counterparts in `math`."""

import math

import numpy as np
from scipy import special as sp

from op_table import Case, between, positive, real

ORDERS = np.arange(4)
MASK = np.array([0, -np.inf, 0, 0], np.float32)


def each(names):
    functions = [getattr(sp, name) for name in names.split()]
    return lambda *args: [function(*args) for function in functions]


def with_first(first, names):
    function = each(names)
    return lambda x: function(first, x)


CASES = [
    Case("real", each("expit log_expit softplus expm1 exp2 exp10 cosm1 exprel cbrt sinc ndtr log_ndtr"), real(6)),
    Case("erf", each("erf erfc erfcx erfi dawsn wofz"), real(5)),
    Case("unit", each("logit erfinv erfcinv ndtri entr log1p ellipk ellipe"), between(0.05, 0.9, 8)),
    Case("ndtri_exp", lambda x: sp.ndtri_exp(-x), positive(4)),
    Case("gamma", each("gamma gammaln rgamma digamma factorial"), between(-0.9, -0.1, 3)),
    Case(
        "polygamma",
        lambda x: [sp.polygamma(ORDERS, x), sp.polygamma(1, x), sp.multigammaln(x + 2, 3), sp.factorial(x)],
        positive(4),
    ),
    Case(
        "zeta", lambda s, q: [sp.zeta(s + 1, q), sp.zeta(2, q), sp.zeta(s + 1), sp.zeta(1 - 2 * s)], *[positive(3)] * 2
    ),
    Case("pairs", each("beta betaln binom comb poch xlogy xlog1py rel_entr kl_div"), positive(2, 1), positive(3)),
    Case("binom", lambda n: [sp.binom(n, ORDERS), sp.comb(n + 4, 2, repetition=True)], real(4)),
    Case("losses", each("huber pseudo_huber boxcox boxcox1p owens_t"), positive(6), real(6)),
    Case("inverse boxcox", each("inv_boxcox inv_boxcox1p"), positive(4), between(-0.3, 0.5, 4)),
    Case("voigt", sp.voigt_profile, real(3), positive(3), positive(3)),
    Case("incomplete gamma", each("gammainc gammaincc"), positive(2, 1), between(0.1, 5, 4)),
    Case("inverses", each("gammaincinv gammainccinv stdtrit"), between(2, 4, 3), between(0.1, 0.9, 3)),
    Case(
        "incomplete beta",
        each("betainc betaincc betaincinv betainccinv"),
        positive(2, 1),
        positive(),
        between(0.1, 0.9, 4),
    ),
    Case("stdtr", lambda df, t: sp.stdtr(df, t), positive(5), real(5)),
    Case("bessel", each("j0 j1 i0 i1 i0e i1e airy fresnel sici"), real(4)),
    Case("second kind", each("y0 y1 k0 k1 k0e k1e expi exp1 loggamma lambertw"), positive(4)),
    Case("any order", with_first(1.5, "jv yv iv ive kv kve hankel1 hankel2 hyp0f1"), positive(3)),
    Case("whole order", with_first(ORDERS, "yn kn expn spherical_jn spherical_yn"), between(1, 3, 4)),
    Case("spherical", lambda x: [sp.spherical_jn(2, x, derivative=True), sp.lambertw(x, 1)], positive(3)),
    Case("hypergeometric", lambda x: [sp.hyp1f1(0.5, 1.5, x), sp.hyp2f1(0.5, 1, 2.5, x)], between(-0.8, 0.8, 3)),
    Case(
        "polynomials",
        with_first(ORDERS[:, None], "eval_legendre eval_chebyt eval_hermite eval_hermitenorm eval_laguerre"),
        real(3),
    ),
    Case(
        "complex",
        lambda x, y: [
            *each("erf erfcx dawsn wofz log_ndtr gamma loggamma rgamma psi exp1 lambertw airy sici")(x + 1j * y),
            *each("jv ive kve xlogy")(1.5, x + 1j * y),
            sp.logsumexp(x + 3j * y),
            sp.logsumexp(x + 3j * y, return_sign=True)[1],
        ],
        real(3),
        positive(3),
        tolerance=5,
    ),
    Case(
        "orders_of_bessel_functions",
        lambda v, x: [f(v, x) for f in (sp.jv, sp.yv, sp.iv, sp.kv, sp.ive, sp.kve)],
        between(0.1, 4, 5),
        between(0.2, 9, 5),
        single=False,
    ),
    Case(
        "incomplete_elliptic",
        lambda u, m: [
            sp.ellipkinc(u, m),
            sp.ellipeinc(u, m),
            sp.ellipkm1(m),
            *sp.ellipj(u, m),
            sp.ellipeinc(u, m / 1e6),
        ],
        between(-4, 4, 5),
        between(0.1, 0.9, 5),
        single=False,
    ),
    Case(
        "tails_of_chi_square_and_f",
        lambda v, x: [
            sp.chdtr(v, x),
            sp.chdtrc(v, x),
            sp.chdtri(v, x / 3),
            sp.fdtr(v, x + 1, x),
            sp.fdtrc(v, x + 1, x),
        ],
        positive(4),
        positive(4),
        single=False,
    ),
    Case(
        "logsumexp",
        lambda x, b: [
            sp.logsumexp(x),
            sp.logsumexp(x + MASK, axis=1, keepdims=True),
            sp.logsumexp(x, (0, -1), b * b),
            sp.logsumexp(x[0, 0], keepdims=True),
            sp.logsumexp([x[0], b], axis=0),
            *sp.logsumexp(x, 1, b, return_sign=True),
        ],
        real(3, 4),
        real(4),
    ),
    Case("softmax", lambda x: [sp.softmax(x), sp.softmax(x + MASK, 1), sp.log_softmax(x, axis=0)], real(3, 4)),
    Case(
        "math",
        lambda x: [np.float64(f(v)) for f in (math.erf, math.erfc, math.gamma, math.lgamma) for v in (x, -x)],
        between(0.2, 0.8),
    ),
]
