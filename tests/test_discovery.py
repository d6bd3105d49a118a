"""`dcgl discover`, on tables whose graphs are known."""

import re
from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from brute_force import equivalence_class
from scipy.stats import multivariate_t

import dcgl
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Log
from dcgl.discovery import networks
from dcgl.discovery.data import SearchData
from dcgl.discovery.fci import fci
from dcgl.discovery.gaussian import GaussianScore
from dcgl.discovery.graphs import Knowledge, cpdag
from dcgl.discovery.pc import Skeleton, pc
from dcgl.syntax.formatter import format_text

QUICK = ["auto", "pc", "ges", "hill", "boss", "notears"]
COLLIDER = {("a", "c"), ("b", "c"), ("c", "d")}


def normal(columns, rows=1000, seed=0):
    return np.random.default_rng(seed).normal(size=(columns, rows))


def collider(rows=1000):
    """a -> c <- b, c -> d, and apart from them e -> f."""
    a, b, e, *noise = normal(6, rows)
    c = a - b + noise[0]
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": 0.8 * c + noise[1], "e": e, "f": e + noise[2]})


def edges_of(frame, knowledge=None, **options):
    proposal = dcgl.discover(frame, knowledge, **{"bootstrap": 0} | options)
    dcgl.parse(proposal.text)
    return set(proposal.directed), {tuple(sorted(pair)) for pair in proposal.undirected}


def oracle(dag, rng):
    """Independence as zero partial correlation, under slopes that cancel nowhere."""
    mixing = np.linalg.inv(np.eye(len(dag)) - dag.T * rng.uniform(0.4, 0.9, dag.shape))
    covariance = mixing @ mixing.T

    def test(a, b, given):
        index = [a, b, *given]
        return float(abs(np.linalg.inv(covariance[np.ix_(index, index)])[0, 1]) < 1e-10)

    return test


def random_dag(rng, size, share):
    shuffle = rng.permutation(size)
    return np.triu(rng.random((size, size)) < share, 1)[np.ix_(shuffle, shuffle)]


@pytest.mark.parametrize("seed", range(15))
def test_pc_with_an_oracle_gives_the_class_that_knowledge_leaves(seed):
    rng = np.random.default_rng(seed)
    dag, knowledge = random_dag(rng, 6, 0.5), Knowledge.none(6)
    if seed % 2:
        knowledge.allowed[dag.T & (rng.random((6, 6)) < 0.25)] = False
    expected = np.zeros_like(dag)
    for graph in equivalence_class(6, set(map(tuple, np.argwhere(dag).tolist()))):
        if all(knowledge.allowed[pair] for pair in graph):
            expected[tuple(zip(*graph, strict=True))] = True
    assert (cpdag(dag, knowledge) == expected).all()
    assert (pc(Skeleton(knowledge, oracle(dag, rng), 0.5)) == expected).all()


@pytest.mark.parametrize("seed", range(40))
def test_fci_with_an_oracle_claims_nothing_false(seed):
    rng, seen = np.random.default_rng(seed), 6
    dag = np.zeros((8, 8), dtype=bool)
    dag[:seen, :seen] = random_dag(rng, seen, 0.35)
    for latent in (6, 7):
        dag[latent, rng.choice(seen, 2, replace=False)] = True
    test, ancestor = oracle(dag, rng), np.linalg.matrix_power(dag + np.eye(8), 8) > 0
    result = fci(Skeleton(Knowledge.none(seen), test, 0.5))
    for a, b in permutations(range(seen), 2):
        rest = set(range(seen)) - {a, b}
        joined = not any(test(a, b, given) for size in range(5) for given in combinations(rest, size))
        allowed = result.confounded[a, b] or result.suspected[a, b]
        assert joined == (result.marks[a, b] or result.marks[b, a] or result.confounded[a, b])
        assert result.marks[a, b] or not (joined and ancestor[a, b])
        assert allowed or not (dag[seen:, a] & dag[seen:, b]).any()


def test_fci_writes_a_confounder():
    a, b, u, *noise = normal(5, 2000)
    frame = pd.DataFrame({"a": a, "b": b, "x": a + u + noise[0], "y": b + u + noise[1]})
    proposal = dcgl.discover(frame, method="fci", bootstrap=2)
    assert proposal.confounded == [("x", "y")]
    assert "confounder x <-> y  # 100%" in proposal.text
    assert set(proposal.directed) == {("a", "x"), ("b", "y")}


@pytest.mark.parametrize(
    "options",
    [{"method": each} for each in ("auto", "pc", "ges", "hill", "boss", "anm", "lsnm")]
    + [{"method": "ges", "score": each} for each in ("bayes", "additive", "flexible")],
)
def test_a_linear_model_gives_its_class_and_no_more(options):
    assert edges_of(collider(), **options) == (COLLIDER, {("e", "f")})


