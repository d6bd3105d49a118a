"""The best of several estimates, simultaneous bands, and what is printed beside them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import dcgl
from dcgl.engine import intervals

ARM = "E(y | do(t = a))"
ARMS = "for a in levels(t)"


def arms(means, seed=0, rows=100, names=None):
    """A randomised trial in which an arm's mean has a standard error of `rows ** -0.5`."""
    arm = np.repeat(np.arange(len(means)), rows)
    y = np.array(means)[arm] + np.random.default_rng(seed).normal(size=len(arm))
    labels = np.array(names or [f"a{index}" for index in range(len(means))])
    model = dcgl.parse("node t\nnode y ~ Normal <- t with conditioner = table")
    return model.fit(pd.DataFrame({"t": labels[arm], "y": y}))


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.fixture(scope="module")
def tied():
    return [arms([0] * 20, seed) for seed in range(5)]


@pytest.fixture(scope="module")
def two_lead():
    return arms([0, 1, 0, 1, 0], names=[10, 20, 30, 40, 50])


@pytest.mark.parametrize(
    "query",
    [f"max({ARM} {ARMS})", f"min({ARM} {ARMS})", f"E(y) - max({ARM} {ARMS})", f"max({ARM} {ARMS}) - min({ARM} {ARMS})"],
)
def test_the_best_of_equal_arms_is_no_better(tied, query):
    """The greatest of 20 means is 1.87 standard errors too high, and their range 3.7."""
    answers, extremes = [fit.query(query) for fit in tied], query.count(" for ")
    assert sum(holds(answer.interval, 0) for answer in answers) >= 4
    assert abs(np.mean([answer.value for answer in answers])) < 0.12 * extremes
    assert np.mean([np.diff(answer.interval) for answer in answers]) / 3.92 < 0.18 * extremes


def test_the_arm_that_an_argmax_picks_is_no_better(tied):
    answers = [fit.query(f"E(y | do(t = argmax({ARM} {ARMS})))") for fit in tied]
    assert all(holds(answer.interval, 0) for answer in answers)


def test_a_clear_winner_keeps_its_own_value_and_interval():
    fit = arms([0, 0, 1, 0])
    best, own = fit.query(f"max({ARM} {ARMS})"), fit.query('E(y | do(t = "a2"))')
    assert (best.value, *best.interval) == pytest.approx((own.value, *own.interval), abs=1e-9)
    picked = fit.query(f"E(y | do(t = argmax({ARM} {ARMS})))")
    assert (picked.value, *picked.interval) == pytest.approx((own.value, *own.interval), abs=1e-9)
    choice = fit.query(f"argmax({ARM} {ARMS})")
    assert (choice.value, choice.candidates, choice.diagnostics) == ("a2", ("a2",), ())


def test_the_function_max_agrees_with_the_reduction(two_lead):
    listed = two_lead.query("max(E(y | do(t = 20)), E(y | do(t = 40)))")
    swept = two_lead.query(f"max({ARM} for a in [20, 40])")
    assert (listed.value, *listed.interval) == pytest.approx((swept.value, *swept.interval), abs=1e-9)


def test_the_greatest_is_not_below_the_average():
    y = np.tile(np.linspace(-1, 1, 100), 2) + np.repeat([0, 0.01], 100)
    model = dcgl.parse("node t\nnode y ~ Normal <- t with conditioner = table")
    fit = model.fit(pd.DataFrame({"t": np.repeat([0, 1], 100), "y": y}))
    assert fit.query(f"max({ARM} {ARMS})").value == pytest.approx(0.005, abs=0.001)


def test_an_argmax_holds_only_candidates(two_lead):
    answer = two_lead.query(f"argmax({ARM} {ARMS}) with level = 0.999")
    assert (answer.candidates, answer.interval) == ((20, 40), (20, 40))
    assert "20, 40" in str(answer)
    assert two_lead.query(f"argmax({ARM} {ARMS}) / 10 with level = 0.999").interval == pytest.approx((2, 4))
    signed = two_lead.query(f"argmax(s * {ARM} {ARMS}) for s in [1, -1] with level = 0.999")
    assert signed.candidates == [(20, 40), (10, 30, 50)]
    assert signed.band == [(20, 40), (10, 50)]


def test_the_levels_that_cannot_be_ruled_out_are_in_the_json(cli):
    arm = np.repeat(["a", "b", "c"], 100)
    pd.DataFrame({"t": arm, "y": (arm != "b") + np.tile(np.linspace(-1, 1, 100), 3)}).to_csv("d.csv", index=False)
    with open("m.dcg", "w") as model:
        model.write(
            f'data "d.csv"\nnode t\nnode y ~ Normal <- t\nquery best = argmax({ARM} {ARMS})\nquery all = {ARM} {ARMS}'
        )
    report = cli("run", "m.dcg", "--json").json
    best, every = (query["results"] for query in report["queries"])
    assert (best[0]["candidates"], best[0]["interval"], best[0]["band"]) == (["a", "c"], None, None)
    assert [warning["code"] for warning in report["diagnostics"]] == ["close-call"]
    assert all(it["band"][0] < it["interval"][0] < it["interval"][1] < it["band"][1] for it in every)


