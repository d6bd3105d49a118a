"""Names of many levels: sparse effects as parents, and sparse tables as nodes."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import fit as fitted
from conftest import half_width
from scipy import sparse
from scipy.special import expit, ndtr

import dcgl
from dcgl.data.table import MAX_ONE_HOT_LEVELS
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Log
from dcgl.engine.execution import Execution
from dcgl.estimation.learners.mixed_model import absorbed
from dcgl.estimation.learners.random_effects import RandomEffects
from dcgl.estimation.learners.sparse_solver import MAX_ITERATIONS, solve_sparse
from dcgl.nn.members import Members
from dcgl.stats.conditional import IndependenceTests
from dcgl.units.sparse import SparseCategorical, SparseOrdinal

MODEL = "node store\nnode t <- store\nnode y ~ Normal <- t, store\n"


def named(index, prefix="s"):
    return np.char.add(prefix, index.astype(str))


def indicators(*indices):
    return np.hstack([np.eye(index.max() + 1)[index] for index in indices])


def test_thousands_of_names_are_read_fitted_saved_and_simulated(rng, cli, tmp_path):
    """Unadjusted, the difference is 2.6. Comparisons within a store have a standard error of 0.035."""
    store = np.arange(6000) % 2000
    effect = rng.normal(size=2000)[store]
    t = rng.random(6000) < expit(effect)
    y = t + 2 * effect + rng.normal(size=6000)
    pd.DataFrame({"store": named(store), "t": t * 1, "y": y}).to_csv(tmp_path / "stores.csv", index=False)
    assert cli("init", "stores.csv", "--treatment", "t", "--outcome", "y", "-o", "stores.dcg").exit_code == 0
    assert cli("fit", "stores.dcg", "-o", "stores.fit").exit_code == 0
    (tmp_path / "stores.csv").unlink()
    fit = dcgl.load(tmp_path / "stores.dcg").load_fit(tmp_path / "stores.fit")
    (answer,) = fit.run().values()
    assert (answer.value, half_width(answer)) == (pytest.approx(1, abs=0.12), pytest.approx(0.08, abs=0.03))
    drawn = fit.sample(4000)
    store_effects = effect[drawn.store.str[1:].astype(int)]
    # Three rows show a store's effect with a reliability of 4 / (4 + 1/3).
    assert np.corrcoef(store_effects, drawn.y)[0, 1] == pytest.approx(12 / 13 * np.corrcoef(effect, y)[0, 1], abs=0.05)


@pytest.mark.parametrize("levels", [MAX_ONE_HOT_LEVELS, MAX_ONE_HOT_LEVELS + 1, 150])
def test_a_linear_conditioner_gives_least_squares_with_crossed_fixed_effects(levels, rng):
    store, week = rng.permutation(600) % levels, rng.permutation(600) % 70
    effect = rng.normal(size=levels)[store] + rng.normal(size=70)[week]
    t = effect + rng.normal(size=600)
    y = t + 2 * effect + rng.normal(size=600)
    model = "node store, week, t\nnode y ~ Normal <- t, store, week with conditioner = linear"
    fit = fitted(model, store=named(store), week=named(week), t=t, y=y)
    answer, design = fit.query("shift(t, y)"), np.column_stack([t, indicators(store, week)])
    inverse = np.linalg.pinv(design)
    residuals = y - design @ inverse @ y
    error = np.sqrt(residuals @ residuals / (600 - levels - 70)) * np.linalg.norm(inverse[0])
    assert answer.value == pytest.approx(inverse[0] @ y, abs=1e-3)
    assert half_width(answer) == pytest.approx(1.96 * error, rel=0.25)


def test_absorbing_gives_the_residuals_on_all_the_indicators(rng):
    groupings = [rng.integers(count, size=300) for count in (60, 20, 7)]
    columns, root = rng.normal(size=(300, 2)), rng.uniform(0.5, 2, size=(300, 1))
    design = indicators(*groupings)
    expected = columns - design @ np.linalg.lstsq(design * root, columns * root)[0]
    tensors = [torch.tensor(grouping).double() for grouping in groupings]
    assert absorbed(torch.tensor(columns), tensors, torch.tensor(root[:, 0] ** 2)) == pytest.approx(expected, abs=1e-5)


def test_levels_that_are_linked_only_in_a_long_chain_are_absorbed(rng):
    """Each worker moves on to the next firm. Conjugate gradients would take a step for each link."""
    worker = np.repeat(np.arange(2 * MAX_ITERATIONS), 2)
    firm = worker + np.arange(len(worker)) % 2
    wages = torch.tensor(np.sin(worker / 500) + rng.normal(size=len(worker))[firm])[:, None]
    groupings = [torch.tensor(grouping).double() for grouping in (worker, firm)]
    assert absorbed(wages, groupings, torch.ones(len(wages)).double()) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("is_nested", [True, False])
def test_only_levels_that_are_crossed_at_random_need_conjugate_gradients(rng, is_nested, monkeypatch):
    """Weights as uneven as those of a rare event, and a weak ridge, would stall them on nested levels."""
    person, others = np.arange(40_000) % 2000, rng.integers(2000, size=(2, 40_000))
    groupings = (person, person // 2, person // 8) if is_nested else (person, *others)
    design = sparse.hstack([sparse.eye_array(index.max() + 1, format="csr")[index] for index in groupings])
    gram = design.T @ sparse.diags_array(np.exp(3 * is_nested * rng.normal(size=2000))[person]) @ design
    matrix, expected = gram + 0.01 * sparse.eye_array(gram.shape[0]), rng.normal(size=(gram.shape[0], 2))
    runs, cg = [], sparse.linalg.cg
    monkeypatch.setattr(sparse.linalg, "cg", lambda *args, **options: runs.append(args) or cg(*args, **options))
    assert matrix @ solve_sparse(matrix, matrix @ expected) == pytest.approx(matrix @ expected, abs=1e-3)
    assert len(runs) == (0 if is_nested else 1)


def test_a_persons_height_gets_neither_effects_nor_slopes_beside_the_persons_own(rng, monkeypatch):
    person = np.arange(6000) % 2000
    family, height = rng.permutation(500)[person // 4], rng.normal(size=2000).round(3)[person]
    y = rng.normal(size=2000)[person] + rng.normal(size=500)[family] + rng.normal(size=6000)
    tried, of = [], RandomEffects.of
    monkeypatch.setattr(RandomEffects, "of", lambda bases, *rest: tried.append(bases) or of(bases, *rest))
    model = "node person, family, height\nnode y ~ Normal <- person, family, height"
    fitted(model, person=rng.permutation(2000)[person], family=family, height=height, y=y).query("E(y)")
    assert {(len(basis.levels), basis.times) for bases in tried for basis in bases} == {(500, None), (2000, None)}
    assert len(tried[-1]) == 2


def test_a_heap_inside_a_range_gets_an_indicator_and_no_effect_for_each_value(rng, monkeypatch):
    monkeypatch.setattr(RandomEffects, "of", None)
    monkeypatch.setattr("dcgl.estimation.learners.selection.LEARNERS", {})
    profit = rng.normal(size=4000).round(3) * (rng.random(4000) < 0.8)
    t = 1 * (rng.random(4000) < 0.3 + 0.5 * (profit == 0))
    y = t + profit + 2 * (profit == 0) + rng.normal(size=4000)
    fit = fitted("node profit, t\nnode y ~ Normal <- t, profit", profit=profit, t=t, y=y)
    assert fit.query("E(y[t = 1, profit = 0]) - E(y[t = 0, profit = 0.01])").value == pytest.approx(3, abs=0.15)


def test_a_treatment_that_a_plan_decides_gets_no_effects_for_the_plans_prices(rng, monkeypatch):
    monkeypatch.setattr(RandomEffects, "of", None)
    plan = rng.integers(4, size=3000)
    price = 40 * plan + rng.integers(40, size=3000)
    fit = fitted("node plan, price\nnode t <- plan, price", plan=named(plan), price=price, t=plan % 2)
    assert fit.query("E(t)").value == pytest.approx(0.5, abs=0.03)


def test_steps_that_share_an_information_reach_the_same_fit(rng, monkeypatch):
    store, effect, t = small_stores(rng, 300, 6)
    y = 1 * (rng.random(len(t)) < expit(effect + t - 2))
    model = "node store, t\nnode y <- t, store"
    newton = fitted(model, store=store, t=t, y=y).query("ate(t, y)")
    monkeypatch.setattr("dcgl.estimation.learners.mixed_model.WIDE", 0)
    chord = fitted(model, store=store, t=t, y=y).query("ate(t, y)")
    assert 0 < abs(chord.value - newton.value) < half_width(newton) / 20


def test_an_instrument_is_compared_within_a_store(rng):
    """Across stores it would give 2.9. The standard error is 0.07."""
    store, (confounder, *noise) = np.arange(1200) % 300, rng.normal(size=(4, 1200))
    effect = rng.normal(size=300)[store]
    z = effect + noise[0]
    t = z + confounder + noise[1]
    model = "node store\nnode z <- store\nnode t <- z, store\nnode y <- t, store\nconfounder t <-> y"
    fit = fitted(model, store=named(store), z=z, t=t, y=2 * t + 2 * effect + 2 * confounder + noise[2])
    assert fit.query("shift(t, y) assuming linear(t -> y)").value == pytest.approx(2, abs=0.2)


def test_stores_with_no_treated_row_widen_the_interval_by_their_unknown_effects(rng):
    """A fifth of the stores are never treated. Their mean effect is unknown to 3/√20, and counts for a fifth."""
    store = np.arange(2000) % 100
    t = (rng.random(2000) < 0.5) & (store < 80)
    y = t * 3 * rng.normal(size=100)[store] + 0.3 * rng.normal(size=2000)
    answer = fitted(MODEL, store=named(store), t=t * 1, y=y).query("ate(t, y)")
    assert half_width(answer) > 1.96 * 3 / 20**0.5 / 5


def test_effects_that_follow_the_log_odds_of_treatment_are_followed_to_untreated_stores(rng):
    """A line in the share treated would leave those stores' effects 0.4 too high."""
    store = np.arange(16_000) % 4000
    log_odds = 1.5 * rng.normal(size=4000)[store] - 1.5
    t = rng.random(16_000) < expit(log_odds)
    y = t * log_odds + 0.3 * rng.normal(size=16_000)
    fit = fitted(f"set folds = 2\n{MODEL}", store=named(store), t=t * 1, y=y)
    assert fit.query("ate(t, y)").value == pytest.approx(log_odds.mean(), abs=0.08)


