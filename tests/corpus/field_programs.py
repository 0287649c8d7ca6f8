"""Twenty-five scalar objectives, each in the NumPy/SciPy idiom of a different field.

Each value of ``PROGRAMS`` is a factory returning ``(fn, args)``.  ``fn(*args)`` is a real float64
scalar, leaves its arguments unchanged and is smooth within 1e-3 of the given point.  The gradient
is wanted with respect to ``args[0]``; the other arguments are seeded data.
"""

import cmath
import math
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd
import scipy.linalg as la
from numpy.polynomial import Polynomial
from scipy import constants, fft, ndimage, signal, sparse, special, stats
from scipy.integrate import cumulative_trapezoid, simpson
from scipy.interpolate import CubicSpline
from scipy.sparse.linalg import spsolve
from scipy.spatial.transform import Rotation


def radial_velocity():
    """Astronomy: Keplerian radial-velocity likelihood with an offset per spectrograph."""
    rng = np.random.default_rng(101)
    t = np.sort(rng.uniform(0, 40, 28))
    rv = pd.DataFrame({"time": t, "mnvel": 9 * np.cos(t / 2) + rng.normal(0, 2, 28)})
    rv["errvel"] = rng.uniform(1, 2, 28)
    rv["tel"] = rng.choice(["harps", "hires"], 28)

    def kepler(M, e):
        E = M + 0.85 * e * np.sign(np.sin(M))
        for _ in range(30):
            dE = (E - e * np.sin(E) - M) / (1 - e * np.cos(E))
            E -= dE
            if np.max(np.abs(dE)) < 1e-12:
                break
        return E

    def neg_lnlike(p, rv):
        e = p["secosw"] ** 2 + p["sesinw"] ** 2
        w = math.atan2(p["sesinw"], p["secosw"])
        M = 2 * np.pi * (((rv.time.values - p["tp"]) / p["per"]) % 1.0)
        nu = 2 * np.arctan(np.sqrt((1 + e) / (1 - e)) * np.tan(kepler(M, e) / 2))
        model = p["k"] * (np.cos(nu + w) + e * np.cos(w))
        for tel, gamma in p["gamma"].items():
            model[rv.tel == tel] += gamma
        var = rv.errvel.values**2 + p["jit"] ** 2
        return 0.5 * np.sum((rv.mnvel.values - model) ** 2 / var + np.log(2 * np.pi * var))

    p = dict(per=12.4, tp=0.7, secosw=0.4, sesinw=0.25, k=8.0, jit=1.5, gamma={"harps": 0.5, "hires": -0.8})
    return neg_lnlike, (p, rv)


def synthetic_seismogram():
    """Seismology: tie a convolutional synthetic from a layered model to a recorded trace."""
    rng = np.random.default_rng(102)
    dt = 0.004

    def ricker(f, length=0.128):
        t = np.arange(-length / 2, length / 2 + dt / 2, dt)
        return (1.0 - 2.0 * (np.pi * f * t) ** 2) * np.exp(-((np.pi * f * t) ** 2))

    def misfit(m, thickness, trace):
        vp, f0, phase = m[:-2], m[-2], m[-1]
        rho = 0.31 * (1000 * vp) ** 0.25  # Gardner
        imp = vp * rho
        rc = (imp[1:] - imp[:-1]) / (imp[1:] + imp[:-1])
        twt = 2 * np.cumsum(thickness / vp[:-1])
        t = np.arange(trace.size) * dt
        spikes = np.zeros(trace.size)
        for r, t0 in zip(rc, twt):
            spikes += r * np.sinc((t - t0) / dt)
        analytic = signal.hilbert(ricker(f0))
        wavelet = np.cos(np.deg2rad(phase)) * analytic.real - np.sin(np.deg2rad(phase)) * analytic.imag
        syn = np.convolve(spikes, wavelet, mode="same")
        syn *= signal.windows.tukey(len(syn), 0.1)
        return 1.0 - np.corrcoef(syn, trace)[0, 1]

    trace = np.convolve(rng.standard_normal(128), ricker(25.0), "same")
    m0 = np.array([1.8, 2.3, 2.1, 2.9, 3.4, 24.0, 15.0])
    return misfit, (m0, np.array([0.08, 0.11, 0.09, 0.15]), trace)


