"""The missingness model. Where a factor's cells are hardly ever present, what is learned of it is extrapolated."""

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.estimation.dataset import LONG, Dataset
from dcgl.estimation.learners.fits import RegressionFit
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
from dcgl.nn.predictor import Predictor
from dcgl.parallel import Progress
from dcgl.planner.guards import most_incomplete
from dcgl.planner.plan import FactorKey
from dcgl.units import Moments


def fit_missingness(key: FactorKey, study: Study, dataset: Dataset, options: Options, progress: Progress) -> Predictor:
    """The chances that a row lacks a cell that the factor needs and that it does not, given the predictors."""
    present, splines = dataset.measured(most_incomplete(study, key)), options.updated({"conditioner": "splines"})
    if len(dataset) > LONG:
        # It only has to show where next to no row is present, which a sample does.
        records = dataset.sample(dataset.showing([]), LONG).sort().values
        present, dataset = present[records], dataset.subset(records, dataset.multipliers[:, records])
    return regress_presence(str(key), present, key.predictors, study, dataset, splines, progress).finish()


def regress_presence(
    name: str,
    present: Tensor,
    given: tuple[str, ...],
    study: Study,
    dataset: Dataset,
    options: Options,
    progress: Progress,
) -> RegressionFit:
    """The regression of whether a record is `present` on the nodes `given`. Its second class is being present."""
    weight = dataset.weight * dataset.showing([], given)
    encodings = {node: Encoding.of(study.domains[node], dataset.values[node], weight) for node in given}
    classes = Moments("class", torch.stack([~present, present], 1).double())
    return regress([Task(f"{name} recorded", given, classes, weight, options)], encodings, dataset, progress)[0]
