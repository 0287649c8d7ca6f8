"""Calls that the documentation of scientific packages shows, each as a function of four positive numbers.

Each group imports its package when it is asked for, so that a missing one costs only its own calls.
"""

import numpy as np

P = np.array([0.7, 1.3, 0.4, 0.9])
_rng = np.random.default_rng(19)
X = _rng.standard_normal((24, 4))
Y = X @ [1.0, -2.0, 0.5, 0.3] + 0.3 * _rng.standard_normal(24)
LABELS = (Y > 0).astype(int)
COUNTS = _rng.poisson(3.0, 24)
T = np.linspace(0.1, 3.0, 24)
IMAGE = _rng.random((12, 12))
RGB = 0.1 + 0.6 * _rng.random((5, 5, 3))
PLANE = _rng.random((24, 2))


def scipy_calls():
    from scipy import cluster, constants, interpolate, linalg, ndimage, signal, spatial, special, stats
    from scipy.spatial.transform import Rotation

    def state_space(p):
        return signal.cont2discrete((-np.diag(p[:2]), np.ones((2, 1)), np.ones((1, 2)), np.zeros((1, 1))), 0.1)[0]

    return {
        "griddata": lambda p: interpolate.griddata(PLANE, X @ p, [[0.5, 0.5], [0.4, 0.6]]),
        "RBFInterpolator": lambda p: interpolate.RBFInterpolator(PLANE, X @ p)(p.reshape(2, 2) / 2),
        "BarycentricInterpolator": lambda p: interpolate.BarycentricInterpolator([0, 1, 2, 3], p)([0.5, 2.2]),
        "make_lsq_spline": lambda p: interpolate.make_lsq_spline(T, X @ p, np.r_[[0.1] * 4, 1.5, [3.0] * 4])(p),
        "cheby1": lambda p: signal.lfilter(*signal.cheby1(3, p[1], p[2]), Y),
        "freqz": lambda p: np.abs(signal.freqz(p[:3], [1.0, -p[3] / 2], worN=16)[1]),
        "firwin": lambda p: signal.firwin(9, p[2]),
        "welch": lambda p: signal.welch(X @ p, nperseg=8)[1],
        "hilbert": lambda p: np.abs(signal.hilbert(X @ p)),
        "cont2discrete": state_space,
        "gaussian_kde": lambda p: stats.gaussian_kde(X[:, :2].T * p[:2, None])(p.reshape(2, 2)),
        "skewnorm.logpdf": lambda p: stats.skewnorm.logpdf(Y, *p[:3]),
        "genextreme.nnlf": lambda p: stats.genextreme.nnlf([-p[2] / 9, p[0], 3 * p[1]], Y),
        "lognorm.stats": lambda p: stats.lognorm.stats(p[0], scale=p[1], moments="mvsk"),
        "burr12.cdf": lambda p: stats.burr12(2 * p[0], p[1]).cdf(T),
        "nbinom.logpmf": lambda p: stats.nbinom.logpmf(COUNTS, 3 * p[1], p[2]),
        "ttest_ind": lambda p: stats.ttest_ind(X @ p, Y).pvalue,
        "pearsonr": lambda p: stats.pearsonr(X @ p, Y).statistic,
        "boxcox": lambda p: stats.boxcox(T * p[0], lmbda=p[2]),
        "procrustes": lambda p: spatial.procrustes(X[:, :2], X[:, 2:] * p[:2] + X[:, :2] * p[2:])[2],
        "KDTree.query": lambda p: spatial.KDTree(X).query(p, k=2)[0],
        "Rotation.mean": lambda p: Rotation.from_rotvec(X[:5, :3] * p[:3] / 3).mean().as_matrix(),
        "Rotation.align_vectors": lambda p: Rotation.align_vectors(X[:, :3], X[:, 1:] * p[:3])[0].as_rotvec(),
        "jv by its order": lambda p: special.jv(p, T[:4] + 1),
        "voigt_profile": lambda p: special.voigt_profile(T, p[0], p[1]),
        "solve_continuous_lyapunov": lambda p: linalg.solve_continuous_lyapunov(0.1 * X[:4] - np.diag(p), -np.eye(4)),
        "polar": lambda p: linalg.polar(X[:4] * p)[0],
        "center_of_mass": lambda p: ndimage.center_of_mass(IMAGE ** p[0]),
        "Normal.logpdf": lambda p: stats.Normal(mu=p[0], sigma=p[1]).logpdf(Y),
        "detrend": lambda p: signal.detrend(np.sin(X @ p)),
        "whiten": lambda p: cluster.vq.whiten(X + X**2 * p),
        "convert_temperature": lambda p: constants.convert_temperature(p, "Celsius", "Fahrenheit"),
    }


