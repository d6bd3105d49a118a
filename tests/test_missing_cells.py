"""Missing cells are imputed: the effect is right where dropping the rows is not, and the interval is honest."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import assert_near, half_width
from scipy.optimize import minimize
from scipy.special import expit, logsumexp
from scipy.stats import norm

import dcgl
from dcgl.diagnostics import DcglError
from dcgl.estimation.missing.budget import PILOT_RECORDS
from dcgl.estimation.missing.conditional import Hinge, ImputationModel, Observations
from dcgl.estimation.missing.distributions import NormalMixture
from dcgl.estimation.missing.specification import Specification
from dcgl.estimation.missing.transforms import Transform
from dcgl.report.wording import stated

LINEAR = "set conditioner = linear\n"
CONFOUNDED = "node x\nnode t <- x\nnode y <- t, x\n"


def coins(rng, chances):
    return 1.0 * (rng.random(len(chances)) < chances)


def confounded(rng, size):
    x = rng.normal(size=size)
    t = coins(rng, expit(x))
    return pd.DataFrame({"x": x, "t": t, "y": 2 * t + x + rng.normal(size=size)})


def hidden(rng, frame, names, by="y", most=0.9):
    """Cells go missing where another column is high."""
    chances = most * expit(4 * (frame[by] - frame[by].mean()) / frame[by].std() - 1)
    return frame.assign(**{name: frame[name].mask(rng.random(len(frame)) < chances) for name in names})


def ask(model, frame, query):
    return dcgl.parse(model).fit(frame).query(query)


def maximum_likelihood_effect(frame):
    """By the exact likelihood of `confounded`, with x integrated by quadrature. Also its standard error."""
    (x, t, y), gap = frame.to_numpy().T, frame["x"].isna().to_numpy()
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)

    def children(p, x, t, y):
        logit = p[2] + p[3] * x
        return t * logit - np.logaddexp(0, logit) - ((y - p[4] - p[5] * t - p[6] * x) / np.exp(p[7])) ** 2 / 2 - p[7]

    def cost(p):
        seen = children(p, x[~gap], t[~gap], y[~gap]) - ((x[~gap] - p[0]) / np.exp(p[1])) ** 2 / 2 - p[1]
        unseen = children(p, p[0] + np.exp(p[1]) * nodes, t[gap, None], y[gap, None]) + np.log(weights)
        return -seen.sum() - logsumexp(unseen, 1).sum()

    best, steps = minimize(cost, [0, 0, 0, 1, 0, 2, 1, 0]).x, 1e-3 * np.eye(8)
    hessian = [[cost(best + a + b) - cost(best + a) - cost(best + b) + cost(best) for a in steps] for b in steps]
    return best[5], 1e-3 * np.linalg.inv(hessian)[5, 5] ** 0.5


@pytest.mark.parametrize("rows", [3000, 2 * PILOT_RECORDS + 100])
def test_a_confounder_that_is_missing_by_the_outcome(rng, rows):
    frame = hidden(rng, confounded(rng, rows), "x")
    answer, dropped = (ask(LINEAR + CONFOUNDED, each, "ate(t, y)") for each in (frame, frame.dropna()))
    effect, error = maximum_likelihood_effect(frame)
    assert_near(answer, 2, widest=0.3)
    assert answer.value == pytest.approx(effect, abs=error)
    assert (answer.interval[1] - answer.interval[0]) / 3.92 == pytest.approx(error, rel=0.2)
    assert dropped.interval[1] < 2
    assert answer.verdict == "assumed"
    assert f"missing at random: x ({frame['x'].isna().sum():,} cells)" in answer.assumptions


def test_a_long_table_gets_imputations_that_follow_a_step(rng):

    x = rng.normal(size=30_000)
    t = coins(rng, np.where(x > 0.3, 0.9, 0.1))
    frame = pd.DataFrame({"x": x, "t": t, "y": rng.normal(size=len(x))})
    gaps = frame.assign(x=frame["x"].mask(rng.random(len(x)) < 0.5))
    query = "P(t = 1 | x > 0.1, x < 0.2)"
    assert ask(LINEAR + CONFOUNDED, gaps, query).value == pytest.approx(0.1, abs=0.04)


def test_imputations_fall_on_the_right_side_of_a_jump(rng):
    """Both children jump between two knots. An imputation on the wrong side of that leaves its row confounded."""
    x, noise = rng.normal(size=(2, 12_000))
    t = coins(rng, np.where(x > 0.5, 0.85, 0.15))
    frame = hidden(rng, pd.DataFrame({"x": x, "t": t, "y": t + 4 * (x > 0.5) + noise / 4}), "x", most=0.5)
    dataset = dcgl.parse(CONFOUNDED).fit(frame).store.dataset
    is_wrong = (dataset.values["x"] > 0.5) != (dataset.values["y"] > 2.5)
    assert dataset.weight @ is_wrong.double() < 5


@pytest.mark.parametrize(("stores", "incomplete"), [(150, "t"), (150, "store"), (25, "store")])
def test_a_store_number_confounds_the_rows_with_gaps_as_it_does_the_others(rng, stores, incomplete):
    store, effects = rng.integers(stores, size=5000), rng.normal(size=stores)
    t = coins(rng, expit(0.8 * effects[store]))
    frame = pd.DataFrame({"store": store, "t": t, "y": t + 2 * effects[store] + 0.7 * rng.normal(size=5000)})
    fit = dcgl.parse(CONFOUNDED.replace("x", "store")).fit(hidden(rng, frame, [incomplete], most=0.6))
    assert_near(fit.query("ate(t, y)"), 1, widest=0.15)
    assert fit.store.imputation_graph.labels == ("store",)


def test_a_number_with_a_curved_effect_and_a_jump_is_imputed_as_a_number(rng):
    age = rng.integers(18, 80, size=5000)
    frame = pd.DataFrame({"age": age, "y": (age / 10) ** 2 + 5 * (age >= 65) + 0.01 * rng.normal(size=5000)})
    graph = dcgl.parse("node age\nnode y <- age").fit(hidden(rng, frame, ["age"], most=0.5)).store.imputation_graph
    assert ([*graph.filled], graph.labels) == (["age"], ())


def test_a_slope_that_differs_by_level_is_kept_in_the_imputations(rng):
    group, x = rng.integers(40, size=4000), rng.normal(size=4000)
    frame = pd.DataFrame({"g": group.astype(str), "x": x, "y": (-1) ** group * x + 0.5 * rng.normal(size=4000)})
    frame["g"] = "g" + frame["g"]
    dataset = dcgl.parse("node g, x\nnode y <- g, x").fit(hidden(rng, frame, "x", most=0.5)).store.dataset
    x, y = dataset.values["x"][dataset.imputed["x"]], dataset.values["y"][dataset.imputed["x"]]
    assert np.corrcoef(x**2, y**2)[0, 1] > 0.65


def test_a_confounder_that_few_rows_have_gets_the_likeliest_answer(rng):
    """A round of EM covers 4% of the way. No interval may be narrower than that of maximum likelihood."""
    frame = confounded(rng, 4000)
    frame["x"] = frame["x"].mask(rng.random(4000) < np.where(frame["y"] > 1, 0.97, 0.85))
    answer, (effect, error) = ask(LINEAR + CONFOUNDED, frame, "ate(t, y)"), maximum_likelihood_effect(frame)
    assert (answer.value, answer.flags) == (pytest.approx(effect, abs=error), ())
    assert error <= half_width(answer) / 1.96 < 1.5 * error


def test_an_imputation_that_cannot_converge_is_flagged_where_it_is_read(rng, tmp_path):
    """With one treatment in 200 recorded, a round of EM covers about half a percent of the way."""
    frame = pd.DataFrame(
        [(0, 0, 60), (1, 0, 40), (0, 1, 30), (1, 1, 70), (None, 0, 2e4), (None, 1, 2e4)], columns=[*"tyn"]
    )
    frame = pd.concat([frame.assign(z=0), frame.assign(z=1)])
    model = dcgl.parse('data "t.csv" weight n\nnode z\nnode t <- z\nnode y <- t')
    fit = model.fit(frame)
    answer = fit.query("ate(t, y)")
    assert "poor-imputation" in answer.flags
    assert any(line.startswith("convergence: the imputation of t ") for line in answer.assumptions)
    assert fit.query("E(z)").flags == ()
    fit.save(tmp_path / "fit.dcgf")
    assert "poor-imputation" in model.load_fit(tmp_path / "fit.dcgf").query("P(t = 1)").flags


def test_no_imputation_lies_far_beyond_a_sharp_end(rng):
    x = rng.exponential(size=2000) - 1
    t = coins(rng, expit(x))
    frame = hidden(rng, pd.DataFrame({"x": x, "t": t, "y": t - x + rng.normal(size=2000)}), "x")
    assert ask(LINEAR + CONFOUNDED, frame, "P(x < -1.1)").value == 0


def test_many_nodes_with_missing_cells_share_a_line():
    lines = [f"missing at random: x{number} (7 cells)" for number in sorted(range(1, 12), key=str)]
    merged = "missing at random: x1 (7 cells), x2 (7 cells), x3 (7 cells), x4 (7 cells) and 7 more"
    assert stated([*lines, "kept noise"]) == ["kept noise", merged]
    assert stated(lines[:4]) == lines[:4]


@pytest.mark.parametrize("twins", ["node x, w", "node x\nnode w <- x", "node w\nnode x <- w"])
def test_an_exact_twin_gives_the_missing_cells_back(rng, twins):
    whole = confounded(rng, 1000).eval("w = 32 + 1.8 * x")
    model = LINEAR + CONFOUNDED.replace("node x", twins)
    answer, best = (ask(model, each, "ate(t, y)") for each in (hidden(rng, whole, "x"), whole))
    assert answer.value == pytest.approx(np.linalg.lstsq(whole[["t", "x"]].assign(one=1), whole["y"])[0][0], abs=0.005)
    assert np.diff(answer.interval) == pytest.approx(np.diff(best.interval), rel=0.1)


def test_a_twin_is_found_beside_columns_that_are_collinear_themselves(rng):
    whole = confounded(rng, 1000).assign(a=rng.normal(size=1000)).eval("w = 32 + 1.8 * x").eval("b = 2 * a")
    model = LINEAR + "node a, b, w, x\nnode t <- x\nnode y <- t, x"
    answer, best = (ask(model, frame, "ate(t, y)") for frame in (hidden(rng, whole, "x"), whole))
    assert answer.value == pytest.approx(np.linalg.lstsq(whole[["t", "x"]].assign(one=1), whole["y"])[0][0], abs=1e-3)
    assert answer.interval == pytest.approx(best.interval, abs=1e-4)


@pytest.mark.parametrize(("gaps", "searched"), [(5, set()), (50, {"x", "t", "y"})])
def test_no_terms_are_searched_for_the_sake_of_a_handful_of_cells(rng, gaps, searched, monkeypatch):
    frame, names, grown = confounded(rng, 1000), set(), Specification.grown
    monkeypatch.setattr(Specification, "grown", lambda self, name, *rest: names.add(name) or grown(self, name, *rest))
    frame.loc[: gaps - 1, "x"] = np.nan
    effect, error = maximum_likelihood_effect(frame)
    assert ask(LINEAR + CONFOUNDED, frame, "ate(t, y)").value == pytest.approx(effect, abs=error / 4)
    assert names == searched


@pytest.mark.parametrize("pilot", [PILOT_RECORDS, 900])
def test_a_wide_table_has_short_cycles_and_still_follows_a_bend(rng, pilot, monkeypatch):
    monkeypatch.setattr("dcgl.estimation.missing.stochastic_em.PILOT_RECORDS", pilot)
    monkeypatch.setattr("dcgl.estimation.missing.budget.LARGE_CELLS", 0)
    frame = pd.DataFrame(rng.normal(size=(2000, 50))).add_prefix("x")
    frame["t"] = coins(rng, expit(frame["x0"] ** 2 - 1))
    frame["y"] = frame["t"] + frame["x0"] ** 2 + rng.normal(size=2000) / 2
    model = "node x0..x49\nnode t <- x0..x49\nnode y ~ Normal <- t, x0..x49 with conditioner = splines"
    assert ask(model, hidden(rng, frame, ["x0"], most=0.5), "ate(t, y)").value == pytest.approx(1, abs=0.1)


def test_twins_that_are_both_missing_are_filled_in_together(rng):
    frame = hidden(rng, confounded(rng, 2000).eval("w = 32 + 1.8 * x"), "xw")
    answer = ask(LINEAR + CONFOUNDED.replace("node x", "node x, w"), frame, "ate(t, y)")
    effect, error = maximum_likelihood_effect(frame.fillna({"x": (frame["w"] - 32) / 1.8})[["x", "t", "y"]])
    assert answer.value == pytest.approx(effect, abs=error)
    assert (answer.interval[1] - answer.interval[0]) / 3.92 == pytest.approx(error, rel=0.2)


def test_near_twins_that_are_both_missing_follow_the_outcome(rng):
    frame = confounded(rng, 4000)
    frame["w"] = frame["x"] + 0.02 * rng.normal(size=4000)
    model = LINEAR + CONFOUNDED.replace("node x", "node x, w")
    assert_near(ask(model, hidden(rng, frame, "xw"), "ate(t, y)"), 2, widest=0.25)


def test_the_imputations_of_a_row_do_not_make_its_rounded_numbers_into_levels(rng):
    """A few chance ties beside many copies would look like levels that nearly fix the other columns."""
    frame = confounded(rng, 2000).assign(u=rng.normal(size=2000).round(5), v=rng.normal(size=2000))
    assert frame["u"].duplicated().any()
    store = dcgl.parse(CONFOUNDED.replace("x", "x, u, v")).fit(hidden(rng, frame, "x")).store
    assert not any(encoding.mean_columns for encoding in store.get(store.own_keys["t"]).predictor("mean").inputs)


def test_an_outcome_with_a_floor_and_a_cap(rng):
    x, noise = rng.normal(size=(2, 3000))
    t = coins(rng, expit(x))
    frame = pd.DataFrame({"x": x, "t": t, "y": (t + 2 * x + noise / 2).clip(-0.5, 1.5)})
    untreated = 4.25**0.5 * norm.ppf((np.arange(10_000) + 0.5) / 10_000)
    effect = ((1 + untreated).clip(-0.5, 1.5) - untreated.clip(-0.5, 1.5)).mean()
    answer = ask(CONFOUNDED, hidden(rng, frame, "x"), "ate(t, y)")
    assert_near(answer, effect, widest=0.1)
    assert not answer.flags


@pytest.mark.parametrize("spike", [None, 0.0])
@pytest.mark.parametrize("components", [1, 3])
def test_a_censored_mixture_has_the_score_and_the_masses_of_its_draws(spike, components):
    generator = torch.Generator().manual_seed(0)
    mixture = NormalMixture(Transform("line"), False, (-0.5, 1.0), spike, (-0.5, 1.0), components)
    raw = 0.5 * torch.randn(mixture.outputs, 1, generator=generator).expand(-1, 40_000)
    state = mixture.sample(raw, generator)
    assert torch.equal(mixture.state(mixture.value(state), generator), state)
    loglk = mixture.loglk(raw.requires_grad_(), state)
    torch.testing.assert_close(mixture.score(raw, state), torch.autograd.grad(loglk.sum(), raw)[0])
    for bound in mixture.bounds:
        share = (state == bound).double().mean().item()
        assert loglk[state == bound][0].exp().item() == pytest.approx(share, abs=0.01)


def test_a_mixture_is_fitted_under_an_information_that_is_out_of_date():
    """As in a cycle of EM, where the imputations change. The steps must not run along the mixture's ridge."""
    generator = torch.Generator().manual_seed(0)

    def sample(slope, width):
        x, noise, side = torch.randn(3, 20_000, generator=generator)
        return Observations({"x": x[None]}, slope * x + 2 * (side > 0.5) + width * noise, torch.ones_like(x).double())

    normal = NormalMixture(Transform("line"), False, (-9, 9), None)
    model = ImputationModel.linear(normal, [Hinge("x", 0)], torch.device("cpu"))
    old, new = sample(1.0, 0.5), sample(1.05, 0.6)
    model = model.maximised(old, 25).with_more_components(old)
    information = model.information(old)
    for _ in range(5):
        model = model.maximised(new, 1, information)
    assert model.distribution.components == 2
    assert model.coefficients[1, 0].item() == pytest.approx(1.05, abs=0.015)
    assert model.loglik(new) > model.maximised(new, 50).loglik(new) - 2


