"""Further models of the kinds in arrays.py, for the same timer."""

import numpy
import scipy


def _normal(seed):
    return numpy.random.default_rng(seed).standard_normal


def deconvolution(np=numpy, sp=scipy, n=1 << 16):
    """One long real transform and its inverse."""
    normal = _normal(0)

    def fn(x, response, seen):
        return np.sum((np.fft.irfft(np.fft.rfft(x) * response) - seen) ** 2)

    return fn, (normal(n), numpy.fft.rfft(numpy.exp(-numpy.arange(n) / 50)), normal(n))


def spectrogram(np=numpy, sp=scipy):
    """Many short real transforms."""
    normal = _normal(1)

    def fn(frames, window, target):
        power = np.abs(np.fft.rfft(frames * window)) ** 2
        return np.mean((np.log(power + 1e-3) - target) ** 2)

    return fn, (normal((400, 512)), numpy.hanning(512), normal((400, 257)))


def split_step(np=numpy, sp=scipy, n=1024, steps=40):
    """A pulse in a nonlinear fibre."""
    dispersion = numpy.exp(-20j * numpy.fft.fftfreq(n) ** 2)

    def fn(shape, target):
        u = shape + 0j
        for _ in range(steps):
            u = np.fft.ifft(np.fft.fft(u) * dispersion)
            u = u * np.exp(0.01j * np.abs(u) ** 2)
        return np.sum((np.abs(u) - target) ** 2)

    return fn, (1.1 + numpy.sin(numpy.arange(n) / 40), numpy.ones(n))


def impedance(np=numpy, sp=scipy):
    """A circuit with a diffusion element: complex roots, powers and tanh."""
    omega = numpy.geomspace(1e-2, 1e4, 20_000)

    def fn(p, omega, seen):
        s = 1j * omega
        root = np.sqrt(s * p[0])
        z = p[1] + 1 / (1 / (p[2] + p[3] * np.tanh(root) / root) + p[4] * s ** p[5])
        return np.sum(np.abs(np.log(z) - seen) ** 2)

    return fn, (numpy.array([2.0, 0.1, 1.0, 0.5, 0.01, 0.8]), omega, numpy.log(1 + 1 / (1 + 1j * omega)))


def beamformer(np=numpy, sp=scipy):
    """Complex matrix products."""
    normal = _normal(2)

    def fn(phases, channel):
        gain = np.abs(channel @ np.exp(1j * phases)) ** 2
        return -np.sum(np.log1p(gain))

    return fn, (normal((128, 64)), normal((512, 128)) + 1j * normal((512, 128)))


def elasticity(np=numpy, sp=scipy, cells=20_000):
    """Determinants and inverses of 3 by 3 matrices."""
    normal = _normal(3)

    def fn(shapes, rest):
        f = shapes @ np.linalg.inv(rest)
        volume = np.linalg.det(f)
        return np.sum(np.sum(f * f, axis=(1, 2)) - 2 * np.log(volume) + 5 * (volume - 1) ** 2)

    return fn, tuple(numpy.eye(3) + 0.05 * normal((cells, 3, 3)) for _ in range(2))


def panel_likelihood(np=numpy, sp=scipy, groups=5_000):
    """Cholesky factors and solves of 6 by 6 covariances."""
    normal = _normal(4)

    def fn(loadings, z, y):
        scaled = z @ loadings
        covariance = scaled @ np.swapaxes(scaled, 1, 2) + np.eye(6)
        spread = np.sum(np.log(np.diagonal(np.linalg.cholesky(covariance), axis1=1, axis2=2)))
        return spread + 0.5 * np.sum(y * np.linalg.solve(covariance, y))

    return fn, (normal((3, 3)), normal((groups, 6, 3)), normal((groups, 6, 1)))


