"""A second set of documented calls, like `library_calls`."""

import numpy as np
from library_calls import COUNTS, IMAGE, LABELS, PLANE, RGB, T, X, Y


def scipy_calls():
    from scipy import differentiate, fft, integrate, interpolate, linalg, ndimage, optimize, signal, spatial, stats
    from scipy import special as sp
    from scipy.spatial.transform import RigidTransform, Rotation

    class Parabola(stats.rv_continuous):
        def _pdf(self, x, c):
            return (c + x**2) / (c + 1 / 3)

    parabola, kde, tree = Parabola(a=0, b=1), stats.gaussian_kde(X[:, :2].T), spatial.cKDTree(PLANE, boxsize=1.0)
    mesh, radial = interpolate.LinearNDInterpolator(PLANE, Y), interpolate.RBFInterpolator(PLANE, Y, kernel="cubic")
    return {
        "a distribution of one's own": lambda p: parabola.cdf(p[2:], p[0]) + parabola.mean(p[1]),
        "truncnorm.logpdf": lambda p: stats.truncnorm.logpdf(T / 3, -p[0], 2 * p[1], scale=p[3]),
        "t.interval": lambda p: stats.t.interval(0.9, 3 + p[0], p[1], p[2]),
        "gamma.expect": lambda p: stats.gamma.expect(np.sqrt, (1 + p[0],), scale=p[1]),
        "beta.moment": lambda p: stats.beta(p[0], p[1]).moment(3),
        "poisson.entropy": lambda p: stats.poisson(3 * p[0]).entropy(),
        "norm.fit": lambda p: stats.norm.fit(X @ p),
        "multivariate_t": lambda p: stats.multivariate_t(p[:2], np.diag(p[2:]), df=4).logpdf(PLANE),
        "dirichlet.mean": lambda p: stats.dirichlet.mean(p),
        "wishart.logpdf": lambda p: stats.wishart.logpdf(np.diag(p[:2]), 3 + p[2], np.eye(2)),
        "Mixture": lambda p: stats.Mixture([stats.Normal(mu=p[0]), stats.Normal(sigma=p[1])]).pdf(T),
        "a fitted kde": lambda p: kde.logpdf(p.reshape(2, 2)),
        "kde.integrate_box_1d": lambda p: stats.gaussian_kde(X @ p).integrate_box_1d(0, 1),
        "describe": lambda p: stats.describe(X @ p).skewness,
        "f_oneway": lambda p: stats.f_oneway(X @ p, Y, T).statistic,
        "chisquare": lambda p: stats.chisquare([3, 5, 2, 4], 14 * p / p.sum()).pvalue,
        "jarque_bera": lambda p: stats.jarque_bera(X @ p).statistic,
        "trim_mean": lambda p: stats.trim_mean(X @ p, 0.2),
        "wasserstein_distance": lambda p: stats.wasserstein_distance(X @ p, Y),
        "yeojohnson_llf": lambda p: stats.yeojohnson_llf(p[0], Y),
        "theilslopes": lambda p: stats.theilslopes(X @ p, T).slope,
        "differential_entropy": lambda p: stats.differential_entropy(X @ p),
        "binned_statistic": lambda p: stats.binned_statistic(T, X @ p, bins=4).statistic,
        "spearmanr beside a gradient": lambda p: p * stats.spearmanr(np.floor(X @ p), Y).statistic,
        "mstats.winsorize": lambda p: stats.mstats.winsorize(X @ p, (0.1, 0.1)).mean(),
        "a masked mean": lambda p: np.ma.masked_array(X * p, X > 1).mean(axis=0).filled(0.0),
        "ellip": lambda p: signal.ellip(3, p[0], 40 * p[1], p[2], output="sos"),
        "bessel": lambda p: np.concatenate(signal.bessel(3, p[2])),
        "iirnotch": lambda p: signal.filtfilt(*signal.iirnotch(p[2], 5 * p[0]), Y),
        "sosfreqz": lambda p: np.abs(signal.freqz_sos(signal.butter(4, p[2], output="sos"), 16)[1]),
        "group_delay": lambda p: signal.group_delay((p, [1, 0.2]), 8)[1],
        "bode": lambda p: signal.bode(signal.TransferFunction([p[0]], [1, p[1], p[2]]), T)[1],
        "lsim": lambda p: signal.lsim(([p[0]], [1, p[1], p[2]]), Y, T - T[0])[1],
        "kaiser": lambda p: signal.windows.kaiser(9, 5 * p[0]),
        "chirp": lambda p: signal.chirp(T, p[0], 3.0, p[1]),
        "spectrogram": lambda p: signal.spectrogram(X @ p, nperseg=8)[2],
        "find_peaks": lambda p: (X @ p)[signal.find_peaks(X @ p)[0]].sum(),
        "medfilt": lambda p: signal.medfilt(X @ p, 5),
        "lombscargle": lambda p: signal.lombscargle(T, Y, 3 * p),
        "a fitted triangulation": lambda p: mesh(p.reshape(2, 2) / 4 + 0.3),
        "a fitted RBF": lambda p: radial(p.reshape(2, 2) / 2),
        "cubic griddata": lambda p: interpolate.griddata(PLANE, X @ p, ([0.5, 0.4], [0.5, 0.6]), "cubic"),
        "local RBF": lambda p: interpolate.RBFInterpolator(PLANE, Y, 9, p[2], "gaussian", 3 * p[0])(PLANE[:3] / 2),
        "Rbf": lambda p: interpolate.Rbf(*PLANE.T, X @ p, epsilon=p[2] / 4)([0.3, 0.4], [0.5, 0.2]),
        "splrep": lambda p: interpolate.splev(p, interpolate.splrep(T, X @ p, s=0), der=1),
        "InterpolatedUnivariateSpline": lambda p: interpolate.InterpolatedUnivariateSpline(T, X @ p).integral(1, 2),
        "make_smoothing_spline": lambda p: interpolate.make_smoothing_spline(T, X @ p, lam=0.1)(T[:5]),
        "KroghInterpolator": lambda p: interpolate.KroghInterpolator([0, 1, 2, 3], p)([0.5, 2.2]),
        "a periodic tree": lambda p: tree.query(p.reshape(2, 2) / 2, k=3)[0],
        "query_pairs": lambda p: np.sum(Y[spatial.KDTree(X * p).query_pairs(1.0, output_type="ndarray")]) * p,
        "ConvexHull": lambda p: spatial.ConvexHull(PLANE * p[:2]).volume,
        "as_davenport": lambda p: Rotation.from_rotvec(p[:3]).as_davenport([[1, 0, 0], [0, 1, 0], [1, 0, 1]], "e"),
        "RigidTransform": lambda p: RigidTransform.from_components(p[1:], Rotation.from_rotvec(p[:3])).apply(X[:, :3]),
        "kv by its order": lambda p: sp.kv(p[0] + 1, T),
        "elliptic integrals": lambda p: sp.ellipk(p[2]) + sp.ellipeinc(p[0], p[2]),
        "solve_discrete_are": lambda p: linalg.solve_discrete_are(X[:2, :2] * p[0], np.eye(2), np.eye(2), np.eye(2)),
        "orthogonal_procrustes": lambda p: linalg.orthogonal_procrustes(X * p, X[::-1])[0],
        "nnls": lambda p: optimize.nnls(X, X @ p + Y)[0],
        "linear_sum_assignment": lambda p: (X[:4] * p)[optimize.linear_sum_assignment(X[:4] * p)].sum(),
        "tanhsinh": lambda p: integrate.tanhsinh(lambda x: np.exp(-p[0] * x * x), 0, p[1]).integral,
        "derivative": lambda p: differentiate.derivative(np.sin, p).df,
        "dct": lambda p: fft.dct(X @ p, norm="ortho"),
        "ndimage.mean": lambda p: ndimage.mean(IMAGE ** p[0], (IMAGE > 0.5).astype(int), [0, 1]),
    }