def porous_absorber():
    """Acoustics: absorption of a layered porous lining by the transfer-matrix method."""
    rho0, c0 = 1.204, 343.0

    def miki(f, sigma):
        X = 1e3 * f / sigma
        Zc = rho0 * c0 * (1 + 5.50 * X**-0.632 - 8.43j * X**-0.632)
        k = 2 * np.pi * f / c0 * (1 + 7.81 * X**-0.618 - 11.41j * X**-0.618)
        return Zc, k

    def reflected_level(layers, freqs):
        T = np.tile(np.eye(2, dtype=complex), (len(freqs), 1, 1))
        for d_cm, log_sigma in layers:
            Zc, k = miki(freqs, 10**log_sigma)
            kd = k * d_cm / 100
            Ti = np.empty((len(freqs), 2, 2), dtype=complex)
            Ti[:, 0, 0] = Ti[:, 1, 1] = np.cos(kd)
            Ti[:, 0, 1] = 1j * Zc * np.sin(kd)
            Ti[:, 1, 0] = 1j * np.sin(kd) / Zc
            T = np.matmul(T, Ti)
        Zs = T[:, 0, 0] / T[:, 1, 0]
        R = (Zs - rho0 * c0) / (Zs + rho0 * c0)
        return 10 * np.log10(np.trapezoid(abs(R) ** 2, np.log2(freqs)))

    return reflected_level, ([(2.0, 3.8), (1.5, 4.5), (3.0, 4.1)], 125 * 2 ** (np.arange(16) / 3))


def grape_gate():
    """Quantum control: GRAPE infidelity of a CNOT under piecewise-constant drives."""
    rng = np.random.default_rng(104)
    si = np.eye(2)
    sx = np.array([[0, 1], [1, 0]], dtype=complex)
    sy = np.array([[0, -1j], [1j, 0]])
    sz = np.diag([1.0, -1.0])
    H0 = 0.8 * np.kron(sz, sz)
    Hc = [np.kron(sx, si), np.kron(si, sx), np.kron(si, sy)]

    def infidelity(amps, target, dt):
        props = []
        for u in amps:
            H = H0 + sum(uk * Hk for uk, Hk in zip(u, Hc))
            props.append(la.expm(-1j * dt * H))
        U = reduce(np.dot, reversed(props))
        overlap = np.trace(target.conj().T @ U) / U.shape[0]
        return 1 - np.abs(overlap) ** 2 + 1e-3 * np.linalg.norm(np.diff(amps, axis=0)) ** 2

    return infidelity, (rng.uniform(-1, 1, (8, 3)), la.block_diag(si, sx), 0.3)


def batch_reactor():
    """Chemical kinetics: Arrhenius parameters of a mass-action network in a heated batch reactor."""
    rng = np.random.default_rng(105)
    species = ["A", "B", "C", "D"]
    reactions = [({"A": 1, "B": 1}, {"C": 1}), ({"C": 1}, {"A": 1, "B": 1}), ({"C": 2}, {"D": 1})]
    R = constants.R / 1000

    def production(conc, k):
        wdot = defaultdict(float)
        for kj, (reactants, products) in zip(k, reactions):
            q = kj * math.prod(conc[s] ** nu for s, nu in reactants.items())
            for s, nu in reactants.items():
                wdot[s] -= nu * q
            for s, nu in products.items():
                wdot[s] += nu * q
        return wdot

    def sse(x, run):
        lnk_ref, Ea = x.reshape(2, -1)
        conc = dict(zip(species, [1.0, 0.8, 0.0, 0.0]))
        err = []
        for row in run.itertuples():
            k = [math.exp(a - e / R * (1 / row.temp - 1 / 330.0)) for a, e in zip(lnk_ref, Ea)]
            w = production(conc, k)
            w = production({s: c + 0.5 * row.step * w[s] for s, c in conc.items()}, k)
            for s in species:
                conc[s] += row.step * w[s]
            err.append(conc["C"] - row.c_meas)
        return math.fsum(e * e for e in err)

    run = pd.DataFrame({"step": 0.2, "temp": np.linspace(320, 345, 15), "c_meas": rng.uniform(0.2, 0.4, 15)})
    return sse, (np.array([0.1, -1.5, -0.7, 35.0, 50.0, 42.0]), run)


def population_pk():
    """Pharmacokinetics: MAP objective of a one-compartment oral model with repeated doses."""
    rng = np.random.default_rng(106)
    df = pd.DataFrame({"ID": np.repeat([1, 2], 6), "TIME": np.tile([0.5, 2, 6, 11, 14, 26], 2)})
    df["WT"] = np.repeat([58.0, 91.0], 6)
    df["DV"] = rng.lognormal(0.8, 0.3, len(df))
    omega = np.array([[0.09, 0.03], [0.03, 0.06]])

    def ofv(params, df, doses):
        tvcl, tvv, ka = np.exp(params["theta"])
        total = 0.0
        for i, (_, subj) in enumerate(df.groupby("ID")):
            eta = params["eta"][i]
            wt = subj["WT"].iloc[0] / 70
            cl, v = tvcl * wt**0.75 * np.exp(eta[0]), tvv * wt * np.exp(eta[1])
            ke = cl / v
            t = subj["TIME"].to_numpy()
            ipred = np.zeros_like(t)
            for t_dose, amt in doses:
                on = t > t_dose
                tad = t[on] - t_dose
                ipred[on] += amt * ka / (v * (ka - ke)) * (np.exp(-ke * tad) - np.exp(-ka * tad))
            sd = np.sqrt(0.01 + (params["prop"] * ipred) ** 2)
            total -= 2 * stats.norm.logpdf(subj["DV"].values, ipred, sd).sum()
            total -= 2 * stats.multivariate_normal.logpdf(eta, mean=np.zeros(2), cov=omega)
        return total

    params = {"theta": np.log([3.0, 35.0, 1.2]), "eta": rng.normal(0, 0.2, (2, 2)), "prop": 0.3}
    return ofv, (params, df, [(0.0, 100.0), (12.0, 100.0), (24.0, 100.0)])


