"""The evidence for an answer, its p-value and its tables for a paper, against closed forms and simulation."""

import csv
import re
import warnings
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from scipy import stats
from scipy.special import expit

import dcgl
from dcgl.diagnose.evidence.methods import _LEARNERS
from dcgl.diagnostics import listed
from dcgl.engine.intervals import p_values
from dcgl.model.options import LEARNER_CLASSES
from dcgl.planner.results import Results
from dcgl.report.answer import Answers
from dcgl.report.evidence import Balance
from dcgl.report.evidence_tables import balance_table, shown_balance

# Charig's kidney stones, with rows for `where` to drop.
STONES = pd.DataFrame(
    [
        *((0, 1, y, n, 1) for y, n in ((1, 81), (0, 6))),
        *((1, 1, y, n, 1) for y, n in ((1, 192), (0, 71))),
        *((0, 0, y, n, 1) for y, n in ((1, 234), (0, 36))),
        *((1, 0, y, n, 1) for y, n in ((1, 55), (0, 25))),
        (1, 0, 1, 9, 0),
    ],
    columns=["x", "t", "y", "n", "kept"],
).pipe(lambda table: table.loc[table.index.repeat(table.n)])
GRAPH = "node x\nnode t <- x\nnode y <- t, x\n"


@pytest.fixture(scope="module")
def stones():
    queries = {"ate": "ate(t, y)", "att": "att(t, y)", "large": "cate(t, y, x = 1)", "ratio": "risk_ratio(t, y)"}
    model = 'data "t.csv" where kept = 1\n' + GRAPH + "".join(f"query q_{k} = {q}\n" for k, q in queries.items())
    with warnings.catch_warnings(action="ignore"):
        evidence = dcgl.parse(model).fit(STONES).evidence()
    rows = STONES[STONES.kept == 1]
    rows = rows.assign(e=rows.groupby("x").t.transform("mean"), g=rows.groupby(["x", "t"]).y.transform("mean"))
    return {name[2:]: entry for name, entry in evidence.items()}, rows


def values(comparison):
    return {estimate.estimator: estimate.value for estimate in comparison.estimates}


def test_arms_balance_and_estimates_are_those_of_the_cells(stones):
    evidence, rows = stones
    (ate,), treated, control = evidence["ate"].comparisons, rows[rows.t == 1], rows[rows.t == 0]
    assert (evidence["ate"].rows, evidence["ate"].excluded_rows) == (700, 9)
    assert [(arm.label, arm.rows) for arm in ate.arms] == [("t = 1", 350), ("t = 0", 350)]
    kish = [weights.sum() ** 2 / (weights**2).sum() for weights in (1 / treated.e, 1 / (1 - control.e))]
    assert [arm.effective_rows for arm in ate.arms] == pytest.approx(kish, rel=0.01)
    chances = ate.arms[0].propensities
    assert (chances.of, chances.least, chances.median) == (
        "t = 1",
        pytest.approx(87 / 357, 0.01),
        pytest.approx(263 / 343, 0.01),
    )
    pooled = np.sqrt((treated.x.var(ddof=0) + control.x.var(ddof=0)) / 2)
    (balance,) = ate.balance
    assert (balance.before, balance.after) == pytest.approx(
        ((treated.x.mean() - control.x.mean()) / pooled, 0), abs=0.01
    )
    adjusted = (81 / 87 - 234 / 270) * 357 / 700 + (192 / 263 - 55 / 80) * 343 / 700
    expected = {"unadjusted": (273 - 289) / 350, "regression": adjusted, "weighting": adjusted, "debiased": adjusted}
    assert values(ate) == pytest.approx(expected, abs=0.002)
    error = np.sqrt(treated.y.var() / 350 + control.y.var() / 350)
    assert np.diff(ate.estimates[0].interval)[0] == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert [estimate.is_answer for estimate in ate.estimates] == [False, False, False, True]


