"""Learned policies: their rules, their honest values, and who responds."""

import re
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import dcgl
from dcgl.diagnose.diagnosis import Diagnosis
from dcgl.diagnose.findings import Heterogeneity, Modifier, Subgroup
from dcgl.diagnose.heterogeneity import Covariate, ModifierSearch
from dcgl.engine.debiasing.allowances import fold_dependence
from dcgl.engine.row_scores import row_scores
from dcgl.estimation.policies.flexible import budget_threshold
from dcgl.estimation.policies.splits import BinnedNode
from dcgl.estimation.policies.tree import policy_tree
from dcgl.model import terms as t
from dcgl.model.domains import CONTINUOUS, of_levels

GRAPH = "node x, w\nnode t <- w\nnode y <- t, x, w\n"
MAIL = """
data "mail.csv"
node `days since`, channel, day, wealth
node email <- wealth
node spend <- email, `days since`, channel, day, wealth
set conditioner = linear
policy offer = best(email, spend - 0.5 * (email != "none"), control = "none") <- `days since`, channel, day
    with depth = 2

query gain = E(spend[email = offer] - spend[email = "none"])
query who  = P(offer = "mens" | r) for r in rows("new.csv")
"""


def confounded(rng, rows=1500):
    """The effect is 2x, so the best rule treats x > 0, and gains 2 / √(2π) = 0.798."""
    x, w = rng.normal(size=(2, rows))
    treated = (w + rng.logistic(size=rows) > 0) * 1
    return pd.DataFrame({"x": x, "w": w, "t": treated, "y": 2 * w + 2 * x * treated + rng.normal(size=rows)})


def holds(answer, truth):
    low, high = answer.interval
    return abs(answer.value - truth) < 0.8 * (high - low) < 0.4  # about three standard errors


@pytest.fixture(scope="module")
def fit():
    """The outcome's fit has no interaction, so all that is learned comes from the propensity and the residuals."""
    policies = """
policy tree = best(t, y) <- x with depth = 1
policy free = best(t, y - t) <- x with conditioner = auto
policy few = best(t, y) <- x with share = 0.2
node cost = 3 * tree
set conditioner = linear
"""
    return dcgl.parse(GRAPH + policies).fit(confounded(np.random.default_rng(0)))


def test_a_rule_that_does_not_read_the_confounder_reaches_the_best_gain(fit):
    gain = fit.query("E(y[t = tree] - y[t = 0])")
    assert (gain.verdict, gain.estimator, gain.reason) == ("identified", "one-step", "adjust for w")
    assert holds(gain, 0.798)
    assert holds(fit.query("E(y | do(t = tree))"), 0.798)


def test_a_cost_moves_the_threshold_and_a_budget_is_kept(fit):
    assert fit.query("E(free | x = v) for v in [-1, 0.2, 0.8, 2]").value == [0, 0, 1, 1]
    assert 0.199 < fit.query("P(few = 1)").value <= 0.2 + 1e-9
    assert holds(fit.query("E(y[t = few] - y[t = 0])"), 2 * 0.280)  # the Normal density at its 80th percentile


def test_a_policy_is_a_node_in_evidence_in_formulas_and_in_samples(fit):
    assert holds(fit.query("cate(t, y, tree = 1)"), 2 * 0.798)
    assert fit.query("E(cost)").value == pytest.approx(3 * fit.policies["tree"].shares[1])
    drawn = fit.sample(50, do="t = tree")
    assert (drawn.t == drawn.tree).all()
    assert drawn.x[drawn.t == 1].min() > drawn.x[drawn.t == 0].max()
    assert set(fit.module.sample(2)) == {"x", "w", "t", "y"}


def test_what_held_out_rows_cannot_value_is_flagged_or_refused(fit):
    assert "optimistic" in fit.query("E(y[t = tree] - y[t = 0] | r) for r in rows(x, w)").flags
    assert "attribution" in fit.query("variance_due_to(x, cost)").reason


def test_the_gain_curve_follows_the_normal_density(fit):
    """To treat the share with x over z gains 2 φ(z)."""
    curve, at_random = fit.query("E(y[t = few] - y[t = 0])").design.pictures[0].series
    for index, truth in ((5, 0.636), (10, 0.798), (15, 0.636), (20, 0)):
        assert curve.low[index] < truth < curve.high[index] < truth + 0.6
    assert at_random.y == (0, curve.y[-1])