def truss_sizing():
    """Structural FEM: compliance and aggregated stress of the ten-bar truss."""
    nodes = np.array([[2, 1], [2, 0], [1, 1], [1, 0], [0, 1], [0, 0]], dtype=float)
    bars = [(4, 2), (2, 0), (5, 3), (3, 1), (2, 3), (0, 1), (4, 3), (5, 2), (2, 1), (3, 0)]

    def objective(area, nodes, bars, E=200.0):
        ndof = nodes.size
        K = np.zeros((ndof, ndof))
        B = np.zeros((len(bars), ndof))
        for e, (i, j) in enumerate(bars):
            d = nodes[j] - nodes[i]
            L = np.linalg.norm(d)
            nn = np.outer(d, d) / L**2
            dofs = [2 * i, 2 * i + 1, 2 * j, 2 * j + 1]
            K[np.ix_(dofs, dofs)] += E * area[e] / L * np.block([[nn, -nn], [-nn, nn]])
            B[e, dofs] = np.r_[-d, d] / L**2
        F = np.zeros(ndof)
        F[[3, 7]] = -1.0
        free = np.setdiff1d(np.arange(ndof), [8, 9, 10, 11])
        U = np.zeros(ndof)
        U[free] = la.solve(K[free][:, free], F[free], assume_a="pos")
        return F @ U + 0.05 * np.linalg.norm(E * B @ U, 8) + 0.01 * area.sum()

    return objective, (np.random.default_rng(107).uniform(0.8, 2.0, 10), nodes, bars)


def state_estimation():
    """Power systems: weighted least-squares AC state estimation with an unknown transformer tap."""
    rng = np.random.default_rng(108)
    branch = [(0, 1, 0.02, 0.06, 0.06), (0, 2, 0.08, 0.24, 0.05), (1, 2, 0.06, 0.18, 0.04), (2, 3, 0.01, 0.1, 0.0)]
    nb = 4

    def make_ybus(tap, shift):
        Y = np.zeros((nb, nb), dtype=np.complex128)
        for f, t, r, x, b in branch:
            ys = 1 / complex(r, x)
            a = cmath.rect(tap, math.radians(shift)) if b == 0 else 1.0
            Y[f, f] += (ys + 0.5j * b) / abs(a) ** 2
            Y[t, t] += ys + 0.5j * b
            Y[f, t] -= ys / np.conj(a)
            Y[t, f] -= ys / a
        return Y

    def wls(x, z, sigma):
        Vm, Va = x[:nb], np.insert(x[nb:-2], 0, 0.0)
        V = Vm * np.exp(1j * Va)
        current = make_ybus(*x[-2:]).dot(V)
        S = V * np.conj(current)
        r = z - np.r_[S.real, S.imag, np.abs(V), np.angle(current[1])]
        return r.T @ np.diag(sigma**-2) @ r

    x0 = np.array([1.04, 1.02, 0.99, 0.97, -0.03, -0.07, -0.11, 0.98, 1.5])
    z = np.r_[rng.normal(0, 0.3, 8), rng.normal(1, 0.01, 4), 2.5]
    return wls, (x0, z, np.repeat([0.1, 0.02, 0.3], [8, 4, 1]))


def pid_tuning():
    """Control engineering: H2 disturbance cost and sensitivity peak of a filtered PID loop."""

    def cost(gains, num_p, den_p, w):
        kp, ki, kd, tf = gains
        num_c, den_c = [kp * tf + kd, kp + ki * tf, ki], [tf, 1, 0]
        den_l = np.polymul(den_c, den_p)
        char = np.polyadd(den_l, np.polymul(num_c, num_p))
        S = np.polyval(den_l, 1j * w) / np.polyval(char, 1j * w)
        A = la.companion(char)
        n = len(A)
        B = np.eye(n, 1)
        num_d = np.polymul(num_p, den_c) / char[0]
        C = np.atleast_2d(np.pad(num_d, (n - len(num_d), 0)))
        P = la.solve_continuous_lyapunov(A, -B @ B.T)
        return np.sqrt((C @ P @ C.T).item()) + 0.2 * np.max(np.abs(S))

    return cost, (np.array([2.0, 0.9, 1.1, 0.2]), [1.0], [1.0, 3.0, 3.0, 1.0], np.logspace(-1, 1, 20))


