"""Inverse probability weighting for the rows that lack a cell which no imputation could stand for.

An imputed level of a name with many would have to carry that level's own effects, of which a few rows say little. An
amount that is drawn from a density never equals another, as the real ones may. Either leaves its row confounded. So the
rows that have the cell stand for those that lack it. Their weights are calibrated (Deville and Särndal 1992), so that
every other column keeps the mean that it has in all the rows.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import error, listed
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.mestimator import Quadratic, maximise
from dcgl.estimation.missing.missingness import regress_presence
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
from dcgl.parallel import Progress

RIDGE = 1.0
"""On the calibration's slopes. It keeps them finite where a few rows that lack the name are unlike all the others."""
MAX_STEPS = 50
MAX_GAP = 0.02
"""How far a calibrated column's mean may stay from that of all the rows, in standard deviations. Two standard
errors are allowed if that is more, as one outlier needs on a short table."""
MAX_ODDS = 50.0
"""How many rows one may stand for before calibration, as a multiple of the average."""


def reweighted(names: tuple[str, ...], study: Study, dataset: Dataset, options: Options, progress: Progress) -> Dataset:
    """The records that have a cell for each of `names`, weighted to stand for all."""
    present = dataset.showing([], names)
    if present.all():
        return dataset
    nodes = study.graph.nodes
    others = [name for name in nodes if name in dataset.values and name not in names and not nodes[name].formula]
    complete = tuple(name for name in others if not dataset.values[name].isnan().any())
    automatic = options.updated({"conditioner": "auto"})
    chances = regress_presence(" ".join(names), present, complete, study, dataset, automatic, progress).held_out
    kept = present.nonzero()[:, 0]
    average_odds = dataset.weight[~present].sum() / dataset.weight[kept].sum()
    odds = (chances[kept, 0] / chances[kept, 1]).clamp(max=MAX_ODDS * average_odds)

    design, sources = _design(others, study, dataset)
    columns, weight, totals = design[kept], dataset.weight[kept], (dataset.weight * ~present) @ design
    odds, information = _calibrated(odds, columns, weight, totals)
    gaps = ((weight * odds) @ columns - totals).abs() / dataset.weight.sum()
    if gaps[1:].gt(max(MAX_GAP, 2 / dataset.units**0.5)).any():
        unlike = sources[int(gaps[1:].argmax())]
        message = f"the rows that lack {listed(names)} differ in {unlike} from all the rows that could stand for them"
        hint = "give the empty cells a value of their own, or drop those rows with `where`"
        raise error("missing-levels", nodes[names[0]].span, message, hint)

    # A replicate calibrates its own weights again, by one Newton step.
    excess = dataset.weight.index_put((kept,), -weight * odds)
    moves = torch.linalg.solve(information, (dataset.multipliers @ (excess[:, None] * design).float()).double().T)
    multipliers = dataset.multipliers[:, kept] + moves.T.float() @ ((odds / (1 + odds))[:, None] * columns).T.float()
    subset = dataset.copied(kept, weight.new_ones(()), {}, multipliers)
    weight = weight * (1 + odds)
    return replace(subset, weight=weight * (subset.count.sum() / weight.sum()), weighted=(*dataset.weighted, *names))


def _design(names: list[str], study: Study, dataset: Dataset) -> tuple[Tensor, list[str]]:
    """[records, 1 + columns]: a constant, each node's encoded columns, and an indicator of any cells that it lacks.

    Also returns the node of each column but the constant.
    """
    blocks, sources = [torch.ones_like(dataset.weight)[:, None]], []
    for name in names:
        values = dataset.values[name]
        is_missing = values.isnan()[:, None]
        if is_missing.all():
            continue
        block = Encoding.of(study.domains[name], values, dataset.weight)(values).masked_fill(is_missing, 0)
        blocks.append(torch.cat([block, is_missing], 1) if is_missing.any() else block)
        sources += [name] * blocks[-1].shape[1]
    return torch.cat(blocks, 1), sources


def _calibrated(odds: Tensor, columns: Tensor, weight: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """Raking: `odds` [records] times exp(columns @ slopes), under which the weighted `columns` add up to `totals`.

    Also returns the slopes' information, [columns, columns].
    """
    ridge = torch.full_like(totals, RIDGE)

    def expand(slopes: Tensor, _: Tensor) -> Quadratic:
        tilted = weight * odds * (columns @ slopes[0]).exp()
        information = columns.T @ (tilted[:, None] * columns)
        return Quadratic(slopes @ totals - tilted.sum(), (totals - tilted @ columns)[None], information[None])

    optimum = maximise(expand, torch.zeros_like(totals)[None], max_steps=MAX_STEPS, tolerance=1e-8, ridge=ridge)
    return odds * (columns @ optimum.point[0]).exp(), optimum.information[0] + ridge.diag()