def test_the_rows_scores_follow_the_true_effect_and_propensity(fit):
    query = fit.checked.program.ask("q", "ate(t, y)", dcgl.diagnostics.Log())
    treated, control = row_scores(query.term, fit.store)
    weight, values = treated.dataset.weight, treated.dataset.values
    propensity = treated.propensity("t", 1.0)
    assert (propensity - values["w"].sigmoid()).abs().mean() < 0.03
    assert ((treated.weights[0] > 0) == (values["t"] == 1)).all()
    assert float(weight @ treated.weights[0] / weight.sum()) == pytest.approx(1)
    slope, level = np.polyfit(values["x"], (treated.scores + control.scores)[0], 1)
    assert (slope, level) == pytest.approx((2, 0), abs=0.25)


def test_no_row_values_a_rule_that_it_helped_to_choose(rng):
    """On noise, a deep tree gains much on its own rows and nothing on others."""
    table = pd.DataFrame(rng.normal(size=(600, 9)), columns=["y", *(f"x{number}" for number in range(8))])
    table["t"] = rng.integers(2, size=600)
    table["y"] -= table.groupby("t").y.transform("mean")
    text = "node x0..x7, t\nnode y <- t\npolicy p = best(t, y) <- x0..x7 with depth = 2"
    noise = dcgl.parse(text).fit(table)
    honest = noise.query("E(y[t = p] - y[t = 0])")
    assert honest.interval[0] < 0 < honest.interval[1]
    assert noise.query(f"E(y[t = {noise.policies['p'].rule}] - y[t = 0])").interval[0] > 0
    # The folds disagree, so the interval is wider than that of a fixed rule that treats as many.
    fixed = noise.query("E(y[t = x0 > 0] - y[t = 0])")
    assert np.diff(honest.interval) > 1.25 * np.diff(fixed.interval)


def test_the_interval_holds_with_no_effect_where_plain_cross_fitting_does_not(rng):
    """The rule treats where a linear fit to the other folds' scores is positive."""
    design, fold = rng.normal(size=(200, 5)), np.arange(200) % 5
    multipliers, covered = torch.tensor(rng.normal(size=(200, 200))), []
    for scores in rng.normal(size=(600, 200)):
        rules = np.array([design @ (design.T @ (scores * (fold != k))) > 0 for k in range(5)])
        own, following = (torch.tensor(scores * rules[(fold + shift) % 5, np.arange(200)]) for shift in (0, 1))
        moves, rotated = (multipliers @ (values - values.mean()) for values in (own, following))
        covered.append(
            [own.sum().abs() < 1.96 * each.std() for each in (moves, moves + fold_dependence(moves, rotated, 5))]
        )
    plain, widened = np.mean(covered, 0)
    assert plain < 0.92
    assert 0.95 <= widened < 0.995


@pytest.mark.parametrize("share", [None, 0.5, 0.2])
def test_a_tree_of_depth_2_is_as_good_as_the_best_by_enumeration(share):
    """The rewards have no noise, and no node pays alone."""
    cells = np.array([*product(range(4), repeat=3)], dtype=float)
    x = np.repeat(cells, 50, 0)
    checkered = np.where((x[:, 0] < 2) == (x[:, 1] < 2), 1.0, -1.0)
    rewards = np.column_stack([checkered * (1 + (x[:, 0] < 2)), -0.5 * checkered])
    domain = of_levels((0.0, 1.0, 2.0, 3.0))
    nodes = [BinnedNode.of(t.Var(f"x{index}", span=None), column, domain) for index, column in enumerate(x.T)]
    tree = policy_tree(nodes, np.ones(len(x)), rewards, 2, share)

    splits, best = [x[:, node] < cut for node in range(3) for cut in (1, 2, 3)], 0
    for root, left, right in product(splits, repeat=3):
        leaves = np.array([root & left, root & ~left, ~root & right, ~root & ~right])
        for treated in map(np.array, product((0, 1), repeat=4)):
            if treated @ leaves.mean(1) <= (share or 1):
                best = max(best, treated @ (leaves @ rewards).max(1))
    assert sum(leaf.reward for leaf, _ in tree.leaves(np.arange(len(x)))) == pytest.approx(best)
    assert tree.used <= (share or 1) * len(x)


