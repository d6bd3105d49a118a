"""Hidden confounders: verdicts, formulas on continuous data, bounds, assumptions and experiments."""

import numpy as np
import pandas as pd
import pytest
from brute_force import RandomModel
from conftest import ROOT, assert_near, checked, fit
from scipy.special import expit

import dcgl

BOW = "node t\nnode y <- t\nconfounder t <-> y\n"
BINARY_BOW = "node t ~ Bernoulli\nnode y ~ Bernoulli <- t\nconfounder t <-> y\n"
INSTRUMENT = "node z\nnode t <- z\nnode y <- t\nconfounder t <-> y\n"
FRONT_DOOR = "node t\nnode m <- t\nnode y <- m\nconfounder t <-> y\n"
NAPKIN = "node w\nnode z <- w\nnode t <- z\nnode y <- t\nconfounder w <-> t\nconfounder w <-> y\n"
M_BIAS = "node t\nnode z <- a\nnode a\nnode y <- t\nconfounder t <-> z\nconfounder z <-> y\n"
WITNESS = "node t\nnode l <- t\nnode m <- t, l\nnode y <- t, l, m\n"


@pytest.mark.parametrize(
    ("model", "query", "verdict", "words"),
    [
        ("node t\nnode y <- t", "ate(t, y)", "identified", "no adjustment needed"),
        ("node t, x\nnode y <- t, x", "ate(t, y)", "identified", "adjust for x"),
        ("node t\nnode y <- t", "E(y[t = 1] - y[t = 0])", "identified", "no adjustment needed"),
        ("node t\nnode y <- t", "var(y[t = 1] - y[t = 0])", "assumed", "y keeps its rank"),
        ("node t\nnode y <- t", "P(y[t = 1] > 0, y > 1, t = 1)", "identified", ""),
        ("node t\nnode y ~ Categorical([1, 2, 3]) <- t", "P(y[t = 1] = 1 | y = 2)", "assumed", "Gumbel"),
        (WITNESS, "nde(t, m, y)", "assumed", "l is a recanting witness"),
        (WITNESS + "confounder l <-> y", "nde(t, m, y)", "refused", "l is a recanting witness"),
        (BOW, "E(y | t = 1)", "identified", "no intervention"),
        (BOW, "ate(t, y)", "refused", "{t, y} is a hedge (t <-> y)"),
        (BOW, "ate(t, y)", "refused", "measure the common cause of t and y"),
        (BINARY_BOW, "ate(t, y)", "bounded", "hedge"),
        (BINARY_BOW, "argmax(E(y | do(t = v)) for v in [0, 1])", "refused", "bounds cannot be carried"),
        (BOW, "ate(t, y) assuming linear(t -> y)", "refused", "find an instrument"),
        (INSTRUMENT, "ate(t, y)", "refused", "z is an instrument: add `assuming linear(t -> y)`"),
        (INSTRUMENT + "assume linear(t -> y)", "shift(t, y)", "assumed", "from the instrument z"),
        (INSTRUMENT + "assume linear(t -> y)", "ate(z, y)", "identified", "no adjustment needed"),
        (FRONT_DOOR, "E(y | do(t = 1))", "identified", "Σ_{m} P(m | t) Σ_{t′} P(t′) P(y | t′, m)"),
        (NAPKIN, "E(y | do(t = 1))", "identified", "/"),
        (M_BIAS, "E(y | do(t = 1))", "identified", "no adjustment needed"),
        (M_BIAS, "E(y | do(t = z))", "refused", "hedge"),
        ("node t\nnode d = 2 * t\nnode y <- d\nconfounder t <-> y", "ate(t, y)", "refused", "hedge"),
        ("node age\nnode t = age >= 65\nnode y <- t, age", "ate(t, y)", "refused", "positivity"),
        ("node age\nnode t = age >= 65\nnode y <- t", "ate(t, y)", "identified", ""),
        ("node x\nlatent u <- x\nnode a, b <- u", "E(a[x = 1])", "identified", "no adjustment needed"),
        ("node x\nlatent u <- x\nnode a, b <- u", "E(a[x = 1] * b[x = 0])", "refused", "x at two values"),
        ("latent u\nnode a, b <- u", "E(u | a = 1)", "refused", "assuming model"),
        ("latent u\nnode a, b <- u", "E(u | a = 1) assuming model", "assumed", "fitted mechanisms"),
        ("latent u\nnode t <- u\nnode y ~ Normal(t + u, 1)", "ate(t, y)", "specified", "written out"),
        ("node t, x\nnode y <- t, x\nconfounder x <-> y", "ate(t, y)", "identified", "independent inputs: t and x"),
    ],
)
def test_each_graph_and_query_gets_its_verdict_and_reason(model, query, verdict, words):
    answer = checked(model, query)
    assert answer.verdict == verdict
    assert words in " ".join([answer.reason, answer.hint or "", *answer.assumptions])


