"""Derive the tables of templates/c/{elementary,trigonometric,error_function,special}.h, and print them as C.

    python benchmarks/coefficients.py [exp] [log] ...

Each is a weighted minimax fit on Chebyshev points, found by Lawson's iteration: least squares, with the
weight moved again and again to the points where the error is largest.
"""

import sys
import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 80
POINTS, ROUNDS = 120, 25
TYPES = {"f64": np.float64, "f32": np.float32}


def fit(function, weight, low, high, above, below=0):
    """N and D, lowest power first, that minimise max |weight * (N / D - function)|, and that maximum.

    N has `above` coefficients. D has a leading 1 and `below` more.
    """
    xs = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / (2 * POINTS)) ** 2 for i in range(POINTS)]
    values, weights = [function(x) for x in xs], [weight(x) for x in xs]
    columns = [[x**j for x in xs] for j in range(above)]
    columns += [[-value * x**j for x, value in zip(xs, values)] for j in range(1, below + 1)]
    emphasis, divisors = [mp.mpf(1)] * POINTS, [mp.mpf(1)] * POINTS
    for _ in range(ROUNDS):
        factors = [e * (w / d) ** 2 for e, w, d in zip(emphasis, weights, divisors)]
        scaled = [[f * entry for f, entry in zip(factors, column)] for column in columns]
        normal = mp.matrix([[mp.fdot(row, column) for column in columns] for row in scaled])
        solution = list(mp.lu_solve(normal, [mp.fdot(row, values) for row in scaled]))
        numerator, denominator = solution[:above], [mp.mpf(1), *solution[above:]]
        divisors = [evaluate(denominator, x) for x in xs]
        errors = [abs(w * (evaluate(numerator, x) / d - v)) for x, v, w, d in zip(xs, values, weights, divisors)]
        total = mp.fdot(emphasis, errors)
        emphasis = [e * error / total for e, error in zip(emphasis, errors)]
    return numerator, denominator, max(errors)


def evaluate(coefficients, x):
    return mp.fdot(coefficients, [x**j for j in range(len(coefficients))])


def show(name, kind, numbers):
    items = ", ".join(str(TYPES[kind](float(number))) for number in numbers)
    print(f"static const {kind} {name}_{kind}[] = {{")
    print(textwrap.fill(items, 116, initial_indent="    ", subsequent_indent="    ") + "};")


def report(name, kind, error):
    print(f"{name}_{kind}: error 2^{float(mp.log(error, 2)):.1f}", file=sys.stderr)


def polynomial(name, kind, count, function, weight, low, high):
    coefficients, _, error = fit(function, weight, low, high, count)
    report(name, kind, error)
    show(name, kind, coefficients)


def exp():
    """expm1(r) = r + r^2 P(r)"""
    edge = mp.log(2) / 2 * 1.001
    for kind, count in ("f64", 10), ("f32", 5):
        polynomial("EXP", kind, count, lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), -edge, edge)


def atanh_ratio(z):
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def log():
    """2 atanh(s) = 2 s + s z P(z), with z = s^2"""
    edge = (3 - mp.sqrt(8)) ** 2 * 1.001
    for kind, count in ("f64", 7), ("f32", 3):
        polynomial("LOG", kind, count, lambda z: (atanh_ratio(z) - 2) / z, lambda z: z / 2, 0, edge)


def power():
    """2 atanh(s) = 2 s + 2/3 s z + s z^2 P(z)"""
    edge = (3 - mp.sqrt(8)) ** 2 * 1.001
    polynomial("POW", "f64", 8, lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2, lambda z: z**2 / 2, 0, edge)


def pieces(number, widths):
    """Numbers of so many significant bits, whose sum is nearest to `number`."""
    parts = []
    for width in widths:
        with mp.workprec(width):
            part = +number
        parts.append(part)
        number -= part
    return parts


def reduction():
    """Constants in pieces. A short piece times a small integer is exact even with no fused multiply-add."""
    show("LN2", "f64", pieces(mp.log(2), [40, 53]))
    show("LN2", "f32", pieces(mp.log(2), [15, 24]))
    show("HALF_PI", "f64", pieces(mp.pi / 2, [53] * 3))
    show("HALF_PI", "f32", pieces(mp.pi / 2, [24] * 3))
    show("HALF_PI", "f64", pieces(mp.pi / 2, [29, 29, 29, 53]))
    show("HALF_PI", "f32", pieces(mp.pi / 2, [11, 11, 11, 11, 24]))