@pytest.mark.parametrize(("rows", "share"), [(1000, 0.01), (20_000, 0.002)])
def test_a_tree_spends_a_small_budget_on_the_rows_that_gain_most(rng, rows, share):
    x = rng.normal(size=rows)
    table = pd.DataFrame({"x": x, "w": rng.integers(2, size=rows), "t": rng.integers(2, size=rows)})
    model = f"{GRAPH}set conditioner = linear\npolicy offer = best(t, y) <- x with depth = 2, share = {share}"
    policy = dcgl.parse(model).fit(table.assign(y=table.t * x**3 + rng.normal(size=rows))).policies["offer"]
    assert 0.7 * share <= policy.shares[1] <= share
    given = dcgl.parse(f"node x\nnode offer = {policy.rule}").fit(table).query("E(x | offer = 1)").value
    assert given == pytest.approx(np.sort(x)[-round(share * rows) :].mean(), rel=0.1)


def test_a_rule_that_gives_a_level_to_rows_that_never_get_it_is_warned_of_with_no_query(rng):
    table = confounded(rng, 600)
    model = "node x, w\nnode t <- x, w\nnode y <- t, x, w\npolicy offer = best(t, y) <- x with depth = 1"
    untried = table.assign(t=table.t * (table.x < 0.5))
    untried["y"] = untried.t * (2 + table.x) + rng.normal(size=600)
    for rows, codes in ((table, []), (untried, ["poor-overlap"])):
        assert [warning.code for warning in dcgl.parse(model).fit(rows).report().diagnostics] == codes


def test_a_budget_parts_no_ties_and_treats_nobody_at_a_loss():
    gains, weight = torch.tensor([3.0, 2, 2, 1, -1]).double(), torch.tensor([1.0, 1, 1, 5, 2]).double()
    assert [budget_threshold(gains, weight, share) for share in (0.05, 0.2, 0.3, 0.9)] == [np.inf, 2.5, 1.5, 0]


def test_a_tree_is_printed_pasted_back_and_applied_to_new_rows_without_the_data(cli, rng, tmp_path):
    rows = 1500
    table = pd.DataFrame({"days since": rng.integers(1, 13, rows), "wealth": rng.normal(size=rows)})
    table["channel"] = rng.choice(["web", 'say "hi"', "it's"], rows)
    table["day"] = rng.choice(["2024-01-30", "2024-02-10", "2024-03-01"], rows)
    table["email"] = np.array(["none", "mens", "womens"])[np.digitize(table.wealth + rng.logistic(size=rows), [-1, 1])]
    is_mens = (table["days since"] < 6) & (table.channel != "it's")
    is_womens = (table["days since"] >= 6) & (table.day < "2024-02-10")
    effect = (table.email == "mens") * (4 * is_mens - 1) + (table.email == "womens") * (4 * is_womens - 1)
    table.assign(spend=table.wealth + effect + rng.normal(size=rows)).to_csv("mail.csv", index=False)
    table[["days since", "channel", "day"]].head(40).to_csv("new.csv", index=False)
    (tmp_path / "m.dcg").write_text(MAIL)

    printed = cli("run", "m.dcg", "--out", "out").stdout.splitlines()
    (rule,) = (line.strip() for line in printed if line.startswith("  if "))
    assert "`days since` < 6" in rule
    assert 'day < "2024-02-10"' in rule
    assert "at random" in (tmp_path / "out/gain.svg").read_text()
    assert cli("run", "m.dcg", "-q", f"P(offer = ({rule}))", "--json").json["queries"][0]["results"][0]["value"] == 1

    cli("fit", "m.dcg", "-o", "m.fit")
    (tmp_path / "mail.csv").unlink()
    report = cli("run", "m.dcg", "--fit", "m.fit", "--json").json
    gain, who = (query["results"] for query in report["queries"])
    assert report["policies"][0]["rule"] == rule
    assert [result["value"] for result in who] == is_mens.head(40).tolist()
    assert gain[0]["value"] == pytest.approx(3 * (is_mens | is_womens).mean(), abs=0.25)
    assert gain[0]["flags"] == []