@pytest.mark.parametrize(
    ("where", "verdict"), [("y > 0", "refused"), ("m > 0", "refused"), ("t > 0", "identified"), ("x > 0", "identified")]
)
def test_rows_selected_on_a_descendant_of_the_treatment_are_refused(where, verdict, rng):
    frame = pd.DataFrame(rng.normal(size=(100, 4)), columns=list("xtmy"))
    model = f'data "t.csv" where {where}\nnode x\nnode t <- x\nnode m <- t\nnode y <- m, x'
    assert checked(model, "ate(t, y)", frame).verdict == verdict


def test_independence_of_inputs_is_tested(rng):
    model, (t, x, y) = "node t, x\nnode y <- t, x\nconfounder x <-> y", rng.normal(size=(3, 500))
    assert checked(model, "ate(t, y)", pd.DataFrame({"t": t, "x": x, "y": y})).verdict == "identified"
    assert checked(model, "ate(t, y)", pd.DataFrame({"t": t, "x": x + t**2, "y": y})).verdict == "refused"


def test_the_front_door_removes_the_confounding(rng):
    u = rng.exponential(size=10_000) - 1
    t = u + rng.normal(size=10_000)
    m = np.tanh(t) + 0.7 * rng.normal(size=10_000)
    fitted = fit(FRONT_DOOR, t=t, m=m, y=2 * m + 2 * u + rng.normal(size=10_000))
    assert_near(fitted.query("ate(t, y)"), 2 * np.tanh(1), widest=0.3)
    assert fitted.query("E(y | t = 1) - E(y | t = 0)").value > 2 * np.tanh(1) + 0.5


def test_a_mediator_that_gives_the_treatment_away_leaves_the_front_door_unsupported(rng):
    t = rng.integers(2, size=500)
    answer = fit(FRONT_DOOR, t=t, m=10 * t + rng.normal(size=500), y=rng.normal(size=500)).query("ate(t, y)")
    assert (answer.verdict, answer.flags) == ("assumed", ("poor-overlap",))


def test_a_denominator_that_varies_from_draw_to_draw(rng):
    a, b, *noise = rng.normal(size=(6, 4000))
    w = a + b + 0.5 * noise[0]
    z = 0.5 * w + noise[1]
    t = z + a + 0.7 * noise[2]
    fitted = fit("set conditioner = linear\n" + NAPKIN, w=w, z=z, t=t, y=t + 2 * b + noise[3])
    assert_near(fitted.query("E(y | do(t ~ Normal(1, 0.5)))"), 1, widest=0.3)


def test_what_is_computed_from_a_latent_is_left_out_of_a_simulated_table(rng):
    model = "latent u\nnode twice = 2 * u\nnode t <- u\nnode y <- t, twice"
    assert list(fit(model, t=rng.normal(size=40), y=rng.normal(size=40)).sample(5)) == ["t", "y"]


