"""What saves work on long tables and sweeps changes no answer."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import fit

import dcgl
from dcgl.estimation.crossfit import FoldedGlm
from dcgl.estimation.dataset import distinct_rows
from dcgl.estimation.glm import Bootstrap, GlmProblem
from dcgl.estimation.learners import selection
from dcgl.estimation.learners.batched_networks import RELAXATION, NetworkBatch, NetworkTask
from dcgl.estimation.learners.stacking import StackedFit
from dcgl.estimation.weighted import symmetric_product
from dcgl.nn.chunks import Lazy
from dcgl.nn.encoding import Encoding
from dcgl.nn.interpolation import interpolated
from dcgl.nn.losses import BINOMIAL_LOSS, LOSSES
from dcgl.nn.members import Members
from dcgl.planner.results import Results

PLAIN = Encoding(torch.zeros(0), False, torch.zeros(1).double(), torch.ones(1).double())
WRITTEN = "node m ~ Normal(0, 1)\nnode y ~ Normal(3 * m, 1)\nnode z ~ Bernoulli(sigmoid(m))"


def least_squares(design, target, offset=None):
    ridge = torch.full((design.shape[1],), 1e-9).double()
    lazy = Lazy(design.__getitem__)
    return GlmProblem(lazy, target[:, None], LOSSES["squared"], ridge, 0 * ridge[None], offset)


def test_a_design_that_is_never_held_gives_least_squares_and_its_bootstrap(rng):
    design, noise, excess = (torch.tensor(rng.normal(size=size)) for size in [(70_000, 9), 70_000, (3, 70_000)])
    problem, weight = least_squares(design, design.sum(1) + noise), torch.ones(70_000).double()
    bootstrap = Bootstrap.of(problem, weight, design.sum(1, keepdim=True), excess)
    for along in (bootstrap, None):
        whole = problem.solve(weight[None], problem.prior[None], along)
        assert np.allclose(whole.coefficients[0, 0], np.linalg.lstsq(design, problem.target[:, 0])[0])
        moves = problem.replicates(whole, bootstrap, torch.Generator())[:, 0]
        assert np.allclose(moves, np.linalg.lstsq(design, (excess * noise).T)[0].T, atol=1e-7)


@pytest.mark.parametrize("chunk", [2**19, 300], ids=["at once", "in chunks"])
def test_the_pass_for_the_whole_fit_gives_least_squares_without_each_fold(rng, monkeypatch, chunk):
    monkeypatch.setattr("dcgl.nn.chunks.CHUNK", chunk)
    design, noise, excess = (torch.tensor(rng.normal(size=size)) for size in [(900, 4), 900, (3, 900)])
    target, fold, weight = design.sum(1) + noise, torch.tensor(rng.integers(3, size=900)), torch.ones(900).double()
    folds = [(fold == k).nonzero()[:, 0] for k in range(3)]
    problem = FoldedGlm(**vars(least_squares(design, target)) | {"design": Lazy(design.__getitem__)}, folds=folds)
    bootstrap = Bootstrap.of(problem, weight, design.sum(1, keepdim=True), excess)
    whole = problem.solve(weight[None], problem.prior[None], bootstrap)
    assert np.allclose(whole.coefficients[0, 0], np.linalg.lstsq(design, target)[0])
    assert np.allclose(whole.bootstrap_gradient[:, 0], -(excess * noise) @ design)
    for k, coefficients in enumerate(problem.without_folds()):
        assert np.allclose(coefficients[0], np.linalg.lstsq(design[fold != k], target[fold != k])[0])


def test_some_rows_of_a_long_table_show_how_a_rare_group_answers_a_shift(rng):
    x, rare = rng.normal(size=200_000), np.arange(200_000) < 3
    design, shift = torch.tensor(np.column_stack([np.ones_like(x), x, rare])), torch.tensor(2 * x + rare * x**2)
    problem, weight = least_squares(design, 0 * shift, 0 * shift[:, None]), torch.ones(200_000).double()
    whole = problem.solve(weight[None], problem.prior[None])
    undone = problem.moves_under_offsets(whole, weight, lambda rows: shift[None, rows, None], 1, torch.Generator())
    assert np.allclose(-undone[0, 0], np.linalg.lstsq(design, shift)[0], atol=1e-4)


def test_a_level_with_two_rows_in_a_long_table_is_as_unsure_as_two_rows_are(rng):
    kind = np.where(np.arange(40_000) < 2, "rare", rng.choice(["a", "b"], 40_000))
    x, noise = rng.normal(size=(2, 40_000))
    noise[:2] = -1, 1
    fitted = fit("node kind, x\nnode y ~ Normal <- kind, x with conditioner = linear", kind=kind, x=x, y=x + noise)
    width = np.diff(fitted.query('E(y | do(kind = "rare"))').interval)[0]
    assert width > 2 * 1.96 * np.std([-1, 1], ddof=1) / np.sqrt(2)


def test_interpolation_is_exact_for_a_plane_and_for_values_far_apart(rng):
    """Each fold has slopes of its own, and each member its own intercept."""
    slopes, intercepts = (
        torch.tensor(rng.normal(size=(2, 3, 1, 1))).repeat(1, 10, 1, 1),
        torch.arange(30.0)[:, None, None],
    )
    first, second = (torch.tensor(rng.normal(size=(1, 4, 50)) + 0.02 * rng.normal(size=(30, 4, 50))) for _ in range(2))
    first[7, :, :5] += 3
    asked = []

    def exact(values, members):
        asked.append(values[0].numel())
        plane = (slopes[0] * values[0] + slopes[1] * values[1] + intercepts)[: members.size]
        return (plane + (values[0] > 100) + values[2] ** 2)[..., None]

    values = [first, second, torch.tensor(rng.normal(size=(1, 1, 50)))]
    first[7, :, :2] += 200
    found = interpolated(exact, [PLAIN] * 3, values, Members(3, 9), Members(3))
    assert sum(asked) <= first.numel() / 4
    assert torch.allclose(found, exact(values, Members(3, 9)))


def test_a_threshold_among_the_members_is_not_interpolated():
    values = torch.linspace(-0.01, 0.03, 21).double()[:, None, None] + torch.tensor([-1, 0, 1])

    def exact(predictors, members):
        return (predictors[0] + 5 * (predictors[0] > 0)).expand(members.size, -1, -1)[..., None].clone()

    members = Members(1, 20)
    assert torch.allclose(interpolated(exact, [PLAIN], [values], members, Members()), exact([values], members))


def test_a_long_table_of_few_clusters_is_as_unsure_as_their_means(rng, tmp_path):
    """Six coefficients leave twelve clusters only half of their residuals."""
    cluster, level, t = np.repeat(np.arange(12), 3000), rng.normal(size=(12, 4)), np.arange(12) % 2
    means, design = t + rng.normal(size=12), np.column_stack([np.ones(12), t, level])
    frame = pd.DataFrame(level[cluster]).add_prefix("z").assign(g=cluster, t=t[cluster], y=means[cluster])
    frame.assign(y=frame.y + 0.1 * rng.normal(size=len(frame))).to_csv(tmp_path / "d.csv", index=False)
    model = 'data "d.csv" cluster g\nnode t, z0..z3\nnode y ~ Normal <- t, z0..z3 with conditioner = linear'
    answer = dcgl.parse(model).fit(tmp_path / "d.csv").query("ate(t, y)")
    error = np.sqrt(np.linalg.lstsq(design, means)[1][0] / 6 * np.linalg.inv(design.T @ design)[1, 1])
    assert np.diff(answer.interval)[0] > 2 * 1.96 * error


@pytest.mark.parametrize("conditioner", ["splines", "index", "network"])
def test_the_module_has_gradients_in_its_inputs(rng, conditioner):
    x, noise = rng.normal(size=(2, 300))
    fitted = fit(f"node x\nnode y ~ Normal <- x with conditioner = {conditioner}", x=x, y=np.tanh(2 * x) + 0.1 * noise)
    at = torch.tensor([0.3, 0.6], dtype=torch.float64, requires_grad=True)

    def mean(x):
        return fitted.module({"x": x})["y"].mean.mean(0)[0]

    (slopes,) = torch.autograd.grad(mean(at).sum(), at)
    assert torch.allclose(slopes, (mean(at + 1e-3) - mean(at - 1e-3)) / 2e-3, atol=0.02)


@pytest.mark.parametrize(("loss", "outputs"), [(LOSSES["squared"], 1), (BINOMIAL_LOSS, 1), (LOSSES["class"], 3)])
@pytest.mark.parametrize("heads", [1, 3])
def test_the_written_gradient_of_a_network_is_that_of_autograd(rng, loss, outputs, heads):
    records = fit("node x", x=rng.normal(size=60)).store.dataset
    features, gates, start = (
        torch.tensor(rng.normal(size=s)).float() for s in [(60, 2), (60, heads), (5, 60, outputs)]
    )
    target = torch.eye(max(2, outputs))[rng.integers(2, size=60), :outputs]
    gates[:, 0] = 1
    task = NetworkTask("y", torch.arange(2), features, gates, target, records.weight, start, loss, 8, 2, False, 0)
    block, members = NetworkBatch([task], records), torch.arange(5)
    stack = torch.tensor(0.3 * rng.normal(size=block.initial().shape)).float().requires_grad_()
    sizes = block.shape.unpack(stack)[0].norm(dim=2)
    penalty = block.lasso * RELAXATION * (sizes / RELAXATION).log1p().sum(1)
    (
        block._forward(block.shape.unpack(stack), next(block._minibatches(members)))[0].flatten().sqrt() + penalty
    ).sum().backward()
    assert torch.allclose(block.gradient(stack.detach(), members), stack.grad, atol=1e-5)


def test_distinct_rows_are_those_of_numpy(rng):
    table = rng.choice([0.0, 1.0, 2.5, np.nan], size=(500, 4))
    first, kind = distinct_rows(list(table.T))
    _, *expected = np.unique(np.nan_to_num(table, nan=9), axis=0, return_index=True, return_inverse=True)
    assert (first.tolist(), kind.tolist()) == tuple(each.ravel().tolist() for each in expected)


@pytest.mark.parametrize("chunk", [7, 1000])
def test_a_sweep_is_the_same_in_chunks_of_any_size(rng, monkeypatch, chunk):
    monkeypatch.setattr("dcgl.engine.chunks.CHUNK_POINTS", chunk)
    x, noise = rng.normal(size=(2, 100))
    fitted = fit("node x\nnode y ~ Normal <- x with conditioner = linear", x=x, y=(y := 2 * x + noise))
    (slope, _), error = np.polyfit(x, y, 1), noise.std() / x.std() / 10

    each = fitted.query("E(y[x = 0] | r) - E(y) for r in rows()")
    assert each.value == pytest.approx(y - slope * x - y.mean(), abs=1e-3)
    mean = fitted.query("mean(E(y[x = x + k] - y | r) for r in rows()) for k in [1, 2]")
    assert mean.value == pytest.approx([slope, 2 * slope], abs=1e-3)
    assert np.diff(mean.interval)[:, 0] == pytest.approx(2 * 1.98 * error * np.array([1, 2]), rel=0.25)
    own = fitted.query("mean(r.y for r in rows())")
    assert np.diff(own.interval)[0] == pytest.approx(2 * 1.98 * y.std() / 10, rel=0.1)
    assert fitted.query("max(E(y | do(x = r.x)) for r in rows())").value == pytest.approx(
        y.mean() + slope * (x.max() - x.mean()), abs=1e-3
    )
    assert fitted.query("argmin(r.y for r in rows())").value == each.results[int(y.argmin())].at["r"]
    with pytest.warns(dcgl.DcglWarning):
        moved = fitted.query("E(y[x = x + 1] | r) for r in rows()")
    assert ["extrapolation" in result.flags for result in moved.results] == list(x + 1 > x.max())


@pytest.mark.parametrize(("node", "expected"), [("y", [3, None, 6]), ("z", [0.7310586, None, 0.8807971])])
def test_a_row_that_lacks_a_cell_has_no_value_and_the_others_keep_theirs(in_a_folder, node, expected):
    pd.DataFrame({"m": [1, None, 2], "y": 0.0}).to_csv("new.csv", index=False)
    with pytest.warns(dcgl.DcglWarning, match="not a finite number"):
        answer = dcgl.parse(WRITTEN).fit().query(f'E({node} | do(m = r.m)) for r in rows("new.csv")')
    assert answer.value == pytest.approx(expected)


def test_a_missing_cell_spares_the_other_rows_of_text_and_of_bounds(rng, in_a_folder):
    pd.DataFrame({"z": [None, 0, 1], "other": 1}).to_csv("new.csv", index=False)
    z, d, o = rng.random((3, 400)) < 0.5
    fitted = fit("node z\nnode d <- z\nnode o <- d\nconfounder d <-> o", z=1 * z, d=1 * (d := d | z), o=1 * o)
    with warnings.catch_warnings(action="error"):
        text = fitted.query('if P(d = 1 | z = r.z) > 0.75 then "most" else "some" for r in rows("new.csv", z)')
    assert text.value == [None, "some", "most"]
    unknown, *known = fitted.query('E(o | do(d = 0), z = r.z) for r in rows("new.csv", z)').bounds
    both = fitted.query("mean(E(o | do(d = k), z = v) for v in [0]) for k in [0, 1]").bounds
    natural = np.mean((o & ~d)[~z]), np.mean((o | d)[~z])
    assert (unknown, known[0], both[0]) == ((0, 1), pytest.approx(natural, abs=0.01), pytest.approx(natural, abs=0.01))


def test_results_by_column_are_a_sequence():
    items = [dcgl.Result({"k": k}, 2.0 * k, (k, k + 1.0), flags=("poor-fit",) * k) for k in range(3)]
    results = Results.of(items)
    assert (list(results), results[-1], results[:2], len(results)) == (items, items[-1], items[:2], 3)
    assert Results(1, {}, {"value": [1.0]}) == [dcgl.Result({}, 1.0)]
    with pytest.raises(IndexError):
        results[3]


@pytest.mark.parametrize(("rows", "columns"), [(50, 60), (700, 10), (700, 61)])
def test_a_symmetric_product_is_the_whole_one(rng, rows, columns):
    design, weights = rng.normal(size=(rows, columns)), rng.random((3, 1, rows))
    product = symmetric_product(torch.tensor(design.T * weights), torch.tensor(design))
    assert np.allclose(product, design.T * weights @ design)


@pytest.mark.parametrize("rows", [600, 3000])
def test_a_shift_of_the_stacking_weights_is_a_shift_toward_that_part(rng, monkeypatch, rows):
    """The shorter table has a basis for each fold, and the longer one for all."""
    found, stack = [], selection.stack
    monkeypatch.setattr(selection, "stack", lambda candidates, _: found.append(candidates) or stack(candidates))
    x = rng.normal(size=rows)
    assert fit("node x\nnode y ~ Normal <- x", x=x, y=np.sin(2 * x) + 0.3 * rng.normal(size=rows)).nodes
    line, splines, *_ = found[0]
    stacked, members = StackedFit.of([(splines, 0.75), (line, 0.25)]), line.regression.dataset.members
    multiples = torch.tensor(rng.normal(size=(2, members.size)))
    multiples[:, : members.folds] = 0

    def at_points(predictor):
        return predictor([torch.linspace(-2, 2, 9).double()[None, None]], members)[:, 0].detach()

    plain = at_points(stacked.finish())
    parts = (at_points(StackedFit.of([(part, 1.0)]).finish()) for part in (splines, line))
    gaps = torch.stack([(part - plain)[: members.folds].repeat(1 + members.rounds, 1) for part in parts])
    expected = plain + (multiples[..., None] * gaps).sum(0)
    assert torch.allclose(at_points(stacked.shifted(multiples)), expected, atol=1e-4)


def test_a_preferred_candidate_gives_way_only_to_a_clear_gain(rng, monkeypatch):
    found, stack = [], selection.stack
    monkeypatch.setattr(selection, "stack", lambda candidates, _: found.append(candidates) or stack(candidates))
    x = rng.normal(size=3000)
    assert fit("node x\nnode y ~ Normal <- x", x=x, y=np.sin(2 * x) + 0.3 * rng.normal(size=3000)).nodes
    line, splines, *_ = found[0]
    twin = replace(splines)
    assert stack([line, splines], line)[0].conditioner == "splines"
    for preferred in (splines, twin):
        ((chosen, _),) = stack([line, splines, twin], preferred)[0].weighted
        assert chosen is preferred