def sklearn_calls():
    from sklearn import (
        base,
        decomposition,
        gaussian_process,
        linear_model,
        metrics,
        mixture,
        neural_network,
        pipeline,
        preprocessing,
    )
    from sklearn.gaussian_process import kernels

    logistic = linear_model.LogisticRegression().fit(X, LABELS)
    pca = decomposition.PCA(2).fit(X)
    network = neural_network.MLPRegressor(hidden_layer_sizes=5, activation="tanh", solver="lbfgs", random_state=0)
    network.fit(X, Y)
    steps = preprocessing.StandardScaler(), preprocessing.PolynomialFeatures(2), linear_model.Ridge()
    chain = pipeline.make_pipeline(*steps).fit(X, Y)
    process = gaussian_process.GaussianProcessRegressor(kernels.RBF(2.0), alpha=0.1, optimizer=None).fit(X, Y)
    clusters = mixture.GaussianMixture(2, random_state=0).fit(X)
    ridge = linear_model.Ridge()

    def with_other_coefficients(p):
        model = base.clone(linear_model.LinearRegression())
        model.coef_, model.intercept_ = p, p[0]
        return model.predict(X)

    return {
        "mean_squared_error": lambda p: metrics.mean_squared_error(Y, X @ p),
        "r2_score": lambda p: metrics.r2_score(Y, X @ p),
        "log_loss": lambda p: metrics.log_loss(LABELS, 1 / (1 + np.exp(-X @ p))),
        "mean_pinball_loss": lambda p: metrics.mean_pinball_loss(Y, X @ p, alpha=0.3),
        "mean_poisson_deviance": lambda p: metrics.mean_poisson_deviance(COUNTS, np.exp(X @ p / 3)),
        "rbf_kernel": lambda p: metrics.pairwise.rbf_kernel(X * p, X[:3], gamma=0.3),
        "cosine_similarity": lambda p: metrics.pairwise.cosine_similarity(X[:5] * p, X[5:8]),
        "StandardScaler.fit_transform": lambda p: preprocessing.StandardScaler().fit_transform(X + X**2 * p),
        "normalize": lambda p: preprocessing.normalize(X * p),
        "LogisticRegression.predict_proba": lambda p: logistic.predict_proba(X * p),
        "PCA.transform": lambda p: pca.transform(X * p),
        "MLPRegressor.predict": lambda p: network.predict(X * p),
        "Pipeline.predict": lambda p: chain.predict(X * p),
        "Matern kernel": lambda p: (kernels.ConstantKernel(p[0]) * kernels.Matern(p[1], nu=1.5))(X[:5], X[5:9]),
        "GaussianProcessRegressor.predict": lambda p: process.predict(X[:3] * p, return_std=True),
        "log_marginal_likelihood": lambda p: process.log_marginal_likelihood(p[:1]),
        "GaussianMixture.score_samples": lambda p: clusters.score_samples(X * p),
        "Ridge.set_params and fit": lambda p: base.clone(ridge).set_params(alpha=p[0]).fit(X, Y).predict(X),
        "LinearRegression.fit": lambda p: linear_model.LinearRegression().fit(X, np.sin(X @ p)).coef_,
        "an estimator given coefficients": with_other_coefficients,
    }