def test_a_table_of_counts_has_the_likeliest_answer_and_its_error():
    """With t missing by y alone, P(t | y) comes from the whole rows and P(y) from all."""
    frame = pd.DataFrame(
        [(0, 0, 4000), (1, 0, 2000), (None, 0, 1000), (0, 1, 100), (1, 1, 300), (None, 1, 3600)], columns=[*"tyn"]
    )

    def effect(counts):
        joint = [counts[at : at + 2] * counts[at : at + 3].sum() / counts[at : at + 2].sum() for at in (0, 3)]
        return np.diff(joint[1] / (joint[0] + joint[1]))[0]

    counts = frame["n"].to_numpy(float)
    error = np.std([*map(effect, np.random.default_rng(0).gamma(counts, size=(4000, 6)))])
    answer = ask('data "t.csv" weight n\nnode t\nnode y <- t', frame, "ate(t, y)")
    assert answer.value == pytest.approx(effect(counts), abs=0.002)
    assert (answer.interval[1] - answer.interval[0]) / 3.92 == pytest.approx(error, rel=0.1)


def test_several_columns_of_mixed_types_and_a_formula(rng):
    size = 1500
    group, age = rng.integers(3, size=size), rng.normal(size=size)
    visits, income = rng.poisson(np.exp(0.3 * age + 0.5)), np.exp(0.4 * age + 0.3 * rng.normal(size=size))
    t = coins(rng, expit(age + 0.5 * group - 0.5))
    m = t + 0.3 * visits + rng.normal(size=size)
    y = t + m + 2 * np.log(income) + (group == 1) + rng.normal(size=size)
    columns = {"group": np.array([*"abc"])[group], "age": age, "visits": visits, "income": income, "t": t, "m": m}
    frame = hidden(rng, pd.DataFrame(columns | {"y": y}), columns, most=0.5)
    model = "node group, age, visits, income\nnode scale = log(income)\nnode t <- age, group\nnode m <- t, visits\n"
    fitted = dcgl.parse(LINEAR + model + "node y <- t, m, scale, group").fit(frame)
    assert_near(fitted.query("ate(t, y)"), 2, widest=0.5)
    assert_near(fitted.query("nie(t, m, y)"), 1, widest=0.4)
    assert_near(fitted.query("E(age)"), 0, widest=0.15)
    assert fitted.query("E(scale)").assumptions == (
        f"missing at random: income ({frame['income'].isna().sum()} cells)",
    )