def test_napkin_with_continuous_nodes(rng):
    a, b, *noise = rng.normal(size=(6, 4000))
    w = a + b + 0.5 * noise[0]
    z = 0.5 * w + noise[1]
    t = z + a + 0.7 * noise[2]
    columns = {"w": w, "z": z, "t": t, "y": t + 2 * b + noise[3]}
    assert_near(fit(f"set conditioner = linear\n{NAPKIN}", **columns).query("ate(t, y)"), 1, widest=0.3)
    low, high = fit(NAPKIN, **columns).query("ate(t, y)").interval
    assert 0 < low < 1 < high


def test_a_confounded_outcome_under_a_random_intervention(rng):
    model = RandomModel.on({"u": [], "t": ["u"], "m": ["t"], "y": ["m", "u"]}, rng, latents=["u"])
    fitted = dcgl.parse(model.graph()).fit(model.joint().drop(columns="u"))
    truth = 0.3 * model.mean(model.world({"t": 1})["y"]) + 0.7 * model.mean(model.world({"t": 0})["y"])
    assert fitted.query("E(y | do(t ~ Bernoulli(0.3)))").value == pytest.approx(truth)
    assert fitted.sample(20_000, do="t ~ Bernoulli(0.3)").y.mean() == pytest.approx(truth, abs=0.015)


def test_the_vitamin_a_trial():
    answers = dcgl.load(ROOT / "examples/vitamin_a.dcg").fit().run()
    effect, compliers = answers["effect"], answers["compliers"]
    assert (effect.verdict, effect.value) == ("bounded", None)
    assert effect.bounds == pytest.approx((-0.1946, 0.0054), abs=5e-5)
    assert effect.interval[0] < effect.bounds[0] < effect.bounds[1] < effect.interval[1]
    assert compliers.value == pytest.approx((74 / 11588 - 46 / 12094) / (9675 / 12094))
    assert (compliers.verdict, compliers.assumptions) == ("assumed", ("monotone(offered -> took)",))


def test_natural_bounds_with_a_continuous_covariate(rng):
    x = rng.normal(size=3000)
    t, y = rng.random(3000) < expit(x), rng.random(3000) < expit(x + 1)
    answer = fit("node x\nnode t <- x\nnode y <- t, x\nconfounder t <-> y", x=x, t=t, y=y).query("ate(t, y)")
    low = np.mean(y & t) - np.mean(y & ~t) - t.mean()
    assert (answer.verdict, answer.bounds) == ("bounded", pytest.approx((low, low + 1), abs=0.02))


def test_an_idle_instrument_does_not_narrow_the_interval_of_the_bounds_by_chance(rng):
    """The true lower bound is the natural one, 0.3 - 0.8. The estimated one lies about four standard errors above."""
    model = "node x, z\nnode t <- z, x\nnode y <- t, x\nconfounder t <-> y"
    held = []
    for _ in range(5):
        x, z, t = (rng.integers(levels, size=1000) for levels in (4, 5, 2))
        fitted = fit(model, x=x, z=z, t=t, y=rng.random(1000) < 0.6)
        held.append(fitted.query("ate(t, y)").interval[0] < -0.5)
    assert sum(held) >= 4


def test_bounds_do_not_take_the_greatest_count_in_the_data_for_the_greatest_there_is(rng):
    t = rng.random(400) < 0.3
    frame = pd.DataFrame({"t": t, "y": rng.poisson(1 + t)})
    counts = "node t\nnode y ~ Poisson <- t\nconfounder t <-> y"
    assert checked(counts, "ate(t, y)", frame).verdict == "refused"
    # No treated row has so many, and any of the others might have had.
    answer = dcgl.parse(counts).fit(frame).query("P(y[t = 1] > 20)")
    assert answer.bounds == pytest.approx((0, 1 - t.mean()), abs=0.005)
    seen = (f"range: y takes only the values that the data shows, from 0 to {frame.y.max()}",)
    assert checked(BOW, "ate(t, y)", frame).assumptions == seen
    frame["x"] = rng.normal(size=400)
    assert checked("node x\nnode t <- x\nnode y <- t, x\nconfounder t <-> y", "ate(t, y)", frame).assumptions == seen


