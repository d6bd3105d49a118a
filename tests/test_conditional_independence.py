"""The conditional test: its level by simulation, its power, and its weights. And exact relations among columns."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from dcgl.data.table import Table
from dcgl.model.domains import CONTINUOUS, Domain
from dcgl.model.printer import show
from dcgl.stats.conditional import IndependenceTests
from dcgl.stats.multiplicity import holm
from dcgl.stats.relations import exact_relations


def table_of(counts=None, survey=None, clusters=None, **columns):
    """A column whose name starts with k holds names."""
    rows = np.arange(len(next(iter(columns.values()))))
    domains = {name: Domain("text", nominal=True) if name[0] == "k" else CONTINUOUS for name in columns}
    counts, survey = (np.ones(len(rows)) if each is None else each * 1.0 for each in (counts, survey))
    values = {name: each * 1.0 for name, each in columns.items()}
    return Table("test", values, domains, rows, rows, counts, survey, clusters), domains


def p_of(given="z", method="p_value", **columns):
    return getattr(IndependenceTests(*table_of(**columns)), method)("a", "b", given.split())


def curved(rng):
    z, w, e, f = rng.normal(size=(4, 400))
    return p_of("z w", a=np.sin(2 * z) + z * w + e / 2, b=z * w + z**2 + np.exp(w / 2) * f / 2, z=z, w=w)


def mixed(rng):
    z, k = rng.normal(size=400), rng.integers(4, size=400)
    return p_of("z k", a=rng.random(400) < expit(2 * z + k % 2), b=rng.poisson(np.exp(z / 2 + k % 2)), z=z, k=k)


def clustered(rng):
    clusters = rng.integers(60, size=400)
    z, e, f = rng.normal(size=(3, 60))[:, clusters] + rng.normal(0, 0.3, (3, 400))
    return p_of(a=z + e, b=z + f, z=z, clusters=clusters)


def with_gaps(rng):
    """Cells of a go missing by a common effect, which joins a and b in the rows that are left."""
    z, e, f, g = rng.normal(size=(4, 1000))
    y = e + f + g / 2
    return p_of(a=np.where(rng.random(1000) < 0.8 * (y > 1), np.nan, z + e), b=z + f, z=z, y=y)


def screened(rng):
    z, w, e, f = rng.normal(size=(4, 400))
    return p_of("z w", "screen", a=z + w + e / 3, b=z - w + f / 3, z=z, w=w)


@pytest.mark.parametrize("draw", [curved, mixed, clustered, with_gaps, screened])
def test_a_true_independence_is_rejected_about_as_often_as_the_level(draw):
    rng = np.random.default_rng(0)
    found = np.array([draw(rng) for _ in range(60)])
    for level in (0.01, 0.1, 0.5):
        assert (found < level).sum() <= stats.binom.ppf(0.999, len(found), level)
    assert (found < 0.5).sum() >= 10


@pytest.mark.parametrize(
    "relation",
    [
        lambda a, z, noise: 0.15 * a + z**2 + noise,
        lambda a, z, noise: 0.15 * a**2 + noise,
        lambda a, z, noise: 0.2 * (a - z) * z + noise,
        lambda a, z, noise: z + np.exp(0.3 * a) * noise,
        lambda a, z, noise: np.abs(a) + z + noise > 1,
    ],
)
def test_dependence_is_found(relation):
    z, e, noise = np.random.default_rng(1).normal(size=(3, 2000))
    assert p_of(a=z + e, b=relation(z + e, z, noise), z=z) < 0.001


def test_exclusive_or_is_found_and_a_function_of_what_is_given_is_independent():
    a, z, flip = np.random.default_rng(2).random((3, 500)) < np.array([[0.5], [0.5], [0.2]])
    assert p_of(a=a, b=a ^ z ^ flip, z=z) < 1e-9
    z, e = np.random.default_rng(2).normal(size=(2, 500))
    assert p_of(a=2 * z, b=z + e, z=z) == p_of(method="screen", a=2 * z, b=z + e, z=z) == 1


def test_counts_are_repeated_rows_and_units_do_not_matter():
    rng = np.random.default_rng(3)
    (z, e, f), counts = rng.normal(size=(3, 200)), rng.integers(1, 4, 200)
    a, b, rows = z + e, z + 0.1 * e + f, rng.permutation(np.repeat(np.arange(200), counts))
    repeated = p_of(a=b[rows], b=1e6 * a[rows] + 5, z=z[rows] / 1000)
    assert repeated < 0.9
    assert p_of(a=a, b=b, z=z, counts=counts) == pytest.approx(repeated, rel=1e-4)


def test_holms_adjustment_is_the_one_worked_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_sums_copies_and_constants_are_named_in_any_order_of_columns():
    a, b, c = np.random.default_rng(4).normal(size=(3, 50)).round(5)
    gappy = np.where(a > 1, np.nan, c - 3)
    found = exact_relations(*table_of(total=a + b, twice=2 * a, a=a, b=b, c=c, near=a + c / 50, one=a * 0 + 1))
    named = {name: show(formula) for name, formula in found}
    assert named.items() >= {"total": "a + b", "twice": "2 * a", "one": "1"}.items()
    assert len(named) == 4
    assert [(name, show(each)) for name, each in exact_relations(*table_of(c=c, d=gappy, b=b))] == [("d", "c - 3")]
    assert exact_relations(*table_of(a=a, b=a + b / 100, c=c)) == []
