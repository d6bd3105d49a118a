"""Models learned from tables whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import CAUSED, ROOT, assert_near, fit, node_of
from scipy import optimize, stats
from scipy.special import expit

import dcgl


@pytest.fixture(scope="module")
def kidney():
    return dcgl.load(ROOT / "examples/kidney.dcg").fit()


@pytest.fixture(scope="module")
def confounded():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 3000))
    t = rng.random(3000) < expit(0.6 * x**2 - 0.6)
    y = 2 * x**2 + t * (1 + x) + (0.5 + t) * rng.normal(size=3000)
    return fit("node x, w\nnode t <- x\nnode y <- t, x, w", x=x, w=w, t=t, y=y)


def test_kidney_stones(kidney):
    answers = kidney.run()
    # The standard error of a difference that is stratified by size. The columns are treatments A and B.
    recovered, patients = np.array([[81, 234], [192, 55]]), np.array([[87, 270], [263, 80]])
    chance, share = recovered / patients, patients.sum(1) / 700
    error = np.sqrt(share**2 @ (chance * (1 - chance) / patients).sum(1))
    effect = CAUSED["A"] - CAUSED["B"]
    assert answers["seen"].value == pytest.approx([273 / 350, 289 / 350])
    assert answers["caused"].value == pytest.approx([*CAUSED.values()])
    assert answers["effect"].interval == pytest.approx((effect - 1.96 * error, effect + 1.96 * error), abs=0.01)
    assert (answers["caused"].verdict, answers["caused"].reason) == ("identified", "adjust for size")


def test_counts_and_order_change_nothing(kidney):
    counts = pd.read_csv(ROOT / "examples/kidney.csv")
    rows = counts.loc[counts.index.repeat(counts.patients)].sample(frac=1, random_state=0)
    repeated = dcgl.parse("node size\nnode treatment <- size\nnode recovered <- size, treatment").fit(rows)
    query = "ate(treatment, recovered, 'A', 'B')"
    assert repeated.query(query).results == kidney.query(query).results
    assert repeated.nodes == kidney.nodes


def test_a_mean_over_rows_counts_them_and_shares_their_error(kidney):
    by_rows = kidney.query("mean(E(recovered[treatment = 'A'] | r) for r in rows(size))")
    direct = kidney.query("E(recovered[treatment = 'A'])")
    assert by_rows.value == pytest.approx(direct.value)
    # The table's exact bootstrap and the influence values' linear one agree to the order of one over the rows.
    assert by_rows.interval == pytest.approx(direct.interval, abs=1 / 700)


def test_the_best_level_is_named_and_a_close_call_is_said(kidney):
    answer = kidney.query("argmax(E(recovered | do(treatment = t)) for t in levels(treatment)) with level = 0.99")
    assert answer.value == "A"
    assert [diagnostic.code for diagnostic in answer.diagnostics] == ["close-call"]


def test_berkeley_admissions():
    answers = dcgl.load(ROOT / "examples/berkeley.dcg").fit().run()
    counts = pd.read_csv(ROOT / "examples/berkeley.csv").pivot_table("applicants", "department", ["sex", "admitted"])
    women, men = counts["female"], counts["male"]
    rates = women[1] / women.sum(axis=1) - men[1] / men.sum(axis=1)
    assert answers["gap"].value == pytest.approx(557 / 1835 - 1198 / 2691)
    assert answers["direct"].value == pytest.approx(rates @ men.sum(axis=1) / 2691)
    assert answers["direct"].reason.startswith("by the formula")


def test_quitting_smoking_adds_the_published_weight(shared):
    answer = dcgl.load(ROOT / "examples/nhefs.dcg").fit(shared("data/nhefs/NHEFS.csv")).query("effect")
    assert 3.1 <= answer.value <= 3.8
    assert answer.interval == pytest.approx((2.6, 4.5), abs=0.3)
    assert (answer.verdict, answer.assumptions) == ("assumed", ("missing at random: gain (63 cells)",))


def test_bike_hires_rise_with_the_temperature_and_fall_in_great_heat(shared):
    bike = dcgl.load(ROOT / "examples/bike.dcg").fit(shared("data/bike/day.csv"))
    cold, warm, hottest = bike.query("E(cnt | do(temp = t)) for t in [0.25, 0.65, 0.84]").value
    assert 2500 < warm - cold < 3500
    assert hottest < warm
    days = pd.read_csv(shared("data/bike/day.csv"))
    assert bike.query("E(cnt[temp = r.temp] | r) for r in rows()").value == pytest.approx(days.cnt.tolist())


def test_nonlinear_confounding(confounded):
    assert_near(confounded.query("ate(t, y)"), 1, widest=0.3)
    assert_near(confounded.query("cate(t, y, x > 0)"), 1 + np.sqrt(2 / np.pi), widest=0.45)
    assert_near(confounded.query("cate(t, y, x = 1)"), 2, widest=0.6)
    assert_near(confounded.query("sd(y | x = 0, do(t = 1))"), 1.5, widest=0.4)


def test_counterfactuals_follow_noise_that_widens_with_the_treatment(rng):
    x, noise = rng.normal(size=(2, 2000))
    t = rng.random(2000) < expit(x)
    outcome = [x + 2 * arm + (0.5 + 1.5 * arm) * noise for arm in (t, ~t)]
    answer = fit("node x\nnode t <- x\nnode y <- t, x", x=x, t=t, y=outcome[0]).query(
        "E(y[t = 1 - t] | r) for r in rows()"
    )
    additive = outcome[0] + 2 * (1 - 2.0 * t)
    assert np.std(answer.value - outcome[1]) < np.std(additive - outcome[1]) / 5
    assert answer.verdict == "assumed"


def test_an_answer_does_not_depend_on_the_other_queries(rng):
    a, b, c = rng.normal(size=(3, 300))
    columns = {"a": a, "b": a + b, "m": np.sin(a) + c, "y": a * c + b + rng.normal(size=300)}
    graph = "node a, b\nnode m <- a\nnode y <- m, b\n"
    mine = "query mine = E(y | b = 1, do(m = m + 1))\nquery some = sample(y | a > 0) with draws = 5\n"
    others = "query first = density(a = 0, b = 1)\nquery second = E(y | a = 1) with conditioner = linear\n"
    alone, together = (fit(text, **columns).run() for text in (graph + mine, graph + others + mine))
    assert [alone[name].results for name in alone] == [together[name].results for name in alone]
    assert fit(graph + mine + "set seed = 1", **columns).run()["mine"].value != alone["mine"].value


def test_each_node_reads_its_parents_alone(rng):
    columns = dict(zip("abcd", rng.normal(size=(4, 200)), strict=True))
    module = fit(
        "set conditioner = network\nnode a, b\nnode c ~ Normal <- a\nnode d ~ Normal <- b, c", **columns
    ).module
    assert isinstance(module, torch.nn.Module)

    def means(point):
        units = module(dict(zip("abcd", point[:, None], strict=True)))
        return torch.stack([units[name].mean.sum() for name in "cd"])

    pattern = torch.autograd.functional.jacobian(means, torch.ones(4, dtype=torch.float64)) != 0
    assert pattern.tolist() == [[True, False, False, False], [False, True, True, False]]


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        ("Normal", lambda x, rng: x + rng.normal(size=len(x))),
        ("LogNormal", lambda x, rng: rng.lognormal(x / 2, 0.8)),
        ("Exponential", lambda x, rng: rng.exponential(np.exp(x / 2))),
        ("Poisson", lambda x, rng: rng.poisson(np.exp(1 + x / 2))),
        ("Bernoulli", lambda x, rng: rng.random(len(x)) < expit(x)),
        ("Categorical", lambda x, rng: np.where(x + rng.normal(size=len(x)) > 0, "up", "down")),
        ("Mixture(Normal, Normal)", lambda x, rng: x + rng.choice([-3, 3], len(x)) + rng.normal(size=len(x))),
        ("Mixture(Point(0), LogNormal)", lambda x, rng: rng.lognormal(x / 2, 0.8) * (rng.random(len(x)) < 0.6)),
    ],
)
def test_the_family_is_found_and_can_be_pasted(family, draw, rng):
    x = rng.normal(size=1500)
    y = draw(x, rng)
    chosen, pasted = (node_of(fit(f"node x\nnode y {text} <- x", x=x, y=y), "y") for text in ("", f"~ {family}"))
    assert chosen.family == pasted.family == family
    assert chosen.heldout_loglik == pytest.approx(pasted.heldout_loglik, abs=0.01)


def test_the_held_out_likelihood_is_in_the_columns_own_units(rng):
    x = rng.normal(size=3000)
    found = node_of(fit("node x\nnode y <- x", x=x, y=500 * x + rng.normal(0, 100, 3000)), "y")
    assert found.heldout_loglik == pytest.approx(-stats.norm(0, 100).entropy(), abs=0.05)
    assert found.conditioner == "linear"


def test_rare_counts_are_scored_by_their_mass(rng):
    x, y = rng.normal(size=3000), rng.poisson(0.1, 3000)
    assert_near(fit("node x\nnode y <- x", x=x, y=y).query("P(y > 0)"), 1 - np.exp(-0.1), widest=0.03)


def test_overdispersed_counts(rng):
    t = rng.integers(2, size=4000)
    fitted = fit("node t\nnode y <- t", t=t, y=rng.negative_binomial(1, 1 / (3 + 2 * t)))
    assert_near(fitted.query("P(y = 0 | do(t = 1))"), 0.2, widest=0.05)
    assert_near(fitted.query("P(y > 8 | do(t = 1))"), 0.8**9, widest=0.05)
    assert min(fitted.query("sample(y)").samples["y"]) == 0


def test_a_mean_is_right_where_the_family_is_wrong(rng):
    t = rng.integers(2, size=4000)
    y = rng.gamma(0.5, 2 + 2 * t)
    fitted = fit("node t\nnode y ~ LogNormal <- t", t=t, y=y)
    assert fitted.query("ate(t, y)").value == pytest.approx(y[t == 1].mean() - y[t == 0].mean())
    assert fitted.query("ate(t, y)").assumptions == ("y ~ LogNormal",)
    assert fitted.query("median(y)").flags == ("poor-fit",)


@pytest.mark.parametrize(
    "recorded", [lambda x: np.exp(4 * x), lambda x: np.r_[1e6, x[1:]]], ids=["skewed", "one outlier"]
)
def test_adjustment_survives_an_awkward_covariate(recorded, rng):
    x = rng.normal(size=1500)
    t = rng.random(1500) < expit(x)
    fitted = fit("node x\nnode t <- x\nnode y <- t, x", x=recorded(x), t=t, y=t + x + rng.normal(size=1500))
    assert_near(fitted.query("ate(t, y)"), 1, widest=0.3)


def test_one_outlying_outcome_moves_the_mean_and_not_the_median(rng):
    t = rng.integers(2, size=1500)
    y = np.r_[9999, (t + rng.normal(size=1500))[1:]]
    fitted = fit("node t\nnode y <- t", t=t, y=y)
    assert_near(fitted.query("qte(t, y, 0.5)"), 1, widest=0.3)
    assert_near(fitted.query("P(y > 0 | do(t = 1))"), stats.norm.cdf(1), widest=0.08)
    assert fitted.query("E(y)").value == pytest.approx(y.mean())


def test_inputs_are_drawn_together(rng):
    age = rng.normal(size=3000)
    edu = np.digitize(age + 0.5 * rng.normal(size=3000), [-0.5, 0.5])
    t = rng.random(3000) < 0.5
    y = t * age * (edu - 1) + 0.3 * rng.normal(size=3000)
    model = "node age\nnode edu ~ Ordinal(['low', 'mid', 'high'])\nnode t <- age\nnode y <- t, age, edu"
    fitted = fit(model, age=age, edu=np.array(["low", "mid", "high"])[edu], t=t, y=y)
    assert_near(fitted.query("ate(t, y)"), np.mean(age * (edu - 1)), widest=0.15)
    assert fitted.query("P(edu >= 'mid')").value == pytest.approx(np.mean(edu >= 1))

    drawn = fitted.sample(4000)
    assert drawn.age[drawn.edu == "high"].mean() == pytest.approx(age[edu == 2].mean(), abs=0.1)
    assert not np.isin(drawn.age, age).any()


def test_exact_evidence_and_densities_of_continuous_inputs(rng):
    common = rng.normal(size=3000)
    columns = {f"x{index}": common + rng.normal(size=3000) for index in range(1, 7)}
    total = sum(columns.values()) + rng.normal(size=3000)
    fitted = fit("node x1..x6\nnode y <- x1..x6\nnode gap = x1 - x2", **columns, y=total)
    # The variance of a kernel estimate is 0.6 / (n h f) times the conditional one, with h and f in Normal scores.
    width = 2 * 1.96 * (0.6 / (3000 * 2.34 * 3000**-0.2 * stats.norm.pdf(0.5**0.5))) ** 0.5
    assert_near(fitted.query("E(x2 | x1 = 1)"), 0.5, widest=1.5 * width * 1.5**0.5)
    assert_near(fitted.query("E(y | x1 = 1)"), 3.5, widest=1.5 * width * 18.5**0.5)
    assert_near(fitted.query("E(x1 | gap = 1)"), 0.5, widest=0.2)
    marginal, conditional = stats.norm.pdf(1, 0, 2**0.5), stats.norm.pdf(1, 0.5, 1.5**0.5)
    assert_near(fitted.query("density(x1 = 1)"), marginal, widest=1.5 * width * marginal)
    assert_near(fitted.query("density(x2 = 1 | x1 = 1)"), conditional, widest=1.5 * width * conditional)


def test_parameters(rng):
    price = rng.uniform(1, 3, 2000)
    sales = rng.poisson(np.exp(4) * price**-1.5)
    model = """
    param base, elasticity, slope
    node price
    node sales ~ Poisson(rate = exp(base) * price^elasticity)
    node cost ~ Normal(loc = slope * price)
    """
    cost = 2 * price + price * rng.normal(size=2000)
    fitted = fit(model, price=price, sales=sales, cost=cost)
    assert_near(fitted.query("elasticity"), -1.5, widest=0.08)
    assert_near(fitted.query("E(sales | do(price = 2))"), np.exp(4) * 2**-1.5, widest=0.5)
    assert fitted.query("slope").value == pytest.approx(price @ cost / (price @ price))
    assert_near(fitted.query("sd(cost | price = 2.5)"), 2.5, widest=0.4)


def test_parameters_that_the_data_cannot_tell_apart(rng):
    with pytest.raises(dcgl.DcglError, match="cannot determine a, b"):
        fit("param a, b\nnode y ~ Normal(a + b, 1)", y=rng.normal(size=100))


def test_a_parameter_that_is_written_out_stays_as_written(rng):
    x = rng.normal(size=500)
    fitted = fit("node x\nnode y ~ Normal(scale = 3) <- x", x=x, y=x + rng.normal(size=500))
    assert fitted.query("sd(y | x = 0)").value == pytest.approx(3, rel=0.01)


def test_clusters_widen_the_interval_and_survey_weights_do_not_narrow_it(rng):
    means = rng.normal(size=50)
    columns = {"g": np.repeat(np.arange(50), 20), "y": np.repeat(means, 20) + 0.01 * rng.normal(size=1000), "w": 1000.0}
    frame, widths = pd.DataFrame(columns), {}
    for clause in ("", "cluster g", "survey w"):
        low, high = dcgl.parse(f'data "t.csv" {clause}\nnode y').fit(frame).query("E(y)").interval
        widths[clause] = high - low
    assert widths["cluster g"] == pytest.approx(2 * stats.t(49).ppf(0.975) * stats.sem(means), rel=0.1)
    assert widths["survey w"] == pytest.approx(widths[""])


def test_survey_weights_set_the_population(rng):
    x = rng.integers(2, size=400)
    y, w = x + rng.normal(size=400), 1 + 3.0 * x
    fitted = dcgl.parse('data "t.csv" survey w\nnode x\nnode y <- x').fit(pd.DataFrame({"x": x, "y": y, "w": w}))
    assert fitted.query("E(y)").value == pytest.approx(np.average(y, weights=w))


def test_a_cell_with_no_events_is_not_certain():
    answer = fit("node t\nnode y <- t", t=[0] * 10 + [1] * 10, y=[0] * 15 + [1] * 5).query("P(y = 1 | t = 0)")
    assert answer.value == pytest.approx(0, abs=1e-12)
    assert answer.interval[1] == pytest.approx(stats.beta(0.5, 10.5).ppf(0.975), abs=0.04)


def test_rows_pushed_past_the_data_are_flagged_and_samples_stay_binary(rng):
    x = rng.uniform(1, 2, 300)
    fitted = fit("node x\nnode e <- x", x=x, e=rng.random(300) < x - 1)
    answer = fitted.query("sample(e[x = 1.1 * x] | r) for r in rows() with draws = 5")
    assert {draw for each in answer.samples for draw in each["e[x = 1.1 * x]"]} == {0, 1}
    assert ["extrapolation" in result.flags for result in answer.results] == (1.1 * x > x.max()).tolist()


@pytest.mark.parametrize(
    ("strength", "verdict", "flags"),
    [(1, "identified", ()), (3.2, "identified", ("poor-overlap",)), (12, "assumed", ("poor-overlap",))],
)
@pytest.mark.parametrize("declaration", ["node t <- x", "node t"])
def test_overlap_decides_the_verdict_and_the_flags(strength, verdict, flags, declaration, rng):
    x = rng.normal(size=2000)
    t = rng.random(2000) < expit(strength * x)
    model = f"set conditioner = linear\nnode x\n{declaration}\nnode y <- t, x"
    answer = fit(model, x=x, t=t, y=t + x + rng.normal(size=2000)).query("ate(t, y)")
    assert (answer.verdict, answer.flags) == (verdict, flags)


def test_a_combination_that_no_row_has_is_flagged_and_uncertain():
    a, b = np.repeat([[0, 0, 1], [0, 1, 0]], 100, axis=1)
    answer = fit("node a, b\nnode y <- a, b", a=a, b=b, y=np.arange(300) % 2).query("P(y = 1 | a = 1, b = 1)")
    assert answer.flags == ("extrapolation",)
    assert answer.interval[1] - answer.interval[0] > 0.5


def test_a_value_that_a_written_mechanism_rules_out_is_refused(rng):
    age = rng.uniform(50, 80, 300)
    model = "node age\nnode t ~ Bernoulli(if age >= 65 then 0.7 else 0)\nnode y <- t, age"
    fitted = fit(model, age=age, t=(age >= 65) & (rng.random(300) < 0.7), y=rng.normal(size=300))
    assert fitted.query("ate(t, y)").verdict == "refused"
    assert fitted.query("att(t, y)").verdict == "identified"


def test_rows_with_missing_cells_give_what_they_have(rng, tmp_path):
    x = rng.normal(size=2000)
    fitted = fit("node x\nnode y <- x", x=x, y=x + rng.normal(size=2000))
    (tmp_path / "new.csv").write_text("x,y\n1,3\n1,\n,2\n")
    answer = fitted.query(f"E(y[x = 0] | r) for r in rows('{tmp_path / 'new.csv'}')")
    assert answer.value == pytest.approx([2, 0, 1], abs=0.15)


def test_selection_keeps_observational_answers_right(rng):
    a, b = rng.normal(size=(2, 6000))
    frame = pd.DataFrame({"u": rng.normal(size=6000), "a": a, "b": b})
    fitted = dcgl.parse('data "t.csv" where a + b > 0\nnode u\nnode a, b <- u').fit(frame)
    assert_near(fitted.query("E(a * b)"), 0, widest=0.2)
    assert_near(fitted.query("E(b | a = 1)"), stats.norm.pdf(1) / stats.norm.cdf(1), widest=0.2)


def test_the_noise_of_the_draws_does_not_widen_an_interval(rng):
    """Most of the spread of y comes through the noise of m, which is drawn afresh for each row."""
    x, own, noise = rng.normal(size=(3, 2000))
    y = 3 * (m := x + 2 * own) + noise
    low, high = fit("node x\nnode m <- x\nnode y <- m", x=x, m=m, y=y).query("E(y)").interval
    assert high - low == pytest.approx(2 * 1.96 * stats.sem(y), rel=0.15)


def test_a_log_link_mean_with_zeros_gets_its_interval(rng):
    """Earnings with a floor at 0, and a cap that is the commoner value."""
    x, noise = rng.normal(size=(2, 1500))
    t = rng.random(1500) < expit(x)
    y0, y1 = (np.minimum(np.exp(x + 0.5 * arm + 0.4 * noise), 3) * (noise > -1.5) for arm in (0, 1))
    model = "node x\nnode t <- x\nnode y ~ Mixture(Point(3), Exponential) <- t, x"
    assert_near(fit(model, x=x, t=t, y=np.where(t, y1, y0)).query("ate(t, y)"), np.mean(y1 - y0), widest=0.3)


def test_counts_with_a_wide_range_of_rates_are_found_to_be_poisson():
    """The table was drawn from examples/pricing_truth.dcg."""
    model = "node season\nnode price <- season\nnode units <- price, season"
    assert node_of(dcgl.parse(model).fit(ROOT / "examples/pricing.csv"), "units").family == "Poisson"


def test_the_counterfactuals_of_a_rare_count_show_its_effect_and_their_uncertainty(rng):
    x = rng.normal(size=6000)
    t = 1 * (rng.random(6000) < expit(x))
    untreated, treated = np.exp(-4 + 0.3 * x), np.exp(-3.5 + 0.3 * x)
    y = rng.poisson(np.where(t, treated, untreated))
    answer = fit("node x\nnode t <- x\nnode y ~ Poisson <- t, x", x=x, t=t, y=y).query(
        "E(y[t = 1] - y[t = 0] | r) for r in rows()"
    )
    # A row with no event keeps its rank, and so has one if that rank is beyond the treated chance of none.
    rows = (t == 0) & (y == 0)
    ranks = stats.poisson.cdf(np.arange(10)[:, None], treated[rows]) / np.exp(-untreated[rows])
    truth = (1 - ranks).clip(0).sum(0)
    low, high = np.array(answer.interval)[rows].T
    assert np.mean((low <= truth) & (truth <= high)) > 0.9
    assert np.corrcoef(np.array(answer.value)[rows], truth)[0, 1] > 0.9


def test_a_pass_mark_is_as_steep_and_as_unsure_as_the_likelihood_says(rng):
    """Some 70 rows lie near the mark, so one table's width is noisy."""
    relative_widths = []
    for x in rng.normal(size=(7, 3000)):
        y = 1 * (rng.random(3000) < expit(x / 0.012))
        design, point = np.column_stack([np.ones(3000), x / 0.012]), np.ones(2)
        best = optimize.minimize(lambda b, X, y: (np.logaddexp(0, X @ b) - y * (X @ b)).sum(), [0, 1], (design, y)).x
        chances, chance = expit(design @ best), expit(point @ best)
        information = design.T * chances * (1 - chances) @ design
        error = chance * (1 - chance) * np.sqrt(point @ np.linalg.solve(information, point))
        fitted = fit("node x\nnode y <- x", x=x, y=y)
        linear = fitted.query("P(y = 1 | do(x = 0.012)) with conditioner = linear")
        assert linear.value == pytest.approx(chance, abs=0.01)
        low, high = fitted.query("P(y = 1 | do(x = 0.012))").interval
        relative_widths.append((high - low) / (3.92 * error))
    assert np.median(relative_widths) > 0.7
