"""Attribution against closed forms and enumeration."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import dcgl

CHAIN = "node a ~ Normal(0, 1)\nnode b ~ Normal(2 * a, 1)\nnode c ~ Normal(b + 5, 3)\nnode other ~ Normal(c, 1)\n"
LINEAR = "set conditioner = linear\n"
CHANGE = "change_due_to(n, c, week = 0, week = 1) for n in ancestors(c)"


def parts(answer):
    return {result.at["n"]: result.value for result in answer.results}


def blame(fit, folder, target, **row):
    path = folder / f"{''.join(row)}.csv"
    pd.DataFrame([row]).to_csv(path, index=False)
    return fit.query(f"anomaly_due_to(n, {target}, r) for r in rows('{path}') for n in ancestors({target})")


def weeks(size=1500):
    rng, week = np.random.default_rng(0), np.arange(size) % 2
    a = week + rng.normal(size=size)
    b = a + 2 * week + rng.normal(size=size)
    return pd.DataFrame({"week": week, "a": a, "b": b, "c": b + rng.normal(size=size)})


def test_variance_is_shared_by_each_noise_s_total_slope():
    fit = dcgl.parse(CHAIN).fit()
    answer = fit.query("variance_due_to(n, c) for n in ancestors(other) with draws = 32768")
    assert parts(answer) == pytest.approx({"a": 4, "b": 1, "c": 9, "other": 0}, rel=0.005)
    assert (answer.verdict, answer.method) == ("assumed", "Shapley values")
    assert answer.assumptions[0].startswith("kept noise")


def test_sampled_orders_agree_with_all_orders(tmp_path):
    """A product of seven coins that all came up 1. A coalition's value is the product of the other coins' chances."""
    chances = dict(zip("abcdefg", [0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95], strict=True))
    exact = dict.fromkeys(chances, 0.0)
    for order in permutations(chances):
        value = np.prod([*chances.values()])
        for name in order:
            exact[name] += (value / chances[name] - value) / 5040
            value /= chances[name]
    nodes = "".join(f"node {name} ~ Bernoulli({chance})\n" for name, chance in chances.items())
    fit = dcgl.parse(f"set draws = 65536\n{nodes}node y = {' * '.join(chances)}").fit()
    answer = blame(fit, tmp_path, "y", **dict.fromkeys(chances, 1))
    assert parts(answer) == pytest.approx(exact, abs=0.004)
    assert sum(answer.value) == pytest.approx(1 - np.prod([*chances.values()]), abs=0.001)


def test_an_anomaly_is_blamed_on_the_noise_and_not_on_the_nodes_that_pass_it_on(tmp_path):
    fit = dcgl.parse("set draws = 16384\n" + CHAIN).fit()
    whole = blame(fit, tmp_path, "c", a=0.5, b=61, c=65)
    assert parts(whole) == pytest.approx({"a": 1, "b": 60, "c": -1}, abs=0.005)
    # Without b, the 5 that a leaves unexplained is split by the two variances.
    partial = blame(fit, tmp_path, "c", a=0.5, c=11)
    assert parts(partial) == pytest.approx({"a": 1, "b": 0.5, "c": 4.5}, abs=0.01)


def test_named_levels_keep_their_gumbel_draws(tmp_path):
    """Given t = 1 and "z", the same draws give "z" at t = 0 with chance 0.2 / 0.6. Fresh noise gives it 0.4 and 0.6."""
    model = """set draws = 65536
    node t ~ Bernoulli(0.5)
    node k ~ Categorical(["x", "z", "y"], [0.4 - 0.2 * t, 0.2 + 0.4 * t, 0.4 - 0.2 * t])
    node y = k = "z"
    """
    answer = blame(dcgl.parse(model.replace("    ", "")).fit(), tmp_path, "y", t=1, k="z")
    t = ((0.6 - 0.4) + (1 - 2 / 3)) / 2
    assert parts(answer) == pytest.approx({"t": t, "k": 0.6 - t}, abs=0.005)


def test_a_change_in_a_written_model():
    model = (
        "node week ~ Bernoulli(0.3)\nnode a ~ Normal(week, 1)\nnode b ~ Normal(a + 2 * week, 1)\nnode c ~ Normal(b, 1)"
    )
    answer = dcgl.parse(model).fit().query(CHANGE)
    assert parts(answer) == pytest.approx({"week": 0, "a": 1, "b": 2, "c": 0})
    assert answer.verdict == "specified"


@pytest.mark.parametrize("graph", ["node week\nnode a <- week\nnode b <- a, week", "node week, a\nnode b <- a"])
def test_a_change_is_learned_whether_or_not_the_period_is_a_parent(graph):
    table = weeks()
    answer = dcgl.parse(f"{LINEAR}set level = 0.999\n{graph}\nnode c <- b").fit(table).query(CHANGE)
    for result in answer.results:
        low, high = result.interval
        assert low <= {"week": 0, "a": 1, "b": 2, "c": 0}[result.at["n"]] <= high < low + 0.7
    assert sum(answer.value) == pytest.approx(table.groupby("week").c.mean().diff()[1], abs=0.03)
    # A difference of two means of 750 rows with variance 1.
    low, high = answer.results[[*parts(answer)].index("a")].interval
    assert (high - low) / 2 / 3.29 == pytest.approx(np.sqrt(2 / 750), rel=0.35)
    assert "poor-overlap" in answer.flags


def test_inputs_that_go_together_split_their_covariance():
    rng = np.random.default_rng(1)
    u, e, f = rng.normal(size=(3, 2000))
    table = pd.DataFrame({"u": u, "v": u + e, "y": 2 * u + e + f})
    fit = dcgl.parse(f"{LINEAR}node u, v\nnode y <- u, v").fit(table)
    answer = fit.query("variance_due_to(n, y) / var(y) for n in ancestors(y)")
    assert parts(answer) == pytest.approx({"u": 2 / 6, "v": 3 / 6, "y": 1 / 6}, abs=0.025)
    assert sum(answer.value) == pytest.approx(1, abs=0.015)


@pytest.mark.parametrize(
    ("more", "query", "said"),
    [
        ("confounder a <-> c", "variance_due_to(a, c)", "share a hidden cause"),
        ("node d, e\nedge d -- e", "variance_due_to(d, e)", "direction of d -- e"),
        ("latent u\nnode d <- u", "variance_due_to(d, d)", "u is never observed"),
        ("", "change_due_to(a, c, b < 0, b >= 0)", "told apart by b"),
        ('data "weeks.csv" where c > 0', "variance_due_to(a, b)", "selects rows by c"),
    ],
)
def test_parts_that_the_data_cannot_tell_apart_are_refused(more, query, said):
    model = dcgl.parse(f"node a\nnode b <- a\nnode c <- b\n{more}\nquery q = {query}")
    answer = model.check(weeks(100).assign(d=lambda rows: rows.a**2, e=lambda rows: rows.b**2))["q"]
    assert answer.verdict == "refused"
    assert said in answer.reason


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("variance_due_to(c)", "needs a value for target"),
        ("variance_due_to(a + 1, c)", "a node is needed"),
        ("variance_due_to(n, c) for n in [1, 2]", "does not run over nodes"),
        ("variance_due_to(a, c[a = 1])", "actual world"),
        ("anomaly_due_to(a, c, b = 1)", "is not a row"),
        ("change_due_to(a, c, 1, 2)", "reads no node"),
        ("E(c * variance_due_to(a, c))", "outside any measure"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(query, said):
    with pytest.raises(dcgl.DcglError, match=said):
        dcgl.parse(f"{CHAIN}query q = {query}")