def sklearn_calls():
    from sklearn import (
        cluster,
        covariance,
        decomposition,
        discriminant_analysis,
        ensemble,
        impute,
        kernel_ridge,
        linear_model,
        metrics,
        model_selection,
        naive_bayes,
        neighbors,
        preprocessing,
        svm,
    )
    from sklearn.kernel_approximation import RBFSampler

    bayes, lda = naive_bayes.GaussianNB().fit(X, LABELS), discriminant_analysis.LinearDiscriminantAnalysis()
    means, machine = cluster.KMeans(2, n_init=1, random_state=0).fit(X), svm.LinearSVC().fit(X, LABELS)
    forest, kernel = ensemble.RandomForestRegressor(3, random_state=0).fit(X, Y), svm.SVR().fit(X, Y)
    sampler, bayesian = RBFSampler(n_components=5, random_state=0).fit(X), linear_model.BayesianRidge().fit(X, Y)
    power, near = (
        preprocessing.PowerTransformer().fit(X),
        neighbors.KNeighborsRegressor(3, weights="distance").fit(X, Y),
    )
    lda.fit(X, LABELS)

    def validated(p):
        return model_selection.cross_val_score(linear_model.Ridge(alpha=p[0]), X, Y, cv=2)

    return {
        "GaussianNB": lambda p: bayes.predict_log_proba(X * p),
        "LinearDiscriminantAnalysis": lambda p: lda.predict_proba(X * p),
        "KMeans.transform": lambda p: means.transform(X * p),
        "LinearSVC": lambda p: machine.decision_function(X * p),
        "SVR": lambda p: kernel.predict(X * p),
        "a forest beside a gradient": lambda p: forest.predict(X) * p[0],
        "RBFSampler": lambda p: sampler.transform(X * p),
        "BayesianRidge": lambda p: bayesian.predict(X * p, return_std=True),
        "PowerTransformer": lambda p: power.transform(X * p),
        "KNeighborsRegressor": lambda p: near.predict(X[:3] * p),
        "MinMaxScaler": lambda p: preprocessing.MinMaxScaler().fit_transform(X + X**2 * p),
        "SimpleImputer": lambda p: impute.SimpleImputer().fit_transform(np.where(X > 1, np.nan, X * p)),
        "PCA.fit": lambda p: decomposition.PCA(2).fit(X * p).explained_variance_,
        "KernelRidge": lambda p: kernel_ridge.KernelRidge(p[0], kernel="rbf", gamma=p[2]).fit(X, Y).predict(X[:4]),
        "ledoit_wolf": lambda p: covariance.ledoit_wolf(X * p)[0],
        "euclidean_distances": lambda p: metrics.pairwise_distances(X[:4] * p, X[4:8]),
        "brier_score_loss": lambda p: metrics.brier_score_loss(LABELS, 1 / (1 + np.exp(-X @ p))),
        "explained_variance_score": lambda p: metrics.explained_variance_score(Y, X @ p, sample_weight=T),
        "median_absolute_error": lambda p: metrics.median_absolute_error(Y, X @ p),
        "silhouette_score": lambda p: metrics.silhouette_score(X * p, LABELS),
        "cross_val_score": validated,
    }