def pandas_calls():
    import pandas as pd

    days = pd.date_range("2020-01-01", periods=24)
    frame = pd.DataFrame(X, columns=list("abcd"), index=days).assign(site=list("xyz") * 8, wet=LABELS)
    numbers = frame[list("abcd")]
    gaps = numbers.mask(numbers > 1.2)

    def residual(p):
        return frame.assign(r=lambda f: f.a - p[0] * f.b - p[1])

    return {
        "DataFrame from an array": lambda p: pd.DataFrame(X * p, columns=list("abcd")).sum(axis=1),
        "a frame times a Series": lambda p: (numbers * pd.Series(p, index=list("dcba"))).mean(),
        "DataFrame.dot": lambda p: numbers.dot(p),
        "DataFrame.corr": lambda p: (numbers + numbers**2 * p).corr(),
        "standardise a frame": lambda p: (lambda f: (f - f.mean()) / f.std())(gaps + gaps**2 * p).fillna(0.0),
        "groupby.mean": lambda p: residual(p).groupby("site")["r"].mean(),
        "groupby.transform": lambda p: residual(p).r - residual(p).groupby(["site", "wet"]).r.transform("mean"),
        "groupby.agg": lambda p: residual(p).groupby("site").r.agg(["sum", "std"]),
        "groupby.cumsum": lambda p: residual(p).groupby("site").r.cumsum(),
        "rolling.mean": lambda p: (gaps.a * p[0]).rolling(5, min_periods=2, center=True).mean().dropna(),
        "ewm by its alpha": lambda p: frame.a.ewm(alpha=p[2]).mean(),
        "ewm.std": lambda p: (numbers @ p).ewm(span=5).std().iloc[1:],
        "pct_change": lambda p: np.exp(numbers * p).pct_change().dropna().sum(axis=1),
        "resample": lambda p: (numbers @ p).resample("W").mean(),
        "interpolate": lambda p: (gaps.b * p[0] + p[1]).interpolate().bfill(),
        "concat": lambda p: pd.concat([frame.a * p[0], frame.b.iloc[3:] * p[1]], axis=1).sum(axis=1),
        "pivot_table": lambda p: residual(p).pivot_table(values="r", index="site", columns="wet"),
        "apply by row": lambda p: numbers.apply(lambda row: row.a * p[0] + np.sin(row.b * p[1]), axis=1),
    }


def statsmodels_calls():
    import statsmodels.api as sm
    from statsmodels.stats.stattools import durbin_watson
    from statsmodels.stats.weightstats import DescrStatsW
    from statsmodels.tools import eval_measures
    from statsmodels.tsa import arima_process, stattools

    logit, poisson, probit = sm.Logit(LABELS, X), sm.Poisson(COUNTS, X), sm.Probit(LABELS, X)
    gamma = sm.GLM(T, X, family=sm.families.Gamma(sm.families.links.Log()))
    ols = sm.OLS(Y, sm.add_constant(X)).fit()
    negative_binomial = sm.NegativeBinomial(COUNTS, X[:, :3])
    return {
        "Logit.loglike": logit.loglike,
        "Poisson.score": lambda p: poisson.score(p / 2),
        "Probit.loglikeobs": lambda p: probit.loglikeobs(p / 2),
        "NegativeBinomial.loglike": negative_binomial.loglike,
        "GLM.loglike": lambda p: gamma.loglike(p / 3, scale=1.0),
        "results.predict": lambda p: ols.predict(sm.add_constant(X * p)),
        "OLS.fit": lambda p: sm.OLS(np.sin(X @ p), X).fit().params,
        "WLS.fit": lambda p: sm.WLS(Y, X, weights=np.exp(X @ p / 4)).fit().bse,
        "HuberT.rho": lambda p: sm.robust.norms.HuberT().rho(Y - X @ p),
        "acf": lambda p: stattools.acf(X @ p, nlags=5),
        "arma2ma": lambda p: arima_process.arma2ma(np.r_[1, -p[:2] / 3], np.r_[1, p[2:]], lags=8),
        "durbin_watson": lambda p: durbin_watson(Y - X @ p),
        "DescrStatsW": lambda p: DescrStatsW(X @ p, weights=T).std,
        "rmse": lambda p: eval_measures.rmse(Y, X @ p),
    }