def test_a_bend_is_kept_in_the_cells_that_are_filled_in(rng):
    x = rng.normal(size=1000)
    frame = hidden(rng, pd.DataFrame({"x": x, "y": x**2 + 0.3 * rng.normal(size=1000)}), "x", most=0.7)
    assert frame["x"].var() < 0.8
    assert_near(ask(LINEAR + "node x\nnode y <- x", frame, "var(x)"), 1, widest=0.3)


def test_one_outlier_does_not_spoil_the_imputations(rng):
    frame = hidden(rng, confounded(rng, 800), "x")
    frame.loc[frame["x"].idxmax(), "x"] = 1e9
    assert_near(ask("node x\nnode t <- x\nnode y ~ Normal <- t, x", frame, "ate(t, y)"), 2, widest=0.7)


def test_an_unlikely_imputation_is_not_trimmed_as_an_outlying_row(rng):
    """The wrong treatment leaves a row a great residual and a great weight, and next to no share."""
    x, noise = rng.normal(size=(2, 1500))
    t = coins(rng, expit(1.8 * x))
    frame = pd.DataFrame({"x": x, "t": np.where(rng.random(1500) < 0.3, np.nan, t), "y": x + 4 * t + noise})
    assert ask(CONFOUNDED, frame, "ate(t, y)").value == pytest.approx(4, abs=0.2)