def small_stores(rng, stores, size):
    """Each row's store, the store's effect, and a treatment that follows it."""
    store = np.arange(stores * size) % stores
    effect = rng.normal(size=stores)[store]
    return named(store), effect, 1 * (rng.random(len(store)) < expit(1.5 * effect))


def test_stores_that_lack_an_arm_are_not_left_to_the_logit_scale(rng):
    """The risk difference is 0.5 in every store. One odds ratio would make it 0.44 in the 30% that lack an arm."""
    store, effect, t = small_stores(rng, 16_000, 5)
    y = rng.random(len(t)) < 0.05 + 0.4 * ndtr(effect) + 0.5 * t
    answer = fitted("node store\nnode t <- store\nnode y <- t, store", store=store, t=t, y=y * 1).query("ate(t, y)")
    assert abs(answer.value - 0.5) < half_width(answer) < 0.04


def test_an_error_that_the_rows_of_a_store_share_cancels(rng):
    """The effect is additive, and the link is the logarithm. Comparisons within stores have an error of 0.016."""
    store, effect, t = small_stores(rng, 3000, 4)
    y = np.exp(0.7 * effect + 0.4 * rng.normal(size=len(t))) + t
    answer = fitted(MODEL.replace("Normal", "Gamma"), store=store, t=t, y=y).query("ate(t, y)")
    assert (answer.value, answer.flags) == (pytest.approx(1, abs=0.04), ())


