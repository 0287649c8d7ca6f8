"""Frames, groups and windows of traced values: the labels and the numbers that pandas gives, and their differences."""

import numpy as np
import pandas as pd
import pytest

import gradfuse as gf

P = np.array([0.7, 1.3, 0.4])
_rng = np.random.default_rng(3)
DAYS = pd.Timestamp("2021-03-01") + pd.to_timedelta(np.cumsum(_rng.integers(1, 4, 14)), "D")
WHOLE = pd.DataFrame(_rng.standard_normal((14, 3)), DAYS, list("abc"))
GAPS = WHOLE.mask(_rng.random((14, 3)) < 0.25)
GAPS.iloc[0, 0] = np.nan
KEYS = {"site": list("xyzxxyzzyxxyzx"), "wet": [0, 1] * 7, "plot": ["u", None, "v", "u", "v", "v", "u"] * 2}
PRICES = pd.DataFrame({"site": list("zxw"), "price": [2.0, 3.0, 5.0]})


def written(f, m):
    m = m.copy()
    m.loc[m.a > 0, "b"] = m.c
    m.loc[m.site == "x", ["a", "c"]] = 0.5
    m.at[DAYS[3], "d"] = f.b.sum()
    m.iloc[2, 1] = f.c.mean()
    m.loc[DAYS[5], "c"] += f.c.max()
    m[["u", "v"]] = f[["b", "a"]]
    m.insert(0, "first", f.a * 2)
    del m["plot"]
    m.rename(columns=str.upper, inplace=True)
    return m


def filled_from_nothing(f, m):
    out, store = pd.DataFrame(), pd.Series(0.0, DAYS)
    out["sum"] = f.sum(axis=1)
    for before, day in zip(DAYS, DAYS[1:]):
        store[day] = 0.5 * store[before] + out.loc[day, "sum"]
    store *= f.a.mean()
    return out.assign(store=store)


# Each takes a frame of traced numbers, and the same with plain columns beside them.
USES = {
    "by_a_row": lambda f, m: f * f.mean() - f.iloc[3].fillna(1)[["c", "a"]],
    "by_a_column": lambda f, m: f.div(f.b.abs() + 1, axis=0).rsub(WHOLE.iloc[2:, :2], fill_value=1.0),
    "unequal_indexes": lambda f, m: f.a.iloc[:9] * f.b.iloc[::-2] + WHOLE.c,
    "products": lambda f, m: WHOLE.T @ f.fillna(0) @ pd.Series([1, 2, 3], list("cab")),
    "ufuncs": lambda f, m: np.maximum(np.sin(f), WHOLE) + np.sum(f, axis=0) + np.mean(f),
    "reductions": lambda f, m: f.agg(["sum", "prod", "median", "min", "max", "std", "sem", "skew", "kurt", "count"]),
    "across": lambda f, m: pd.concat([f.sum(axis=1, min_count=3), f.mean(axis=1, skipna=False), f.var(axis=1)], axis=1),
    "describe": lambda f, m: m.describe() + m.quantile([0.3], numeric_only=True).iloc[0],
    "covariance": lambda f, m: f.cov() + f.corr() + f.a.corr(WHOLE.b) + f.b.cov(f.c) + f.c.autocorr(),
    "corrwith": lambda f, m: f.corrwith(WHOLE.a),
    "choosing": lambda f, m: f.where(f > 0, -f).mask(WHOLE > 1).clip(0.2, 1.5).fillna(f.mean()) + f[f < 1],
    "mixed": lambda f, m: m.fillna({"a": 0.0, "plot": "w"}).shift(1).dropna(subset="b").round({"wet": 0}),
    "running": lambda f, m: f.cumsum() + f.cummax(axis=1) + f.diff(2) + f.pct_change() + f.shift(1, axis=1).fillna(0),
    "filling": lambda f, m: f.ffill(limit=1).bfill() + f.interpolate("time") + f.interpolate(limit_direction="both"),
    "selecting": lambda f, m: m.loc["2021-03-05":"2021-03-20", ["c", "site"]].iloc[::2],
    "a_traced_mask": lambda f, m: m[m.a > 0.1].groupby("site").b.sum(),
    "sorting": lambda f, m: m.sort_values(["wet", "b"], ascending=[True, False]).head(9).nlargest(4, "c"),
    "reshaping": lambda f, m: m.set_index(["site", "wet"], append=True)[["a", "b"]].stack().unstack("site").T,
    "melting": lambda f, m: m.reset_index().melt(["index", "site"], ["a", "wet"]),
    "merging": lambda f, m: m.merge(PRICES, on="site", how="outer").assign(cost=lambda t: t.price * t.a),
    "joining": lambda f, m: pd.concat([f, WHOLE.iloc[:2]], ignore_index=True).join(PRICES),
    "making": lambda f, m: pd.DataFrame({"u": f.a, "v": f.b.to_numpy(), "w": f.c.sum(), "name": "n"}),
    "records": lambda f, m: pd.DataFrame([{"site": site, "total": part.a.sum()} for site, part in m.groupby("site")]),
    "rows": lambda f, m: pd.Series([row.b * row.wet for row in m.itertuples()]) + m.iloc[4]["wet"],
    "writing": written,
    "filling_a_plain_one": filled_from_nothing,
    "functions": lambda f, m: f.apply(lambda c: c / c.max()) + f.map(lambda x: x * x if x > 0 else -x),
    "functions_of_rows": lambda f, m: (
        f.apply(lambda r: r.a * r["b"], axis=1) + m.apply(lambda r: r.c * len(r.site), axis=1)
    ),
    "group_statistics": lambda f, m: m.groupby("site")[["a", "b"]].agg(
        ["sum", "mean", "std", "min", "median", "count"]
    ),
    "missing_keys": lambda f, m: m.groupby(["plot", "wet"], sort=False, as_index=False).max(numeric_only=True),
    "named": lambda f, m: m.groupby("site", as_index=False).agg(n=("wet", "size"), top=("a", "max"), v=("b", "var")),
    "group_dicts": lambda f, m: m.groupby("wet").agg({"a": "first", "b": lambda c: (c**2).sum(), "site": "max"}),
    "empty_groups": lambda f, m: f.groupby(pd.Categorical(m.site, list("zwxy")), observed=False).mean(),
    "transforms": lambda f, m: f - m.groupby("plot")[list("abc")].transform("mean") + f.groupby(m.wet).cumsum(),
    "within": lambda f, m: (g := f.groupby(m.site)).diff() + g.shift(-1) + g.transform(lambda c: c / c.std()),
    "group_functions": lambda f, m: m.groupby("site").apply(lambda g: (g.a * g.wet).sum() / g.b.count()),
    "plain_groups": lambda f, m: PRICES.groupby("site").apply(lambda g: g.price.sum() * f.a.sum()),
    "pivot_table": lambda f, m: m.pivot_table("a", "site", "wet", "sum", fill_value=0.0),
    "resampling": lambda f, m: f.resample("2D").sum() + f.resample("4D").mean().resample("2D").interpolate(),
    "rolling": lambda f, m: f.rolling(5, min_periods=2, center=True).agg(["sum", "mean", "max", "std", "median"]),
    "whole_windows": lambda f, m: f.rolling(3).var(ddof=0) + f.rolling(2, closed="left").min() + f.rolling(3).count(),
    "windows_in_time": lambda f, m: f.rolling("5D").mean() + f.expanding(2).std() + f.rolling(6, 3).quantile(0.3),
    "windows_of_groups": lambda f, m: m.groupby("site").b.rolling(3, min_periods=1).mean(),
    "windows_of_pairs": lambda f, m: f.rolling(6, 3).corr(WHOLE.a) + f.b.rolling(5, 3).cov(f.c).to_frame("a").values,
    "window_functions": lambda f, m: f.a.rolling(2).apply(lambda w: w[0] * w[1], raw=True),
    "ewm": lambda f, m: f.ewm(span=4).mean() + f.ewm(halflife=2, min_periods=3).std() + f.ewm(3).var(bias=True),
    "ewm_unadjusted": lambda f, m: f.ewm(alpha=0.3, adjust=False).agg(["mean", "var"]),
    "ewm_of_one_half": lambda f, m: f.ewm(com=1, adjust=False).mean(),
    "ewm_past_gaps": lambda f, m: sum(f.ewm(2, adjust=adjust, ignore_na=True).std() for adjust in (True, False)),
    "ewm_traced_decay": lambda f, m: GAPS.ewm(span=3 + f.b.mean() ** 2, adjust=False).mean(),
    "ewm_in_time": lambda f, m: f.ewm(halflife="3D", times=DAYS).mean(),
    "ewm_of_groups": lambda f, m: m.groupby("site").a.ewm(span=3).std(),
}