def test_a_treatment_that_only_some_respond_to_is_imputed_by_the_shape_of_each_arm(rng):
    """Three in ten gain 2 on average. One shape for both arms would give the greatest gains to the controls."""
    x, noise = rng.normal(size=(2, 3000))
    t = coins(rng, expit(0.8 * x))
    y = x + t * (rng.random(3000) < 0.3) * rng.exponential(2, 3000) + noise / 2
    frame = pd.DataFrame({"x": x, "t": np.where(rng.random(3000) < expit(y - 2), np.nan, t), "y": y})
    answer = ask(CONFOUNDED, frame, "ate(t, y)")
    assert abs(answer.value - 0.6) < half_width(answer) < 0.4


def test_a_treatment_that_the_outcome_gives_away_is_debiased(rng):
    """The wrong treatment is 60 standard deviations away, where a likelihood rounds to 0."""
    frame = confounded(rng, 600).eval("y = y + 58 * t")
    answer = ask(CONFOUNDED, frame.assign(t=frame.t.mask(rng.random(600) < 0.3)), "ate(t, y)")
    assert (answer.value, answer.estimator, answer.flags) == (pytest.approx(60, abs=0.3), "one-step", ())


def test_the_imputations_of_one_row_show_no_bias_by_agreeing(rng):
    """A row's two treatments have opposite excess weights and opposite residuals, at the very same covariate."""
    frame = confounded(rng, 4000).eval("y = y - t")
    answer = ask(CONFOUNDED, frame.assign(t=frame.t.mask(rng.random(4000) < 0.5)), "ate(t, y)")
    assert (answer.value, answer.flags) == (pytest.approx(1, abs=0.15), ())