def test_notears_finds_a_chain():
    a, *noise = normal(3)
    frame = pd.DataFrame({"a": a, "b": a + noise[0], "c": a + noise[0] + noise[1]})
    assert edges_of(frame, method="notears") == (set(), {("a", "b"), ("b", "c")})


def test_the_likelihood_takes_every_arrow_that_it_may():
    directed, undirected = edges_of(collider()[["a", "b", "e"]], method="hill", score="likelihood")
    assert (len(directed), len(undirected)) == (0, 3)


def test_bge_is_the_predictive_density_of_its_prior():
    frame = collider(30)[["a", "c"]]
    sample = SearchData.of(read_whole(frame, Log()).table, ["a", "c"])
    score, rows = GaussianScore(sample, "bayes"), np.column_stack([each.values for each in sample.columns])
    mean, weight, freedom, scatter, total = np.zeros(2), 1, 4, 0.5 * np.eye(2), 0.0
    for row in rows:
        total += multivariate_t(mean, scatter * (weight + 1) / weight / (freedom - 1), df=freedom - 1).logpdf(row)
        scatter = scatter + weight / (weight + 1) * np.outer(row - mean, row - mean)
        mean, weight, freedom = (weight * mean + row) / (weight + 1), weight + 1, freedom + 1
    assert score.total(np.array([[False, True], [False, False]])) == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize("mechanism", ["curve", "uniform", "uneven", "product"])
def test_noise_shows_directions(mechanism):
    rng = np.random.default_rng(1)
    z, w, e = rng.uniform(-2, 2, (3, 1500)) if mechanism == "uniform" else rng.normal(size=(3, 1500))
    effects = {"curve": z**2 + e, "uniform": z + e, "uneven": z + np.exp(z / 2) * e, "product": z * w + e / 2}
    expected = {("z", "y"), ("w", "y")} if mechanism == "product" else {("z", "y")}
    assert edges_of(pd.DataFrame({"z": z, "w": w, "y": effects[mechanism]})) == (expected, set())


def test_one_skewed_cause_hides_no_collider():
    assert edges_of(collider(400).assign(b=lambda it: np.exp(it.b))) == (COLLIDER, {("e", "f")})


def test_a_skewed_scale_shows_no_direction():
    assert edges_of(np.exp(collider()[["c", "d", "e", "f"]] / 2)) == (set(), {("c", "d"), ("e", "f")})


@pytest.mark.parametrize("method", ["auto", "pc", "ges"])
@pytest.mark.parametrize("cut", ["ab", "abcd"])
def test_discrete_and_mixed_columns(method, cut):
    rng = np.random.default_rng(2)
    a, b = rng.integers(3, size=3000), rng.integers(2, size=3000)
    c = (a == 1) + 1.2 * b + rng.normal(size=3000)
    c = (c > 1) * 1.0 if "c" in cut else c
    d = 1.5 * c + rng.normal(size=3000)
    frame = pd.DataFrame({"a": np.array(["x", "y", "z"])[a], "b": b, "c": c, "d": (d > 1) * 1 if "d" in cut else d})
    assert edges_of(frame, method=method) == (COLLIDER, set())


def test_units_and_order_change_nothing():
    frame = collider(300).assign(g=lambda it: np.sin(2 * it.e) + 0.3 * normal(1, 300, 5)[0])
    other = (frame * [1e-6, 3, 1e9, 0.1, 7, 1, 50] + [0, 1e3, 0, -5, 0, 2, 0]).iloc[::-1, ::-1]
    assert dcgl.discover(frame, bootstrap=4).links == dcgl.discover(other, bootstrap=4).links


def test_counts_are_repeated_rows():
    rows = (collider()[["a", "b", "c"]] > 0) * 1
    assert dcgl.discover(rows.value_counts().reset_index(), weight="count").links == dcgl.discover(rows).links


def test_missing_cells_add_no_arrow():
    frame = collider(2000)
    frame = frame.mask(np.random.default_rng(3).random(frame.shape) < 0.15)
    assert edges_of(frame) == (COLLIDER, {("e", "f")})


def experiment(imperfect):
    """z -> y -> x, with y set in a third of the rows."""
    z, e, f = normal(3, 1500)
    z = np.repeat(z[:500], 3)  # the arms are matched on z
    is_set = np.arange(1500) % 3 == 0
    y = np.where(is_set, 2 + e + 0.3 * z * imperfect, z + e)
    return pd.DataFrame({"z": z, "y": y, "x": y + f, "set": np.where(is_set, "y", "none")})