def statsmodels_calls():
    import pandas as pd
    import statsmodels.api as sm
    import statsmodels.formula.api as smf
    from statsmodels.stats import outliers_influence
    from statsmodels.tsa.filters import hp_filter

    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
    formula, choice = smf.ols("y ~ a + np.exp(b)", frame).fit(), sm.MNLogit(COUNTS % 3, X[:, :2])
    arima = sm.tsa.ARIMA(Y, order=(1, 0, 1))
    return {
        "a formula's predict": lambda p: formula.predict(frame.assign(a=frame.a * p[0], b=frame.b * p[1])),
        "MNLogit.loglike": choice.loglike,
        "ARIMA.loglike": lambda p: arima.loglike(p / 2),
        "Tweedie deviance": lambda p: sm.families.Tweedie(var_power=1.5).deviance(COUNTS, np.exp(X @ p / 3)),
        "pacf": lambda p: sm.tsa.pacf(X @ p, 3),
        "hpfilter": lambda p: hp_filter.hpfilter(X @ p, 10)[1],
        "seasonal_decompose": lambda p: sm.tsa.seasonal_decompose(X @ p, period=4).seasonal,
        "variance_inflation_factor": lambda p: outliers_influence.variance_inflation_factor(X + X**2 * p, 1),
        "mad": lambda p: sm.robust.mad(X @ p),
        "rsquared of a Series": lambda p: sm.OLS(np.sin(frame[list("abcd")] @ p), frame[["a", "b"]]).fit().rsquared,
    }