@pytest.mark.parametrize("query", ["att(t, y)", "E(y[t = 2] | t = 0)", "late(z, t, y) assuming monotone(z -> t)"])
def test_a_value_that_a_node_of_two_values_never_takes_is_not_one_of_the_two(query, rng):
    frame = pd.DataFrame(rng.integers(2, size=(200, 3)) * [1, 5, 1], columns=["z", "t", "y"])
    assert checked(INSTRUMENT, query, frame).verdict == "bounded"


def test_a_formula_tells_a_node_as_it_arises_from_the_same_node_as_it_is_set():
    assert "P(t) P(y | t, m) P(m | t = 1 - t)" in checked(FRONT_DOOR, "E(y[t = 1 - t])").reason
    assert "P(t = 1) P(y | t = 1, m) P(m | t = 0)" in checked(FRONT_DOOR, "E(y[t = 0] | t = 1)").reason


def test_a_measure_cannot_read_a_value_that_has_only_bounds():
    answer = checked(BINARY_BOW, "E(y * ate(t, y))")
    assert (answer.verdict, "which has only bounds" in answer.reason) == ("refused", True)


def test_an_assertion_must_hold_across_the_bounds():
    frame = pd.DataFrame({"t": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [40, 10, 10, 40]})
    asserts = "assert effect > -0.3 and effect < 0.9\nassert effect > 0\nassert effect != 0.1"
    report = dcgl.parse(f'data "t.csv" weight n\n{BOW}query effect = ate(t, y)\n{asserts}').fit(frame).report()
    assert report.answers[0].bounds == pytest.approx((-0.2, 0.8))
    assert (report.assertions_held, report.status) == (1, 3)


def test_an_instrument_that_breaks_its_inequality_is_refused():
    frame = pd.DataFrame({"z": [0, 0, 1, 1], "t": [0, 1, 0, 1], "y": [0, 1, 1, 0], "n": [900, 100, 900, 100]})
    answer = dcgl.parse(f'data "t.csv" weight n\n{INSTRUMENT}').fit(frame).query("ate(t, y)")
    assert (answer.verdict, answer.results) == ("refused", ())
    assert "rejects" in answer.reason


def test_tian_pearl_bounds_stand_beside_the_probabilities_of_causation():
    written = dcgl.parse("node t ~ Bernoulli(0.5)\nnode y ~ Bernoulli(0.2 + 0.5 * t)").fit()
    frame = pd.DataFrame({"t": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [800, 200, 300, 700]})
    learned = dcgl.parse('data "t.csv" weight n\nnode t\nnode y <- t').fit(frame)
    for fitted in (written, learned):
        for query, bounds in {"pns": (0.5, 0.7), "pn": (5 / 7, 1), "ps": (5 / 8, 7 / 8)}.items():
            answer = fitted.query(f"{query}(t, y)")
            assert (answer.verdict, answer.bounds) == ("assumed", pytest.approx(bounds))
            monotone = fitted.query(f"{query}(t, y) assuming monotone(t -> y)")
            assert (monotone.value, monotone.assumptions) == (pytest.approx(bounds[0]), ("monotone(t -> y)",))


def test_necessity_from_a_trial_and_a_survey():
    """The example of Tian and Pearl (2000), where the two together settle it."""
    frame = pd.DataFrame(
        {"t": [1, 1, 0, 0] * 2, "y": [1, 0] * 4, "how": ["t"] * 4 + [""] * 4, "n": [16, 984, 14, 986, 2, 998, 28, 972]}
    )
    fitted = dcgl.parse(f'data "t.csv" weight n regime how\n{BOW}').fit(frame)
    assert fitted.query("pn(t, y)").bounds == pytest.approx((1, 1))
    assert fitted.query("pns(t, y)").bounds == pytest.approx((0.002, 0.016))


def test_monotonicity_that_the_data_rejects(rng):
    t = rng.random(2000) < 0.5
    answer = fit("node t\nnode y <- t", t=t, y=rng.random(2000) < 0.6 - 0.3 * t).query(
        "pns(t, y) assuming monotone(t -> y)"
    )
    assert (answer.verdict, answer.results) == ("refused", ())