def test_each_estimand_has_its_own_arms_and_weights(stones):
    evidence, rows = stones
    (att,), (large,), treated = evidence["att"].comparisons, evidence["large"].comparisons, rows[rows.t == 1]
    odds = (rows.e / (1 - rows.e))[rows.t == 0]
    assert [arm.effective_rows for arm in att.arms] == pytest.approx([350, odds.sum() ** 2 / (odds**2).sum()], rel=0.01)
    assert att.balance[0].means_after == pytest.approx((263 / 350, 263 / 350), abs=0.005)
    assert att.balance[0].before == pytest.approx((263 - 80) / 350 / treated.x.std(ddof=0))
    assert ([arm.rows for arm in large.arms], large.balance) == ([263, 80], ())
    assert values(evidence["ratio"].comparisons[0])["unadjusted"] == pytest.approx(273 / 289)


def test_the_bias_bound_has_each_estimands_own_representer(stones):
    evidence, rows = stones
    t, e, residuals = rows.t, rows.e, rows.y - rows.g
    ate = t / e - (1 - t) / (1 - e)
    representers = {
        "ate": ate,
        "att": (t - (1 - t) * e / (1 - e)) / t.mean(),
        "large": ate * rows.x / rows.x.mean(),
        "ratio": ate,
    }
    for name, alpha in representers.items():
        result, effect = evidence[name].comparisons[0].sensitivity, (alpha * rows.y).mean()
        scale = np.sqrt((residuals[alpha != 0] ** 2).mean() * (alpha**2).mean())
        assert scale * result.robustness / np.sqrt(1 - result.robustness) == pytest.approx(effect, rel=0.03), name
    # Without x, the propensity is 1/2.
    (benchmark,) = evidence["ate"].comparisons[0].sensitivity.benchmarks
    assert benchmark.cause_share == pytest.approx(1 - 4 / (ate**2).mean(), abs=0.01)
    assert benchmark.outcome_share == pytest.approx(
        1 - residuals.var() / (rows.y - rows.groupby("t").y.transform("mean")).var(), abs=0.005
    )


def test_what_erases_a_difference_erases_it_on_every_scale():
    """Half of each stratum is treated, so E[α²] = 4; and the risks are 0.5 and 0.05."""
    cells = [(x, t, y) for x in (0, 1) for t, cases in ((1, 100), (0, 10)) for y in np.arange(200) < cases]
    scales = [
        *("ate(t, y)", "risk_ratio(t, y)", "risk_ratio(t, y, 0, 1)", "odds_ratio(t, y)"),
        *("100 * (risk_ratio(t, y) - 1)", "log(risk_ratio(t, y))", "ate(t, y) / E(y)"),
    ]
    model = GRAPH + "".join(f"query q{number} = {query}\n" for number, query in enumerate(scales))
    evidence = dcgl.parse(model).fit(pd.DataFrame(cells, columns=["x", "t", "y"]).astype(int)).evidence()
    scale = np.sqrt(4 * (0.5 * 0.5 + 0.05 * 0.95) / 2)
    for query, entry in zip(scales, evidence.values(), strict=True):
        share = entry.comparisons[0].sensitivity.robustness
        assert scale * share / np.sqrt(1 - share) == pytest.approx(0.45, rel=0.02), query