def graded_response():
    """Psychometrics: marginal likelihood of a graded response model by Gauss-Hermite quadrature."""
    rng = np.random.default_rng(110)
    responses = rng.integers(0, 4, (40, 5))
    responses[rng.random(responses.shape) < 0.1] = -1

    def deviance(items, responses, n_quad=15):
        theta, w = np.polynomial.hermite_e.hermegauss(n_quad)
        w /= w.sum()
        like = np.ones((responses.shape[0], n_quad))
        for j, (a, *steps) in enumerate(items):
            b = np.cumsum([steps[0], *np.exp(steps[1:])])
            star = special.ndtr(a * np.subtract.outer(theta, b))
            prob = -np.diff(star, axis=1, prepend=1, append=0)
            seen = np.flatnonzero(responses[:, j] >= 0)
            like[seen] *= prob.T[responses[seen, j]]
        return -2 * np.log(like @ w).sum() - 2 * stats.lognorm.logpdf(items[:, 0], s=0.5).sum()

    items = np.column_stack([rng.uniform(0.5, 1.1, 5), rng.normal(-1, 0.2, 5), rng.normal(0, 0.2, (5, 2))])
    return deviance, (items, responses)


def felsenstein_pruning():
    """Phylogenetics: GTR likelihood of an alignment by recursive pruning."""
    rng = np.random.default_rng(111)
    tree = (("human", "chimp"), ("mouse", "rat"), "dog")
    root = rng.choice(list("ACGT"), 30)
    aln = {
        name: "".join(np.where(rng.random(30) < 0.2, rng.choice(list("ACGT"), 30), root))
        for name in ["human", "chimp", "mouse", "rat", "dog"]
    }

    def neg_lnl(params, tree, aln):
        pi = special.softmax(np.append(params["freqs"], 0.0))
        S = np.zeros((4, 4))
        S[np.triu_indices(4, 1)] = np.append(params["rates"], 1.0)
        Q = (S + S.T) * pi
        np.fill_diagonal(Q, -Q.sum(axis=1))
        Q /= -np.dot(pi, Q.diagonal())
        lam, U = np.linalg.eig(Q)
        Uinv = np.linalg.inv(U)
        lengths = iter(params["brlen"])

        def partial(node):
            if isinstance(node, str):
                return np.eye(4)[["ACGT".index(c) for c in aln[node]]]
            messages = []
            for child in node:
                P = np.real(U @ np.diag(np.exp(lam * next(lengths))) @ Uinv)
                messages.append(partial(child) @ P.T)
            return np.prod(messages, axis=0)

        return -np.sum(np.log(partial(tree).dot(pi)))

    params = {
        "freqs": np.array([0.2, -0.3, 0.1]),
        "rates": np.array([1.2, 3.5, 0.7, 0.9, 4.6]),
        "brlen": rng.uniform(0.08, 0.3, 7),
    }
    return neg_lnl, (params, tree, aln)


def movement_hmm():
    """Animal movement: two-state HMM with gamma step lengths and von Mises turning angles."""
    rng = np.random.default_rng(112)
    track = pd.DataFrame({"step": rng.gamma(2.0, 0.7, 35), "angle": rng.vonmises(0, 1.0, 35)})
    track.loc[[4, 19], "step"] = np.nan

    def nllk(wpar, track, N=2):
        mean, sd, kappa = np.exp(wpar[: 3 * N]).reshape(3, N)
        gamma = np.eye(N)
        gamma[~np.eye(N, dtype=bool)] = np.exp(wpar[3 * N :])
        gamma /= gamma.sum(1)[:, None]
        delta = np.linalg.solve((np.eye(N) - gamma + 1).T, np.ones(N))
        ok = track["step"].notna().to_numpy()
        step, angle = track.loc[ok, ["step", "angle"]].to_numpy().T
        probs = np.ones((len(track), N))
        for s in range(N):
            p_step = stats.gamma.pdf(step, a=(mean[s] / sd[s]) ** 2, scale=sd[s] ** 2 / mean[s])
            probs[ok, s] = p_step * np.exp(kappa[s] * np.cos(angle)) / (2 * np.pi * special.i0(kappa[s]))
        phi, llk = delta, 0
        for p in probs:
            phi = phi @ gamma * p
            scale = phi.sum()
            llk += math.log(scale)
            phi /= scale
        return -llk

    return nllk, (np.log([0.6, 2.0, 0.4, 1.1, 0.5, 2.0, 0.2, 0.3]), track)


