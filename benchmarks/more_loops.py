"""Textbook loop nests and further models, in the form of loops.py."""

import math

import numpy as np
import scipy.sparse
from loops import plain
from numpy.random import default_rng


def cholesky(jit=plain, n=500):
    """Three nested loops over elements."""
    root = default_rng(0).standard_normal((n, n))

    @jit
    def fn(a):
        low = np.zeros((n, n))
        for j in range(n):
            s = a[j, j]
            for k in range(j):
                s -= low[j, k] ** 2
            low[j, j] = math.sqrt(s)
            for i in range(j + 1, n):
                s = a[i, j]
                for k in range(j):
                    s -= low[i, k] * low[j, k]
                low[i, j] = s / low[j, j]
        return np.sum(low)

    return fn, (root @ root.T / n + 2 * np.eye(n),)


def lu(jit=plain, n=500):
    """Elimination by rows."""

    @jit
    def fn(a):
        a = a.copy()
        for k in range(n - 1):
            for i in range(k + 1, n):
                a[i, k] /= a[k, k]
                a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
        return np.sum(np.log(np.abs(np.diag(a)))) + a[-1].sum()

    return fn, (default_rng(1).standard_normal((n, n)) + 40 * np.eye(n),)


def lu_outer(jit=plain, n=500):
    """Elimination by blocks that shrink."""

    @jit
    def fn(a):
        a = a.copy()
        for k in range(n - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return np.sum(np.log(np.abs(np.diag(a)))) + a[-1].sum()

    return fn, (default_rng(1).standard_normal((n, n)) + 40 * np.eye(n),)


def lu_pivot(jit=plain, n=150):
    """Elimination by elements, with pivots."""

    @jit
    def fn(a):
        a = a.copy()
        for k in range(n - 1):
            p = k + np.argmax(np.abs(a[k:, k]))
            if p != k:
                row = a[k].copy()
                a[k] = a[p]
                a[p] = row
            for i in range(k + 1, n):
                m = a[i, k] / a[k, k]
                for j in range(k, n):
                    a[i, j] -= m * a[k, j]
        return np.sum(np.log(np.abs(np.diag(a))))

    return fn, (default_rng(1).standard_normal((n, n)),)


def covariance(jit=plain, n=500):
    """A row and a column at a time."""
    w = default_rng(3).standard_normal((n, n))

    @jit
    def fn(x, w):
        m = x.shape[1]
        x = x - x.sum(axis=0) / len(x)
        cov = np.zeros((m, m))
        for i in range(m):
            cov[i:m, i] = cov[i, i:m] = x[:, i] @ x[:, i:m] / (len(x) - 1.0)
        return np.sum(cov * w)

    return fn, (default_rng(2).standard_normal((n, n)), w)


def csr(jit=plain, n=20000):
    """A sparse product: inner loops whose bounds are data."""
    m = scipy.sparse.random_array((n, n), density=10 / n, rng=default_rng(0)).tocsr()

    @jit
    def fn(x, data, indices, indptr):
        y = np.zeros(len(indptr) - 1)
        for i in range(len(y)):
            for k in range(indptr[i], indptr[i + 1]):
                y[i] += data[k] * x[indices[k]]
        return np.sum(y**2)

    return fn, (default_rng(1).standard_normal(n), m.data, m.indices, m.indptr)


def csr_slices(jit=plain, n=20000):
    """The same, by slices."""
    m = scipy.sparse.random_array((n, n), density=10 / n, rng=default_rng(0)).tocsr()

    @jit
    def fn(x, data, indices, indptr):
        y = np.empty(len(indptr) - 1)
        for i in range(len(y)):
            cols = indices[indptr[i] : indptr[i + 1]]
            vals = data[indptr[i] : indptr[i + 1]]
            y[i] = vals @ x[cols]
        return np.sum(y**2)

    return fn, (default_rng(1).standard_normal(n), m.data, m.indices, m.indptr)


def bins(jit=plain, n=500, points=20000):
    """A mean under a mask for each bin."""

    @jit
    def fn(data, radius):
        rmax = radius.max()
        res = np.zeros(n)
        for i in range(n):
            mask = np.logical_and(rmax * i / n <= radius, radius < rmax * (i + 1) / n)
            res[i] = data[mask].mean()
        return np.sum(res**2)

    return fn, (default_rng(1).standard_normal(points), default_rng(2).random(points))


def cavity(jit=plain, n=60):
    """A pressure solver, iterated to a tolerance."""

    @jit
    def fn(b):
        p = np.zeros((n, n))
        diff = 1.0
        while diff > 1e-3:
            pn = p.copy()
            p[1:-1, 1:-1] = (pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1]) / 4 - b[1:-1, 1:-1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[-1, :] = 0
            diff = np.sum(np.abs(p - pn)) / np.sum(np.abs(p))
        return np.sum(p**2)

    return fn, (default_rng(1).random((n, n)),)


def egarch(jit=plain, n=100000):
    """A recurrence through an exponential."""

    @jit
    def fn(p, r):
        h = 0.0
        nll = 0.0
        for t in range(len(r)):
            z = r[t] * math.exp(-0.5 * h)
            nll += h + z * z
            h = p[0] + p[1] * (abs(z) - 0.8) + p[2] * z + p[3] * h
        return nll / len(r)

    return fn, (np.array([0.01, 0.1, -0.05, 0.9]), default_rng(0).standard_normal(n))


def elo(jit=plain, n=100000, teams=300):
    """Ratings that are read and written at indices from the data."""
    rng = default_rng(0)

    @jit
    def fn(p, home, away, won):
        rating = np.zeros(teams)
        loss = 0.0
        for h, a, w in zip(home, away, won):
            e = 1 / (1 + math.exp(-(rating[h] - rating[a] + p[1])))
            loss -= math.log(e) if w else math.log(1 - e)
            rating[h] += p[0] * (w - e)
            rating[a] -= p[0] * (w - e)
        return loss / len(won)

    return fn, (np.array([0.1, 0.2]), rng.integers(0, teams, n), rng.integers(0, teams, n), rng.random(n) < 0.55)


def holt(jit=plain, n=50000, m=24):
    """Seasonal smoothing, in a ring of states."""

    @jit
    def fn(p, y):
        a, b, c = p
        level, trend = y[0], 0.0
        season = np.zeros(m)
        sse = 0.0
        for t in range(len(y)):
            s = season[t % m]
            err = y[t] - level - trend - s
            sse += err * err
            new = a * (y[t] - s) + (1 - a) * (level + trend)
            trend = b * (new - level) + (1 - b) * trend
            season[t % m] = c * (y[t] - new) + (1 - c) * s
            level = new
        return sse / len(y)

    return fn, (np.array([0.3, 0.05, 0.2]), default_rng(0).standard_normal(n).cumsum())


def thomas(jit=plain, n=200, steps=500):
    """Implicit diffusion, with a tridiagonal solver written out."""

    @jit
    def solve(a, b, c, d):
        n = len(d)
        cp = np.zeros(n)
        dp = np.zeros(n)
        x = np.zeros(n)
        cp[0] = c[0] / b[0]
        dp[0] = d[0] / b[0]
        for i in range(1, n):
            m = b[i] - a[i] * cp[i - 1]
            cp[i] = c[i] / m
            dp[i] = (d[i] - a[i] * dp[i - 1]) / m
        x[-1] = dp[-1]
        for i in range(n - 2, -1, -1):
            x[i] = dp[i] - cp[i] * x[i + 1]
        return x

    @jit
    def fn(k, u):
        for _ in range(steps):
            u = solve(-k, 1 + 2 * k, -k, u)
        return np.sum(u**2)

    return fn, (default_rng(0).random(n) + 0.5, default_rng(1).random(n))


def lj(jit=plain, n=400):
    """Pairs of atoms in a periodic box."""

    @jit
    def fn(x, box):
        e = 0.0
        for i in range(n - 1):
            for j in range(i + 1, n):
                d = x[i] - x[j]
                d -= box * np.rint(d / box)
                r2 = np.dot(d, d)
                if r2 < 6.25:
                    s = 1 / (r2 + 0.5) ** 3
                    e += 4 * (s * s - s)
        return e

    return fn, (default_rng(0).random((n, 3)) * 9, 9.0)


def hmm(jit=plain, n=20000, k=4):
    """The forward algorithm, by elements."""

    @jit
    def fn(t, mu, y):
        alpha = np.full(k, 1 / k)
        ll = 0.0
        for obs in y:
            new = np.zeros(k)
            for j in range(k):
                for i in range(k):
                    new[j] += alpha[i] * t[i, j]
                new[j] *= math.exp(-0.5 * (obs - mu[j]) ** 2)
            c = new.sum()
            alpha = new / c
            ll += math.log(c)
        return ll

    return fn, (default_rng(0).dirichlet(np.ones(k), k), np.arange(k) - 1.5, default_rng(1).standard_normal(n))


def implied(jit=plain, n=5000):
    """Newton's method with a `break`, for each option."""
    rng = default_rng(0)

    @jit
    def price(s, k, t, v):
        d1 = (math.log(s / k) + 0.5 * v * v * t) / (v * math.sqrt(t))
        d2 = d1 - v * math.sqrt(t)
        return s * 0.5 * (1 + math.erf(d1 / 2**0.5)) - k * 0.5 * (1 + math.erf(d2 / 2**0.5)), s * math.sqrt(
            t
        ) * math.exp(-d1 * d1 / 2) / 2.5066282746310002

    @jit
    def fn(p, ks, ts, quotes):
        total = 0.0
        for i in range(len(ks)):
            v = 0.3
            for _ in range(50):
                c, vega = price(p[0], ks[i], ts[i], v)
                if abs(c - quotes[i]) < 1e-11:
                    break
                v -= (c - quotes[i]) / vega
            total += (v - p[1]) ** 2
        return total

    ks = rng.uniform(95, 110, n)
    return fn, (np.array([100.0, 0.2]), ks, rng.uniform(0.5, 2, n), rng.uniform(9, 14, n))


def neuron(jit=plain, n=200000):
    """Spikes, and a count of steps at rest."""

    @jit
    def fn(p, current):
        v, w, rest, total = -65.0, 0.0, 0, 0.0
        for i in current:
            if rest > 0:
                rest -= 1
                continue
            v += 0.1 * (-(v + 65) + p[0] * i - w) / p[1]
            w += 0.1 * (p[2] * (v + 65) - w) / 100
            if v >= -50:
                v = -70.0
                w += p[3]
                rest = 20
            total += v
        return total / len(current)

    return fn, (np.array([10.0, 20.0, 0.1, 0.5]), default_rng(0).normal(2, 1, n))


def rk4(jit=plain, n=20000):
    """An ODE with a switch in its right-hand side."""

    @jit
    def rhs(y, p):
        s, i, r = y
        beta = p[0] * (p[2] if i > 0.05 else 1.0)
        return np.array([-beta * s * i + 0.01 * r, beta * s * i - p[1] * i, p[1] * i - 0.01 * r])

    @jit
    def fn(p):
        y = np.array([0.99, 0.01, 0.0])
        out = np.zeros((n, 3))
        h = 0.01
        for t in range(n):
            k1 = rhs(y, p)
            k2 = rhs(y + h / 2 * k1, p)
            k3 = rhs(y + h / 2 * k2, p)
            k4 = rhs(y + h * k3, p)
            y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            out[t] = y
        return np.mean(out[:, 1] ** 2)

    return fn, (np.array([0.5, 0.1, 0.99999999]),)


def queue(jit=plain, n=100000, c=3):
    """The server that is free first takes each job."""
    rng = default_rng(0)

    @jit
    def fn(p, gaps, work):
        free = np.zeros(c)
        now = 0.0
        waited = 0.0
        for i in range(len(gaps)):
            now += gaps[i] * p[0]
            k = np.argmin(free)
            start = max(now, free[k])
            waited += start - now
            free[k] = start + work[i] * p[1]
        return waited / n

    return fn, (np.array([1.0, 2.5]), rng.exponential(1, n), rng.exponential(1, n))


def hawkes(jit=plain, n=1500):
    """Each event looks at all before it."""

    @jit
    def fn(p, t):
        ll = 0.0
        for i in range(len(t)):
            rate = p[0] + p[1] * np.sum(np.exp(-p[2] * (t[i] - t[:i])))
            ll += np.log(rate)
        return ll

    return fn, (np.array([0.5, 0.3, 1.2]), np.sort(default_rng(0).uniform(0, 1000, n)))


def arma(jit=plain, n=50000):
    """A filter that reads its own earlier results."""

    @jit
    def fn(p, y):
        e = np.zeros(len(y))
        for t in range(12, len(y)):
            e[t] = y[t] - np.dot(p[:12], y[t - 12 : t]) - np.dot(p[12:], e[t - 4 : t])
        return np.mean(e**2)

    return fn, (default_rng(0).normal(0, 0.1, 16), default_rng(1).standard_normal(n))


def align(jit=plain, n=400):
    """Local alignment of two sequences."""
    rng = default_rng(0)

    @jit
    def fn(score, a, b):
        h = np.zeros((len(a) + 1, len(b) + 1))
        best = 0.0
        for i in range(1, len(a) + 1):
            for j in range(1, len(b) + 1):
                h[i, j] = max(0.0, h[i - 1, j - 1] + score[a[i - 1], b[j - 1]], h[i - 1, j] - 1.13, h[i, j - 1] - 1.07)
                if h[i, j] > best:
                    best = h[i, j]
        return best

    return fn, (rng.normal(-0.3, 1, (20, 20)), rng.integers(0, 20, n), rng.integers(0, 20, n))


def fem(jit=plain, n=20000):
    """A sum over a mesh's triangles."""
    rng = default_rng(0)

    @jit
    def fn(x, tri):
        total = 0.0
        for a, b, c in tri:
            u = x[b] - x[a]
            v = x[c] - x[a]
            total += (np.linalg.norm(np.cross(u, v)) - 0.1) ** 2
        return total

    return fn, (rng.random((n // 2, 3)), np.array([rng.choice(n // 2, 3, replace=False) for _ in range(n)]))


def upwind(jit=plain, n=400, steps=500):
    """A flux that depends on the flow's direction."""

    @jit
    def fn(u):
        u = u.copy()
        f = np.zeros(n + 1)
        for _ in range(steps):
            for i in range(1, n):
                if u[i - 1] + u[i] > 0:
                    f[i] = 0.5 * u[i - 1] ** 2
                else:
                    f[i] = 0.5 * u[i] ** 2
            for i in range(n):
                u[i] -= 0.2 * (f[i + 1] - f[i])
        return np.sum(u**2)

    return fn, (np.sin(np.linspace(0, 6, n)) + 0.3,)


def interp(jit=plain, n=30000):
    """A binary search for each point."""
    rng = default_rng(0)

    @jit
    def look(xs, ys, x):
        lo, hi = 0, len(xs) - 1
        while hi - lo > 1:
            mid = (lo + hi) // 2
            if xs[mid] > x:
                hi = mid
            else:
                lo = mid
        w = (x - xs[lo]) / (xs[hi] - xs[lo])
        return (1 - w) * ys[lo] + w * ys[hi]

    @jit
    def fn(ys, xs, q):
        return sum([look(xs, ys, x) ** 2 for x in q])

    return fn, (rng.random(200), np.linspace(0, 1, 200), rng.random(n))


def nbody(jit=plain, n=8, steps=2000):
    """Small vectors in three nested loops."""
    rng = default_rng(0)

    @jit
    def fn(v, x, m):
        x = x.copy()
        v = v.copy()
        for _ in range(steps):
            for i in range(n):
                for j in range(i + 1, n):
                    d = x[i] - x[j]
                    w = 1e-3 / (d @ d + 0.1) ** 1.5
                    v[i] -= m[j] * w * d
                    v[j] += m[i] * w * d
            x += 1e-3 * v
        return np.sum(x**2)

    return fn, (rng.normal(0, 1, (n, 3)), rng.normal(0, 1, (n, 3)), rng.random(n))


def ekf(jit=plain, n=10000):
    """A Kalman filter with an inverse, a determinant and a gate."""
    rng = default_rng(0)

    @jit
    def fn(p, ys):
        x = np.zeros(4)
        P = np.eye(4)
        nll = 0.0
        F = np.eye(4)
        F[0, 2] = 0.1
        F[1, 3] = 0.1
        H = np.eye(4)[:2].copy()
        for y in ys:
            x = F @ x
            P = F @ P @ F.T + p[0] * np.eye(4)
            S = H @ P @ H.T + p[1] * np.eye(2)
            r = y - H @ x
            Si = np.linalg.inv(S)
            d = r @ Si @ r
            if d < 25:
                K = P @ H.T @ Si
                x = x + K @ r
                P = P - K @ H @ P
            nll += d + np.log(np.linalg.det(S))
        return nll / n

    return fn, (np.array([0.1, 1.0]), rng.standard_normal((n, 2)))


def renewal(jit=plain, n=4000):
    """Each day's cases come from those of all the days before."""

    @jit
    def fn(w, r):
        y = np.zeros(n)
        y[0] = 1.0
        for t in range(1, n):
            force = np.dot(y[:t], w[n - t :])
            if force > 2:
                force = 2 + np.log(force - 1) + 0.001 * np.sum(y[:t] ** 2) / t
            y[t] = r[t] * force
        return np.sum(y**2)

    return fn, (np.exp(-np.arange(n)[::-1] / 9) / 9, default_rng(1).uniform(0.9, 1.2, n))


MODELS = {
    build.__name__: build
    for build in (
        cholesky, lu, lu_outer, lu_pivot, covariance, csr, csr_slices, bins, cavity, egarch, elo, holt, thomas, lj,
        hmm, implied, neuron, rk4, queue, hawkes, arma, align, fem, upwind, interp, nbody, ekf, renewal,
    )
}  # fmt: skip
