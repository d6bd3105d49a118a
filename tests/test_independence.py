"""The independence test with nothing given: its level by simulation, its power, and its weights."""

import numpy as np
import pytest
from scipy import stats

from dcgl.data.table import Table
from dcgl.model.arithmetic import encode
from dcgl.model.domains import CONTINUOUS, Domain
from dcgl.stats.conditional import IndependenceTests

LEVEL = 0.001
TEXT = Domain("text", nominal=True)


def p_of(a, b, counts=None, survey=None, clusters=None, domains=(CONTINUOUS, CONTINUOUS)):
    rows, ones = np.arange(len(a)), np.ones(len(a))
    values, domains = {"a": a * 1.0, "b": b * 1.0}, dict(zip("ab", domains, strict=True))
    counts, survey = (ones if each is None else each * 1.0 for each in (counts, survey))
    return IndependenceTests(Table("test", values, domains, rows, rows, counts, survey, clusters), domains).p_value(
        "a", "b"
    )


def skewed(rng):
    return p_of(*rng.lognormal(0, 2, (2, 200)))


def rare(rng):
    return p_of(*rng.random((2, 1000)) < 0.02)


def many_levels(rng):
    return p_of(rng.zipf(1.5, 300), rng.poisson(1, 300), domains=(TEXT, CONTINUOUS))


def clustered(rng):
    clusters = rng.integers(40, size=400)
    return p_of(*rng.normal(size=(2, 40))[:, clusters] + rng.normal(0, 0.3, (2, 400)), clusters=clusters)


def rare_clusters(rng):
    clusters = np.arange(1000) // 2
    return p_of(*(rng.random((2, 500)) < 0.04)[:, clusters], clusters=clusters)


def surveyed(rng):
    """Rows in which the two agree are the likeliest to be sampled, so that only the weights show them independent."""
    a, b = rng.normal(size=(2, 1000))
    chance = np.where(a * b > 0, 0.8, 0.2)
    kept = rng.random(1000) < chance
    return p_of(a[kept], b[kept] > 0, survey=1 / chance[kept])


@pytest.mark.parametrize("draw", [skewed, rare, many_levels, clustered, rare_clusters, surveyed])
def test_independent_columns_are_rejected_no_more_often_than_the_level(draw):
    rng = np.random.default_rng(0)
    found = np.array([draw(rng) for _ in range(300)])
    for level in (LEVEL, 0.01, 0.1):
        assert (found < level).sum() <= stats.binom.ppf(0.999, len(found), level)


@pytest.mark.parametrize(
    "relation",
    [
        lambda x, noise: 0.15 * x + noise,
        lambda x, noise: 0.2 * x**2 + noise,
        lambda x, noise: np.exp(0.3 * x) * noise,
        lambda x, noise: np.sin(5 * x) + noise,
        lambda x, noise: np.abs(x) + noise > 1,
    ],
)
def test_dependence_is_found(relation):
    x, noise = np.random.default_rng(1).normal(size=(2, 2000))
    assert p_of(x, relation(x, noise)) < LEVEL


def test_dependence_on_text_is_found():
    rng = np.random.default_rng(2)
    level = rng.integers(30, size=2000)
    text = np.array([encode(f"town {each}") for each in level])
    assert p_of(text, rng.normal(size=30)[level] + rng.normal(size=2000), domains=(TEXT, CONTINUOUS)) < LEVEL
    assert p_of(text, level % 3, domains=(TEXT, TEXT)) < LEVEL


def test_a_large_table_of_counts_agrees_with_pearson():
    """Two binary columns have only a trend, whose test is Pearson's."""
    counts = np.array([[300_900, 199_100], [299_100, 200_900]])
    pearson = stats.chi2_contingency(counts, correction=False).pvalue
    assert p_of(*np.indices((2, 2)).reshape(2, -1), counts.ravel()) == pytest.approx(pearson, rel=1e-3)


@pytest.mark.parametrize("has_clusters", [False, True])
def test_counts_are_repeated_rows(has_clusters):
    rng = np.random.default_rng(3)
    a, counts, survey = rng.normal(size=300), rng.integers(1, 5, 300), rng.uniform(0.5, 2, 300)
    b, clusters = 0.2 * a + rng.normal(size=300), rng.integers(100, size=300) if has_clusters else None
    rows = rng.permutation(np.repeat(np.arange(300), counts))
    repeated = p_of(a[rows], b[rows], None, survey[rows], clusters[rows] if has_clusters else None)
    assert repeated < 1
    assert p_of(a, b, counts, survey, clusters) == pytest.approx(repeated, rel=1e-6)
    assert p_of(b, a, counts, 1000 * survey, clusters) == pytest.approx(repeated, rel=1e-6)


def test_copies_within_a_cluster_add_nothing():
    rng = np.random.default_rng(4)
    a = rng.normal(size=300)
    b, rows = 0.2 * a + rng.normal(size=300), np.arange(30_000) % 300
    assert p_of(a[rows], b[rows], clusters=rows) == pytest.approx(p_of(a, b), rel=1e-6)


def test_missing_cells_are_left_out_and_a_constant_is_independent():
    a, b = np.random.default_rng(5).normal(size=(2, 100))
    assert p_of(np.append(a, np.nan), np.append(a + b, 9)) == p_of(a, a + b)
    assert p_of(a, np.ones(100)) == p_of(a, np.full(100, np.nan)) == p_of(a[:1], b[:1]) == 1