def test_monotonicity_that_holds_on_average_and_fails_in_a_group(rng):
    x, t = rng.integers(2, size=(2, 3000))
    y = rng.random(3000) < np.where(x, 0.1 + 0.8 * t, 0.7 - 0.5 * t)
    assert (
        fit("node x, t\nnode y <- t, x", x=x, t=t, y=y).query("pns(t, y) assuming monotone(t -> y)").verdict
        == "refused"
    )


def test_a_line_through_a_binary_outcome_gives_its_mean_and_nothing_about_one_unit(rng):
    z, u = rng.integers(2, size=(2, 8000))
    t = rng.random(8000) < 0.1 + 0.5 * z + 0.3 * u
    fitted = fit(INSTRUMENT + "assume linear(t -> y)", z=z, t=t, y=rng.random(8000) < 0.1 + 0.3 * t + 0.4 * u)
    assert_near(fitted.query("P(y = 0 | do(t = 1))"), 0.4, widest=0.07)
    assert fitted.query("E(y[t = 0] | t = 1, y = 1)").verdict == "bounded"


def instrumented(rng, strength, rows=2000):
    z, u, *noise = rng.normal(size=(4, rows))
    t = strength * z + u + noise[0]
    return {"z": z, "t": t, "y": 2 * t + 3 * u + noise[1]}


def test_a_linear_effect_from_an_instrument(rng):
    columns = instrumented(rng, 1)
    fitted = fit(INSTRUMENT + "assume linear(t -> y)", **columns)
    z, t, y = columns.values()
    slope = np.cov(z, y)[0, 1] / np.cov(z, t)[0, 1]
    answer = fitted.query("shift(t, y, by = 3)")
    assert (answer.value, answer.flags) == (pytest.approx(3 * slope), ())
    assert "two-stage least squares" in answer.estimator
    assert_near(answer, 6, widest=1)
    assert fitted.query("E(y[t = 1] | t = 0, y = 5)").value == pytest.approx(5 + slope)
    assert_near(fitted.query("E(y | do(t = 1))"), 2, widest=0.6)


def test_an_instrument_with_outcomes_that_are_missing_by_treatment(rng):
    columns = instrumented(rng, 1, 10_000)
    columns["y"][rng.random(10_000) > 0.15 + 0.85 * (columns["t"] > 0)] = np.nan
    assert_near(fit(INSTRUMENT, **columns).query("shift(t, y) assuming linear(t -> y)"), 2, widest=0.4)


def test_a_square_that_the_model_names_is_adjusted_for(rng):
    x, u, *noise = rng.normal(size=(5, 2000))
    z = x**2 + noise[0]
    t = z + u + noise[1]
    model = "node x\nnode x2 = x^2\nnode z <- x2\nnode t <- z\nnode y <- t, x2\nconfounder t <-> y\n"
    fitted = fit(model + "set conditioner = linear", x=x, z=z, t=t, y=2 * t + 3 * x**2 + u + noise[2])
    assert_near(fitted.query("shift(t, y) assuming linear(t -> y)"), 2, widest=0.2)


def test_a_query_takes_on_the_assumptions_and_the_fit_of_one_that_it_names(rng):
    slope = "query slope = shift(t, y) assuming linear(t -> y) with conditioner = linear\nquery twice = 2 * slope"
    answers = fit(INSTRUMENT + slope, **instrumented(rng, 1, 200)).run()
    assert answers["twice"].value == 2 * answers["slope"].value
    assert answers["twice"].assumptions == (
        "linear(t -> y)",
        "t has a linear conditioner",
        "y has a linear conditioner",
    )


def test_a_weak_instrument_is_flagged_and_its_interval_holds(rng):
    answers = [
        fit(INSTRUMENT, **instrumented(rng, 0.01, 40)).query("shift(t, y) assuming linear(t -> y)") for _ in range(20)
    ]
    assert sum(answer.interval[0] <= 2 <= answer.interval[1] for answer in answers) >= 16
    assert sum("weak-instrument" in answer.flags for answer in answers) >= 18


