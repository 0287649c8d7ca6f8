"""Series and tables as arguments and as captured data, against what pandas itself computes."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import gradfuse as gf

W = np.array([0.7, -1.3, 0.4, 2.6, 1.2])
S = pd.Series([1.5, np.nan, -2.0, 0.5, 3.0], index=[3, 1, 4, 0, 2])
FRAME = pd.DataFrame({"x": W[::-1], "n": range(5), "g": pd.Categorical(list("abaab")), "s": list("vwxyz")})
FRAME["t"] = pd.date_range("2020-01-01", periods=5, tz="UTC")

USES = {
    "reductions": lambda c: c.sum() + c.mean() + c.min() * c.max() + c.prod() + c.median() + c.count(),
    "spread": lambda c: c.std() + c.var() + c.std(ddof=0) + np.std(c) + np.var(c, ddof=1),
    "numpy": lambda c: np.sum(np.exp(c)) + np.mean(special.expit(c)) + np.max(c) + np.cumsum(c).iloc[-1],
    "running": lambda c: (c.cumsum() * c.cumprod() + c.cummax()).sum(),
    "shifts": lambda c: (c.shift(1, fill_value=1.0) * c).sum() + c.diff().sum() + c.shift(-2).sum(),
    "gaps": lambda c: c.fillna(2.0).dot(W) + c.where(c > 0, 3.0).sum() + c[c.notna()].values.sum() + c.isna().sum(),
    "clip": lambda c: c.clip(0, 2).pow(2).sum() + np.clip(c, -1, 1).abs().sum(),
    "labels": lambda c: c[3] + 2 * c.loc[0] + 3 * c.iloc[2] + c[1:].sum() + c.loc[4:0].sum() + c[[2, 3]].iloc[0],
    "masks": lambda c: (c[c > 0] * c[c > 0]).mean() + sum(v for v in c.dropna().iloc[:2].fillna(0)) / len(c),
    "polynomials": lambda c: np.polynomial.polynomial.polyval(c, W).std() + np.polyval(W, c.fillna(0)).std(),
    "stopped": lambda c: c.sum() + np.floor(gf.stop_gradient(c).std() * 100),
    "arrays": lambda c: np.nansum(np.stack([c, c.to_numpy()])) + np.dot(c.fillna(0), W) + np.where(c > 0, c, 0).std(),
}


def saved(fn, folder, *args):
    gf.compile(fn, *args).save(folder / "module.py")
    return gf.load(folder / "module.py")


@pytest.mark.parametrize("name", USES)
def test_a_column_follows_pandas(name):
    use = USES[name]
    assert gf.check(lambda w, s: use(s * w), W, S).ok
    assert gf.check(lambda w: use(w * S), W).ok


def test_an_array_updated_with_a_series_becomes_one():
    def fn(w, s):
        total = np.zeros(5)
        total += s * w
        return total.std()

    assert gf.check(fn, W, S).ok


def test_a_frame_has_no_gradient():
    with pytest.raises(gf.GradfuseError, match="is a table"):
        gf.grad(lambda p: p["w"] @ p["frame"].x)({"w": W, "frame": FRAME})


def test_a_series_can_be_differentiated():
    assert gf.check(lambda s: s.std() * s[3], S.fillna(1.0)).ok


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: FRAME.assign(y=w).groupby("y").x.sum().sum(),
        lambda w: FRAME.assign(y=w).set_index("y").x.sum(),
        lambda w: FRAME.assign(y=w).merge(FRAME.assign(y=w), on="y").x_x.sum(),
        lambda w: (w * S).rolling(2, win_type="triang").sum().sum(),
        lambda w: (w * S).interpolate("cubic").sum(),
        lambda w: (w * S).mode().sum(),
        lambda w: (FRAME[["x", "s"]] * w[0]).sum().sum(),
    ],
)
def test_refusals(fn):
    with pytest.raises(gf.GradfuseError):
        gf.compile(fn, W)


def test_a_series_is_an_input_and_its_index_is_checked_where_it_matters(tmp_path):
    a, b = S.fillna(1.0), S.fillna(2.0)
    module = saved(lambda w, a, b: np.sum(w * a * b), tmp_path, W, a, b)
    for args in (b, a), (a.to_numpy(), b.to_numpy()), (a.sort_index(), b.sort_index()):
        np.testing.assert_allclose(module.value(W, *args), np.sum(W * args[0] * args[1]))
    with pytest.raises(ValueError, match="same index"):
        module.value(W, a, b.sort_index())
    for fn in (lambda w, s: w[0] * s[3]), (lambda w, s: (w * s).std()):
        for run in gf.value_and_grad(fn), gf.compile(fn, W, a).value_and_grad, gf.compile(fn, W, W).value_and_grad:
            for s in a, a.sort_index(), a.to_numpy(), a:
                np.testing.assert_allclose(run(W, s)[0], fn(W, s))


def by_group(w, frame):
    return sum(w[part.n].sum() * part.x.std() for _, part in frame.groupby("g")) + w[frame.s == "x"].sum()


def test_a_frame_is_frozen(tmp_path):
    frame = FRAME.copy()
    module, runs = saved(by_group, tmp_path, W, frame), [gf.value_and_grad(by_group)]
    runs.append(gf.compile(by_group, W, frame).value_and_grad)
    assert "import pandas" not in (tmp_path / "module.py").read_text()
    np.testing.assert_allclose(module.value(W, frame.copy()), by_group(W, frame))
    for name, value in ("x", 9.0), ("g", "b"), ("s", "x"):
        for run in runs:
            np.testing.assert_allclose(run(W, frame)[0], by_group(W, frame))
        frame.loc[0, name] = value
        with pytest.raises(ValueError, match="contents of frame"):
            module.value(W, frame)


def test_arrays_of_strings_and_dates():
    days = np.arange("2020-01-01", "2020-01-06", dtype="datetime64[D]")
    assert gf.check(
        lambda w, s, d: w[s == "a"].sum() * (w @ (d - d[0]).astype(float)), W, np.array(list("abaab")), days
    ).ok


def test_products_with_frames_and_new_series():
    assert gf.check(lambda w, f: (f[["x", "n"]] @ w[:2]).std() + pd.Series(w).var() + f.x.dot(w), W, FRAME).ok


def test_traced_columns_in_a_frame():
    def fn(w, frame, then=lambda frames: 0.0):
        frame = frame.copy()
        frames = [frame]
        frame["x"] = frame.x * w
        frame["y"] = w[0]
        frame["n"] += 1
        frame["n"] *= w
        frame["y"] -= w
        return (frame.x * frame["y"] + frame.n).std() + then(frames)

    assert gf.check(fn, W, FRAME).ok
    assert gf.check(lambda w: FRAME.assign(y=w, z=2.0).y.std(), W).ok
    for then in (lambda fs: fs[0].sum(numeric_only=True).x), (lambda fs: pd.concat(fs).x.sum()):
        assert gf.check(fn, W, FRAME, then).ok
    with pytest.raises(gf.GradfuseError, match="holds traced values"):
        gf.compile(fn, W, FRAME, lambda fs: len(fs.__repr__()))
