"""`fit.module` is a Deep Causal Graph, and an ordinary torch module. Expected values are closed forms."""

import pickle
from contextlib import suppress
from copy import deepcopy
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from brute_force import RandomModel
from scipy import stats

import dcgl
from dcgl.nn.bases.periodic import Harmonics
from dcgl.nn.bases.regressor import Predictions
from dcgl.nn.losses import LOSSES
from dcgl.nn.members import Members
from dcgl.nn.predictor import BasisTerm

SHOP = """
set conditioner = linear
param k
node kind
node x from raw / 10
node t <- x, kind
node dose = 2 * t
node y ~ Normal <- dose, x, kind
node w ~ Normal(k * y, 1)
node grade <- y
"""
SHIFTS = {"a": 0, "b": 1, "c": -2}


def shop_rows(size, seed=0, slope=1.5):
    rng = np.random.default_rng(seed)
    kind, x = rng.choice(list(SHIFTS), size), rng.normal(size=size)
    t = 1 * (x + rng.logistic(size=size) > 0)
    y = slope * 2 * t + x + np.vectorize(SHIFTS.get)(kind) + 0.5 * rng.normal(size=size)
    grade = np.array(["low", "mid", "high"])[(np.outer(y, [-1, 0, 1]) + rng.gumbel(size=(size, 3))).argmax(1)]
    return pd.DataFrame({"kind": kind, "raw": 10 * x, "t": t, "y": y, "w": rng.normal(0.7 * y), "grade": grade})


def written_module(text):
    return dcgl.parse(text).fit().module


def linear_module(text, **columns):
    return dcgl.parse("set conditioner = linear\n" + text).fit(pd.DataFrame(columns)).module


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def shop():
    return dcgl.parse(SHOP).fit(shop_rows(1500))


@pytest.fixture
def module(shop):
    return deepcopy(shop.module)


@torch.no_grad()
def test_samples_follow_the_intervention(module):
    treated, control = (module.sample(20_000, {"t": arm, "kind": "c"}, seeded()) for arm in (1, 0))
    assert set(treated) == {"kind", "x", "t", "dose", "y", "w", "grade"}
    assert treated["y"].mean() == pytest.approx(3 - 2, abs=0.12)
    assert treated["x"].std() == pytest.approx(1, abs=0.06)
    assert (treated["y"] - control["y"]).numpy() == pytest.approx(3, abs=0.1)
    assert (treated["w"] - control["w"]).mean() == pytest.approx(0.7 * 3, abs=0.1)
    assert treated["dose"].unique().tolist() == [2]
    assert [module.levels["kind"][index] for index in treated["kind"].unique()] == ["c"]
    cut = module.sample(20_000, {"dose": 4, "kind": ["a"] * 20_000})
    assert cut["y"].mean() == pytest.approx(6, abs=0.2)
    assert cut["t"].mean() == pytest.approx(0.5, abs=0.05)


@torch.no_grad()
def test_the_likelihood_is_near_the_true_one(module):
    rows = shop_rows(500, seed=1)
    x, logits = rows.raw / 10, np.outer(rows.y, [-1, 0, 1])
    grades = rows.grade.map({"low": 0, "mid": 1, "high": 2})
    truth = np.log(1 / 3) + stats.norm.logpdf(x) + stats.logistic.logcdf(x * (2 * rows.t - 1))
    truth += stats.norm.logpdf(rows.y, 3 * rows.t + x + rows.kind.map(SHIFTS), 0.5)
    truth += stats.norm.logpdf(rows.w, 0.7 * rows.y) + logits[rows.index, grades] - np.log(np.exp(logits).sum(1))
    assert np.abs(module.loglk(rows).numpy() - truth).mean() < 0.15