def mortality_graduation():
    """Actuarial science: Gompertz-Makeham graduation anchored to a quoted annuity factor."""
    rng = np.random.default_rng(113)
    table = pd.DataFrame({"exposure": rng.uniform(500, 2000, 30)}, index=pd.RangeIndex(65, 95, name="age"))
    table["deaths"] = rng.poisson(table.exposure * 0.012 * np.exp(0.1 * np.arange(30)))

    def objective(params, table, quote, interest):
        makeham, level, slope = params
        lt = table.copy()
        lt["mu"] = np.exp(makeham) + np.exp(level + slope * (lt.index.values - 80) / 10)
        lt["qx"] = -np.expm1(-lt["mu"])
        lt["tpx"] = (1 - lt["qx"]).cumprod().shift(1, fill_value=1.0)
        annuity = (lt["tpx"] * (1 + interest) ** -np.arange(len(lt))).sum()
        expected = lt["exposure"] * lt["mu"]
        deviance = 2 * (special.xlogy(lt["deaths"], lt["deaths"] / expected) - lt["deaths"] + expected).sum()
        return deviance + 10 * (annuity - quote) ** 2

    return objective, (np.array([-6.0, -3.05, 1.05]), table, 13.5, 0.03)


def risk_parity():
    """Portfolio management: risk-parity dispersion with tail-loss, drawdown and turnover terms."""
    rng = np.random.default_rng(114)
    returns = pd.DataFrame(rng.normal(0.004, 0.03, (36, 6)), columns=["SPY", "EFA", "EEM", "TLT", "GLD", "VNQ"])

    def objective(x, returns, held):
        w = x / np.sum(x)
        cov = returns.cov().values * 12
        vol = np.sqrt(np.linalg.multi_dot([w, cov, w]))
        contrib = np.multiply(w, cov @ w) / vol**2
        pnl = returns.values @ w
        cvar = -pnl[pnl <= np.percentile(pnl, 10)].mean()
        wealth = np.cumprod(1 + pnl)
        max_dd = -(wealth / np.maximum.accumulate(wealth) - 1).min()
        sharpe = np.sqrt(12) * pnl.mean() / pnl.std(ddof=1)
        return contrib.var() + cvar + 0.5 * max_dd - 0.05 * sharpe + 0.01 * np.linalg.norm(w - held, 1)

    return objective, (np.array([0.28, 0.1, 0.07, 0.24, 0.13, 0.22]), returns, np.full(6, 1 / 6))


def camera_calibration():
    """Computer vision: robust reprojection error of a distorted pinhole camera over three views."""
    rng = np.random.default_rng(115)
    board = np.zeros((12, 3))
    board[:, :2] = 0.2 * np.mgrid[0:4, 0:3].T.reshape(-1, 2)

    def project(points, pose, intrinsics):
        fx, fy, cx, cy, k1, k2 = intrinsics
        cam = Rotation.from_rotvec(pose[:3]).apply(points) + pose[3:]
        xy = cam[:, :2] / cam[:, 2, np.newaxis]
        r2 = np.einsum("ij,ij->i", xy, xy)
        xy *= (1 + k1 * r2 + k2 * r2**2)[:, np.newaxis]
        K = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        return (np.c_[xy, np.ones(len(xy))] @ K.T)[:, :2]

    def cost(x, board, corners):
        res = [(project(board, pose, x[:6]) - uv).ravel() for pose, uv in zip(x[6:].reshape(-1, 6), corners)]
        return special.pseudo_huber(2.0, np.concatenate(res)).sum()

    poses = rng.normal(0, 0.2, (3, 6)) + [0, 0, 0, -0.3, -0.2, 2.0]
    x0 = np.r_[520.0, 515.0, 320.0, 240.0, -0.2, 0.05, poses.ravel()]
    corners = [project(board, pose, x0[:6]) + rng.normal(1, 3, (12, 2)) for pose in poses]
    return cost, (x0, board, corners)


def plate_motion():
    """Geodesy: Euler pole and a locked fault fitted to GNSS velocities on the WGS84 ellipsoid."""
    rng = np.random.default_rng(116)
    sites = np.zeros(10, dtype=[("lat", float), ("lon", float), ("ve", float), ("vn", float)])
    sites["lat"], sites["lon"] = rng.uniform(39.8, 41.4, 10), rng.uniform(29, 36, 10)
    sites["ve"], sites["vn"] = rng.normal(-14, 4, 10), rng.normal(0, 3, 10)
    a, e2 = 6378.137, 6.69437999014e-3

    def chi2(m, sites):
        plat, plon, rate, slip, depth = m
        plat, plon = map(math.radians, (plat, plon))
        axis = [math.cos(plat) * math.cos(plon), math.cos(plat) * math.sin(plon), math.sin(plat)]
        omega = np.radians(rate) * np.array(axis)
        out = 0.0
        for s in sites:
            phi, lam = np.radians([s["lat"], s["lon"]])
            sp, cp, sl, cl = np.sin(phi), np.cos(phi), np.sin(lam), np.cos(lam)
            N = a / math.sqrt(1 - e2 * sp**2)
            v = np.cross(omega, (N * cp * cl, N * cp * sl, N * (1 - e2) * sp))
            ve, vn = np.dot([[-sl, cl, 0], [-sp * cl, -sp * sl, cp]], v)
            ve += slip / math.pi * math.atan(111.2 * (s["lat"] - 40.7) / depth)
            out += pow(math.hypot(ve - s["ve"], vn - s["vn"]) / 1.5, 2)
        return out

    return chi2, (np.array([30.8, 32.1, 0.9, 12.0, 15.0]), sites)


