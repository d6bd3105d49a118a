"""Open edges: a query is identified only if every orientation agrees."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from brute_force import equivalence_class
from conftest import checked

import dcgl
from dcgl.diagnostics import DcglError

CHAIN = "node a, b, c\nedge a -- b -- c\n"
TRIANGLE = "node z, t, y\nedge z -- t -- y -- z\n"


@pytest.mark.parametrize(
    ("model", "question", "expected"),
    [
        (CHAIN, "shift(a, c)", "bounded"),
        (CHAIN, "E(c | a > 0)", "identified"),
        (CHAIN, "sample(a, b, c)", "identified"),
        (CHAIN, "sample(a, c | do(b = 1))", "refused"),
        ("node a, t\nedge a -- t\nnode y <- t", "E(y | do(t = 1))", "identified"),
        ("node a, t\nedge a -- t\nnode y <- t, a", "E(y | do(t = 1))", "bounded"),
        ("node a, t\nedge a -- t\nnode y <- t, a", "E(y | do(t = 1, a = 0))", "identified"),
        ("node a, b\nedge a -- b\nnode t <- a, b\nnode y <- t, a", "E(y | do(t = 1))", "identified"),
        ("node t\nnode m, y <- t\nedge m -- y", "E(y | do(t = 1))", "identified"),
        ("node t\nnode m, y <- t\nedge m -- y", "nde(t, m, y)", "bounded"),
        ("node t\nnode m, y <- t\nedge m -- y", "E(y[t = 1] | t = 0, y = 1, m = 2)", "bounded"),
        ("node z, y\nnode t <- z\nedge t -- y", "E(y | do(t = 1))", "bounded"),
        ("node t, y\nedge t -- y\nconfounder t <-> y", "E(y | do(t = 1))", "refused"),
        ("node a, b, c, d\nedge a -- b -- c -- d -- a", "E(c | do(a = 1))", "bounded"),
        ("node t, y\nedge t -- y\ntiers t then y", "E(y | do(t = 1))", "identified"),
        ("node t, y\nnode m <- t\nnode w <- m\nedge t -- w", "E(w | do(t = 1))", "identified"),
    ],
)
def test_open_edges_get_their_verdicts(model: str, question: str, expected: str) -> None:
    assert checked(model, question).verdict == expected


@pytest.mark.parametrize("seed", range(12))
def test_identified_exactly_where_the_members_of_the_class_agree(seed: int) -> None:
    rng, size = np.random.default_rng(seed), 5
    arrows = {pair for pair in combinations(range(size), 2) if rng.random() < 0.55}
    slopes = np.zeros((size, size))
    for a, b in arrows:
        slopes[b, a] = rng.uniform(0.5, 1.5)
    mixing = np.linalg.inv(np.eye(size) - slopes)
    covariance, graphs = mixing @ mixing.T, equivalence_class(size, arrows)
    effects = []
    for graph in graphs:
        fitted = np.zeros((size, size))
        for node in range(size):
            parents = [a for a, b in graph if b == node]
            fitted[node, parents] = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents, node])
        effects.append(np.linalg.inv(np.eye(size) - fitted))
    fixed = frozenset.intersection(*graphs)
    lines = [
        f"node x{node}" + (" <- " + ", ".join(parents) if (parents := [f"x{a}" for a, b in fixed if b == node]) else "")
        for node in range(size)
    ]
    lines += [f"edge x{a} -- x{b}" for a, b in arrows - fixed]
    lines += [f"query q{a}{b} = E(x{b} | do(x{a} = 1))" for a, b in permutations(range(size), 2)]
    answers = dcgl.parse("\n".join(lines)).check()
    for a, b in permutations(range(size), 2):
        agree = np.ptp([each[b, a] for each in effects]) < 1e-9
        assert answers[f"q{a}{b}"].verdict == ("identified" if agree else "bounded")


def test_bounds_are_the_range_over_orientations() -> None:
    z, e, f = np.random.default_rng(0).normal(size=(3, 3000))
    frame = pd.DataFrame({"z": z, "t": z + e, "y": (z + e) + 2 * z + f})
    fit = dcgl.parse(TRIANGLE + "set conditioner = linear").fit(frame)
    answer = fit.query("E(y[t = 1] - y[t = 0])")
    # Nothing if y is first; 1 adjusted for z; cov(t, y) / var(t) = 2 unadjusted.
    assert (answer.verdict, answer.value) == ("bounded", None)
    assert answer.bounds == pytest.approx((0, 2), abs=0.1)
    assert answer.interval[1] > answer.bounds[1]
    assert "t -- y" in answer.reason
    assert fit.sample(2000).cov().loc["t", "y"] == pytest.approx(4, abs=0.5)
    with pytest.raises(ValueError, match="direction of"):
        fit.sample(10, do="t = 1")


def test_orientations_that_the_data_sets_apart_give_no_single_value() -> None:
    t, e, f = np.random.default_rng(1).normal(size=(3, 2000))
    frame = pd.DataFrame({"t": t, "y": t + e, "w": t + e + f})
    fit = dcgl.parse("node t, w\nnode y <- t\nedge y -- w\nset conditioner = linear").fit(frame)
    answer = fit.query("E(y[t = 1] - y[t = 0])")
    assert answer.verdict == "bounded"
    assert answer.bounds == pytest.approx((0.5, 1), abs=0.08)


def test_too_many_orientations_are_refused_and_a_long_chain_is_not() -> None:
    clique = "".join(f"edge x{a} -- x{b}\n" for a, b in combinations(range(1, 11), 2))
    assert checked("node x1..x10\n" + clique, "E(x10 | do(x1 = 0))").verdict == "refused"
    chain = "node x1..x60\nedge " + " -- ".join(f"x{number}" for number in range(1, 61))
    assert checked(chain, "E(x60 | do(x30 = 0))").verdict == "bounded"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("node a\nedge a -- a", "edge"),
        ("node a\nnode b <- a\nedge a -- b", "edge"),
        ("node a\nlatent u\nedge a -- u", "edge"),
        ("node a\nnode b ~ Normal(0, 1)\nedge a -- b", "edge"),
        ("node a\nedge a -- b", "unknown-node"),
        ("node a\nnode b <- a\nforbid a -> b", "forbidden"),
        ("node a\nnode b <- a\ntiers b then a", "forbidden"),
        ("node a, b\nedge a -- b\nforbid a, b -> a, b", "forbidden"),
        ("node a, b\ntiers a then a, b", "tiers"),
        ("node a\nnode b <- a\nnode c <- b\nedge a -- c\nforbid a -> c", "cycle"),
    ],
)
def test_a_faulty_edge_is_an_error(text: str, code: str) -> None:
    with pytest.raises(DcglError) as caught:
        dcgl.parse(text)
    assert [diagnostic.code for diagnostic in caught.value.diagnostics] == [code]


def test_a_draw_names_the_orientation_that_it_takes() -> None:
    t, e, f = np.random.default_rng(2).normal(size=(3, 200))
    frame = pd.DataFrame({"t": t, "y": t + e, "w": t + e + f})
    answer = dcgl.parse("node t, w\nnode y <- t\nedge y -- w\nset conditioner = linear").fit(frame).simulate(5)
    assert answer.verdict == "assumed"
    assert any(assumption.startswith("orientation") for assumption in answer.assumptions)
    assert "open-edges" in [warning.code for warning in answer.diagnostics]
