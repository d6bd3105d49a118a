"""Rows that hold less information than their number lower the verdict, and a table that is merely sorted does not."""

import numpy as np
import pandas as pd
import pytest
from conftest import fit
from scipy import signal
from scipy.special import expit

from dcgl.stats.serial import is_serially_dependent


@pytest.mark.parametrize("setting", ["", "set conditioner = linear\n"])
def test_serial_noise_lowers_the_verdict_and_changes_no_number(rng, setting):
    table = pd.DataFrame({"t": np.arange(1200) // 60 % 2, "y": signal.lfilter([1], [1, -0.9], rng.normal(size=1200))})
    in_time, shuffled = (
        fit(f"{setting}node t\nnode y <- t", **rows).query("ate(t, y)")
        for rows in (table, table.sample(frac=1, random_state=0))
    )
    assert (in_time.verdict, in_time.flags) == ("assumed", ("serial-dependence",))
    assert "time" in in_time.diagnostics[0].hint
    assert (shuffled.verdict, shuffled.flags) == ("identified", ())
    assert (in_time.value, in_time.interval) == (shuffled.value, shuffled.interval)


def test_serial_noise_cancels_in_an_effect_that_is_randomised_row_by_row(rng):
    y = signal.lfilter([1], [1, -0.9], rng.normal(size=1200))
    fitted = fit("node t\nnode y <- t", t=rng.integers(2, size=1200), y=y)
    assert fitted.query("ate(t, y)").verdict == "identified"
    assert fitted.query("E(y)").verdict == "assumed"


@pytest.mark.parametrize("by", [["x"], ["y"], ["g"], ["g", "y"], ["g", "x"], ["t", "y"], ["unseen"], ["t", "unseen"]])
@pytest.mark.parametrize("coarse", [False, True])
def test_sorting_is_not_serial_dependence(rng, by, coarse):
    x, noise, other = rng.normal(size=(3, 3000))
    table = pd.DataFrame({"x": x, "g": rng.integers(12, size=3000), "t": rng.random(3000) < expit(x), "e": noise})
    table["y"] = x + table.t + noise > 0 if coarse else x + table.t + noise
    table["unseen"] = table.y + other
    table = table.astype(float).sort_values(by)
    others = [table[name].to_numpy() for name in "xgt"]
    for contrast in (np.ones(3000), others[2] - 0.5):
        assert not is_serially_dependent(table.e.to_numpy(), table.y.to_numpy(), contrast, others)


@pytest.mark.parametrize(("memory", "flags"), [(0.0, ()), (0.9, ("serial-dependence",))])
def test_zeros_that_stand_together_at_the_end_are_not_serial_dependence(rng, memory, flags):
    amounts = np.exp(0.2 * signal.lfilter([1], [1, -memory], rng.normal(size=1000)))
    assert fit("node y", y=np.r_[amounts, np.zeros(2000)]).query("E(y)").flags == flags


def test_an_effect_that_differs_between_the_groups_of_a_sorted_table_is_not_serial_dependence(rng):
    day, t = np.arange(6000) // 200, rng.integers(2, size=6000)
    y = rng.normal(size=30)[day] * (t - 0.5) + rng.normal(size=6000)
    assert not is_serially_dependent(y, y, t - 0.5, [1.0 * day, 1.0 * t])


@pytest.mark.parametrize("setting", ["", "set conditioner = linear\n"])
@pytest.mark.parametrize(("treated", "verdict"), [(1, "assumed"), (2, "assumed"), (10, "identified")])
def test_an_arm_needs_more_than_two_clusters(rng, setting, treated, verdict):
    town = np.repeat(np.arange(20), 15)
    columns = {"town": town, "t": town < treated, "y": rng.normal(size=20)[town] + rng.normal(size=300)}
    answer = fit(f'{setting}data "d.csv" cluster town\nnode t\nnode y <- t', **columns).query("ate(t, y)")
    assert (answer.verdict, "few-clusters" in answer.flags) == (verdict, verdict == "assumed")


def test_a_treatment_that_its_parents_determine_is_named(rng):
    x = rng.uniform(0, 100, 600)
    fitted = fit("node x\nnode t <- x\nnode y ~ Normal <- t, x", x=x, t=x >= 60, y=x / 20 + rng.normal(size=600))
    answer = fitted.query("cate(t, y, x = 60)")
    assert answer.verdict == "assumed"
    assert any("determine" in assumption for assumption in answer.assumptions)
    assert fitted.query("E(y[t = 1] | x > 70)").verdict == "identified"


def test_a_trial_that_treats_exactly_half_of_each_block_is_identified(rng):
    block, t = np.arange(200) // 40, np.arange(200) % 2
    order = rng.permutation(200)
    fitted = fit(
        "node block\nnode t <- block\nnode y <- t, block", block=block[order], t=t[order], y=rng.normal(size=200)
    )
    answer = fitted.query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("identified", ())