def astropy_calls():
    from astropy import constants, convolution, coordinates, cosmology, stats, units
    from astropy.modeling import models

    def speed(p):
        return np.sqrt(constants.G * (p[0] * units.M_sun) / (p[1:] * units.au)).to(units.km / units.s).value

    def separation(p):
        return coordinates.angular_separation(*(p * units.rad)).to_value(units.deg)

    return {
        "an orbit's speed": speed,
        "a sum of lengths": lambda p: (p * units.km + T[:4] * units.m).si.value,
        "sine of degrees": lambda p: np.sin(30 * p * units.deg).value,
        "spectral equivalency": lambda p: (500 * p * units.nm).to(units.THz, equivalencies=units.spectral()).value,
        "Gaussian1D": lambda p: models.Gaussian1D(p[0], p[1], p[2])(T),
        "a compound model at new points": lambda p: (models.Lorentz1D(1, 1, 2) + models.Linear1D(2, 1))(p),
        "Sersic1D.evaluate": lambda p: models.Sersic1D.evaluate(T, p[0], p[1], 1 + p[2]),
        "BlackBody": lambda p: 1e5 * models.BlackBody(5000 * p[0] * units.K)(500 * T * units.nm).value,
        "cosmology's efunc": lambda p: cosmology.Planck18.efunc(p),
        "FlatLambdaCDM.H": lambda p: cosmology.FlatLambdaCDM(H0=100 * p[0], Om0=p[2]).H(T).value,
        "angular_separation": separation,
        "biweight_location": lambda p: stats.biweight_location(X @ p),
        "mad_std": lambda p: stats.mad_std(X @ p),
        "circmean": lambda p: stats.circmean(X @ p / 3),
        "Gaussian1DKernel": lambda p: convolution.Gaussian1DKernel(p[1], x_size=9).array,
    }


def pvlib_calls():
    import pandas as pd
    from pvlib import atmosphere, iam, inverter, irradiance, pvsystem, temperature

    sun = 300 + 200 * T
    zenith = pd.Series(20 + 15 * T)

    def plane(p):
        found = irradiance.get_total_irradiance(40 * p[0], 150 * p[1], zenith, 170.0, sun, 0.9 * sun, 0.2 * sun)
        return found["poa_global"]

    def diode(p):
        return pvsystem.singlediode(7 * p[0], 1e-9, p[2], 300 * p[3], 1.5 * p[1])["p_mp"]

    return {
        "get_total_irradiance": plane,
        "aoi": lambda p: irradiance.aoi(40 * p[0], 150 * p[1], zenith.to_numpy(), 170.0),
        "sapm_cell": lambda p: temperature.sapm_cell(sun, 20.0, T, -4 * p[3], -p[2] / 5, 3 * p[0]),
        "faiman": lambda p: temperature.faiman(sun, 20.0, T, 25 * p[0], 7 * p[1]),
        "iam.physical": lambda p: iam.physical(zenith.to_numpy(), n=1 + p[2], K=4 * p[0]),
        "get_relative_airmass": lambda p: atmosphere.get_relative_airmass(50 * p),
        "inverter.pvwatts": lambda p: inverter.pvwatts(pvsystem.pvwatts_dc(sun, 35.0, 200 * p[0], -p[2] / 100), 250.0),
        "calcparams_desoto": lambda p: pvsystem.calcparams_desoto(sun, 40 * p[0], 0.004, p[1], 7.0, 1e-9, 300, 0.3)[4],
        "singlediode": diode,
    }


def lmfit_calls():
    import lmfit
    from lmfit import lineshapes, models

    peak = models.GaussianModel() + models.LinearModel()
    decay = lmfit.Model(lambda x, height, time: height * np.exp(-x / time))

    def with_parameters(p):
        parameters = lmfit.Parameters()
        parameters.add("height", value=p[0], min=0.0)
        parameters.add("time", value=p[1])
        return decay.eval(parameters, x=T)

    return {
        "gaussian": lambda p: lineshapes.gaussian(T, *p[:3]),
        "voigt": lambda p: lineshapes.voigt(T, *p),
        "pearson7": lambda p: lineshapes.pearson7(T, *p),
        "step": lambda p: lineshapes.step(T, *p[:3], form="erf"),
        "a composite model's eval": lambda p: peak.eval(
            x=T, amplitude=p[0], center=p[1], sigma=p[2], slope=p[3], intercept=0.0
        ),
        "Parameters": with_parameters,
    }


def colour_calls():
    import colour

    return {
        "sRGB_to_XYZ": lambda p: colour.sRGB_to_XYZ(RGB * p[:3]),
        "XYZ_to_Lab": lambda p: colour.XYZ_to_Lab(RGB[0] * p[:3]),
        "delta_E": lambda p: colour.delta_E(40 * p[:3], [50.0, 20.0, -10.0]),
        "XYZ_to_Oklab": lambda p: colour.XYZ_to_Oklab(p[:3] / 2),
        "RGB_to_HSV": lambda p: colour.RGB_to_HSV(p[:3] / 2),
        "planck_law": lambda p: 1e-12 * colour.colorimetry.planck_law(5e-7 * T, 5000 * p[0]),
        "chromatic_adaptation": lambda p: colour.chromatic_adaptation(p[:3] / 2, [0.95, 1, 1.09], [0.96, 1, p[3]]),
        "XYZ_to_CIECAM02": lambda p: colour.XYZ_to_CIECAM02(20 * p[:3], [95.05, 100.0, 108.88], 318.31, 20.0).J,
    }


