"""Each shape of answer gets its own plot, which shows the answer's numbers and no others."""

from itertools import product
from math import inf
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch

import dcgl
from dcgl import Answer, Result
from dcgl.planner.caption import Axis, Caption
from dcgl.planner.results import Results
from dcgl.report.plots import image

AWKWARD = ["$x^2$", r"$\broken{$", "<b>&amp;", "_hidden", r"a\$b", "温度"]


def answer(sweeps, fields, verdict="identified", kinds=None, **caption):
    points = [dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values())]
    axes = {name: Axis(name, (kinds or {}).get(name, "number")) for name in sweeps}
    results = tuple(Result(at, **fields(**at)) for at in points)
    return Answer("q", verdict, "why", results=Results.of(results), caption=Caption("E(y)", "", axes, **caption))


def around(value, **more):
    return {"value": float(value), "interval": (value - 1.0, value + 2.0), **more}


def texts(figure):
    return [element.text for element in ElementTree.fromstring(image(figure, "svg")).iterfind(".//{*}text")]


def lines(axes, **style):
    found = [each for each in axes.lines if all(getattr(each, f"get_{key}")() == it for key, it in style.items())]
    return [each.get_xydata().tolist() for each in found]


def hatched(axes):
    return [each for each in (*axes.patches, *axes.collections) if each.get_hatch()]


def test_a_curve_runs_in_order_inside_its_band_and_marks_what_is_flagged():
    figure = answer({"t": [3, 0, 2, 1]}, lambda t: around(t * t, flags=("poor-overlap",) * (t == 3))).plot()
    (axes,) = figure.axes
    assert lines(axes, linestyle="-") == [[[0, 0], [1, 1], [2, 4], [3, 9]]]
    band = {tuple(each) for each in axes.collections[0].get_paths()[0].vertices}
    assert band == {(t, t * t + side) for t in range(4) for side in (-1, 2)}
    assert lines(axes, marker="x") == [[[3, 9]]]
    assert {"95% interval", "poor-overlap (1 of 4)", "q: identified"} <= set(texts(figure))
    assert not hatched(axes)


def test_a_long_curve_is_drawn_with_few_points_and_keeps_its_spikes_and_flags():
    spikes = {777: 9, 12_345: -9}
    long = answer({"t": range(20_000)}, lambda t: around(spikes.get(t, t % 2), flags=("poor-overlap",) * (t == 5005)))
    (axes,) = long.plot().axes
    (curve,) = lines(axes, linestyle="-")
    assert len(curve) < 2000
    assert all(point in curve for point in ([0, 0], [777, 9], [12_345, -9], [19_999, 1]))
    assert lines(axes, marker="x") == [[[5005, 1]]]


def test_two_sweeps_make_a_heat_map_with_the_first_across():
    figure = answer({"a": [3, 2, 1, 0], "b": [0, 1, 2]}, lambda a, b: around(10 * a + b)).plot()
    values, widths = (
        collection for axes in figure.axes[:2] for collection in axes.collections if isinstance(collection, QuadMesh)
    )
    assert values.get_array().tolist() == [[10 * a + b for a in range(4)] for b in range(3)]
    assert set(widths.get_array().flat) == {3}


@pytest.mark.parametrize("sweeps", [{}, {"t": ["a", "b"]}, {"t": range(9)}], ids=["one", "levels", "curve"])
def test_bounds_are_hatched_and_have_no_centre(sweeps):
    figure = answer(sweeps, lambda **at: {"bounds": (1.0, 3.0), "interval": (0.5, 3.5)}, "bounded").plot()
    axes = figure.axes[0]
    assert hatched(axes)
    assert all(np.isnan(line).any(1).all() for line in lines(axes, marker="o"))
    assert "95% interval around the bounds" in texts(figure)


def test_an_endless_interval_ends_in_an_arrow():
    (axes,) = answer({}, lambda: {"value": 1.0, "interval": (0.0, inf)}).plot().axes
    assert lines(axes, marker=">") == [[[axes.get_xlim()[1], 0]]]
    assert lines(axes, marker="<") == []


def test_a_sweep_over_many_rows_has_a_curve_for_each_and_their_mean():
    figure = answer({"t": range(5), "r": range(20)}, lambda t, r: around(t + r), kinds={"r": "row"}).plot()
    assert len(lines(figure.axes[0], linewidth=0.5)) == 20
    assert lines(figure.axes[0], linewidth=2) == [[[t, t + 9.5] for t in range(5)]]
    assert {"each row", "mean of the rows"} <= set(texts(figure))


def test_a_long_sweep_over_rows_is_ranked_small_and_keeps_its_extremes_and_flags():
    values = np.random.default_rng(0).normal(size=30_000)
    answered = answer({"r": range(30_000)}, lambda r: around(values[r], flags=("x",) * (r == 7)), kinds={"r": "row"})
    figure = answered.plot()
    curve = np.array(lines(figure.axes[0], linewidth=1.6)[0])
    assert curve[[0, -1]].tolist() == [[1, values.min()], [30_000, values.max()]]
    assert lines(figure.axes[0], marker="x") == [[[(values <= values[7]).sum(), values[7]]]]
    assert len(image(figure, "svg")) < 100_000
    shown = str(answered).splitlines()
    assert len(shown) < 25
    assert f"at r = {values.argmax()}" in shown[-2] and shown[-1].strip() == "flagged: 1 x"