@pytest.mark.parametrize("method", QUICK[:-1])
@pytest.mark.parametrize("imperfect", [False, True])
def test_experiments_show_directions(method, imperfect):
    expected = {("z", "y"), ("y", "x")}, set()
    if method == "pc" and imperfect:
        expected = {("y", "x")}, {("y", "z")}  # that z does not move is no proof that y cannot move it
    assert edges_of(experiment(imperfect), method=method, regime="set", imperfect=imperfect) == expected


@pytest.mark.parametrize("method", [*QUICK, "fci", "anm"])
def test_every_method_obeys_knowledge_against_the_data(method):
    knowledge = "node a <- f\nforbid c -> d\nforbid d -> c\ntiers c then b\ntiers f then e\nedge d -- e"
    directed, undirected = edges_of(collider(), knowledge, method=method)
    either = directed | undirected | {pair[::-1] for pair in undirected}
    assert {("f", "a"), ("f", "e")} <= directed
    assert either & {("d", "e"), ("e", "d")}
    assert not either & {("c", "d"), ("d", "c"), ("b", "c"), ("e", "f"), ("a", "f")}


@pytest.mark.parametrize("method", ["grandag", "dcdi"])
def test_networks_find_a_curve_and_obey_knowledge(method, monkeypatch):
    monkeypatch.setattr(networks, "STEPS", 12)
    z, w, e = normal(3, 600)
    frame = pd.DataFrame({"z": z, "w": w, "y": z**2 + e / 2})
    assert edges_of(frame, "node w <- y", method=method) == ({("z", "y"), ("y", "w")}, set())


def test_the_held_out_score():
    assert edges_of(collider(200)[["e", "f"]], "tiers e then f", method="hill", score="heldout") == (
        {("e", "f")},
        set(),
    )


def test_the_unfaithful_example_comes_out_as_a_collider():
    x, e, f = normal(3, 5000)
    frame = pd.DataFrame({"x": x, "y": x + e, "z": x - (x + e) + f})
    assert edges_of(frame) == edges_of(frame, method="pc") == ({("x", "y"), ("z", "y")}, set())
    assert edges_of(frame, "tiers x then y then z") == ({("x", "y"), ("x", "z"), ("y", "z")}, set())


def test_bad_columns_are_named():
    frame = collider(200)
    extra = {"one": 1, "copy": frame.d, "total": frame.a + frame.b, "visit": range(200), "scaled": np.exp(frame.e)}
    proposal = dcgl.discover(frame.assign(**extra, who=[f"p{n // 2}" for n in range(400)][::2]), bootstrap=0)
    messages = " | ".join(diagnostic.message for diagnostic in proposal.diagnostics)
    for words in ("one is left out", "is a duplicate of copy", "total is collinear", "visit is left out: it is an id"):
        assert words in messages
    assert "scaled is left out: it is a duplicate of e" in messages
    assert "who is left out" in messages
    assert "node total = a + b" in proposal.text
    directed, _ = edges_of(frame.assign(total=frame.a + frame.b), "tiers total then a, b, c, d, e, f")
    assert "total" not in {effect for _, effect in directed}
    with pytest.raises(dcgl.DcglError, match="too few rows"):
        dcgl.discover(frame[:8])


def test_the_command_writes_a_formatted_model_that_runs(cli, tmp_path):
    collider().rename(columns={"d": "Temp (°C)"}).to_csv("table.csv", index=False)
    (tmp_path / "known.dcg").write_text("node c ~ Normal <- a\nquery open = shift(e, f)\nquery sure = shift(a, c)\n")
    (tmp_path / "out").mkdir()
    result = cli("discover", "table.csv", "-k", "known.dcg", "-o", "out/model.dcg", "--json")
    assert sorted(result.json["directed"]) == [["a", "c"], ["b", "c"], ["c", "Temp (°C)"]]
    assert result.json["undirected"] == [["e", "f"]]
    text = (tmp_path / "out/model.dcg").read_text(encoding="utf-8")
    assert text == format_text(text)
    assert "node c ~ Normal <- a, b" in text
    assert re.search(r"# a known, b (100|[89]\d)%", text)
    unsure, sure = cli("run", "out/model.dcg", "--set", "conditioner=linear", "--json").json["queries"]
    assert (unsure["verdict"], sure["verdict"]) == ("bounded", "identified")
    assert unsure["results"][0]["bounds"] == pytest.approx([0, 1], abs=0.1)
    assert sure["results"][0]["value"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--method", "pc", "--score", "bic"], 2, "a score goes with"),
        (["-o", "table.csv"], 2, "overwritten"),
        (["--regime", "nope"], 1, "nope"),
        (["--ignore", "cc"], 1, "did you mean c?"),
        (["-k", "absent.dcg"], 1, "absent.dcg"),
    ],
)
def test_wrong_calls(cli, arguments, status, words):
    collider(50).to_csv("table.csv", index=False)
    result = cli("discover", "table.csv", *arguments)
    assert (result.exit_code, words in result.stderr) == (status, True)