def test_instruments_that_disagree_are_refused(rng):
    columns, other = instrumented(rng, 1), rng.normal(size=2000)
    columns |= {"v": other, "t": columns["t"] + other}
    model = "node z, v\nnode t <- z, v\nnode y <- t\nconfounder t <-> y"
    assert fit(model, **columns).query("shift(t, y) assuming linear(t -> y)").verdict == "refused"


def test_cards_return_to_schooling_is_the_published_one(shared):
    answers = dcgl.load(ROOT / "examples/card.dcg").fit(shared("data/card/card.csv")).run()
    assert answers["return"].value == pytest.approx(0.1315, abs=1e-4)
    assert answers["return"].interval == pytest.approx((0.025, 0.28), abs=0.01)


def test_an_experiment_among_observations(rng):
    u, randomised = rng.normal(size=5000), rng.random(5000) < 0.2
    t = np.where(randomised, rng.random(5000) < 0.5, u + 1 > 0)
    frame = pd.DataFrame({"t": t, "y": 2 * u + rng.normal(size=5000), "how": np.where(randomised, "t", "")})
    fitted = dcgl.parse(f'data "t.csv" regime how\n{BOW}').fit(frame)
    assert_near(fitted.query("ate(t, y)"), 0, widest=0.6)
    assert fitted.query("E(t)").value == pytest.approx(t[~randomised].mean())
    assert fitted.query("E(y | t = 1)").value == pytest.approx(frame.y[t & ~randomised].mean())
    assert dcgl.parse(f'data "t.csv" regime how\n{BOW}').fit(frame[randomised]).query("E(y)").verdict == "refused"


@pytest.mark.parametrize(("hidden", "query"), [(1, "att(t, y)"), (1, "atc(t, y)"), (0, "E(y[t = 1] - y) / P(t = 0)")])
def test_a_trial_that_enrols_younger_people_speaks_of_the_same_population(rng, hidden, query):
    """The effect is 1 for everyone. To take the factual terms from the observational rows alone puts it off by 0.8."""
    age, health, noise, enrolment, choice = rng.normal(size=(5, 8000))
    in_trial = enrolment > 0.6 + 0.5 * age
    t = np.where(in_trial, choice, choice + 0.6 * (age + hidden * health)) > 0
    table = {"age": age, "t": t * 1, "y": 2 * age + health + t + noise, "set": np.where(in_trial, "t", "")}
    model = 'data "d.csv" regime set\nnode age\nnode t <- age\nnode y <- t, age' + "\nconfounder t <-> y" * hidden
    assert dcgl.parse(model).fit(pd.DataFrame(table)).query(query).value == pytest.approx(1, abs=0.3)


def test_the_observational_rows_cannot_stand_for_those_whom_a_rule_enrols(rng):
    """Their own mean is about -0.7, and that of the population 0.5."""
    age, noise, t = *rng.normal(size=(2, 2000)), rng.integers(2, size=2000)
    table = pd.DataFrame({"age": age, "t": t, "y": 2 * age + t + noise, "set": np.where(age > 0.5, "t", "")})
    answer = dcgl.parse('data "d.csv" regime set\nnode age\nnode t <- age\nnode y <- t, age').fit(table).query("E(y)")
    assert "model-based" in answer.flags
    assert answer.value == pytest.approx(0.5, abs=0.2)


