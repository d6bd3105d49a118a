"""Where a factor's cells are present. Where they hardly ever are, what is learned of it is extrapolated."""

import torch

from dcgl.compiler.conditioners.choice import regress
from dcgl.compiler.conditioners.regression import Task
from dcgl.compiler.encoding import Encoding
from dcgl.compiler.heads import Head
from dcgl.compiler.records import Records
from dcgl.data.study import Study
from dcgl.model.options import Options
from dcgl.parallel import Progress
from dcgl.planner.guards import gappiest
from dcgl.planner.plan import FactorKey
from dcgl.units import Moments


def fit_recording(key: FactorKey, study: Study, records: Records, options: Options, progress: Progress) -> Head:
    present, weight = records.measured(gappiest(study, key)), records.weight * records.showing([], key.predictors)
    encodings = {name: Encoding.of(study.domains[name], records.values[name], weight) for name in key.predictors}
    moments, smooth = Moments("class", torch.stack([~present, present], 1).double()), {"conditioner": "splines"}
    task = Task(f"{key} recorded", key.predictors, moments, weight, options.updated(smooth))
    return regress([task], encodings, records, progress)[0].finish()
