"""Linear combinations of a regression's encoded columns, which join them as further features.

They add nothing to what least squares can fit. But a ridge or a prior shrinks each coefficient apart, and so would
remove an effect that needs many large ones, with its confounding. As a feature it needs one, and learners can bend it.
A number that another predictor nearly fixes, as a store does its price, is collinear with its mean in each level.
The difference of two amounts of one kind lets a step or a kink lie exactly where they are equal.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dcgl.estimation.weighted import group_sums
from dcgl.nn.encoding import Encoding

# These are local heuristics, set by judgement.
MAX_ROWS = 2**15
"""In how many records to look for collinearity."""
NEARLY_COLLINEAR = 0.01
"""The share of a column's variance that the earlier columns leave: a variance inflation factor of 100."""
EXACTLY_COLLINEAR = 1e-14
"""A combination of length 1 with less variance than this is rounding error, even of single precision."""
MIN_RESIDUAL_FREEDOM = 10
"""With fewer records to spare, columns may be collinear by chance."""
MAX_SHARE_OF_LINE = 0.25
"""A number's levels count as fixing a feature only if they leave at most this share of what a line in it leaves."""
COMPARED_ROWS, MAX_DIFFERENCES = 2**10, 4
"""In how many records to compare columns, and the most pairs of them that get a difference."""
MIN_SHARE, TIES_OVER_CHANCE = 0.03, 3
"""Two columns cross if each is the greater in over this share of the rows. They are often equal if their share of ties
passes so many times the share by chance, by as much."""
CLOSE = 0.5
"""Two columns are close if their root mean square difference is under this share of each one's standard deviation."""
_JITTER = 1e-11


def fixed_features(level: Tensor, columns: Tensor, variances: Tensor, trend: Tensor | None) -> Tensor:
    """[columns]: which of the standardised `columns` [records, columns] vary within the levels, but hardly.

    `level` [records] is numbered from 0, and `variances` are the columns'. If the levels are numbers, `trend` has
    their standardised values.
    """
    sizes = level.bincount()
    freedom = len(level) - len(sizes)
    if freedom < MIN_RESIDUAL_FREEDOM:
        return columns.new_zeros(columns.shape[1], dtype=torch.bool)
    means = group_sums(columns, level, len(sizes)).div_(sizes[:, None])
    within = means.index_select(0, level).sub_(columns).square_().sum(0) / freedom
    is_fixed = (within > EXACTLY_COLLINEAR) & (within < NEARLY_COLLINEAR * variances)
    if trend is None:
        return is_fixed
    for column in is_fixed.nonzero()[:, 0].tolist():
        beside_line = 1 - torch.stack([trend, columns[:, column]]).corrcoef()[0, 1] ** 2
        is_finer = len(columns[:, column].unique()) > len(sizes)
        is_fixed[column] = is_finer and bool(within[column] < MAX_SHARE_OF_LINE * beside_line)
    return is_fixed


def with_level_means(encoding: Encoding, values: Tensor, columns: Tensor, weight: Tensor) -> Encoding:
    """The encoding of `values` [records], with each value's means of `columns` [records, columns] as further ones."""
    used = weight > 0
    levels, level = values[used].unique(return_inverse=True)
    sums = group_sums(weight[used, None] * columns[used], level, len(levels))
    return encoding.with_level_means(levels, sums / group_sums(weight[used], level, len(levels))[:, None])


def collinear_residuals(columns: Tensor, share: Tensor) -> Tensor:
    """[columns, residuals]: for each column that the earlier ones nearly determine, the combination that they leave.

    `columns` [records, columns] are standardised, and `share` [records] sums to 1. This is Gram-Schmidt
    orthogonalisation, by way of Cholesky's factor. A column that is determined exactly gives none.
    """
    centred = columns - share @ columns
    covariance = centred.T * share @ centred
    jitter = _JITTER * covariance.diagonal().clamp(min=1)
    lower = torch.linalg.cholesky(covariance + jitter.diag())
    residuals = torch.linalg.solve_triangular(lower.T, lower.diagonal().diag(), upper=True)
    freedom = len(columns) - 1 - torch.arange(len(lower), device=lower.device)
    is_near = lower.diagonal().square() * len(columns) < NEARLY_COLLINEAR * freedom
    residuals = residuals[:, is_near & (freedom >= MIN_RESIDUAL_FREEDOM)]
    return residuals[:, share @ (centred @ residuals).square() > EXACTLY_COLLINEAR * residuals.square().sum(0)]