def test_a_hidden_twin_of_a_covariate_is_bounded_by_it():
    """t = x + u + e and y = t + x + u + f. Leaving u out adds 1/2 to the slope, and u is just as strong as x.

    The four are made exactly uncorrelated, which leaves next to no sampling error.
    """
    x, u, e, f = np.linalg.qr(np.random.default_rng(0).normal(size=(5000, 4)))[0].T * np.sqrt(5000)
    table = pd.DataFrame({"x": x, "t": x + u + e, "y": 2 * x + 2 * u + e + f})
    (shift,) = dcgl.parse(GRAPH + "query q = shift(t, y, 0.5) / 0.5").fit(table).evidence()["q"].comparisons
    assert [arm.label for arm in shift.arms] == ["t = t + 0.5", "t as observed"]
    # Unadjusted, the slope is cov(t, y) / var(t) = 5/3.
    assert (values(shift)["unadjusted"], values(shift)["debiased"]) == pytest.approx((5 / 3, 1.5), abs=0.08)
    assert shift.balance[0].before == pytest.approx(0.5 / 3, abs=0.02) and abs(shift.balance[0].after) < 0.02
    (benchmark,) = shift.sensitivity.benchmarks
    assert (benchmark.cause_share, benchmark.adjusted) == pytest.approx((1 / 3, 1), abs=0.06)
    # The residual variances are 2 and 3/2, and a share r of both gives a bias of r √(3/4) / √(1 − r).
    robustness = shift.sensitivity.robustness
    assert robustness * np.sqrt(0.75 / (1 - robustness)) == pytest.approx(1.5, rel=0.08)


def test_a_covariate_that_acts_through_a_product_is_a_benchmark(rng):
    a, b, noise = rng.normal(size=(3, 1000))
    table = pd.DataFrame({"a": a, "b": b, "t": rng.binomial(1, expit(a / 2)), "y": a * b + noise})
    fit = dcgl.parse("node a, b\nnode t <- a, b\nnode y <- t, a, b\nquery q = ate(t, y)").fit(table)
    benchmarks = fit.evidence()["q"].comparisons[0].sensitivity.benchmarks
    assert [benchmark.outcome_share for benchmark in benchmarks] == pytest.approx([0.5, 0.5], abs=0.07)


def test_several_arms_and_a_sweep_without_a_contrast(rng):
    x, noise = rng.normal(size=(2, 1500))
    arm = np.where(rng.random(1500) < expit(x), rng.choice(["b", "c"], 1500), "a")
    table = pd.DataFrame({"x": x, "t": arm, "y": x + (arm == "b") + noise})
    diagnosis = dcgl.parse(GRAPH + "query q = E(y | do(t = a)) for a in levels(t)").fit(table).diagnose()
    comparisons = diagnosis.evidence[0].comparisons
    assert [(it.at, it.arms[0].rows) for it in comparisons] == [({"a": a}, (arm == a).sum()) for a in "abc"]
    assert [it.balance[0].means_before[0] for it in comparisons] == pytest.approx([x[arm == a].mean() for a in "abc"])
    assert max(abs(it.balance[0].after) for it in comparisons) < 0.1
    assert [(it.cause, it.query, round(it.effect)) for it in diagnosis.sensitivity] == [
        ('t = "b" against "a"', None, 1),
        ('t = "c" against "a"', None, 0),
    ]
    assert all(title in repr(diagnosis) for title in ("Evidence  q at a = b", "Balance", "Estimates", "Methods"))


def test_a_p_value_is_that_of_the_t_test_and_agrees_with_its_interval():
    errors, critical = np.array([0.3, 0.5, 0.52, 2]), stats.t.ppf(0.975, 50)
    ends = torch.tensor(1 + critical * np.outer(errors, [-1, 1]))
    expected = 2 * stats.t.sf(1 / errors, 50)
    assert p_values(torch.ones(4).double(), ends, 0, 0.95, 101, 101).tolist() == pytest.approx(expected)
    assert p_values(torch.ones(4).double().exp(), ends.exp(), 1, 0.95, 101, 101).tolist() == pytest.approx(expected)

    fit = dcgl.parse(GRAPH).fit(STONES)
    for query, null in [("ate(t, y)", 0), ("odds_ratio(t, y)", 1), ("100 * (risk_ratio(t, y) - 1)", 0)]:
        p_value = fit.query(query).p_value
        for level, holds in [(1 - 1.2 * p_value, False), (1 - p_value / 1.2, True)]:
            low, high = fit.query(f"{query} with level = {level}").interval
            assert (low < null < high) == holds, query
    assert [fit.query(query).p_value for query in ("E(y[t = 1])", "E(y) - 0.5", "E(y) / sd(y)")] == [None] * 3