def astropy_calls():
    from astropy import coordinates, cosmology, stats, timeseries
    from astropy import units as u
    from astropy.modeling import models

    def falling(p):
        height, speed = 10 * p[0] * u.m, 0 * u.m / u.s
        for _ in range(5):
            speed += 30 * p[1] * u.imperial.ft / u.s**2 * (0.1 * u.s)
            height = height - speed * (100 * u.ms)
        return height.value

    def filled(p):
        out = np.zeros(4) * u.km
        out[1:] = p[:3] * u.m
        return np.cumsum(out).cgs.value

    def separation(p):
        there = coordinates.SkyCoord(ra=40 * p[0] * u.deg, dec=20 * p[1] * u.deg)
        return there.separation(coordinates.SkyCoord(10 * u.deg, 5 * u.deg)).deg

    return {
        "a loop with units": falling,
        "filling a quantity": filled,
        "statistics with units": lambda p: (np.std(X @ p * u.km) + np.linalg.norm(p * u.m) + np.max(p * u.cm)).value,
        "where with units": lambda p: np.where(p * u.km > 800 * u.m, p * u.km, 5 * u.m).to_value(u.m),
        "trapezoid with units": lambda p: np.trapezoid(X @ p * u.W, T * u.h).to(u.kJ).value,
        "a ratio as a float": lambda p: float(p[0] * u.km / (p[1] * u.m)),
        "magnitudes": lambda p: (p * u.Jy).to(u.ABmag).value,
        "temperatures": lambda p: (20 * p * u.deg_C).to(u.K, u.temperature()).value,
        "Angle.wrap_at": lambda p: coordinates.Angle(300 * p, u.deg).wrap_at(180 * u.deg).radian,
        "spherical_to_cartesian": lambda p: coordinates.spherical_to_cartesian(p[0], p[1], p[2])[0].value,
        "SkyCoord.separation": separation,
        "luminosity_distance": lambda p: cosmology.FlatLambdaCDM(70, 0.3).luminosity_distance(p).value,
        "Gaussian2D": lambda p: models.Gaussian2D(p[0], 0.5, 0.5, p[1], p[2], p[3])(*PLANE.T),
        "Polynomial1D": lambda p: models.Polynomial1D(2, c0=p[0], c1=p[1], c2=p[2])(T),
        "LombScargle": lambda p: timeseries.LombScargle(T, X @ p).power(np.array([0.3, 0.9]), method="slow"),
        "biweight_scale": lambda p: stats.biweight_scale(X @ p),
    }


def pvlib_calls():
    import pandas as pd
    from pvlib import atmosphere, clearsky, irradiance, pvsystem, snow, tracking

    sun, zenith = pd.Series(300 + 200 * T), pd.Series(20 + 15 * T)
    return {
        "perez": lambda p: irradiance.perez(40 * p[0], 150 * p[1], sun / 5, sun, 1367.0, zenith, 170.0, 1.5),
        "ineichen": lambda p: clearsky.ineichen(zenith, 1.5, 3 * p[1], 100 * p[0])["ghi"],
        "singleaxis": lambda p: tracking.singleaxis(zenith, 5 * zenith, 10 * p[0], gcr=p[2])["aoi"],
        "i_from_v": lambda p: pvsystem.i_from_v(10 * T, 7 * p[0], 1e-9, p[2], 300 * p[3], 1.5 * p[1]),
        "gueymard94_pw": lambda p: atmosphere.gueymard94_pw(20 * p, 50.0),
        "dc_loss_nrel": lambda p: snow.dc_loss_nrel(p[2], 3) * p,
    }