def test_an_experiment_speaks_only_of_the_values_that_it_tried(rng):
    model, how = f'data "t.csv" regime how\n{BOW}', ["t", ""] * 100
    t = rng.normal(size=200) * np.tile([0.1, 3], 100)
    answer = (
        dcgl.parse(model).fit(pd.DataFrame({"t": t, "y": t + rng.normal(size=200), "how": how})).query("E(y[t = 2])")
    )
    assert (answer.verdict, answer.flags) == ("assumed", ("poor-overlap",))

    one_arm = pd.DataFrame(
        {"t": [1, 1, 1, 1, 0, 0], "y": [0, 1] * 3, "how": ["t", "t"] + [""] * 4, "n": [400, 600, 150, 350, 300, 200]}
    )
    fitted = dcgl.parse(model.replace("regime", "weight n regime")).fit(one_arm)
    assert fitted.query("ate(t, y)").bounds == pytest.approx((0.6 - 0.7, 0.6 - 0.2))
    assert fitted.query("atc(t, y)").value == pytest.approx((0.6 - 0.35) / 0.5 - 0.4)


def test_a_value_that_was_set_is_not_taken_for_evidence_on_its_causes(rng):
    frame = pd.DataFrame(rng.normal(size=(20, 3)), columns=list("xty")).assign(how=["", "t"] * 10)
    model = 'data "t.csv" regime how\nnode x\nnode t <- x\nnode y <- t, x'
    assert checked(model, "E(y[t = 0] | r) for r in rows()", frame).verdict == "assumed"
    with pytest.raises(dcgl.DcglError, match="unless they give all of its causes"):
        checked(model, "E(y[t = 0] | r) for r in rows(t, y)", frame)


def test_a_regime_names_nodes():
    frame = pd.DataFrame({"dose": [0, 1] * 5, "how": [""] * 9 + ["dos"]})
    with pytest.raises(dcgl.DcglError, match="did you mean dose"):
        dcgl.parse('data "t.csv" regime how\nnode dose').fit(frame)


def test_both_routes_agree_on_an_identified_effect(rng):
    u, *noise = rng.normal(size=(4, 2000))
    t = u + 0.7 * noise[0]
    m = t + noise[1]
    model = "set conditioner = linear\nlatent u\nnode t <- u\nnode m <- t\nnode y <- m, u"
    fitted = fit(model, t=t, m=m, y=m + 2 * u + 0.7 * noise[2])
    by_formula, by_latent = fitted.query("E(y[t = 1])"), fitted.query("E(y[t = 1] + 0 * u) assuming model")
    assert (by_formula.verdict, by_latent.verdict) == ("identified", "assumed")
    assert_near(by_formula, 1, widest=0.3)
    assert by_latent.value == pytest.approx(by_formula.value, abs=0.03)


def test_a_long_chain_with_rare_evidence_is_exact():
    lines = ["node x0 ~ Bernoulli(0.5)"] + [f"node x{n} ~ Bernoulli(0.05 + 0.9 * x{n - 1})" for n in range(1, 40)]
    lines.append("node alarm ~ Bernoulli(if x39 = 1 then 2e-6 else 1e-9)\nnode size ~ Normal(x0, 1)")
    fitted = dcgl.parse("\n".join(lines)).fit()
    same = (1 + 0.9**39) / 2
    truth = (same * 2e-6 + (1 - same) * 1e-9) / (2e-6 + 1e-9)
    answer = fitted.query("P(x0 = 1 | alarm = 1)")
    assert (answer.value, answer.method) == (pytest.approx(truth, abs=1e-12), "variable elimination")
    assert fitted.query("E(size^2 | alarm = 1)").value == pytest.approx(1 + truth, abs=1e-3)


def test_elimination_over_learned_tables_and_rows(rng):
    columns = {"a": rng.integers(2, size=3000), "x0": rng.integers(2, size=3000)}
    for n in range(1, 14):
        columns[f"x{n}"] = columns[f"x{n - 1}"] ^ (rng.random(3000) < 0.02 + 0.05 * columns["a"])
    model = "node a, x0\n" + "\n".join(f"node x{n} <- a, x{n - 1}" for n in range(1, 14))
    answer = fit(model, **columns).query("ate(x0, x13)")
    assert answer.method == "variable elimination"
    # Two arms of 1,500 rows, each with a variance of 2/9, give an interval 0.067 wide.
    assert_near(answer, (0.96**13 + 0.86**13) / 2, widest=0.07)