def test_methods_say_what_was_done(rng):
    x, noise = rng.normal(size=(2, 300))
    t = (rng.random(300) < expit(x)) * 1
    table = pd.DataFrame(
        {"x": x, "t": t, "y": np.where(np.arange(300) < 7, np.nan, x + t + noise), "site": np.arange(300) % 30}
    )
    model = f'data "t.csv" cluster site\nset folds = 3\n{GRAPH}'
    model += "query a = ate(t, y)\nquery b = ate(t, y) with conditioner = linear"
    debiased, linear = (entry.methods for entry in dcgl.parse(model).fit(table).evidence().values())
    for words in ("300 rows", "adjusting for x", "one-step (doubly", "over 3 folds", "30 clusters of site", "y (7)"):
        assert words in debiased
    assert "plug-in" in linear and "linear conditioner" in linear
    assert not re.search("doubly|folds|stacked|inverse probability", linear)


def test_methods_name_each_learner_in_a_papers_words(rng):
    x, noise = rng.normal(size=(2, 300))
    t = (rng.random(300) < expit(x)) * 1
    model = "node x\nnode t <- x\nnode y <- t, x with conditioner = anova\nquery a = ate(t, y)"
    evidence = dcgl.parse(model).fit(pd.DataFrame({"x": x, "t": t, "y": x**2 + t + noise})).evidence()
    assert "by a functional ANOVA model" in evidence["a"].methods
    assert "y has an anova conditioner" in evidence["a"].methods
    assert LEARNER_CLASSES.keys() <= _LEARNERS.keys()


def test_methods_name_the_weights_of_each_estimand_and_a_dates_balance_is_in_dates(rng):
    x, noise, error = rng.normal(size=(3, 300))
    t = (rng.random(300) < expit(x)) * 1
    day = pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(20, size=300) * 60, "D")
    table = pd.DataFrame({"x": x, "day": day, "t": t, "m": t + error, "y": x + t + error + noise})
    said = {
        "ate(t, y)": "by the inverse probability of their value of t.",
        "att(t, y)": "by the probability of the t of the population asked about, over the probability of their own.",
        "shift(m, y, 0.2)": "by the ratio of the density of their m after the change to that before it.",
        "nie(t, m, y)": "the ratio of the likelihood of their m under the query to that in the data",
        "E(y[t = 1] - y[t = 0] | y > 0)": "rests on the causal graph and on the assumptions below",
        "E(y[t = offer] - y)": "widened by a jackknife over the folds' rules",
    }
    model = "node x, day\nnode t <- x, day\nnode m <- t\nnode y <- t, m, x, day\n"
    model += "policy offer = best(t, y) <- x with depth = 1\n"
    model += "".join(f"query q{number} = {query}\n" for number, query in enumerate(said))
    with warnings.catch_warnings(action="ignore"):
        evidence = dcgl.parse(model).fit(table).evidence()
    for words, entry in zip(said.values(), evidence.values(), strict=True):
        assert words in entry.methods
    means = " / ".join(f"{day[t == arm].mean():%Y-%m-%d}" for arm in (1, 0))
    assert ("day", means) in [(line[0], line[3]) for line in balance_table(evidence["q0"].comparisons[0]).lines]


def test_a_cached_report_has_the_evidence_and_a_fit_without_data_says_it_has_none(cli, trainings):
    STONES.to_csv("t.csv")
    Path("m.dcg").write_text(f'data "t.csv" where kept = 1\n{GRAPH}query q = ate(t, y)')
    assert "Balance" not in cli("run", "m.dcg").stdout
    cli("run", "m.dcg", "--report", "first.html")
    trainings.clear()
    cli("run", "m.dcg", "--report", "again.html")
    page = Path("again.html").read_text()
    assert (page, trainings) == (Path("first.html").read_text(), [])
    assert all(words in page for words in ("dropped 9", "Balance", "unadjusted", "hidden confounder", "Methods"))
    diagnosis = cli("diagnose", "m.dcg", "--json").json
    assert diagnosis["sensitivity"] == [diagnosis["evidence"][0]["comparisons"][0]["sensitivity"]]

    cli("fit", "m.dcg", "-o", "m.fit")
    Path("t.csv").unlink()
    assert cli("run", "m.dcg", "--fit", "m.fit", "--report", "bare.html").exit_code == 0
    page = Path("bare.html").read_text()
    assert "There is none, since" in page and "Balance" not in page