def test_a_parameter(rng):
    price = rng.uniform(1, 3, 1000)
    frame = pd.DataFrame({"price": price, "sales": 10 - 2 * price + rng.normal(size=1000)})
    frame = hidden(rng, frame, ["price"], by="sales")
    model = "param a, b\nnode price\nnode sales ~ Normal(a + b * price, 1)"
    assert_near(ask(model, frame, "b"), -2, widest=0.35)
    assert ask(model, frame.dropna(), "b").interval[0] > -2


def test_an_instrument_whose_treatment_is_missing_by_the_outcome(rng):
    z, u, *noise = rng.normal(size=(4, 2000))
    t = z + u + noise[0]
    frame = hidden(rng, pd.DataFrame({"z": z, "t": t, "y": t + 2 * u + noise[1]}), "zt", most=0.7)
    model = LINEAR + "node z\nnode t <- z\nnode y <- t\nconfounder t <-> y"
    assert_near(ask(model, frame, "shift(t, y) assuming linear(t -> y)"), 1, widest=0.4)


def test_bounds_are_those_of_the_whole_table():
    """A third of the outcomes of the treated are missing. The bounds are -P(t != y) and P(t = y)."""
    rows = [(0, 0, 300), (0, 1, 100), (1, 0, 100), (1, 1, 300), (1, None, 200)]
    model = 'data "t.csv" weight n\nnode t\nnode y <- t\nconfounder t <-> y'
    answer = ask(model, pd.DataFrame(rows, columns=[*"tyn"]), "ate(t, y)")
    assert (answer.verdict, answer.assumptions) == ("bounded", ("missing at random: y (200 cells)",))
    assert answer.results[0].bounds == pytest.approx((-0.25, 0.75), abs=0.002)