@pytest.mark.parametrize("data", [WHOLE, GAPS], ids=["whole", "gaps"])
@pytest.mark.parametrize("name", USES)
def test_as_pandas_does(name, data):
    labels = []

    def numbers(p):
        frame = data * p + np.sin(p)
        result = USES[name](frame, frame.assign(**KEYS))
        labels.append(result.axes)
        return (result.select_dtypes("number") if result.ndim > 1 else result).to_numpy(float)

    def loss(p):
        values = numbers(p)
        return np.nansum(values * np.cos(np.arange(values.size)).reshape(values.shape)), values

    (_, values), gradient = gf.value_and_grad(loss, has_aux=True)(P)
    np.testing.assert_allclose(values, numbers(P), rtol=1e-9, atol=1e-12)
    for traced, plain in zip(labels[-2], labels[-1], strict=True):
        pd.testing.assert_index_equal(traced, plain)
    expected = [(loss(P + step)[0] - loss(P - step)[0]) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-6)


def test_a_captured_frame_is_left_as_it_was():
    frame = WHOLE.copy()

    def fn(p):
        frame["fit"] = frame.a * p[0]
        frame.loc[frame.b > 0, "fit"] = p[1]
        return frame.fit.sum()

    np.testing.assert_allclose(gf.grad(fn)(P), [WHOLE.a[WHOLE.b <= 0].sum(), (WHOLE.b > 0).sum(), 0])
    pd.testing.assert_frame_equal(frame, WHOLE)


def test_gaps_that_come_and_go():
    def fn(p, series):
        return (series * p[0]).rolling(3, 1).mean().sum() + (series * p[1]).ffill().sum()

    both = gf.value_and_grad(fn)
    for series in WHOLE.a, GAPS.a, GAPS.b, WHOLE.b:
        np.testing.assert_allclose(both(P, series)[0], fn(P, series))


def test_a_table_that_one_arm_changes():
    def fn(p):
        series = WHOLE.a * p[0]
        if p[1] > 1:
            series += p[2]
        return series.sum()

    both = gf.value_and_grad(fn)
    for p in P, P / 2:
        np.testing.assert_allclose(both(p)[0], fn(p))


def test_a_long_window_keeps_its_digits():
    series = pd.Series(1e9 + _rng.standard_normal(3000))
    spread = gf.compile(lambda p: (series + p).rolling(700).std().to_numpy()[699:], 0.0, argnums=None)(0.0)
    np.testing.assert_allclose(spread, np.lib.stride_tricks.sliding_window_view(series, 700).std(1, ddof=1), 1e-6)