def test_a_store_that_has_two_names_is_corrected_for_once(rng):
    store, effect, t = small_stores(rng, 1500, 4)
    y = np.exp(0.7 * effect + 0.4 * rng.normal(size=len(t))) + t
    model = "set folds = 2\nnode {0}\nnode t <- {0}\nnode y ~ Gamma <- t, {0}"
    columns = {"store": store, "sign": np.char.add("the ", store), "t": t, "y": y}
    one, both = (fitted(model.format(names), **columns).query("ate(t, y)") for names in ("store", "store, sign"))
    assert both.value == pytest.approx(one.value, abs=0.1 * half_width(one))


def test_a_median_is_where_the_chance_that_is_corrected_for_small_stores_is_a_half(rng):
    store, effect, t = small_stores(rng, 800, 3)
    y = np.exp(0.6 * effect + 0.3 * t + 0.5 * rng.normal(size=len(t)))
    fit = fitted("node store\nnode t <- store\nnode y <- t, store", store=store, t=t, y=y)
    median = fit.query("median(y | do(t = 1))")
    assert abs(median.value - np.exp(0.3)) < half_width(median) < 0.2
    assert fit.query(f"P(y <= {median.value} | do(t = 1))").value == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("spelt", [named, np.asarray])
def test_a_discount_from_a_list_price_keeps_its_effect(spelt, rng):
    """The price varies 500 times as much between stores as within them. The standard error is 0.01."""
    store, discount = np.arange(1000) % 100, rng.random(1000)
    listed = rng.uniform(10, 500, size=100)[store]
    y = rng.normal(size=100)[store] + 2 * discount + rng.normal(size=1000)
    fit = fitted("node store, price\nnode y ~ Normal <- price, store", store=spelt(store), price=listed - discount, y=y)
    mean = fit.store.get(fit.store.own_keys["y"]).predictor("mean")
    price, stores = (fit.store.dataset.values[name][None, None] for name in ("price", "store"))
    members = Members()
    assert (mean([price + 0.1, stores], members) - mean([price, stores], members)).mean().item() == pytest.approx(
        -0.2, abs=0.035
    )