def anisotropy(np=numpy, sp=scipy, voxels=10_000):
    """Eigenvalues of 3 by 3 tensors."""

    def fn(root):
        values = np.linalg.eigvalsh(root @ np.swapaxes(root, 1, 2))
        return np.sum(np.std(values, axis=1) / np.mean(values, axis=1))

    return fn, (_normal(5)((voxels, 3, 3)),)


def multistate(np=numpy, sp=scipy, visits=2_000):
    """Transition matrices over uneven times."""
    rng = numpy.random.default_rng(6)

    def fn(log_rates, gaps, counts):
        rates = np.exp(log_rates) * (1 - np.eye(5))
        rates = rates - np.diag(rates.sum(1))
        return -np.sum(counts * np.log(sp.linalg.expm(gaps[:, None, None] * rates)))

    return fn, (rng.normal(-1, 0.3, (5, 5)), rng.uniform(0.2, 3, visits), rng.random((visits, 5, 5)))


def low_rank(np=numpy, sp=scipy):
    """A covariance, and the eigenvalues and singular values of mid-sized matrices."""
    normal = _normal(7)

    def fn(w, x):
        spectrum = np.linalg.eigvalsh(np.cov(x @ w, rowvar=False))
        return np.sum(np.log(spectrum)) + np.sum(np.linalg.svd(w, compute_uv=False))

    return fn, (normal((100, 80)), normal((8_000, 100)))


def topics(np=numpy, sp=scipy):
    """The entropy of Dirichlet distributions: gammaln, digamma and its slope."""

    def fn(log_alpha):
        alpha = np.exp(log_alpha)
        total = alpha.sum(1, keepdims=True)
        mean_log = sp.special.digamma(alpha) - sp.special.digamma(total)
        return np.sum(sp.special.gammaln(alpha) - (alpha - 1) * mean_log) - np.sum(sp.special.gammaln(total))

    return fn, (_normal(8)((2_000, 50)),)


def headings(np=numpy, sp=scipy, rows=200_000):
    """A von Mises regression: arctan2 and Bessel functions."""
    normal = _normal(9)

    def fn(w, x, angles):
        u, v = x @ w[0], x @ w[1]
        kappa = np.hypot(u, v)
        return -np.mean(kappa * (np.cos(angles - np.arctan2(v, u)) - 1) - np.log(sp.special.i0e(kappa)))

    return fn, (normal((2, 5)), normal((rows, 5)), normal(rows))


def volume_rendering(np=numpy, sp=scipy):
    """Cumulative products along rays."""
    normal = _normal(10)

    def fn(density, colour, seen):
        alpha = 1 - np.exp(-0.05 * np.exp(density))
        weights = alpha * np.cumprod(1 - alpha + 1e-10, axis=1)
        return np.sum((np.sum(weights * colour, axis=1) - seen) ** 2)

    return fn, (normal((4_096, 128)), normal((4_096, 128)), normal(4_096))


def shortfall(np=numpy, sp=scipy):
    """One long sort, and a running maximum."""
    normal = _normal(11)

    def fn(weights, returns):
        gains = returns @ weights
        wealth = np.cumsum(gains)
        return np.mean(np.sort(gains)[:5_000]) + np.mean(np.maximum.accumulate(wealth) - wealth)

    return fn, (normal(10), normal((100_000, 10)))


def line_shapes(np=numpy, sp=scipy):
    """Convolutions of a line and of an image."""
    normal = _normal(12)

    def fn(kernel, line, image):
        blurred = sp.signal.convolve2d(image, kernel[:49].reshape(7, 7), mode="same")
        return np.sum(np.convolve(line, kernel, "same") ** 2) + np.sum(np.tanh(blurred))

    return fn, (0.1 * normal(101), normal(50_000), normal((256, 256)))


MODELS = {
    build.__name__: build
    for build in (
        deconvolution, spectrogram, split_step, impedance, beamformer, elasticity, panel_likelihood, anisotropy,
        multistate, low_rank, topics, headings, volume_rendering, shortfall, line_shapes,
    )
}  # fmt: skip