def energy_balance():
    """Climate science: diffusive energy-balance model with ice-albedo feedback, tuned to zonal means."""
    rng = np.random.default_rng(117)

    class EBM:
        def __init__(self, A, B, D, a0, ai, nlat=18):
            self.A, self.B, self.a0, self.ai = A, B, a0, ai
            edges = np.linspace(-1, 1, nlat + 1)
            self.x = 0.5 * (edges[1:] + edges[:-1])
            self.k = D * (1 - edges**2) * (nlat / 2) ** 2
            self.insolation = 340.25 * (1 - 0.482 * special.eval_legendre(2, self.x))
            self.T = 28 - 45 * self.x**2

        @property
        def albedo(self):
            return self.a0 + (self.ai - self.a0) * 0.5 * special.erfc((self.T + 10) / 6)

        def step(self, heat_capacity=30.0):
            ab = np.zeros((3, self.x.size))
            ab[0, 1:] = ab[2, :-1] = -self.k[1:-1]
            ab[1] = heat_capacity + self.B + self.k[1:] + self.k[:-1]
            rhs = heat_capacity * self.T + self.insolation * (1 - self.albedo) - self.A
            self.T = la.solve_banded((1, 1), ab, rhs)

    def rmse(params, lat, observed):
        model = EBM(**params)
        for _ in range(20):
            model.step()
        T = np.interp(lat, np.rad2deg(np.arcsin(model.x)), model.T)
        return np.average((T - observed) ** 2, weights=np.cos(np.deg2rad(lat))) ** 0.5

    lat = np.arange(-60.0, 61.0, 15.0)
    observed = 27 - 38 * np.sin(np.deg2rad(lat)) ** 2 + rng.normal(0, 1, lat.size)
    return rmse, (dict(A=210.0, B=2.0, D=0.55, a0=0.3, ai=0.62), lat, observed)


@dataclass
class Wing:
    chord: np.ndarray
    twist: np.ndarray
    span: float
    alpha: float


def lifting_line():
    """Aerodynamics: induced plus profile drag of a splined wing by Prandtl's lifting line."""

    def drag(wing, cl_target, n=12):
        knots = np.linspace(0, 1, len(wing.chord))
        theta = np.linspace(np.pi / (2 * n), np.pi / 2, n)
        eta = np.cos(theta)
        c = CubicSpline(knots, wing.chord)(eta)
        alpha = np.radians(wing.alpha + np.interp(eta, knots, wing.twist))
        odd = np.arange(1, 2 * n, 2)
        mu = np.pi * c / (2 * wing.span)
        M = np.sin(np.outer(theta, odd)) * (np.outer(mu, odd) + np.sin(theta)[:, None])
        A = np.linalg.lstsq(M, mu * alpha * np.sin(theta), rcond=None)[0]
        AR = wing.span / simpson(wing.chord, x=knots)
        CL, CDi = np.pi * AR * A[0], np.pi * AR * np.inner(odd, A**2)
        cf = 0.455 / np.log10(2e6 * c) ** 2.58
        return 1e4 * (CDi + 2.4 * np.mean(cf)) + 2e3 * (CL - cl_target) ** 2

    return drag, (Wing(np.array([1.6, 1.5, 1.3, 1.05, 0.7]), np.array([1.0, 0.6, 0.0, -0.8, -2.0]), 11.0, 5.0), 0.5)


def battery_ecm():
    """Battery engineering: equivalent-circuit voltage error with Butler-Volmer loss and an OCV table."""
    rng = np.random.default_rng(119)
    amps = np.repeat([2.0, 0.0, -1.0, 3.0], 9)
    log = pd.DataFrame({"current": amps, "voltage": 3.85 - 0.05 * amps + rng.normal(0, 0.004, 36)})
    soc_pts = np.linspace(0, 1, 6)
    ocv_pts = np.array([3.0, 3.55, 3.66, 3.81, 3.98, 4.2])

    def rmse_mv(p, log, dt=10.0):
        i = log["current"].to_numpy()
        soc = p["soc0"] - cumulative_trapezoid(i, dx=dt, initial=0) / (3600 * p["capacity"])
        v = np.interp(soc, soc_pts, ocv_pts) - 1e-3 * p["r0"] * i
        v -= 2 * constants.k * 298.15 / constants.e * np.arcsinh(i / (2 * p["i0"]))
        for r, tau in p["rc"]:
            decay = np.exp(-dt / tau)
            v -= signal.lfilter([0, 1e-3 * r * (1 - decay)], [1, -decay], i)
        return 1000 * np.sqrt(np.mean((v - log["voltage"]) ** 2))

    p = {"soc0": 0.72, "capacity": 2.5, "r0": 22.0, "i0": 2.0, "rc": [(12.0, 15.0), (18.0, 120.0)]}
    return rmse_mv, (p, log)