def pint_calls():
    import pint

    units = pint.UnitRegistry()
    return {
        "a speed": lambda p: (p * units.metre / (T[:4] * units.second)).to("km/hour").magnitude,
        "a pendulum": lambda p: np.sqrt(units.Quantity(p, "foot") / (9.81 * units("m/s**2"))).m_as("second"),
        "degrees Celsius": lambda p: units.Quantity(20 * p, units.degC).to(units.degF).magnitude,
        "a sum": lambda p: np.sum(p**2 * units.kilogram + 300 * units.gram).to_base_units().magnitude,
    }


def unyt_calls():
    import unyt

    return {
        "an energy": lambda p: (0.5 * (p[0] * unyt.kg) * (p * unyt.km / unyt.hr) ** 2).to("J").value,
        "a mean": lambda p: unyt.unyt_array(p**2, "mile").mean().to_value("km"),
    }


def skimage_calls():
    from skimage import color, exposure, filters, metrics, transform

    return {
        "rgb2lab": lambda p: color.rgb2lab(RGB * p[:3]),
        "rgb2gray": lambda p: color.rgb2gray(RGB * p[:3]),
        "gaussian": lambda p: filters.gaussian(IMAGE ** p[0], sigma=1.5),
        "sobel": lambda p: filters.sobel(IMAGE ** p[0]),
        "adjust_gamma": lambda p: exposure.adjust_gamma(IMAGE * p[0], 2.0),
        "structural_similarity": lambda p: metrics.structural_similarity(IMAGE, IMAGE ** p[1], data_range=1.0),
        "peak_signal_noise_ratio": lambda p: metrics.peak_signal_noise_ratio(IMAGE, IMAGE * p[0], data_range=1.0),
        "AffineTransform": lambda p: transform.AffineTransform(scale=p[:2], rotation=p[2])(PLANE),
    }


def xarray_calls():
    import xarray as xr

    field = xr.DataArray(X, dims=("time", "band"), coords={"time": T, "band": list("abcd")})
    return {
        "broadcasting by name": lambda p: (field * xr.DataArray(p, dims="band")).mean("time").values,
        "sel": lambda p: np.exp(field * p[0]).sel(band="b").values,
        "weighted": lambda p: field.weighted(xr.DataArray(p, dims="band")).mean("band").values,
        "integrate": lambda p: ((field * p) ** 2).integrate("time").values,
    }


def numpy_financial_calls():
    import numpy_financial as npf

    return {
        "npv": lambda p: npf.npv(p[2] / 5, np.r_[-2.0, p]),
        "pmt": lambda p: npf.pmt(p / 100, 120, 1000.0),
        "fv": lambda p: npf.fv(p[0] / 100, 60, -10 * p[1], -100.0),
    }


def fluids_calls():
    import fluids

    return {
        "friction_factor": lambda p: fluids.friction_factor(Re=1e5 * p[0], eD=1e-4 * p[1]),
        "drag_sphere": lambda p: fluids.drag_sphere(200 * p[0]),
        "ATMOSPHERE_1976": lambda p: fluids.ATMOSPHERE_1976(5000 * p[0]).rho,
        "contraction_sharp": lambda p: fluids.contraction_sharp(Di1=p[1], Di2=p[2]),
    }


def control_calls():
    import control

    def response(p):
        loop = control.feedback(control.tf([p[0], p[2]], [1, 0]) * control.tf([1], [1, p[1], p[3]]))
        return np.abs(loop(1j * T))

    return {
        "a transfer function's value": lambda p: np.abs(control.tf([p[0]], [1, p[1], p[2]])(1j * T)),
        "feedback": response,
        "ctrb": lambda p: control.ctrb(X[:4] * p, X[4:8, :1]),
    }


PACKAGES = {name.removesuffix("_calls"): make for name, make in list(globals().items()) if name.endswith("_calls")}