def lmfit_calls():
    import lmfit

    peak = lmfit.models.PseudoVoigtModel()
    parameters = peak.make_params(amplitude=1.0, center=1.0, sigma=0.5)

    def constrained(p):
        own = parameters.copy()
        own["sigma"].set(value=p[0])
        return own["fwhm"].value * peak.eval(own, x=T)

    return {
        "constraints": constrained,
        "make_params": lambda p: peak.eval(peak.make_params(amplitude=p[0], center=p[1], sigma=p[2]), x=T),
        "skewed_voigt": lambda p: lmfit.lineshapes.skewed_voigt(T, *p[:3], skew=p[3]),
    }


def colour_calls():
    import colour

    def spectrum(p):
        lengths = np.arange(400.0, 701, 5)
        values = np.exp(-(((lengths - 400 - 200 * p[0]) / (80 * p[1])) ** 2))
        return colour.sd_to_XYZ(colour.SpectralDistribution(values, lengths), method="Integration")

    return {
        "sd_to_XYZ": spectrum,
        "xy_to_CCT": lambda p: colour.xy_to_CCT([0.3 + p[2] / 20, 0.33], "McCamy 1992"),
        "cctf_encoding": lambda p: colour.cctf_encoding(p / 2, "ST 2084"),
        "RGB_to_YCbCr": lambda p: colour.RGB_to_YCbCr(RGB * p[:3]),
        "XYZ_to_Jzazbz": lambda p: colour.XYZ_to_Jzazbz(p[:3]),
    }


def others_calls():
    import numpy_financial as npf
    import pint
    import xarray as xr
    from skimage import color, filters, measure, restoration, transform

    units = pint.UnitRegistry()
    field = xr.DataArray(X, dims=("time", "band"), coords={"time": T, "wet": ("time", LABELS)})
    return {
        "pint with NumPy": lambda p: np.interp([1, 2] * units.s, T * units.s, X @ p * units.m).m_as("cm"),
        "pint's wraps": lambda p: units.wraps("m", "m")(lambda x: x**2)(p * units.cm).magnitude,
        "xarray rolling": lambda p: np.sin(field * p).rolling(time=3).mean().fillna(0).values,
        "xarray groupby": lambda p: np.sin(field * p).groupby("wet").mean().values,
        "xarray interp": lambda p: np.sin(field * p).interp(time=[0.5, 1.5]).values,
        "xarray Dataset": lambda p: xr.Dataset({"u": field * p, "v": field}).std("time").to_array().values,
        "xarray dot": lambda p: xr.dot(field, xr.DataArray(p, dims="band")).diff("time").values,
        "rgb2hsv": lambda p: color.rgb2hsv(RGB * p[:3]),
        "resize": lambda p: transform.resize(IMAGE ** p[0], (5, 7)),
        "unsharp_mask": lambda p: filters.unsharp_mask(IMAGE ** p[0], preserve_range=True),
        "moments": lambda p: measure.moments_central(IMAGE ** p[0], order=2),
        "richardson_lucy": lambda p: restoration.richardson_lucy(IMAGE, np.outer(p[:3], p[1:]) / 6, 3, clip=False),
        "irr": lambda p: npf.irr(np.r_[-2.0, p]),
        "rate": lambda p: npf.rate(10, -p[0], 5.0, 0),
    }


PACKAGES = {name.removesuffix("_calls"): make for name, make in list(globals().items()) if name.endswith("_calls")}