def test_each_of_many_levels_has_its_own_spread(rng):
    store = np.arange(2400) % 80
    y = 10 * rng.normal(size=80)[store] + np.where(store < 40, 1, 3) * rng.normal(size=2400)
    fit = fitted("node store, x\nnode y ~ Normal <- store, x", store=named(store), y=y, x=rng.random(2400))
    spreads = fit.sample(4000).groupby("store").y.std()
    assert spreads.groupby(lambda name: int(name[1:]) < 40).mean().tolist() == pytest.approx([3, 1], rel=0.25)


def test_missing_cells_are_imputed_from_the_other_rows_of_their_level(rng):
    store = np.arange(1000) % 100
    effect = 3 * rng.normal(size=100)[store]
    x, is_missing = effect + rng.normal(size=1000), rng.random(1000) < 0.3
    columns = {"store": named(store), "x": np.where(is_missing, np.nan, x), "y": rng.normal(size=1000)}
    dataset = fitted("node store, x\nnode y <- x", **columns).store.dataset
    rows = pd.DataFrame({"store": dataset.values["store"], "x": dataset.values["x"], "imputed": dataset.imputed["x"]})
    means = rows.pivot_table("x", "store", "imputed").dropna()
    assert means.corr().iloc[0, 1] > 0.9


def test_simulated_schools_stay_in_their_districts(rng):
    school = rng.integers(1200, size=6000)
    drawn = fitted("node school, district", school=named(school), district=named(school % 100, "d")).sample(500)
    assert (drawn.school.str[1:].astype(int) % 100 == drawn.district.str[1:].astype(int)).all()
    assert drawn.district.nunique() > 90