def test_users_text_stays_text_in_every_format(cli, rng):
    level, name = "=<b>|_%\\$&#{", "<i>|_%\\$="
    x = rng.choice([level, "b", "c"], 200)
    t = rng.choice([level, "b"], 200)
    pd.DataFrame({name: x, "t": t, "y": rng.normal(size=200)}).to_csv("t.csv", index=False)
    model = f'data "t.csv"\nnode `{name}`\nnode t <- `{name}`\nnode y <- t, `{name}`\n'
    Path("m.dcg").write_text(model + f'query `q{name}` = ate(t, y, a, "b") for a in levels(t)')
    assert cli("run", "m.dcg", "--out", "out", "--report", "r.html").exit_code == 0
    (table,), (markdown,), (latex,) = (Path("out").glob(f"*.{kind}") for kind in ("csv", "md", "tex"))
    assert f" {level}" in [row["a"] for row in csv.DictReader(table.read_text().splitlines())]

    lines = [re.findall(r"((?:\\.|[^|\\])+)\|", line[1:]) for line in markdown.read_text().splitlines()]
    assert len(set(map(len, lines))) == 1 and not re.search(r"[<_$&]", re.sub(r"\\.", "", "".join(lines[2][:2])))
    assert [re.sub(r"\\(.)", r"\1", cell).strip() for cell in lines[2][:2]] == [f"q{name}", f"a = {level}"]
    expected = r"a = =\textless{}b\textgreater{}\textbar{}\_\%\textbackslash{}\$\&\#\{ &"
    assert expected in latex.read_text()

    page = Path("r.html").read_text()
    assert "<i>" not in page and "<b>|" not in page
    assert f'<td>`{name}` = "{level}"</td>' in unescape(page) and f'<td>t = "{level}"</td>' in unescape(page)


@pytest.mark.parametrize(
    ("level", "typeset"),
    [
        ("≥ 65", r"$\geq$ 65"),
        ("TNF-α", r"TNF-{}$\alpha$"),
        ("λ Δ", r"$\lambda$ $\Delta$"),
        ("Βο ς ~ `", r"Bo $\varsigma$ $\sim$ \textasciigrave{}"),
        ("e\u0301\u200bs\u202f%", r"és \%"),
    ],
)
def test_latex_has_the_symbols_that_pdflatex_stops_at_as_commands(level, typeset):
    answer = dcgl.Answer("q", "identified", "why", results=Results.of([dcgl.Result({"v": level}, 1.0)]))
    assert f"v = {typeset} &" in answer.to_latex()


def test_a_table_for_a_paper_states_a_shared_assumption_once():
    assumptions = {"a": ("this",), "b": ("that",), "c": ("this",), "d": ()}
    answers = Answers.of(dcgl.Answer(name, "assumed", "why", assumed) for name, assumed in assumptions.items())
    assert re.findall("Note: (.*)", answers.to_markdown()) == ["a, c assume this.", "b assumes that."]


def test_the_node_that_defines_a_subgroup_is_not_in_its_balance(rng):
    names = ["North & East", "São Paulo", "rural", "west", "coast", "hills"]
    table = pd.DataFrame({"x": rng.choice(names, 2000), "t": rng.integers(2, size=2000), "y": rng.normal(size=2000)})
    fit = dcgl.parse(GRAPH + "query q = cate(t, y, x = v) for v in levels(x) with conditioner = table").fit(table)
    assert [comparison.balance for comparison in fit.evidence()["q"].comparisons] == [()] * 6