def nmr_lineshape():
    """NMR spectroscopy: phase an apodised FID and fit Voigt lines on a polynomial baseline."""
    rng = np.random.default_rng(120)
    sw, n = 200.0, 64
    t = np.arange(n) / sw
    fid = sum(a * np.exp((2j * np.pi * f - 14) * t + 0.3j) for a, f in [(1.0, -35.0), (0.6, 22.0)])
    fid += 0.02 * (rng.standard_normal(n) + 1j * rng.standard_normal(n))

    def residual(params, fid):
        p0, p1, lb = params["processing"]
        data = fid * np.exp(-np.pi * lb * t)
        data[0] *= 0.5
        spec = fft.fftshift(fft.fft(data, n=2 * n)) / sw
        hz = fft.fftshift(fft.fftfreq(2 * n, 1 / sw))
        spec *= np.exp(1j * np.deg2rad(p0 + p1 * hz / sw))
        model = 1e-3 * Polynomial(params["baseline"])(hz / sw)
        for area, centre, sigma, gamma in params["peaks"]:
            z = (hz - centre + 1j * gamma) / (sigma * np.sqrt(2))
            model += area * special.wofz(z).real / (sigma * np.sqrt(2 * np.pi))
        return 1e3 * np.sum((np.real(spec) - model) ** 2)

    params = {
        "processing": [-10.0, 6.0, 2.0],
        "baseline": np.array([0.5, -0.3, 0.2]),
        "peaks": np.array([[0.45, -34.0, 1.5, 2.5], [0.33, 22.6, 1.2, 3.0]]),
    }
    return residual, (params, fid)


def emission_tomography():
    """Tomography: penalised Poisson likelihood with a rotate-and-sum projector and detector blur."""
    rng = np.random.default_rng(121)

    def forward(image, angles):
        padded = np.pad(image, 2)
        sino = np.empty((len(angles), padded.shape[1]))
        for k, angle in enumerate(angles):
            sino[k] = ndimage.rotate(padded, angle, reshape=False, order=1).sum(axis=0)
        return ndimage.gaussian_filter1d(sino, 0.7, axis=1) + 0.2

    def objective(image, counts, angles, beta):
        penalty = sum(np.log(np.cosh(np.diff(image, axis=ax))).sum() for ax in range(image.ndim))
        return special.kl_div(counts, forward(image, angles)).sum() + beta * penalty

    angles = np.linspace(0, 180, 6, endpoint=False)
    counts = rng.poisson(forward(rng.uniform(1, 5, (5, 5)), angles))
    return objective, (rng.uniform(2, 4, (5, 5)), counts, angles, 0.2)


Driver = namedtuple("Driver", "v0 headway s0 accel decel")


def car_following():
    """Traffic flow: calibrate the Intelligent Driver Model to a measured gap trajectory."""
    rng = np.random.default_rng(122)
    dt = 0.5
    v_lead = 14 + 3 * np.sin(0.3 * np.arange(36))
    x_lead = 30 + dt * np.cumsum(v_lead)

    class Vehicle:
        length = 4.5

        def __init__(self, driver, x, v):
            self.driver, self.x, self.v = driver, x, v

        def follow(self, x_lead, v_lead):
            d = self.driver
            gap = x_lead - self.x - self.length
            dynamic = self.v * d.headway + self.v * (self.v - v_lead) / (2 * math.sqrt(d.accel * d.decel))
            acc = d.accel * (1 - math.pow(self.v / d.v0, 4) - ((d.s0 + max(0, dynamic)) / gap) ** 2)
            acc = max(acc, -9.0)
            if self.v + acc * dt < 0:
                self.x -= 0.5 * self.v**2 / acc
                self.v = 0.0
            else:
                self.x += self.v * dt + 0.5 * acc * dt**2
                self.v += acc * dt
            return gap

    def gap_error(driver, x_lead, v_lead, observed):
        car = Vehicle(driver, x=5.0, v=13.0)
        gaps = np.fromiter(map(car.follow, x_lead, v_lead), dtype=float)
        return np.mean(np.log(gaps / observed) ** 2)

    return gap_error, (Driver(28.0, 1.3, 2.0, 1.2, 1.8), x_lead, v_lead, 1.6 * v_lead + rng.normal(0, 1, 36))