def test_a_sparse_table_is_the_dense_one(rng):
    table, levels = np.array([[0.2, 0, 0.8, 0], [0, 0.5, 0.25, 0.25]]), torch.tensor([1.0, 2, 4, 8]).double()
    entries = np.flatnonzero(table)
    unit = SparseOrdinal(levels, torch.tensor(entries), torch.tensor(table.ravel()[entries]), torch.tensor([[0], [1]]))
    assert unit.loglk(levels).exp() == pytest.approx(table)
    assert unit.chance("le", levels + 0.5) == pytest.approx(table.cumsum(1))
    assert unit.mean[:, 0] == pytest.approx(table @ levels.numpy())
    noise = torch.special.ndtri((torch.arange(100).double() + 0.5) / 100)
    assert (unit.sample(noise)[..., None] == levels).double().mean(1) == pytest.approx(table)
    drawn = SparseCategorical(unit).sample(torch.tensor(rng.gumbel(size=(4000, 4))))
    assert (drawn[..., None] == levels).double().mean(1) == pytest.approx(table, abs=0.03)


def test_uses_that_take_a_column_for_each_level_say_so(rng):
    store = named(np.arange(3003) % 1001)
    model = "node store\nnode t <- store\nnode y <- t\nconfounder t <-> y\nassume linear(t -> y)"
    with pytest.raises(dcgl.DcglError, match="store has 1,001 levels, and an instrument"):
        fitted(model, store=store, t=rng.normal(size=3003), y=rng.normal(size=3003)).query("shift(t, y, by = 1)")


@pytest.mark.parametrize(("stores", "rows", "slope"), [(200, 2000, 0.5), (1200, 4000, 0)])
def test_rows_that_lack_their_store_leave_no_confounding(rng, stores, rows, slope):
    """The effect is 1. With a slope, a treated row loses its store more often where y is high."""
    store = np.arange(rows) % stores
    effect = rng.normal(size=stores)[store]
    t = rng.random(rows) < expit(effect)
    y = t + 2 * effect + rng.normal(size=rows)
    recorded = np.where(rng.random(rows) < expit(slope * t * y - 1.5), None, named(store))
    fit = fitted(MODEL, store=recorded, t=t * 1, y=y)
    answer = fit.query("ate(t, y)")
    assert abs(answer.value - 1) < 1.5 * half_width(answer) < 0.35
    mean = fit.query("E(y)")
    assert mean.value == pytest.approx(y.mean(), abs=0.005)
    assert half_width(mean) == pytest.approx(1.96 * y.std() / rows**0.5, rel=0.1)


def test_no_row_stands_for_a_kind_that_never_has_its_store(rng):
    x = rng.normal(size=600)
    store = np.where(x > 0.5, None, named(np.arange(600) % 100))
    with pytest.raises(dcgl.DcglError, match="the rows that lack store differ in x"):
        fitted("node store, x\nnode y <- store, x", store=store, x=x, y=rng.normal(size=600)).query("E(y | do(x = 0))")


def test_a_sweep_over_many_small_levels_reads_each_ones_own_rows(rng, monkeypatch):
    read, run = [], Execution.run
    monkeypatch.setattr(Execution, "run", lambda execution: read.append(len(execution.particles)) or run(execution))
    store, x = np.arange(600) % 200, rng.normal(size=600)
    answer = fitted("node store, x", store=named(store), x=x).query("E(x | store = s) for s in levels(store)")
    assert answer.value == pytest.approx(pd.Series(x).groupby(named(store)).mean().to_numpy())
    assert sum(read) < 3 * 600


def test_independence_is_tested_within_two_crossed_names(rng):
    store, product = rng.integers(600, size=(2, 4000))
    shared = rng.normal(size=600)[store] + rng.normal(size=600)[product]
    a, b = shared + rng.normal(size=(2, 4000))
    frame = pd.DataFrame({"store": named(store), "product": named(product), "a": a, "b": b, "c": b + 0.2 * a})
    table = read_whole(frame, Log()).table
    tests = IndependenceTests(table, table.domains)
    assert tests.p_value("a", "b", ["store", "product"]) > 0.01
    assert tests.p_value("a", "c", ["store", "product"]) < 1e-6