def test_an_attribution_is_ranked_bars_from_zero():
    parts = {"a": 1, "b": 5, "c": -2}
    answered = answer({"n": parts}, lambda n: around(parts[n]), kinds={"n": "share"}, no_effect=0.0)
    axes = answered.plot().axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["b", "a", "c"]
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches] == [(0, 5), (0, 1), (0, -2)]


@pytest.mark.parametrize(
    ("sweeps", "fields"),
    [
        ({"t": AWKWARD}, lambda t: around(1)),
        ({"t": AWKWARD, "u": range(3, 70)}, lambda t, u: around(u)),
        ({"t": AWKWARD, "u": [f"u{n}" for n in range(9)]}, lambda t, u: around(1)),
        ({"t": range(6)}, lambda t: {"value": AWKWARD[t]}),
        ({}, lambda: {"samples": {"y": AWKWARD * 2}}),
    ],
    ids=["forest", "curves", "heat", "choices", "draws"],
)
def test_levels_stay_text(sweeps, fields):
    shown = texts(answer(sweeps, fields).plot())
    assert [level for level in AWKWARD if level not in shown and f"t = {level}" not in shown] == []


@pytest.mark.parametrize(
    ("sweeps", "fields", "panels"),
    [
        ({}, lambda: {}, 1),
        ({"t": range(5)}, lambda t: {"flags": ("x",)}, 1),
        ({"t": range(5), "u": range(5)}, lambda t, u: {}, 2),
        ({"t": range(5)}, lambda t: {"value": 2.0, "interval": (-inf, inf), "bounds": (-inf, 3.0)}, 1),
        ({"t": [1, 1, 2, 3], "u": [5]}, lambda t, u: around(0), 1),
        ({"t": range(9), "u": "ab", "v": "xy"}, lambda t, u, v: around(t), 2),
        ({"t": range(20)}, lambda t: {"samples": {"y": [t / 3, t / 7], "z": [inf, inf]}}, 2),
        ({"t": range(4)}, lambda t: {"samples": {"y": [0.0] * 9000 + [n / 7 for n in range(8 * t)]}}, 1),
    ],
)
def test_awkward_numbers_are_drawn(sweeps, fields, panels):
    figure = answer(sweeps, fields).plot()
    assert len(figure.axes) == panels
    assert any(text.startswith("q: identified") for text in texts(figure))


def test_a_refusal_shows_its_reason():
    assert "No numbers: a hedge" in texts(Answer("q", "refused", "a hedge").plot())


def test_a_plot_can_be_drawn_in_the_users_own_figure():
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert answer({"t": range(5)}, lambda t: around(t)).plot(left) is figure
    answer({}, lambda: {"samples": {"a": [1, 2], "b": [3, 4]}}).plot(right)
    assert [axes.get_xlabel() for axes in figure.axes] == ["t", "a", "b"]


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": ["a"] * 200 + ["b"] * 200, "y": rng.normal(size=400), "n": [3] * 200 + [1] * 200})
    frame.loc[200:, "y"] += 20
    text = 'data "t.csv" weight n\nnode g\nnode y ~ Normal <- g with conditioner = linear'
    return dcgl.parse(text).fit(frame)


def test_a_density_stands_over_the_weighted_histogram(fit):
    (axes,) = fit.query("density(y = v) for v in linspace(-3, 23, 20)").plot().axes
    ((heights, edges, _),) = (patch.get_data() for patch in axes.patches if isinstance(patch, StepPatch))
    mass = heights * np.diff(edges)
    assert (mass[edges[1:] < 10].sum(), mass.sum()) == pytest.approx((0.75, 1), abs=0.005)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("y (v)", "density(y = v)")


def test_draws_of_levels_stand_over_the_datas_shares(fit):
    answer = fit.query("sample(g | y > 10) with draws = 50")
    assert [bar.get_height() for bar in answer.plot().axes[0].patches] == pytest.approx([0.75, 0.25, 0, 1])


def test_ordered_levels_keep_their_order():
    frame = pd.DataFrame({"g": ["mid", "low", "high", "mid"] * 10})
    answer = dcgl.parse('node g ~ Ordinal(["low", "mid", "high"])').fit(frame).query("sample(g) with draws = 20")
    assert [label.get_text() for label in answer.plot().axes[0].get_xticklabels()] == ["low", "mid", "high"]


def test_an_effect_shows_the_line_of_no_effect(fit):
    (axes,) = fit.query("ate(g, y, treated = 'b', control = 'a')").plot().axes
    assert lines(axes, linestyle="--") == [[[0, 0], [0, 1]]]
    assert lines(fit.query("E(y)").plot().axes[0], linestyle="--") == []