def test_a_row_gives_what_it_has(rng, tmp_path):
    """Given t = 1 and y alone, x is that of the rows like it."""
    frame, many = hidden(rng, confounded(rng, 1500), "x"), confounded(rng, 400_000)
    pd.DataFrame({"x": [None, 0.5], "t": [1, 1], "y": [4, 4]}).to_csv(path := tmp_path / "new.csv", index=False)
    absent, present = ask(LINEAR + CONFOUNDED, frame, f"E(x | r) for r in rows('{path}')").results
    assert_near(absent, many["x"][(many["t"] == 1) & (abs(many["y"] - 4) < 0.1)].mean(), widest=0.3)
    assert present.value == 0.5


def test_rows_with_gaps_in_many_inputs(rng, tmp_path):
    """Each input is a common cause plus noise, so given k others its mean is their sum over k + 1."""
    cells = rng.normal(size=(500, 7)) + rng.normal(size=(500, 1))
    cells[np.arange(35), np.arange(35) % 7] = np.nan
    names, path = [f"x{index}" for index in range(1, 8)], tmp_path / "new.csv"
    pd.DataFrame([[None] + [1] * 6, [None] * 4 + [-1] * 3], columns=names).to_csv(path, index=False)
    query = f"E(x1 | r) for r in rows('{path}') with draws = 512"
    first, second = ask(LINEAR + "node x1..x7 ~ Normal", pd.DataFrame(cells, columns=names), query).results
    assert_near(first, 6 / 7, widest=0.4)
    assert_near(second, -3 / 4, widest=0.4)


def test_experiments_and_clusters(rng):
    """Half the rows are randomised, and each row comes twice within its cluster."""
    u, x, *noise = rng.normal(size=(4, 600))
    is_set = np.arange(600) % 2 == 0
    t = 1.0 * (np.where(is_set, 0, 2 * u + x) + noise[0] > 0)
    frame = pd.DataFrame({"x": x, "t": t, "y": t + x + u + 0.5 * noise[1], "how": np.where(is_set, "t", "")})
    frame = hidden(rng, frame, "x").assign(person=np.arange(600))
    model = LINEAR + CONFOUNDED + 'confounder t <-> y\ndata "t.csv" regime how'
    once, twice = ask(model, frame, "ate(t, y)"), ask(model + " cluster person", pd.concat([frame] * 2), "ate(t, y)")
    assert_near(once, 1, widest=0.8)
    assert np.ptp(twice.interval) == pytest.approx(np.ptp(once.interval), rel=0.2)


