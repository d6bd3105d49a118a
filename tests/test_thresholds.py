"""Regression discontinuity. Expected values are the simulations' own effects, or published figures."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, checked, half_width

import dcgl

JUMP = "cate(offered, y, score = 60)"
RATIO = f"{JUMP} / cate(offered, took, score = 60)"
FUZZY = """
node score
node offered = score >= 60
node took <- offered, score
node y <- took, score
confounder took <-> y
assume continuous(score)
"""


def sharp(rule="score >= 60", more="", covariate=""):
    parents = f"score, {covariate}" if covariate else "score"
    return f"node {parents}\nnode offered = {rule}\nnode y <- offered, {parents}\nassume continuous(score)\n{more}"


def table(rng, score, noise=0.2):
    """y jumps by 1 at 60, from a level of 1."""
    y = 1 + (score >= 60) + np.sin((score - 60) / 15) + noise * rng.normal(size=len(score))
    return pd.DataFrame({"score": score, "y": y, "g": rng.integers(2, size=len(score))})


@pytest.fixture
def rows(rng):
    return table(rng, rng.uniform(20, 100, 4000))


def ask(model, rows, query=JUMP):
    return dcgl.parse(model).fit(rows).query(query)


def test_the_senate_gives_the_published_figures(shared):
    model = "node margin\nnode won = margin >= 0\nnode vote <- won, margin\nassume continuous(margin)"
    answer = ask(model, shared("data/senate/senate.csv"), "cate(won, vote, margin = 0)")
    assert [answer.value, *answer.interval] == pytest.approx([7.414, 4.094, 10.919], abs=0.1)
    facts = answer.design.facts
    assert [facts["bandwidth"], facts["rows_below"], facts["rows_above"]] == pytest.approx([17.754, 360, 323], rel=0.01)


@pytest.mark.parametrize(
    ("rule", "more", "query"),
    [
        ("not score < 60", "", JUMP),
        ("if score < 60 then 0 else 1", "", JUMP),
        ("floor(score / 60)", "", JUMP),
        ("score < 60", "", "cate(offered, y, score = 60, 0, 1)"),
        ("z >= 0", "node z = (score - 60) / 10", "cate(offered, y, z = 0)"),
        ("score >= 60", "", "E(y | do(offered = 1), score = 60) - E(y | do(offered = 0), score = 60)"),
        ("score >= 60", "", "E(y - y[offered = 0] | score = 60, offered = 1)"),
        ("score > 59", "", JUMP),
    ],
)
def test_every_spelling_gives_the_same_jump(rng, rule, more, query):
    rows = table(rng, rng.integers(20, 100, 4000))
    plain, answer = ask(sharp(), rows), ask(sharp(rule, more), rows, query)
    assert [answer.value, *answer.interval] == pytest.approx([plain.value, *plain.interval])
    assert answer.value == pytest.approx(1, abs=0.12)


def test_each_world_has_the_limit_from_its_own_side(rows):
    answer = ask(sharp(), rows, "E(y | do(offered = k), score = 60) for k in [0, 1]")
    assert answer.value == pytest.approx([1, 2], abs=0.08)


def test_a_side_ends_at_the_next_threshold(rows):
    rows.y += 5 * (rows.score >= 64)
    query = "E(y[offered = k + 1] - y[offered = k] | score = 60 + 4 * k) for k in [0, 1]"
    assert ask(sharp("(score >= 60) + (score >= 64)"), rows, query).value == pytest.approx([1, 5], abs=0.25)


def test_a_rule_with_a_condition_is_settled_only_where_that_holds(rows):
    rows.y -= (rows.score >= 60) & (rows.g == 0)
    fit = dcgl.parse(sharp("score >= 60 and g", covariate="g")).fit(rows)
    assert fit.query("cate(offered, y, score = 60 and g = 1)").value == pytest.approx(1, abs=0.15)
    assert fit.query(JUMP).hint.startswith("give g as evidence")


@pytest.mark.parametrize(
    ("model", "query", "hint"),
    [
        (FUZZY, "ate(offered, y)", JUMP),
        (FUZZY, "cate(offered, took, score = 61)", "score = 60"),
        (FUZZY, "cate(took, y, score = 60)", RATIO),
        (FUZZY, "cate(offered, y, score = 60 and took = 1)", "cannot affect"),
        (FUZZY.replace("assume continuous(score)", ""), JUMP, "assume continuous(score)"),
        (FUZZY.replace("<- took", "<- medal, took") + "node medal = score >= 60", JUMP, "set them together"),
        (FUZZY.replace("= score >= 60", "<- score"), JUMP, "write the rule"),
    ],
)
def test_what_the_design_does_not_settle_is_refused_with_a_hint(model, query, hint):
    answer = checked(model, query)
    assert answer.verdict == "refused"
    assert hint in answer.hint


def test_the_noise_that_a_ratios_parts_share_cancels(rng, rows):
    rows["took"] = 1 * (rng.random(len(rows)) < 0.2 + 0.5 * (rows.score >= 60))
    rows.y += 50 * rows.took - (rows.score >= 60)
    answer = ask(FUZZY, rows, RATIO)
    assert answer.value == pytest.approx(50, abs=0.25)
    assert half_width(answer) < 0.35


@pytest.mark.parametrize("query", [RATIO, f"1 + {RATIO}", f"mean(k * {RATIO} for k in [1, 2])"])
def test_a_ratio_has_no_end_where_the_threshold_moves_nobody(rows, query):
    answer = ask(FUZZY, rows.assign(took=rows.g), query)
    assert (answer.interval, answer.flags) == ((-np.inf, np.inf), ("weak-instrument",))


def test_the_interval_allows_for_the_bias_of_a_line(rng):
    """A line through three values of this parabola misses its end by far more than the noise."""
    score = rng.integers(57, 63, 4000)
    y = (score >= 60) + (score < 60) * (score - 60) ** 2 + 0.1 * rng.normal(size=4000)
    answer = ask(sharp(), pd.DataFrame({"score": score, "y": y}))
    assert answer.value > 3
    assert answer.interval[0] == pytest.approx(0.97, abs=0.06)


def test_a_covariate_narrows_the_interval_and_leaves_the_level(rows):
    rows.y += 4 * rows.g
    fit = dcgl.parse(sharp(covariate="g")).fit(rows)
    assert half_width(fit.query(JUMP)) < half_width(ask(sharp(), rows)) / 4
    assert fit.query("E(y | do(offered = 0), score = 60)").value == pytest.approx(3, abs=0.3)


def test_copies_of_a_row_in_its_cluster_add_nothing(rng, rows):
    copies = pd.concat([rows[:500].assign(unit=range(500))] * 9)
    clustered = ask(sharp(more='data "t.csv" cluster unit'), copies)
    assert half_width(clustered) == pytest.approx(half_width(ask(sharp(), rows[:500])), rel=0.25)


def test_survey_weights_and_missing_outcomes_change_who_counts(rng, rows):
    rows.y += 2 * rows.g * (rows.score >= 60)
    weighted = ask(sharp(more='data "t.csv" survey w'), rows.assign(w=1 + 8 * rows.g))
    assert weighted.value == pytest.approx(2.8, abs=0.2)
    rows.loc[(rows.g == 1) & (rng.random(len(rows)) < 0.8), "y"] = np.nan
    assert ask(sharp(covariate="g"), rows).value == pytest.approx(2, abs=0.35)


def test_unlike_rows_heaped_at_the_threshold_are_flagged_and_do_not_bias(rng):
    score, is_rounded = rng.uniform(20, 100, 4000), rng.random(4000) < 0.3
    rows = table(rng, np.where(is_rounded, score.round(-1), score))
    answer = ask(sharp(), rows.assign(y=rows.y + 3 * is_rounded))
    assert (answer.value, answer.flags) == (pytest.approx(1, abs=0.15), ("bunching",))


def test_wild_scores_do_not_widen_the_bandwidth(rng):
    assert ask(sharp(), table(rng, np.r_[rng.uniform(20, 100, 4000), -1e6, 1e7])).design.facts["bandwidth"] < 20


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (np.linspace(20, 59, 200), "above score = 60: none"),
        (np.linspace(58, 100, 100), "below score = 60: only 5"),
        (np.arange(400) % 8 + 58, "only 2 values"),
        (np.r_[np.linspace(55, 59.9, 200), np.linspace(95, 100, 200)], "no rows lie just above"),
    ],
)
def test_too_few_rows_is_an_error_that_names_the_side(rng, score, message):
    with pytest.raises(dcgl.DcglError, match=message):
        ask(sharp(), table(rng, score))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_diagnose_finds_units_that_sort_themselves(rng, is_sorted):
    rows = table(rng, rng.uniform(20, 100, 4000))
    rows.loc[is_sorted & rows.score.between(56, 60) & (rows.g == 1), "score"] += 4
    tests = dcgl.parse(sharp(covariate="g", more=f"query q = {JUMP}")).fit(rows).diagnose().design_tests
    names = ["no bunching at score = 60", "no jump in g at score = 60"]
    assert {test.name: test.rejected for test in tests} == dict.fromkeys(names, is_sorted)


def test_a_saved_fit_answers_without_its_data(cli, tmp_path, rows):
    rows.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "m.dcg").write_text(sharp(more=f'data "t.csv"\nquery q = {JUMP}'))
    (fresh,) = cli("run", "m.dcg", "--json").json["queries"]
    cli("fit", "m.dcg", "-o", "m.fit")
    (tmp_path / "t.csv").unlink()
    (saved,) = cli("run", "m.dcg", "--fit", "m.fit", "--json").json["queries"]
    assert (saved["results"], saved["design"]) == (fresh["results"], fresh["design"])
    assert saved["design"]["pictures"][0]["marks"] == [60]


def test_init_names_the_threshold_that_decides_a_treatment(cli):
    result = cli("init", ROOT / "examples/scholarship.csv", "--treatment", "offered", "--outcome", "income")
    assert "node above = score >= 60" in result.stdout


@pytest.mark.parametrize("arrow", ["", "<- score"])
def test_a_rule_may_be_computed_from_the_column_of_the_score(rows, arrow):
    answer = ask(sharp().replace("= score >= 60", f"from score >= 60 {arrow}"), rows)
    assert (answer.method, answer.value) == ("regression discontinuity", pytest.approx(1, abs=0.15))


def test_a_rule_that_is_only_a_column_must_be_written_out(rows):
    answer = ask(sharp().replace(" = score >= 60", ""), rows.assign(offered=rows.score >= 60))
    assert (answer.verdict, answer.hint) == ("refused", "write the rule out: node offered = score >= ...")


def test_rare_events_that_miss_the_threshold_do_not_pass_for_precision():
    score = np.linspace(20, 100, 1600)
    # One row in 30 has the event, but for the nearest 150 on each side.
    y = (np.arange(1600) % 30 == 0) & (abs(score - 60) > 7.5)
    answer = ask(sharp(), pd.DataFrame({"score": score, "y": y}), "P(y = 1 | do(offered = 1), score = 60)")
    assert answer.interval[1] > 3 / 150 / 2  # Half of what the rule of three allows for 150 rows.


def test_an_outcome_that_occurs_only_far_from_the_threshold_shows_no_jump(rng):
    score = rng.uniform(20, 100, 1500)
    answer = ask(sharp(), pd.DataFrame({"score": score, "y": score + rng.logistic(0, 3, 1500) > 90}))
    assert answer.value == pytest.approx(0, abs=0.02)


def test_rows_that_lack_the_score_are_stood_for_by_those_like_them(rows, rng):
    rows["y"] += 2 * rows.g * (rows.score >= 60)
    rows["score"] = rows.score.mask(rng.random(len(rows)) < 0.7 * rows.g)
    assert ask(sharp(covariate="g"), rows).value == pytest.approx(2, abs=0.25)  # The rows that have it give 1.46.


def test_a_rule_with_a_threshold_for_each_group_counts_as_written(rows):
    model = sharp("score >= (if g = 1 then 60 else 70)", covariate="g")
    assert "no formula jumps where it is asked" in ask(model, rows, "cate(offered, y, score = 60 and g = 0)").reason


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: 20 * (1 + rng.pareto(1.2, 10_000)),
        lambda rng: 60 * rng.lognormal(0, 2, 10_000),
        lambda rng: rng.normal(60, 15, 10_000).round(-1),
        lambda rng: rng.choice(np.r_[20:60, 61:100], 10_000),
    ],
    ids=["pareto", "lognormal", "tens", "doughnut"],
)
def test_a_smooth_density_is_not_taken_for_bunching(rng, draw):
    assert "bunching" not in ask(sharp(), table(rng, draw(rng))).flags


def test_bunching_is_found_in_a_skewed_score(rng):
    score = 60 * rng.lognormal(0, 1, 10_000)
    score[(score > 54) & (score < 60) & (rng.random(len(score)) < 0.4)] += 6
    assert "bunching" in ask(sharp(), table(rng, score)).flags


@pytest.mark.parametrize(
    ("rule", "rounding", "share"),
    [("score > 60", np.floor, 1), ("score >= 60", np.round, 0.5), ("score >= 60", np.floor, 0)],
)
def test_rows_at_the_threshold_that_belong_to_the_other_side_are_flagged(rows, rule, rounding, share):
    answer = ask(sharp(rule), rows.assign(score=rounding(rows.score)))
    assert answer.flags == (("misplaced-ties",) if share else ())
    assert answer.design.tests[-1].estimate == pytest.approx(share, abs=0.2)


@pytest.mark.parametrize(
    ("shared", "clause", "is_flagged"), [(0.2, "", True), (0, "", False), (0.2, "cluster school", False)]
)
def test_a_score_that_belongs_to_a_group_needs_its_clusters(rng, shared, clause, is_flagged):
    school = np.arange(200).repeat(20)
    rows = table(rng, rng.uniform(20, 100, 200)[school]).assign(school=school)
    rows["y"] += shared * rng.normal(size=200)[school]
    assert ("shared-scores" in ask(sharp(more=f'data "t.csv" {clause}'), rows).flags) == is_flagged