@torch.no_grad()
def test_a_missing_leaf_is_summed_out_and_a_missing_cause_is_refused(module):
    rows = shop_rows(6, seed=1)
    whole, own = module.loglk(rows).numpy(), stats.norm.logpdf(rows.w, float(module.param("k")) * rows.y)
    assert module.loglk(rows.drop(columns="w")).numpy() == pytest.approx(whole - own)
    gappy = rows.assign(w=rows.w.where(rows.index > 2))
    assert module.loglk(gappy).numpy() == pytest.approx(whole - own * (rows.index <= 2))
    assert module.counterfactual(gappy, {"t": 1})["w"].isfinite().all()
    with pytest.raises(ValueError, match=r"index 4 has \w+ but not y"):
        module.loglk(rows.assign(y=rows.y.where(rows.index != 4)))


@torch.no_grad()
def test_a_counterfactual_keeps_each_rows_noise(module):
    rows = shop_rows(400, seed=2)
    after = module.counterfactual(rows, {"t": 1})
    assert after["y"].numpy() == pytest.approx(rows.y + 3 * (1 - rows.t), abs=0.1)
    assert after["w"].numpy() == pytest.approx(rows.w + 2.1 * (1 - rows.t), abs=0.12)
    grades, treated = np.array(module.levels["grade"])[after["grade"]], rows.t == 1
    assert (after["y"].numpy() == rows.y)[treated].all()
    assert (grades == rows.grade)[treated].all()
    assert (grades[rows.grade == "high"] == "high").all()
    assert (grades[~treated] == "high").mean() > 2 * (rows.grade[~treated] == "high").mean()


def test_discrete_counterfactuals_have_the_exact_posterior():
    """With the rank kept, a count of 0 at rate 1 stays 0 at rate 2 with the chance exp(-2) / exp(-1)."""
    module = written_module("node r ~ Uniform(0, 3)\nnode n ~ Poisson(r)")
    counts = module.counterfactual({"r": [1.0] * 20_000, "n": [0] * 20_000}, {"r": 2})["n"]
    assert (counts == 0).double().mean() == pytest.approx(np.exp(-1), abs=0.012)


FAMILIES = {
    "Normal(x, x)": 1,
    "LogNormal(log(x), 0.5)": np.exp(0.125),
    "Laplace(x, 1)": 1,
    "AsymmetricLaplace(0, x, 0.5)": 1.5,
    "StudentT(3 + x, x, 1)": 1,
    "Exponential(1 / x)": 1,
    "Gamma(x, 2)": 0.5,
    "Beta(x, 2)": 2 / 16,
    "Uniform(0, x)": 0.5,
    "Truncated(Normal(0, x), low = 0)": np.sqrt(2 / np.pi),
    "Mixture(Normal(0, 1), Gamma(x, 0.5), weights = [1 - x / 4, x / 4])": 2,
    "Mixture(Point(0), Normal(4, 1), weights = [1 - x / 4, x / 4])": 1,
    "Poisson(3 * x)": 3,
    "Bernoulli(x / 4)": 0.25,
}


@pytest.mark.parametrize(("family", "slope"), FAMILIES.items())
def test_the_gradient_of_a_mean_reaches_the_intervention(family, slope):
    module, x = written_module(f"node x ~ Uniform(1, 3)\nnode y ~ {family}"), leaf(2.0)
    module.sample(8000, {"x": x})["y"].mean().backward()
    assert x.grad == pytest.approx(slope, rel=0.05)


@pytest.mark.parametrize("family", ["Flow", "Mixture(Normal, Normal)", "Empirical"])
def test_a_learned_family_is_differentiable_and_moves_and_loads(family):
    rng = np.random.default_rng(0)
    x = rng.lognormal(sigma=0.8, size=300)
    rows = pd.DataFrame({"x": x, "y": x + rng.choice([-1, 1], 300) + 0.4 * rng.normal(size=300)})
    module = dcgl.parse(f"node x ~ LogNormal\nnode y ~ {family} <- x").fit(rows).module

    def outcomes(x):
        drawn = module.sample(5, {"x": x}, seeded())["y"]
        return torch.cat([drawn, module.counterfactual(rows[:5], {"x": x})["y"]])

    assert torch.autograd.gradcheck(outcomes, leaf(1.3), eps=1e-4, atol=1e-3)
    assert torch.autograd.grad(outcomes(far := leaf(100.0)).sum(), far)[0].isfinite()
    module.loglk(rows).sum().backward()
    assert all(weights.grad.isfinite().all() for weights in module.parameters() if weights.grad is not None)
    assert any(weights.grad is not None and weights.grad.any() for weights in module.factor("y").parameters())
    single = deepcopy(module).float().loglk(rows)
    assert single.dtype == torch.float32
    torch.testing.assert_close(single.double(), module.loglk(rows), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("level", "slope"), [(0.0, 5), (1.0, 1), (2.0, 1)])