def often_equal(column: Tensor, others: Tensor) -> Tensor:
    """[others]: whether each of `others` [others, records] equals `column` in many shuffled records, but not all.

    A floor or a cap that they share does not count.
    """
    column = column.where((column > column.min()) & (column < column.max()), torch.nan)
    tied, by_chance = ((others == cells).double().mean(1) for cells in (column, column.roll(1)))
    differs = ((others - column).abs() > 0).any(1)
    return (tied > MIN_SHARE + TIES_OVER_CHANCE * by_chance) & differs


def comparable_pairs(values: Tensor) -> list[list[int]]:
    """The indices of a few pairs of `values` [columns, records] that are often equal, or that are close and cross.

    They are amounts of one kind, such as those paid and due, and much may turn on the sign of their exact difference.
    Those that are often equal come first, and then the closest.
    """
    deviations, distances = values.std(1), []
    for place, column in enumerate(values):
        others = values[place + 1 :]
        crosses = torch.minimum((others > column).double().mean(1), (others < column).double().mean(1)) > MIN_SHARE
        gap = (others - column).square().mean(1).sqrt() / deviations[place + 1 :].minimum(deviations[place])
        distances.append(torch.where(often_equal(column, others), 0, gap.where(crosses, torch.inf)))
    pairs = torch.triu_indices(len(values), len(values), 1, device=values.device).T
    distance, order = torch.cat(distances).sort(stable=True)
    return pairs[order[distance < CLOSE][:MAX_DIFFERENCES]].tolist()


def derive(
    encodings: Sequence[Encoding], columns: Tensor, weight: Tensor, sample: Tensor, cells: Sequence[Tensor]
) -> Tensor | None:
    """[1 + columns, derived features]: a constant and the weights of the encoded `columns`; or None if there are none.

    The features are the residuals of nearly collinear numbers, and the differences of comparable ones. The latter need
    `cells`, each predictor's values before encoding, which may be left empty. Both kinds are found in the shuffled
    records `sample`, and standardised under `weight`.
    """
    numbers, amounts = _numeric_columns(encodings)
    if len(numbers) < 2:
        return None
    picks = torch.eye(columns.shape[1], dtype=columns.dtype, device=columns.device)
    shares = weight[sample] / weight[sample].sum()
    combinations = picks[:, numbers] @ collinear_residuals(columns[sample] @ picks[:, numbers], shares)
    if cells and len(amounts) > 1:
        in_own_units = (picks * torch.cat([encoding.scale for encoding in encodings]))[[*amounts]]
        pairs = comparable_pairs(torch.stack([cells[place][sample[:COMPARED_ROWS]] for place in amounts.values()]))
        combinations = torch.column_stack([combinations, *(in_own_units[a] - in_own_units[b] for a, b in pairs)])
    if not combinations.numel():
        return None
    values, share = columns @ combinations, weight / weight.sum()
    centre = share @ values
    return torch.cat([-centre[None], combinations]) / (share @ (values - centre).square()).sqrt()


def _numeric_columns(encodings: Sequence[Encoding]) -> tuple[list[int], dict[int, int]]:
    """The encoded columns that are not indicators or seasons. And for each number or date with over two values, the
    column of its value, which gives the predictor's index."""
    numbers: list[int] = []
    amounts: dict[int, int] = {}
    first = 0
    for place, encoding in enumerate(encodings):
        last, is_date = first + encoding.width, encoding.calendar is not None
        if encoding.nominal or is_date:
            numbers += range(first, first + encoding.mean_columns)
            numbers += [last - 1] if is_date else []
        else:
            numbers += range(first, last)
        if (is_date or not encoding.nominal) and not encoding.is_binary:
            amounts[first + encoding.value_column] = place
        first = last
    return numbers, amounts
