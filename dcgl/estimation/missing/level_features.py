"""What stands for a name of many levels in the imputation models, which have no room for a column for each."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.weighted import group_sums
from dcgl.nn.encoding import Encoding

PRIOR_ROWS = 1.0
"""By how many rows at the overall mean a level's mean is shrunk."""


def leave_one_out_means(name: str, encodings: Mapping[str, Encoding], dataset: Dataset) -> Tensor:
    """[records, columns]: the mean of each encoded column over the other rows that have the record's level of `name`.

    A random effect's best linear prediction is linear in these. With the row's own cells in them they would predict
    the cells that are present better than those that are missing.
    """
    levels, level = dataset.values[name].unique(return_inverse=True)
    means = []
    for other, encoding in encodings.items():
        values = dataset.values[other]
        weight = (dataset.weight * ~values.isnan())[:, None]
        parts = torch.cat([weight, weight * encoding(values).nan_to_num()], 1)
        others = group_sums(parts, level, len(levels))[level] - parts / dataset.count[:, None]
        means.append(others[:, 1:] / (others[:, :1] + PRIOR_ROWS))
    return torch.cat(means, 1)