def trigonometric():
    """sin(r) = r + r z P(z) and cos(r) = 1 + z Q(z), with z = r^2"""
    edge = (mp.pi / 4 * 1.02) ** 2
    for kind, count in ("f64", 6), ("f32", 3):
        polynomial("SIN", kind, count, lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, lambda z: z, 0, edge)
    for kind, count in ("f64", 7), ("f32", 4):
        polynomial("COS", kind, count, lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z, 0, edge)


def erf():
    """erf(a) = a + a P(a^2) up to 1, and 1 - exp(Q(a - 1)) from there"""
    for kind, count in ("f64", 12), ("f32", 7):
        polynomial("ERF", kind, count, lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, lambda z: 1, 0, 1)
    for kind, count, end, floor in ("f64", 16, 6, 2e-15), ("f32", 7, 4, 1e-6):
        # The floor keeps Q near its target at the end too, so that erf reaches exactly 1.
        def weight(t, floor=floor):
            return mp.erfc(1 + t) + floor

        polynomial("ERF_TAIL", kind, count, lambda t: mp.log(mp.erfc(1 + t)), weight, 0, end - 1)


def erfc():
    """erfc(a) = exp(-a^2) / sqrt(pi) / (a + N(a) / D(a))"""

    def divisor(a):
        return mp.exp(-a * a) / mp.sqrt(mp.pi) / mp.erfc(a)

    for kind, count, end in ("f64", 9, 27.25), ("f32", 4, 10.25):
        above, below, error = fit(lambda a: divisor(a) - a, lambda a: 1 / divisor(a), 0.5, end, count, count)
        report("ERFC", kind, error)
        show("ERFC_ABOVE", kind, above)
        show("ERFC_BELOW", kind, below)


def ratio(name, above, below, function, low, high):
    """Of least relative error."""
    top, bottom, error = fit(function, lambda x: 1 / function(x), low, high, above, below)
    report(name, "f64", error)
    show(f"{name}_ABOVE", "f64", top)
    show(f"{name}_BELOW", "f64", bottom)


def arctangent():
    """atan(t) = t + t z P(z), with z = t^2"""
    polynomial("ATAN", "f64", 11, lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z, 0, 0.172)


def gamma():
    """In u = x - 1, with the roots divided out, up to x = 10. Trigamma is t R(t), with t = 1 / x."""
    root = mp.findroot(mp.digamma, 1.46)
    show("PSI_ROOT", "f64", pieces(root, [53, 53]))
    ratio("GAMMALN", 10, 10, lambda u: mp.loggamma(u + 1) / u / (u - 1), 0, 9)
    ratio("PSI", 9, 9, lambda u: mp.digamma(u + 1) / (u + 1 - root), 0, 9)
    ratio("TRIGAMMA", 9, 8, lambda t: mp.polygamma(1, 1 / t) / t, 0, 1)


def erfcx():
    ratio("ERFCX", 10, 10, lambda a: mp.exp(a * a) * mp.erfc(a), 0, 30)


def bessel():
    """I(x) = (x / 2)^order P(x^2 / 4) up to 16, and exp(x) Q(1 / x) / sqrt(x) from there"""
    for order in 0, 1:

        def series(z, n=order):
            return mp.besseli(n, 2 * mp.sqrt(z)) / mp.sqrt(z) ** n

        def tail(t, n=order):
            return mp.besseli(n, 1 / t) * mp.exp(-1 / t) / mp.sqrt(t)

        polynomial(f"I{order}", "f64", 22, series, lambda z: 1 / series(z), 0, 64)
        polynomial(f"I{order}_TAIL", "f64", 13, tail, lambda t: 1 / tail(t), 0, 1 / 16)


TABLES = {
    table.__name__: table
    for table in (exp, log, power, reduction, trigonometric, erf, erfc, arctangent, gamma, erfcx, bessel)
}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or TABLES:
        TABLES[chosen]()