def test_a_sparse_table_keeps_its_gumbel_draws_in_the_module_and_in_an_attribution(rng):
    levels, rows = MAX_ONE_HOT_LEVELS + 6, 4000
    t = np.arange(rows) % 2
    site = np.where(rng.random(rows) < 0.8, rng.integers(levels, size=rows), rng.integers(10, size=rows) + 60 * t)
    columns = {"t": t, "site": named(site), "y": 2 * (site >= 60) + rng.normal(size=rows)}
    fit = fitted("set conditioner = linear\nnode t\nnode site <- t\nnode y <- site", **columns)

    # Under the Gumbel-max coupling, both worlds give level i with chance 1 / Σ_j max(p_j / p_i, q_j / q_i).
    p, q = (np.bincount(site[t == arm]) for arm in (0, 1))
    stays = (1 / np.maximum(p / p[:, None], q / q[:, None]).sum(1)).sum()
    untreated, generator = pd.DataFrame(columns)[t == 0], torch.Generator().manual_seed(0)
    before, after = (fit.module.counterfactual(untreated, {"t": arm}, generator)["site"] for arm in (0, 1))
    assert float((before == after).double().mean()) == pytest.approx(stays, abs=0.04)

    shares = fit.query("variance_due_to(n, y) for n in ancestors(y) with draws = 2048").value
    assert (sum(shares), shares[-1]) == pytest.approx((columns["y"].var(), 1), rel=0.1)


@pytest.mark.parametrize("states", [60, 80])
def test_a_shock_to_each_state_in_each_year_does_not_confound(rng, states, tmp_path):
    """The standard error is 0.04. An effect for each state and one for each year cannot absorb such shocks."""
    state, year = rng.integers(states, size=4000), rng.integers(10, size=4000)
    shock = rng.normal(size=(states, 10))[state, year]
    t = rng.random(4000) < expit(shock)
    columns = {"state": named(state), "year": 2010 + year, "t": t * 1, "y": t + shock + rng.normal(size=4000)}
    model = dcgl.parse("node state, year\nnode t <- state, year\nnode y ~ Normal <- t, state, year")
    fit = model.fit(pd.DataFrame(columns))
    answer = fit.query("ate(t, y)")
    assert (answer.verdict, answer.value) == ("identified", pytest.approx(1, abs=0.12))
    fit.save(tmp_path / "m.fit")
    cell = f'E(y | t = 0, state = "s3", year = {2010 + year[state == 3][0]})'
    stored = model.load_fit(tmp_path / "m.fit").query(cell).value
    assert stored == pytest.approx(shock[state == 3][0], abs=4 / np.sqrt(400 / states))


def test_shocks_that_only_the_propensity_can_see_are_balanced_too(rng):
    """Four rows in a cell do not show the outcome's small shocks, which would add 0.15. The standard error is 0.04."""
    state, year = rng.integers(70, size=5600), rng.integers(20, size=5600)
    shock = rng.normal(size=(70, 20))[state, year]
    t = rng.random(5600) < expit(1.5 * shock)
    model = "node state, year\nnode t <- state, year\nnode y ~ Normal <- t, state, year"
    y = t + 0.2 * shock + rng.normal(size=5600)
    answer = fitted(model, state=named(state), year=year, t=t * 1, y=y).query("ate(t, y)")
    assert (answer.verdict, answer.value) == ("identified", pytest.approx(1, abs=0.12))


def test_a_ratio_of_variances_keeps_the_noise_of_both_arms(rng):
    """With known school effects of variance 4, each row's term has a deviation of about 8.5. The variance is 5."""
    school, t = rng.integers(300, size=1500), rng.integers(2, size=1500)
    y = 0.5 * t + 2 * rng.normal(size=300)[school] + rng.normal(size=1500)
    table = pd.DataFrame({"school": [f"s{number}" for number in school], "t": t, "y": y})
    fit = dcgl.parse("node school\nnode t <- school\nnode y <- t, school").fit(table)
    assert half_width(fit.query("var(y[t = 1]) / var(y[t = 0])")) > 0.8 * 1.96 * 8.5 / 5 / np.sqrt(1500)
