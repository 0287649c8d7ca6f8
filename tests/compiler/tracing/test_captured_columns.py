"""A captured DataFrame is followed by the columns that are read."""

import numpy as np
import pandas as pd
import pytest

import gradfuse as gf


class Unread:
    def __repr__(self):
        raise AssertionError("a column that the function does not use was looked at")


@pytest.mark.parametrize("as_item", [True, False])
def test_only_what_is_read_is_compared(as_item):
    frame = pd.DataFrame({"x": [1.0, 2.0], "label": [Unread(), Unread()]})

    def fn(p):
        x = frame["x"] if as_item else frame.x
        return p * x.loc[0] + np.sum(p * x.to_numpy())

    slope = gf.grad(fn)
    assert slope(1.0) == slope(2.0) == 4
    frame.loc[0, "x"] = 5.0
    assert slope(1.0) == 12
    frame.index = [1, 0]
    assert slope(1.0) == 9
    frame = pd.DataFrame({"x": [3.0]})
    assert slope(1.0) == 6
    frame = frame.rename(columns={"x": "y"})
    with pytest.raises((KeyError, AttributeError)):
        slope(1.0)


def test_a_use_of_the_whole_frame_follows_all_of_it():
    frame = pd.DataFrame({"x": [1.0, 2.0], "y": [0.0, 1.0]})
    slope = gf.grad(lambda p: p * (frame["x"].sum() + frame.to_numpy().sum()))
    assert slope(1.0) == 7
    frame.loc[0, "y"] = 2.0
    assert slope(1.0) == 9


def test_a_column_that_the_function_writes():
    frame = pd.DataFrame({"x": [1.0, 2.0]})

    def fn(p):
        frame["y"] = frame["x"] * 2
        return p * frame["y"].sum()

    slope = gf.grad(fn)
    assert slope(1.0) == 6
    frame.loc[0, "x"] = 2.0
    assert slope(1.0) == 8
