"""Loops over the rows of pandas objects, and under progress bars."""

import math

import numpy as np
import pytest
from traced_once import POINTS, assert_agrees, assert_traced_once, programs

import gradfuse as gf

pd = pytest.importorskip("pandas")
RNG = np.random.default_rng(2)
FRAME = pd.DataFrame({"P": RNG.random(400), "T": RNG.normal(size=400), "m": np.arange(400) % 12})
DATED = FRAME.set_index(pd.date_range("2000-01-01", periods=400)).assign(site="a")


def by_values(p, x):
    s = 0.0
    for i in range(len(FRAME)):
        s = s * p[0] + FRAME["P"].values[i] + FRAME["T"].to_numpy()[i]
    return s


def by_position(p, x):
    s = 0.0
    for i in range(len(FRAME)):
        s = s * p[0] + FRAME["P"].iloc[i] + FRAME.P.iat[i]
    return s


def by_label(p, x):
    s = 0.0
    for i in range(len(FRAME)):
        s = s * p[0] + FRAME["P"][i]
    return s


def over_the_index(p, x):
    s = 0.0
    for i in FRAME.index:
        s = s * p[0] + FRAME.loc[i, "P"] + FRAME.at[i, "T"] + FRAME.iloc[i, 0]
    return s


def by_row(p, x):
    s = 0.0
    for i in range(len(FRAME)):
        s = s * p[0] + FRAME.iloc[i]["P"]
    return s


def zipped_columns(p, x):
    s = 0.0
    for a, b in zip(DATED["P"], DATED["T"]):
        if b > p[1]:
            s = s * p[0] + a
    return s


def as_tuples(p, x):
    s = 0.0
    for r in DATED.itertuples():
        if p[1] < r.T:
            s = s * p[0] + r.P
    return s


def as_series(p, x):
    s = 0.0
    for _, r in FRAME.iterrows():
        if r["T"] > p[1]:
            s = s * p[0] + r["P"]
    return s


def into_a_series(p, x):
    s = 0.0
    o = []
    for v in x:
        s = s * p[0] + v
        o.append(s)
    return ((pd.Series(o) - FRAME["P"]) ** 2).mean()


def skipping_gaps(p, x):
    y = np.where(x > 1, np.nan, x)
    s = 0.0
    for v in y:
        if np.isnan(v) or not math.isfinite(v) or pd.isna(v):
            continue
        s = s * p[0] + v
    return s


def by_date(p, x):
    s = 0.0
    for date, site, rain in zip(DATED.index, DATED["site"], DATED["P"]):
        s = s * p[0] + (rain if date.month in (6, 7, 8) else np.sin(date.day_of_year))
    for date, row in DATED.iterrows():
        s = s * p[0] + row["P"] * date.day
    for t in range(len(DATED)):
        s += p[1] * DATED.index[t].month
    return s


@pytest.mark.parametrize("fn", programs(globals()))
def test_traced_once(fn):
    assert_traced_once(fn)


def test_a_string_in_a_row_is_left_to_python():
    def fn(p, x):
        return sum(row.P * p[0] * len(row.site) for row in DATED[:20].itertuples())

    compiled = gf.compile(fn, *POINTS[0])
    assert "other than a number" in compiled.stats.unrolled[0].reason
    assert_agrees(compiled, fn)


def test_progress_bars():
    tqdm = pytest.importorskip("tqdm")

    def fn(p, x):
        s = 0.0
        for i in tqdm.trange(len(x), disable=True):
            s = s * p[0] + x[i]
        bar = tqdm.tqdm(x, disable=True)
        for i, v in enumerate(bar):
            s = s * p[0] + v
            bar.set_description(f"step {i}: {s:.2f}")
        return s

    assert_traced_once(fn)