def test_a_table_has_the_slope_between_its_levels(level, slope):
    price = np.arange(300) % 3
    sales = np.array([0, 5, 6])[price] + 0.1 * np.random.default_rng(0).normal(size=300)
    module = dcgl.parse("node price\nnode y ~ Normal <- price").fit(pd.DataFrame({"price": price, "y": sales})).module
    module.sample(2000, {"price": (at := leaf(level))})["y"].mean().backward()
    assert at.grad == pytest.approx(slope, abs=0.1)


def test_replicates_are_not_parameters(module):
    """An intercept, a slope for each of dose and x, and one for each kind; then a constant spread."""
    assert sum(weights.numel() for weights in module.factor("y").parameters()) == 6 + 1
    assert module.param("k").shape == ()


def test_fine_tuning_learns_new_rows_and_leaves_the_fit_alone():
    fit = dcgl.parse("set conditioner = linear\nnode t\nnode y ~ Normal <- t").fit(shop_rows(300))
    before, rows = fit.query("ate(t, y)"), shop_rows(300, seed=1, slope=3)
    for _ in range(60):
        fit.module.zero_grad()
        fit.module.loglk({name: torch.tensor(rows[name]) for name in "ty"}).mean().backward()
        with torch.no_grad():
            for weights in fit.module.factor("y").parameters():
                weights += 0.2 * weights.grad
    treated, control = (fit.module.sample(10, {"t": arm}, seeded())["y"].detach() for arm in (1, 0))
    assert (treated - control).mean() == pytest.approx(rows.groupby("t").y.mean().diff()[1], abs=0.05)
    assert fit.query("ate(t, y)").results == before.results