def test_a_latent_whose_children_read_a_node_with_gaps(rng):
    u, x, *noise = rng.normal(size=(5, 600))
    frame = pd.DataFrame({name: x + u + 0.7 * each for name, each in zip("abc", noise, strict=True)} | {"x": x})
    model = LINEAR + "latent u\nnode x\nnode a, b, c ~ Normal <- x, u"
    query = "E(u | x = 0, a = 1, b = 1, c = 1) assuming model"
    assert_near(ask(model, hidden(rng, frame, "x", by="a", most=0.6), query), 3 / 3.49, widest=0.4)


def test_a_query_that_reads_no_gap_stays_identified(rng):
    frame = hidden(rng, confounded(rng, 200), "t")
    model = dcgl.parse(CONFOUNDED + "query mean = E(x)\nquery set = E(y | do(t = 1))")
    assert [answer.verdict for answer in model.check(frame).values()] == ["identified", "assumed"]


def test_an_outcome_alone_or_no_gap_needs_no_imputations(rng):
    frame = confounded(rng, 100)
    for each in (frame, hidden(rng, frame, "y", by="x")):
        assert len(dcgl.parse(LINEAR + CONFOUNDED).fit(each).store.dataset) == 100


def test_a_node_that_is_never_seen_with_its_parent_is_an_error(rng):
    frame = confounded(rng, 100)
    frame.loc[:49, "x"] = frame.loc[50:, "y"] = np.nan
    with pytest.raises(DcglError, match="y, together with its parent x, has values in 0 rows"):
        dcgl.parse(CONFOUNDED).fit(frame)


def test_an_amount_that_often_equals_another_is_not_drawn_from_a_density(rng):
    """Drawn amounts would never be paid in full, which would leave a quarter of the rows confounded."""
    due, other = rng.lognormal(size=(2, 1500))
    in_full = rng.random(1500) < 0.5
    t = coins(rng, np.where(in_full, 0.8, 0.2))
    y = t + 2 * in_full + 0.5 * rng.normal(size=1500)
    paid = np.where(rng.random(1500) < 0.15 + 0.2 * t, np.nan, np.where(in_full, due, other))
    model = dcgl.parse("node due, paid\nnode t <- due, paid\nnode y <- t, due, paid")
    answer = model.fit(pd.DataFrame({"due": due, "paid": paid, "t": t, "y": y})).query("ate(t, y)")
    assert answer.value == pytest.approx(1, abs=3 * 0.5 / np.sqrt(1125 * 0.8 * 0.2))


def beside_a_cutoff(rng, missing, read="b"):
    """An effect of 1, confounded by a cutoff on a score of two covariates."""
    a, b = rng.normal(size=(2, 3000))
    is_over = a + 0.5 * b > 0.3
    t = rng.random(3000) < 0.2 + 0.6 * is_over
    y = 3 * is_over + t + 0.5 * rng.normal(size=3000)
    table = pd.DataFrame({"a": a, "b": np.where(rng.random(3000) < missing, np.nan, b), "t": t * 1, "y": y})
    model = f"node a, b\nnode twice = 2 * b\nnode t <- a, {read}\nnode y <- t, a, {read}"
    return dcgl.parse(model).fit(table).query("ate(t, y)")


@pytest.mark.parametrize(("missing", "read", "error"), [(0.25, "b", 0.028), (0.25, "twice", 0.028), (0.7, "b", 0.05)])
def test_rows_are_weighted_where_imputations_would_land_on_the_wrong_side_of_a_cutoff(rng, missing, read, error):
    """Imputation leaves a bias of about 0.6 times the share missing. The complete rows have this standard `error`."""
    assert beside_a_cutoff(rng, missing, read).value == pytest.approx(1, abs=3 * error)


@pytest.mark.filterwarnings("ignore:.*poor-imputation")
def test_imputations_that_lack_fit_are_flagged_if_too_few_rows_are_complete(rng, monkeypatch):
    monkeypatch.setattr("dcgl.estimation.missing.stochastic_em.MIN_COMPLETE", 3000)
    assert "poor-imputation" in beside_a_cutoff(rng, 0.25).flags
