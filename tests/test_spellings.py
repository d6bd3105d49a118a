"""Two ways to write one question give one answer, on awkward tables that are drawn at random."""

import numpy as np
import pytest
from conftest import fit
from scipy.special import expit

MODEL = """
node age, g, spare
node t <- age, g
node y <- t, age, g
node other <- age
node high = y >= 3
node young = age < 40
"""


@pytest.fixture(scope="module", params=range(2))
def fitted(request):
    rng = np.random.default_rng(request.param)
    age, g = rng.integers(18, 80, size=1500), rng.integers(3, size=1500)
    t = rng.random(1500) < expit((age - 50) / 25 + g - 1)
    y = np.minimum(np.round(age / 25 + t * (1 + (g == 1)) + rng.normal(size=1500)), 5)
    columns = {"age": age, "g": np.array(list("abc"))[g], "t": t, "y": y}
    return fit(MODEL, **columns, spare=rng.integers(2, size=1500), other=age + rng.normal(size=1500))


def assert_same(first, second, tolerance=0.05):
    """To within a small share of the standard error, which is left for Monte Carlo draws."""
    error = np.diff(first.interval)[0] / 3.92
    assert (second.value, *second.interval) == pytest.approx((first.value, *first.interval), abs=tolerance * error)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("cate(t, y, age in [40..47])", "cate(t, y, 40 <= age <= 47)"),
        ("cate(t, y, age in [40..47])", "cate(t, y, abs(age - 43.5) < 4)"),
        ('cate(t, y, g = "b")', 'cate(t, y, not (g = "a" or g = "c"))'),
        ("P(high | do(t = 1))", "P(y >= 3 | do(t = 1))"),
        ("cate(t, y, young = 1)", "cate(t, y, age < 40)"),
        ("P(y >= 3 | do(t = 1))", "E(y >= 3 | do(t = 1))"),
        ("P(y >= 3 | do(t = 1))", "1 - P(y < 3 | do(t = 1))"),
        ("E(y | t = 1)", "E(y[t = 1] | t = 1)"),
        ("E(y | do(t = 1))", "E(y | do(t = 1, spare = 0))"),
        ("E(y | do(t = 1))", "E(y | do(other = 50, t = 1))"),
        ("E(y | age > 60)", "E(y | do(spare = 1), age > 60)"),
        ("ate(t, y)", "E(y | do(t = 1)) - E(y | do(t = 0))"),
        ("E(y | do(t = young))", "E(y | do(t = if age < 40 then 1 else 0))"),
        ("var(y | do(t = 1))", "sd(y | do(t = 1))^2"),
    ],
)
def test_equivalent_spellings_agree(fitted, first, second):
    assert_same(fitted.query(first), fitted.query(second), 0.3 if first.startswith("var") else 0.05)


def test_subgroups_average_to_the_whole(fitted):
    whole = fitted.query("ate(t, y)")
    assert_same(whole, fitted.query("sum(P(g = k) * cate(t, y, g = k) for k in levels(g))"), 0.25)
    assert_same(whole, fitted.query("P(t = 1) * att(t, y) + P(t = 0) * atc(t, y)"), 0.25)


def test_a_sweep_gives_what_its_points_give_alone(fitted):
    swept = fitted.query("cate(t, y, g = k) for k in levels(g)")
    assert_same(fitted.query('cate(t, y, g = "c")'), swept.results[2], 1e-3)


@pytest.fixture(scope="module")
def stock():
    """Sales are the lesser of the stock t and the demand, whose logarithms are standard Normal and independent."""
    t, demand = np.random.default_rng(0).lognormal(size=(2, 1500))
    return fit("node t\nnode y <- t\nnode sold_out = y >= t", t=t, y=np.minimum(t, demand))


@pytest.mark.parametrize(
    ("query", "truth"),
    [
        ("E(sold_out[t = 1.1 * t])", 0.473),
        ("P(y[t = 1.1 * t] >= 1.1 * t)", 0.473),
        ("P(y >= t | do(t = 1))", 0.5),
        ("P(log(y) >= log(t) | do(t = 1))", 0.5),
        ("P(y >= t | t = 1)", 0.5),
        ("P(y >= t and t >= 1 | do(t = 1))", 0.5),
    ],
)
def test_a_row_is_compared_with_its_own_dose(stock, query, truth):
    """The first truth is Φ(-log(1.1) / √2). A window has about 500 rows, and so a standard error of 0.025."""
    assert stock.query(query).value == pytest.approx(truth, abs=0.075)
