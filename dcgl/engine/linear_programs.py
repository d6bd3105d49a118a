"""Sharp bounds by linear programming over response types (Balke and Pearl 1997), for the data and each replicate."""

from collections.abc import Callable
from math import prod

import numpy as np
import torch
from torch import Tensor

from dcgl.engine.checks import REJECTION_SCORE, Checks, impossible
from dcgl.engine.runner import Runner
from dcgl.estimation.dataset import MIN_REPLICATES
from dcgl.identify.contingency import codes
from dcgl.identify.response_types import LinearProgram
from dcgl.identify.worlds import Known
from dcgl.model import terms as t
from dcgl.nn.members import Members
from dcgl.planner.estimand import Extreme
from dcgl.planner.sweeps import Points

WORK_PER_PROGRAM = 2**19
"""What one program costs, in draws of nodes."""


def sharp_bound(
    term: Extreme, points: Points, runner: Runner, members: Members, value: Callable[[t.Term], Tensor]
) -> tuple[Tensor, Checks]:
    """[members, points], and whether the data rejects the graph, as it does if an instrument is not valid."""
    program, steps = term.program, term.program.unfolded.worlds.steps
    known = {key: value(step.term)[0].expand(points.size) for key, step in enumerate(steps) if isinstance(step, Known)}
    joint = _joint(program, runner, members)

    def solved(values: tuple[float, ...]) -> np.ndarray:
        key = term.measure, members, values
        if key not in runner.solutions:
            runner.solutions[key] = program.solve(joint, dict(zip(known, values, strict=True)))
        return runner.solutions[key]

    ends = np.stack([solved(tuple(float(column[at]) for column in known.values())) for at in range(points.size)], 1)
    if (empty := np.isnan(ends[0, :, 0])).any():
        raise impossible(term.measure, points, int(empty.argmax()), in_rows=True)
    side = torch.as_tensor(ends[..., term.side], device=runner.store.device)
    checks = Checks()
    if term.side == 0 and not members.rounds and program.violation(joint)[0] > 0:
        distances = program.violation(
            _joint(program, runner, Members(members.folds, -(-MIN_REPLICATES // members.folds)))
        )
        rejected = distances[0] > REJECTION_SCORE * distances[1:].std()
        checks["rejected", "the inequalities that the graph implies"] = side.new_full((points.size,), bool(rejected))
    return torch.cat([side[:1].expand(members.folds - 1, -1), side]), checks


def _joint(program: LinearProgram, runner: Runner, members: Members) -> np.ndarray:
    """The weight of each combination of levels: in the data, and then in each replicate."""
    dataset, domains = runner.store.full_dataset, runner.store.study.domains
    sizes = [len(domains[name].levels) for name in program.nodes]
    cell = torch.zeros_like(dataset.fold)
    for name, size in zip(program.nodes, sizes, strict=True):
        levels = dataset.weight.new_tensor(codes(domains[name]))
        cell = cell * size + (dataset.values[name][:, None] == levels).int().argmax(1)
    totals = dataset.totals(cell, members)[members.folds - 1 :]
    return torch.nn.functional.pad(totals, (0, prod(sizes) - totals.shape[1])).view(-1, *sizes).cpu().numpy()