@torch.no_grad()
def test_copies_and_state_dicts_carry_all_that_was_fitted(module):
    rows = shop_rows(20, seed=3)
    expected = module.loglk(rows)
    assert torch.equal(pickle.loads(pickle.dumps(module)).loglk(rows), expected)
    other = dcgl.parse(SHOP).fit(shop_rows(1500, seed=4, slope=1)).module
    assert not torch.allclose(other.loglk(rows), expected)
    other.load_state_dict(module.state_dict())
    assert torch.equal(other.loglk(rows), expected)
    drawn = module.float().sample(50)
    assert {drawn["y"].dtype, drawn["kind"].dtype} == {torch.float32, torch.int64}
    assert module.loglk(drawn).isfinite().all()
    torch.testing.assert_close(module.double().loglk(rows), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_state_dict_carries_a_basis_frequency():
    terms = [BasisTerm(Harmonics(0, frequency, 1), torch.ones(1, 1, 2)) for frequency in (0.25, 0.5)]
    terms[1].load_state_dict(terms[0].state_dict())
    assert terms[1].basis(torch.ones(1, 1))[0].tolist() == pytest.approx([0, 1], abs=1e-6)


def test_a_gradient_through_a_users_regressor_is_an_error():
    doubling = SimpleNamespace(predict=lambda inputs: 2 * inputs[:, 0])
    columns = Predictions([[doubling]], LOSSES["squared"])(leaf([[3.0]]))
    assert columns[0, 0] == 6
    with pytest.raises(RuntimeError, match="no gradient passes"):
        columns.sum().backward()


def test_a_shared_trunk_is_tied_also_in_a_saved_fit(tmp_path):
    a, b, e, f = np.random.default_rng(0).normal(size=(4, 200))
    rows = pd.DataFrame({"a": a, "b": b, "c": a**2 + e, "d": np.abs(b) + a + f})
    model = dcgl.parse("set conditioner = shared\nnode a, b ~ Normal\nnode c ~ Normal <- a\nnode d ~ Normal <- a, b")
    fit = model.fit(rows)
    fit.save(tmp_path / "model.fit")
    with pytest.warns(dcgl.DcglWarning, match="not at hand"):
        module = pickle.loads(pickle.dumps(model.load_fit(tmp_path / "model.fit").module))
    first, second = ({id(parameter): parameter for parameter in module.factor(name).parameters()} for name in "cd")
    common = sum(first[key].numel() for key in first.keys() & second.keys())
    assert common > 0.8 * sum(weights.numel() for weights in first.values())
    torch.testing.assert_close(module.loglk(rows), fit.module.loglk(rows))

    (key,) = (key for key in fit.store.own_factors() if key.target == "d")
    columns = {name: torch.tensor(rows[name]) for name in "abcd"}
    members = fit.store.get(key).mean([columns[name].view(1, 1, -1) for name in "ab"], Members(5))
    torch.testing.assert_close(module(columns)["d"].mean[0], members.mean(0), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def front_door():
    u, e, f, g = np.random.default_rng(0).normal(size=(4, 3000))
    model = "node t ~ Normal\nnode m ~ Normal <- t\nnode y <- m\nconfounder t <-> y"
    return linear_module(model, t=u + e, m=u + e + f, y=2 * (u + e + f) + 3 * u + g)


@torch.no_grad()
def test_an_intervention_takes_the_front_door(front_door):
    """Seeing t = 1 would give 2 + 3 / 2. The variance is that of 2 f + 3 u + g."""
    drawn = front_door.sample(20_000, {"t": 1})["y"]
    assert drawn.mean() == pytest.approx(2, abs=0.15)
    assert drawn.var() == pytest.approx(14, rel=0.08)
    with pytest.raises(ValueError, match=r"y is joined to t .* cannot be abducted"):
        front_door.counterfactual(front_door.sample(3), {"t": 1})


@pytest.mark.parametrize(
    ("model", "do", "words"),
    [
        ("node t\nnode y <- t\nconfounder t <-> y", {"t": 1}, "not identified"),
        ("node t\nnode d = 2 * t\nnode y <- d\nconfounder t <-> y", {"d": 1}, "cannot be cut"),
        ('data "d.csv" where y > -1\nnode t\nnode y <- t', {"t": 1}, "not identified"),
        ("node t, y\nedge t -- y", {"y": 1}, "direction of the edge"),
    ],
)
def test_an_intervention_that_the_factors_do_not_determine_is_an_error(model, do, words):
    t, e = np.random.default_rng(0).normal(size=(2, 45))
    module = linear_module(model, t=t, y=t + e)
    rows = module.sample(3)
    with pytest.raises(ValueError, match=words):
        module.sample(3, do)
    with pytest.raises(ValueError, match=words):
        module.counterfactual(rows, do)


@torch.no_grad()
def test_interventions_on_random_confounded_models_are_right_or_refused():
    names, digits, drawn_despite_confounding = [f"v{index}" for index in range(5)], 2 ** np.arange(5), 0
    for seed in range(6):
        model = RandomModel.confounded(rng := np.random.default_rng(seed), nodes=5, latents=2)
        module = dcgl.parse(model.graph()).fit(model.joint().drop(columns=list(model.latents))).module
        for assigned in [*combinations(names, 1), *combinations(names, 2)]:
            do = {name: int(rng.integers(2)) for name in assigned}
            with suppress(ValueError):
                drawn, exact = pd.DataFrame(module.sample(10_000, do)), model.joint(do)
                shares = np.bincount((drawn[names] @ digits).astype(int), minlength=32) / 10_000
                truth = np.bincount(exact[names] @ digits, exact.n, minlength=32) / exact.n.sum()
                assert shares == pytest.approx(truth, abs=0.022), (seed, do)
                drawn_despite_confounding += any(set(model.parents[name]) & set(model.latents) for name in do)
    assert drawn_despite_confounding > 10


@torch.no_grad()
def test_setting_an_input_or_a_part_of_a_joint_unit_leaves_its_fellows_alone():
    x, e, f, g = np.random.default_rng(0).normal(size=(4, 1000))
    rows = {"x": x, "z": x + g, "a": x + e, "b": 2 * x + e + f}
    module = linear_module("node x, z ~ Normal\nnode (a, b) ~ Normal <- x", **rows)
    plain = module.sample(4000, generator=seeded())
    assert np.corrcoef(plain["x"], plain["z"])[0, 1] == pytest.approx(np.sqrt(0.5), abs=0.05)
    assert torch.equal(module.sample(4000, {"x": 3}, seeded())["z"], plain["z"])
    assert torch.equal(module.sample(4000, {"a": 3}, seeded())["b"], plain["b"])
    assert module.counterfactual(rows, {"x": x + 1, "a": 9})["b"].numpy() == pytest.approx(rows["b"] + 2, abs=0.15)


@torch.no_grad()
def test_a_value_that_an_experiment_sets_is_not_scored_and_stays_set():
    x, e, f = np.random.default_rng(0).normal(size=(3, 200))
    rows = pd.DataFrame({"x": x, "t": x + e, "y": x + e + f, "how": ["t", ""] * 100})
    model = 'data "d.csv" regime how\nnode x ~ Normal\nnode t ~ Normal <- x\nnode y ~ Normal <- t'
    module, is_set = linear_module(model, **rows), (rows.how == "t").to_numpy()
    own = module.loglk(rows[["x", "t"]]) - module.loglk(rows[["x"]])
    expected = module.loglk(rows.drop(columns="how")) - own * torch.tensor(is_set)
    torch.testing.assert_close(module.loglk(rows), expected)
    assert ((module.counterfactual(rows, {"x": 5})["t"].numpy() == rows.t) == is_set).all()
    always = linear_module(model, **rows.assign(how="t"))
    assert always.sample(3, {"t": 1})["y"].isfinite().all()
    with pytest.raises(ValueError, match="every row of the data sets it"):
        always.sample(3)


@pytest.mark.parametrize(
    ("do", "words"),
    [
        ({"tt": 1}, "no node tt"),
        ({"kind": "z"}, 'one of the levels "?a"?, "?b'),
        ({"kind": 1}, "one of the levels"),
        ({"kind": torch.tensor(3)}, "integer indices"),
        ({"t": 2}, "one of the levels"),
        ({"x": "high"}, "takes numbers"),
        ({"x": [1, 2]}, "one value of x or 3"),
        ({"x": np.nan}, "not finite"),
    ],
)
def test_a_faulty_intervention_names_its_cause(shop, do, words):
    with pytest.raises(ValueError, match=words):
        shop.module.sample(3, do)


@torch.no_grad()
def test_a_date_is_set_by_its_spelling_and_comes_back_as_days():
    days = pd.date_range("2024-01-01", periods=140)
    module = linear_module(
        "node day\nnode y ~ Normal <- day", day=days, y=5 * (days.day_of_week == 6) + np.cos(np.arange(140))
    )
    drawn = module.sample(500, {"day": ["2024-03-03", pd.Timestamp("2024-03-04")] * 250})
    assert drawn["day"][:2].tolist() == [19_785, 19_786]
    assert drawn["y"].view(-1, 2).mean(0).tolist() == pytest.approx([5, 0], abs=0.7)
    assert module.loglk(pd.DataFrame({"day": days[:3], "y": 0.0})).isfinite().all()


def test_an_ordinary_fit_learns_no_density_of_its_inputs(trainings):
    fit = dcgl.parse("node raw ~ Normal\nnode y ~ Normal <- raw").fit(shop_rows(40))
    assert len(fit.nodes) == 2
    assert {key.target for keys in trainings for key in keys} == {"y"}
    assert fit.module.sample(2)["raw"].isfinite().all()
    assert {key.target for keys in trainings for key in keys} == {"raw", "y"}