def test_choosing_for_each_row_gains_nothing_where_the_arms_are_equal():
    """In each of 20 groups, the better of two means is 0.56 standard errors too high: 0.11 in all."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": [f"g{index % 20}" for index in range(1000)], "t": np.arange(1000) // 500})
    fit = dcgl.parse("node g, t\nnode y ~ Normal <- g, t with conditioner = table").fit(
        frame.assign(y=rng.normal(size=1000))
    )
    gain = fit.query("mean(max(E(y | do(t = a), g = k) for a in [0, 1]) for k in levels(g)) - E(y)")
    assert holds(gain.interval, 0)


@pytest.mark.parametrize("chunk", [3, 1000])
def test_the_band_of_independent_arms_is_sidaks(tied, monkeypatch, chunk):
    monkeypatch.setattr("dcgl.engine.chunks.CHUNK_POINTS", chunk)
    answer = tied[0].query(f"{ARM} {ARMS}")
    expected = stats.norm.ppf((1 + 0.95 ** (1 / 20)) / 2) / 1.96
    assert np.diff(answer.band) / np.diff(answer.interval) == pytest.approx(expected, rel=0.05)


def test_the_band_of_one_number_is_its_interval(tied):
    answer = tied[0].query('k * E(y | do(t = "a1")) for k in 1..30')
    assert np.diff(answer.band) / np.diff(answer.interval) == pytest.approx(1, abs=0.07)
    assert tied[0].query("E(y)").band is None
    assert "95% band, for all points at once" in [text.get_text() for text in answer.plot().legends[0].get_texts()]


@pytest.mark.parametrize("rank", [3, 50])
def test_a_band_from_40_replicates_holds_its_level(rank):
    rng = np.random.default_rng(0)
    loadings = np.eye(50) if rank == 50 else np.vander(np.linspace(-1, 1, 50), rank).T
    errors, *moves = torch.as_tensor(rng.normal(size=(41, 1500, rank)) @ loadings)
    moves = torch.stack(moves)
    sups = intervals.t_statistics(moves, errors).abs().amax(2)
    critical = intervals.sup_t_critical(sups, 0.95, 50, 2, 10**6)
    assert 0.935 < ((errors.abs() / moves.std(0)).amax(1) <= critical).double().mean() < 0.99


def test_a_value_is_inside_its_interval_though_the_replicates_lie_to_one_side():
    value = torch.zeros(1, dtype=torch.float64)
    replicates = torch.as_tensor(np.random.default_rng(0).exponential(size=(1000, 1)))
    ((low, high),) = intervals.interval(intervals.Estimate(value, value, replicates), 0.95, 10**6).tolist()
    assert (low, high) == pytest.approx(
        (stats.expon.ppf(0.025) - stats.expon.median(), stats.expon.ppf(0.975)), rel=0.15
    )


def test_one_cause_gives_one_warning():
    rng, names = np.random.default_rng(0), [f"x{index}" for index in range(1, 7)]
    frame = pd.DataFrame(rng.normal(size=(200, 6)), columns=names).assign(y=rng.normal(size=200))
    fit = dcgl.parse("node x1..x6\nnode y ~ Normal <- x1..x6 with conditioner = linear").fit(frame)
    answer = fit.query(f"E(y | do({', '.join(f'{name} = v' for name in names)})) for v in 11..59")
    (warning,) = (diagnostic for diagnostic in answer.diagnostics if diagnostic.code == "extrapolation")
    assert "at 49 of 49 points" in warning.message
    assert all(name in warning.message for name in names)


@pytest.mark.parametrize(("family", "link"), [("Gamma", "log"), ("Normal", "identity")])
def test_the_output_names_a_log_link(cli, family, link):
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    pd.DataFrame({"x": x, "y": np.exp(x + noise / 4)}).to_csv("d.csv", index=False)
    with open("m.dcg", "w") as model:
        model.write(f'data "d.csv"\nnode x\nnode y ~ {family} <- x with conditioner = linear')
    assert [node["link"] for node in cli("run", "m.dcg", "--json").json["nodes"]] == [None, link]
    assert ("linear, log link" in cli("run", "m.dcg").stdout) == (link == "log")


@pytest.mark.parametrize("summand", ["{} < 0", "abs({} - 0.1)", "({} - 0.1)^2"])
def test_a_mean_of_many_nonlinear_summands_allows_for_their_biases(summand):
    """Every arm's mean is 0.1, which is one standard error, so a sixth of the estimates are negative."""
    answer = arms([0.1] * 120).query(f"mean({summand.format(ARM)} {ARMS})")
    assert holds(answer.interval, 0) and answer.interval[1] < 0.8


@pytest.mark.parametrize("size", ["abs({})", "({}) ^ 2", "sqrt(({0}) * ({0}))"])
def test_the_size_of_an_effect_may_be_0_just_where_the_effect_may(tied, size):
    """Effects within 1.5 standard errors of 0, or beyond 2.5, are clear cases."""
    effects = "ate(t, y, a, 'a0')"
    for fit in tied[:2]:
        signed, unsigned = (fit.query(f"{term} {ARMS}") for term in (effects, size.format(effects)))
        scores = np.abs(signed.value)[1:] / np.sqrt(2 / 100)
        holds_zero = np.asarray(unsigned.interval)[1:, 0] <= 0
        assert holds_zero[scores < 1.5].all()
        assert not holds_zero[scores > 2.5].any()