def test_new_rows_without_a_column_of_the_rule_are_warned_of(tmp_path):
    model = f"{GRAPH}set conditioner = linear\nnode big = x > 0\npolicy offer = best(t, y) <- big with depth = 1\n"
    model += f'query who = sample(offer | r) for r in rows("{tmp_path / "new.csv"}") with draws = 1'
    for header, warned in (("x", []), ("income", ["these rows have no column for big"])):
        (tmp_path / "new.csv").write_text(f"w,{header}\n0,1\n0,-1\n")
        with warnings.catch_warnings(action="ignore"):
            report = dcgl.parse(model).fit(confounded(np.random.default_rng(0), 300)).report()
        assert [warning.message.partition(",")[0] for warning in report.diagnostics] == warned


def test_a_dose_is_chosen_for_each_row(rng):
    x = rng.uniform(-1, 1, 1500)
    dose = rng.uniform(1, 5, 1500)
    table = pd.DataFrame({"x": x, "dose": dose, "y": -((dose - 3 - x) ** 2) + rng.normal(size=1500)})
    text = "node x, dose\nnode y <- dose, x\npolicy p = best(dose, y) <- x\nset conditioner = linear"
    assert dcgl.parse(text).fit(table).query("E(p | x = v) for v in [-0.8, 0, 0.8]").value == pytest.approx(
        [2.2, 3, 3.8], abs=0.25
    )


def test_a_budget_counts_weights_and_survives_missing_cells_and_clusters(rng):
    table = confounded(rng, 800).assign(site=rng.integers(50, size=800))
    table["s"] = np.where(table.x > 0, 3.0, 1.0)
    table.loc[rng.random(800) < 0.1, "y"] = np.nan
    text = f'data "t.csv" survey s cluster site\n{GRAPH}set conditioner = linear\n'
    weighted = dcgl.parse(text + "policy p = best(t, y) <- x with depth = 1, share = 0.3").fit(table)
    cut = float(weighted.policies["p"].rule.split()[3])
    assert 0.27 < table.s[table.x >= cut].sum() / table.s.sum() <= 0.3
    assert weighted.query("E(y[t = p] - y[t = 0])").verdict == "assumed"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("best(t, y) <- x, y", "reads y, which t affects"),
        ("best(t, y) <- t", "the treatment itself"),
        ("best(t, x) <- w", "t does not affect `x`"),
        ("best(t, y)", "needs the nodes"),
        ("best(t) <- x", "a treatment, and a value"),
        ("best(t, y) <- x with share = 30", "from 0 to 1"),
        ("best(t, y) <- x\nnode z <- p", "cannot be learned from the policy p"),
    ],
)
def test_a_faulty_policy_is_an_error(text, message):
    with pytest.raises(dcgl.DcglError, match=message):
        dcgl.parse(f"{GRAPH}policy p = {text}")


@pytest.mark.parametrize("more", ["confounder t <-> y", "node z <- w\nconfounder z <-> t\nconfounder z <-> y"])
def test_a_policy_is_refused_if_the_effect_is_not_identified_given_what_it_reads(more):
    """In the second graph the average effect is identified, but the rule reads a collider."""
    reads = "z" if "z" in more else "x"
    text = f"{GRAPH}{more}\npolicy p = best(t, y) <- {reads}\nquery a = P(p = 1)\nquery b = E(y[t = p]) assuming model"
    for answer in dcgl.parse(text).check().values():
        assert (answer.verdict, answer.reason[:30]) == ("refused", "the policy p cannot be learned")


def test_a_censored_outcome_gives_a_policy_only_within_follow_up(rng):
    """Treatment halves the hazard where x is 1, and doubles it elsewhere. It is censored where it helps."""
    x, treated = rng.integers(2, size=(2, 1500))
    time = rng.exponential(np.where(treated, np.where(x, 2, 0.5), 1))
    seen = np.minimum(time, rng.exponential(np.where(treated & x, 1, 5)))
    table = pd.DataFrame({"x": x, "t": treated, "y": seen, "died": 1 * (seen == time)})
    text = "node x, t\nnode y censored died = 0 <- t, x\npolicy a = best(t, y) <- x\n"
    censored = dcgl.parse(text + "policy b = best(t, y > 1) <- x with depth = 1").fit(table)
    assert [policy.rule or policy.verdict for policy in censored.policies.values()] == [
        "refused",
        "if x = 1 then 1 else 0",
    ]
    assert holds(censored.query("P(y[t = b] > 1)"), (np.exp(-0.5) + np.exp(-1)) / 2)