def test_the_node_that_an_effect_is_asked_at_is_no_benchmark(rng):
    x, z, noise = rng.normal(size=(3, 600))
    table = pd.DataFrame({"x": x, "z": z, "t": (rng.random(600) < expit(x)) * 1, "y": x + z + noise})
    model = "node x, z\nnode t <- x\nnode y <- t, x, z\nquery q = cate(t, y, z = 1)"
    (comparison,) = dcgl.parse(model).fit(table).evidence()["q"].comparisons
    assert [benchmark.covariate for benchmark in comparison.sensitivity.benchmarks] == ["x"]


def test_a_table_for_a_paper_has_each_answer():
    answers = (
        dcgl.parse(GRAPH + "query effect = ate(t, y)\nquery mean = E(y)")
        .fit(STONES.sample(frac=1, random_state=0))
        .run()
    )
    header, _, effect, mean = ([*map(str.strip, line.split("|")[1:-1])] for line in answers.to_markdown().splitlines())
    assert header == ["query", "estimate", "95% interval", "p", "verdict"]
    assert (float(mean[1]), mean[3]) == (pytest.approx(STONES.y.mean(), abs=1e-3), "")
    assert float(effect[3]) == pytest.approx(answers["effect"].p_value, abs=1e-3)
    assert answers["effect"].to_latex().splitlines()[0] == r"\begin{tabular}{lrrrl}"


@pytest.mark.parametrize(
    ("declared", "parents", "words"),
    [
        ("node x1, x2, x10", "x10, x2, x1", "x1, x2, x10"),
        ("node x1..x25, age", "x1..x25, age", "age, x1..x25"),
        ("node x1..x25, age\ngroup before = x1..x25", "before, age", "before (25 nodes), age"),
        ("node x1..x25\ngroup more = x1..x25, t", "x1..x25", "x1..x25"),
    ],
)
def test_an_adjustment_set_is_short_and_in_natural_order(declared, parents, words):
    model = dcgl.parse(f"{declared}\nnode t <- {parents}\nnode y <- t, {parents}\nquery q = ate(t, y)")
    assert model.check()["q"].reason == f"adjust for {words}"


def test_only_an_alphabetical_order_is_made_natural():
    assert listed(["x1", "x10", "x2", "t", "a10", "a9"]) == "x1, x2, x10, t, a9, a10"
    assert listed(["0.15", "0.2"]) == "0.15, 0.2"


def test_the_evidence_comes_from_the_richer_fits_where_the_answer_does(monkeypatch):
    from dcgl.engine.debiasing import support
    from dcgl.engine.row_scores import row_scores

    monkeypatch.setattr(support, "is_biased", lambda *_: torch.tensor([True]))
    x, noise, draw = np.random.default_rng(0).normal(size=(3, 150))
    table = pd.DataFrame({"x": x, "t": (x + draw > 0) * 1, "y": np.sin(3 * x) + 0.3 * noise})
    fit = dcgl.parse(GRAPH + "query q = E(y[t = 1])").fit(table)
    (evidence,) = fit.evidence().values()
    (scores,) = row_scores(fit.checked.estimands["q"].term, fit.store, as_answered=True)
    assert float(scores.scores.mean()) == pytest.approx(evidence.comparisons[0].value)
    assert "added capacity" in evidence.methods


def test_a_design_shows_its_own_checks_in_the_report(cli):
    cli("run", ROOT / "examples/scholarship.dcg", "--report", "r.html")
    page = Path("r.html").read_text()
    assert all(words in page for words in ("bandwidth", "no bunching", "no jump in parents", "robust bias-corrected"))


def test_a_long_balance_table_shows_the_worst_covariate_before_weighting_and_the_worst_after():
    idle = [Balance(f"x{number}", 0.02, 0.01, (), ()) for number in range(40)]
    rows = [*idle, Balance("confounder", 0.8, 0.0, (), ()), Balance("left", 0.0, 0.2, (), ())]
    shown = shown_balance(SimpleNamespace(balance=rows))
    assert (len(shown), shown[-2:]) == (20, rows[-2:])