def integral_projection():
    """Plant ecology: match the growth rate and stable sizes of an integral projection model."""
    rng = np.random.default_rng(123)
    edges = np.linspace(0, 6, 21)
    observed, _ = np.histogram(rng.gamma(4, 0.5, 200), bins=edges)

    def loss(m, observed, growth_rate):
        z = (edges[:-1] + edges[1:]) / 2
        z0, z1 = np.meshgrid(z, z)
        survival = stats.logistic.cdf(m["surv"][0] + m["surv"][1] * z)
        G = stats.norm.pdf(z1, m["grow"][0] + m["grow"][1] * z0, m["grow_sd"])
        G /= G.sum(axis=0)  # no eviction
        recruits = np.diff(stats.norm.cdf(edges, *m["recruit"]))
        K = G * survival + np.outer(recruits, np.exp(np.polyval(m["fec"], z)))
        vals, vecs = np.linalg.eig(K)
        top = np.argmax(vals.real)
        stable = np.abs(vecs[:, top].real)
        return 10 * np.log(vals[top].real / growth_rate) ** 2 + stats.entropy(observed, stable)

    m = dict(surv=[-0.6, 0.5], grow=[0.9, 0.75], grow_sd=0.6, recruit=[1.0, 0.45], fec=[0.5, -1.8])
    return loss, (m, observed, 1.05)


def dendritic_cable():
    """Neuroscience: fit passive conductances of a branched compartmental neuron to a somatic EPSP."""
    rng = np.random.default_rng(124)
    parent = np.array([0, 1, 2, 2, 3, 4, 0])
    child = np.arange(1, 8)

    def mse(params, v_soma, dt=0.5, e_leak=-68.0):
        g_leak, g_axial, (g_syn, tau) = params
        W = sparse.coo_matrix((g_axial, (child, parent)), shape=(8, 8))
        W = W + W.T
        A = (sparse.diags(1 / dt + g_leak + np.asarray(W.sum(axis=1)).ravel()) - W).tocsc()
        v = np.full(8, e_leak)
        trace = np.empty(len(v_soma))
        for k in range(len(v_soma)):
            s = (k + 1) * dt / tau
            mg_block = 1 / (1 + np.exp(-0.062 * v[5]) / 3.57)
            b = v / dt + g_leak * e_leak
            b[5] -= g_syn * s * np.exp(1 - s) * (0.2 + mg_block) * v[5]
            v = spsolve(A, b)
            trace[k] = v[0]
        return np.square(trace - v_soma).mean()

    t = 0.5 * np.arange(1, 11)
    params = (rng.uniform(0.05, 0.15, 8), rng.uniform(0.8, 1.6, 7), (0.9, 1.8))
    return mse, (params, -68 + 2.5 * t * np.exp(-t / 5) + rng.normal(0, 0.1, 10))


def doublet_spot():
    """Lens design: polychromatic RMS spot radius of a cemented doublet by exact ray tracing."""
    r, phi = np.meshgrid([0.35, 0.7, 1.0], np.linspace(0, 2 * np.pi, 6, endpoint=False))
    pupil = np.stack([r * np.cos(phi), r * np.sin(phi), np.zeros_like(r)], axis=-1).reshape(-1, 3)
    glasses = [(1.5046, 0.00420), (1.6280, 0.01520), (1.0, 0.0)]

    def refract(pos, ray, c, mu):
        F = c * np.sum(pos * pos, axis=1) - 2 * pos[:, 2]
        G = ray[:, 2] - c * np.vecdot(pos, ray)
        cos_i = np.sqrt(G**2 - c * F)
        pos += (F / (G + cos_i))[:, None] * ray
        normal = -c * pos
        normal[:, 2] += 1
        sin2_t = mu**2 * (1 - cos_i**2)
        if np.any(sin2_t > 1):
            raise ValueError("total internal reflection")
        np.multiply(ray, mu, out=ray)
        ray += (np.sqrt(1 - sin2_t) - mu * cos_i)[:, None] * normal

    def merit(x, pupil, wavelengths):
        radii, thickness = np.hsplit(x, 2)
        hits = []
        for wl in wavelengths:
            pos = 1.2 * pupil
            ray = np.tile([0.0, math.sin(0.02), math.cos(0.02)], (len(pos), 1))
            n1 = 1.0
            for c, d, (a, b) in zip(np.reciprocal(radii), thickness, glasses):
                n2 = a + b / wl**2
                refract(pos, ray, c, n1 / n2)
                pos[:, 2] -= d
                n1 = n2
            hits.extend(pos[:, :2] - pos[:, [2]] * ray[:, :2] / ray[:, [2]])
        return 1e4 * np.sqrt(np.trace(np.cov(hits, rowvar=False, bias=True)))

    return merit, (np.array([6.2, -4.5, -12.8, 0.4, 0.25, 9.4]), pupil, (0.4861, 0.5876, 0.6563))


PROGRAMS = {
    factory.__name__: factory
    for factory in [
        radial_velocity,
        synthetic_seismogram,
        porous_absorber,
        grape_gate,
        batch_reactor,
        population_pk,
        truss_sizing,
        state_estimation,
        pid_tuning,
        graded_response,
        felsenstein_pruning,
        movement_hmm,
        mortality_graduation,
        risk_parity,
        camera_calibration,
        plate_motion,
        energy_balance,
        lifting_line,
        battery_ecm,
        nmr_lineshape,
        emission_tomography,
        car_following,
        integral_projection,
        dendritic_cable,
        doublet_spot,
    ]
}