def test_policy_and_best_are_still_names():
    text = "node policy ~ Bernoulli(0.3)\ndef best(a) = 2 * a\nnode share = best(policy)\nquery q = E(share)"
    assert dcgl.parse(text).fit().run()["q"].value == pytest.approx(0.6)


def test_diagnose_names_the_modifier_and_not_its_correlate(rng):
    table = confounded(rng, 1000)
    text = "node x, w, z\nnode t <- w\nnode y <- t, x, w, z\nset conditioner = linear\nquery a = ate(t, y)"
    diagnosis = dcgl.parse(text).fit(table.assign(z=table.x + rng.normal(size=1000))).diagnose()
    (result,) = diagnosis.to_dict()["heterogeneity"]
    assert (result["varies"], result["along"]) == (True, ("x",))
    effects = [subgroup["effect"] for subgroup in result["modifiers"][0]["subgroups"]]
    assert effects == pytest.approx([-2.18, 0, 2.18], abs=0.5)  # twice the means of a Normal's thirds
    assert "the effect of t on y varies along x (p" in repr(diagnosis)


def test_the_test_of_heterogeneity_keeps_its_level_and_sees_a_pure_interaction(fit, rng):
    dataset = fit.store.dataset
    x, w = dataset.values["x"], dataset.values["w"]
    covariates = [Covariate(name, CONTINUOUS, dataset.values[name], dataset.weight) for name in ("x", "w")]

    def run(signal):
        scores = signal + torch.tensor(rng.standard_t(3, len(x))) * w.exp()
        return ModifierSearch(scores, dataset.weight, covariates, dataset, 0.95).run(0.05)

    assert np.mean([run(1.0)[0] < 0.05 for _ in range(200)]) < 0.08
    assert run(2 * (x * w).sign())[1][0].nodes == ("x", "w")


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([9000, 17600, 17900, 28431, 29075, 50000], ["x <= 17600", "17600 < x <= 29000", "x > 29000"]),
        ([40.7101, 40.7112, 40.7123, 40.7134, 40.7145, 41], ["x <= 40.712", "40.712 < x <= 40.714", "x > 40.714"]),
    ],
)
def test_a_subgroups_label_is_short_and_selects_exactly_its_rows(values, labels):
    values = torch.tensor(values, dtype=torch.float64)
    groups, shown = Covariate("x", CONTINUOUS, values, torch.ones_like(values)).groups
    assert (groups.tolist(), shown) == ([0, 0, 1, 1, 2, 2], labels)


def test_diagnose_says_which_subgroups_it_leaves_out():
    subgroups = tuple(Subgroup(f"g = {effect}", effect, (-9, 9)) for effect in (3, 1, 5, 2, 4))
    result = Heterogeneity("t", "y", 0.01, True, ("g",), (Modifier(("g",), 0.01, subgroups),))
    text = repr(Diagnosis(0.05, heterogeneity=[result]))
    assert re.findall(r"g = (\d)", text) == ["1", "2", "4", "5"]
    assert "of 5 subgroups of g" in text


def test_what_a_rule_gives_to_no_one_is_not_an_extrapolation(rng):
    model = f"{GRAPH}set conditioner = linear\npolicy offer = best(t, y - 50 * t) <- x with depth = 1"
    fitted = dcgl.parse(model).fit(confounded(rng, 300))
    answer = fitted.query("P(offer = 1 | x > 0)")
    assert (answer.value, list(answer.flags)) == (0, [])
    with pytest.raises(dcgl.DcglError, match="no column for offer") as raised:
        fitted.query("E(r.offer = 1) for r in rows()")
    assert "P(offer = LEVEL | r)" in raised.value.diagnostics[0].hint


def test_a_rule_that_treats_no_one_gains_exactly_nothing(rng):
    model = f"{GRAPH}set conditioner = linear\npolicy offer = best(t, y - 50 * t) <- x with depth = 1"
    for rows in (100, 101, 102):
        fitted = dcgl.parse(model).fit(confounded(rng, rows).assign(t=rng.integers(3, size=rows)))
        assert list(fitted.query("E(y[t = offer] - y[t = 0])").interval) == [0, 0]
    assert "optimistic" not in fitted.query("E(y | do(t = offer)) - E(y | do(t = 0))").flags
