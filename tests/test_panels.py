"""The `panel` and `time` clauses."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import assert_near, fit, half_width, study_of
from scipy import signal

import dcgl
from dcgl.data.periods import period_numbers


def table_of(columns, clauses="panel id time time", nodes="node y"):
    return study_of(f'data "t.csv" {clauses}\n{nodes}', pa.table(columns))[0].table


def long_columns(units=6, times=(1, 2)):
    return {
        "id": [f"u{unit}" for unit in range(units) for _ in times],
        "time": list(times) * units,
        "y": list(range(units * len(times))),
    }


def test_the_panel_is_the_cluster_unless_another_is_given():
    columns = long_columns(1200) | {"state": np.arange(2400) // 400}
    assert len(np.unique(table_of(columns).clusters)) == 1200
    assert len(np.unique(table_of(columns, "panel id time time cluster state").clusters)) == 6


def test_the_new_words_are_still_names():
    columns = {"time": np.arange(9.0), "panel": np.arange(9.0) ** 2}
    assert table_of(columns, "where time > 0", "node time\nnode panel <- time").times is None


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("time", 1, r"rows \d+ and \d+ are both about id u1 at time 1"),
        ("time", None, "this row has no time"),
        ("id", None, "this row has no unit"),
    ],
)
def test_a_row_without_a_place_of_its_own_is_an_error(column, cell, message):
    columns = long_columns()
    columns[column][3] = cell
    with pytest.raises(dcgl.DcglError, match=message):
        table_of(columns)


def test_times_are_not_text():
    with pytest.raises(dcgl.DcglError, match="a time must be a number or a date"):
        table_of(long_columns(times=("before", "after")))


@pytest.mark.parametrize(
    ("times", "periods"),
    [
        ([1990, 1994, 1998, 2006], [0, 1, 2, 4]),
        ([202011, 202012, 202101, 202102], [0, 1, 2, 3]),
        ([0, 1, 3, 6, 12], [0, 1, 2, 3, 4]),
        ([2020, 2020.083, 2020.167, 2020.333], [0, 1, 2, 4]),
        (["2024-01-31", "2024-02-29", "2024-03-31", "2024-05-31"], [0, 1, 2, 4]),
        (["2024-01-04", "2024-01-05", "2024-01-08", "2024-01-10"], [0, 1, 2, 4]),
        (["2024-01-01", "2024-01-08", "2024-01-15", "2024-01-29"], [0, 1, 2, 4]),
    ],
)
def test_periods_follow_the_calendar(times, periods):
    are_dates = isinstance(times[0], str)
    values = np.array(times, dtype="datetime64[D]" if are_dates else float).astype(float)
    assert period_numbers(values, are_dates).tolist() == periods


def autoregression(rng, size, correlation):
    return signal.lfilter([1], [1, -correlation], rng.normal(size=size + 300))[300:]


def test_a_switchback_gets_the_interval_of_its_dependence_in_any_order_of_rows(rng):
    when = np.arange(3000)
    columns = {"when": when, "t": when // 50 % 2, "y": autoregression(rng, 3000, 0.9)}
    contrast = (2 * columns["t"] - 1) / 1500
    error = np.sqrt(contrast @ (0.9 ** np.abs(when - when[:, None]) / 0.19) @ contrast)
    in_order, shuffled = (
        fit('data "d.csv" time when\nnode t\nnode y ~ Normal <- t', **{name: columns[name][rows] for name in columns})
        for rows in (when, rng.permutation(when))
    )
    answer = in_order.query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("identified", ())
    assert half_width(answer) == pytest.approx(2 * error, rel=0.35)
    assert shuffled.query("ate(t, y)").interval == answer.interval


def test_a_drifting_input_widens_a_mean_and_not_an_effect(rng):
    when, x = np.arange(4000), autoregression(rng, 4000, 0.95)
    model = 'data "d.csv" time when\nnode x, when\nnode post = when >= 2000\nnode y ~ Normal <- x, post'
    fitted = fit(model, when=when, x=x, y=x + (when >= 2000) + rng.normal(size=4000))
    assert half_width(fitted.query("E(y)")) == pytest.approx(2 * np.sqrt(400 / 4000), rel=0.4)
    effect = fitted.query("att(post, y)")
    assert effect.estimator == "one-step"
    assert half_width(effect) == pytest.approx(2 * np.sqrt(4 / 4000), rel=0.25)


def test_independent_rows_keep_their_interval(rng):
    answer = fit('data "d.csv" time when\nnode y', when=np.arange(2500), y=rng.normal(size=2500)).query("E(y)")
    assert half_width(answer) == pytest.approx(1.96 / 50, rel=0.15)


def test_a_saved_fit_warns_that_without_its_data_it_draws_independent_rows(rng, tmp_path):
    model = dcgl.parse('data "d.csv" panel id time time\nnode y')
    fitted = model.fit(pd.DataFrame(long_columns(30) | {"y": rng.normal(size=60)}))
    fitted.save(path := tmp_path / "d.fit")
    assert not fitted.simulate(5).diagnostics
    assert [warning.code for warning in model.load_fit(path).simulate(5).diagnostics] == ["independent-rows"]


def test_a_switchback_may_be_adjusted_for_its_dates(rng):
    """Alternate weeks are treated, so the date determines the treatment. The error is that of least squares."""
    days = pd.date_range("2020-01-06", periods=420)
    t = np.arange(420) // 7 % 2
    y = t + np.arange(420) / 200 + (days.day_of_week > 4) + rng.normal(size=420)
    answer = fit('data "d.csv" time day\nnode t, day\nnode y <- t, day', day=days, t=t, y=y).query("ate(t, y)")
    assert_near(answer, 1, widest=3 * 3.92 * np.sqrt(4 / 420))
