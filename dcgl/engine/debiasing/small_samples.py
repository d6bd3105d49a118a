"""What keeps an interval honest where few rows, clusters or events carry an estimate."""

from dataclasses import dataclass

import torch
from scipy.special import gammaincinv
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.weighted import group_sums, multiplier_bootstrap
from dcgl.nn.seeds import generator, normal
from dcgl.stats.student import MAX_LEVERAGE, t_widening

FEW_CLUSTERS = 2.5
"""Two clusters of equal weight are too few, and three are not."""
LEAST_FREEDOM = 10
"""A judgement: uneven weights alone take the degrees of freedom no lower, since the light rows show the noise too."""
PSEUDO_EVENTS = 2.0
"""Where there is no event, the variance is that of so many, as in Agresti and Coull's interval (1998)."""
JEFFREYS = 0.5
"""The shape of Jeffreys's Gamma prior for a rate: half an event."""
FEW_EVENTS = 100
"""Up to so many events, each replicate gets the half event of Jeffreys's prior. Beyond, that changes nothing."""
BY_OUTCOME = 0.8
"""A judgement: if this share of the lightest rows are events, the rows were sampled by their outcome."""
OUTLYING, FEW_OUTLIERS = 4.0, 10
"""Judgements: an outlier's distance in standard deviations, and how many a subgroup must expect to be sure of some."""

SKEWED = 0.5
"""A judgement: residuals with less skewness than this have no tail that a sample could lack."""
TAIL_STRETCH, MAX_SKEWNESS = 0.75, 1.2
"""By how much the replicates' long side is stretched for each unit of their skewness, and the most of it that counts.
Hall's (1992) correction is half that, but a sample that lacks its large values understates its skewness too. Set by
simulating means and variances of LogNormal values."""


@dataclass(frozen=True)
class Leverage:
    """How some weights, [..., records], are spread over the independent units: the rows, or the clusters."""

    rows: Tensor
    """[...]: the effective number of rows."""
    inflation: Tensor
    """[..., records]: what widens each record's residual."""
    has_few_clusters: Tensor
    """[...]: whether fewer than three clusters carry the weight."""

    @classmethod
    def of(cls, weights: Tensor, dataset: Dataset) -> "Leverage":
        """Residuals are scaled as in HC2, and by Student's t at Satterthwaite's degrees of freedom, which a few
        heavy units make low (Bell and McCaffrey 2002)."""
        shares = weights / weights.sum(-1, keepdim=True)
        leverage = shares / dataset.count
        if dataset.cluster is not None:
            leverage = group_sums(shares, dataset.cluster, dataset.units, -1)[..., dataset.cluster]
        units = (1 / (shares * leverage).sum(-1)).nan_to_num(0)
        freedom = (units**-2 / (shares * leverage**3).sum(-1)).nan_to_num(0, 0, 0) - 1
        freedom = freedom.maximum((units - 1).clamp(max=LEAST_FREEDOM))
        student = t_widening(freedom.clamp(1, dataset.units - 1).cpu().numpy(), dataset.units - 1)
        inflation = units.new_tensor(student)[..., None] / (1 - leverage.clamp(0, MAX_LEVERAGE)).sqrt()
        return cls(effective_rows(weights, dataset), inflation, (units < FEW_CLUSTERS) & (dataset.cluster is not None))


def effective_rows(weights: Tensor, dataset: Dataset) -> Tensor:
    """Kish's effective sample size, from [..., records] to [...]. It is 0 where no record has any weight."""
    shares = weights / weights.sum(-1, keepdim=True)
    return (1 / (shares * (shares / dataset.count)).sum(-1)).nan_to_num(0)


def with_long_tail(moves: Tensor) -> Tensor:
    """The `moves` [replicates, points] of a moment, stretched on their long side if they are clearly skewed.

    A skewed sample whose mean is too low has too low a variance as well, so that its interval would fall short.
    """
    skewness = _skewness(moves)
    # The non-negative garrote, at two standard errors of a Normal sample's skewness.
    skewness = (skewness * (1 - 4 * 6 / len(moves) / skewness**2).clamp(min=0)).nan_to_num(0, 0, 0)
    return moves * (1 + TAIL_STRETCH * (skewness * moves.sign()).clamp(0, MAX_SKEWNESS))


def is_skewed(residuals: Tensor) -> Tensor:
    """[points]: whether the finite `residuals`, [points, records], have a skewness beyond ± `SKEWED`."""
    return _skewness(residuals.where(residuals.isfinite(), torch.nan).T).abs() > SKEWED


def _skewness(values: Tensor) -> Tensor:
    centred = values - values.nanmean(0)
    return centred.pow(3).nanmean(0) / centred.square().nanmean(0) ** 1.5


def lacks_outliers(outcomes: Tensor, weights: Tensor, rows: Tensor, error: Tensor, dataset: Dataset) -> Tensor:
    """[points]: whether a mean may have missed the table's outliers by chance, which would cost over its `error`.

    `outcomes` and the mean's `weights` are [points, records], and `rows` is its effective number of rows.
    """
    shares, of_table = weights / weights.sum(-1, keepdim=True), dataset.weight / dataset.weight.sum()
    deviations = outcomes.nan_to_num(0, 0, 0)
    deviations = deviations - (deviations @ of_table)[:, None]
    outliers = deviations.abs() * (deviations.square() > OUTLYING**2 * (deviations.square() @ of_table)[:, None])
    shortfall = outliers @ of_table - (shares * outliers).sum(-1)
    return (shortfall > error) & (rows * ((outliers > 0).double() @ of_table) < FEW_OUTLIERS)


def with_rare_events(
    value: Tensor,
    moves: Tensor,
    outcomes: Tensor,
    weights: Tensor,
    rows: Tensor,
    dataset: Dataset,
    greatest: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A mean of outcomes that nearly all have one value, whose residuals therefore show too little variance.

    Any other value is an event. Each replicate gains a random number of pseudo-events, which are worth more if events
    lie in few clusters or weights are uneven. `value` and the effective `rows` are [points], `moves` is [replicates,
    points], and the others are [points, records]. Where no record has an event, one is taken to be of the `greatest`
    size, [points], if that is known. Returns the value, which is exact if the records that count all agree; the moves;
    and the effective number of events.
    """
    outcomes, shares = outcomes.nan_to_num(0), weights.abs() / weights.abs().sum(-1, keepdim=True)
    mean = (shares * outcomes).sum(-1, keepdim=True)
    nearest = outcomes.gather(1, torch.where(shares > 0, (outcomes - mean).abs(), torch.inf).argmin(-1, keepdim=True))
    share_of_nearest, share_of_zero = ((shares * (outcomes == each)).sum(-1, keepdim=True) for each in (nearest, 0))
    mode = torch.where(share_of_nearest > share_of_zero, nearest, 0)
    is_event = outcomes != mode
    events = rows * (shares * is_event).sum(-1)
    # Where no record at all has an event, the outcome is taken to be an indicator if it can be one.
    size = ((outcomes - mode).abs().sum(-1) / is_event.sum(-1)).nan_to_num(1) * (is_event.any(-1) | is_indicator(mode))
    size = size if greatest is None else torch.where(is_event.any(-1), size, greatest)

    low, high = outcomes.aminmax(dim=-1)
    value = torch.where(is_indicator(outcomes), value.clamp(low, high), value)
    value, moves = torch.where(events == 0, mode[:, 0], value), moves * (events > 0)
    # The cells of a censored outcome are alike within a cluster whose follow-up ends early, with no bunching of events.
    design_effect = _weight_ratio(shares, is_event, dataset)
    design_effect *= _overdispersion(is_event, dataset) if greatest is None else 1
    if (is_rare := (events < FEW_EVENTS * design_effect) & (events <= rows / 2)).any():
        ranks = _uniforms(weights, dataset)
        prior = moves.new_tensor(gammaincinv(JEFFREYS, ranks.cpu().numpy())) * (mean - mode)[:, 0].sign()
        added = torch.where(events == 0, PSEUDO_EVENTS**0.5 * torch.special.ndtri(ranks), prior)
        moves = moves + torch.where(is_rare, size * added / (rows / design_effect + PSEUDO_EVENTS), 0)
    return value + 0.0, moves, events


def _weight_ratio(shares: Tensor, is_event: Tensor, dataset: Dataset) -> Tensor:
    """[points]: the weight of an event that the sample missed by chance, over that of an effective row.

    A missed event costs most among the rows that give the most variance (after Fay and Feuer 1997). But in a
    case-control study a row that had an event would have been sampled as a case, with a case's weight.
    """
    of_one_row = if_event = shares / dataset.count.clamp(min=1)
    sampling = dataset.weight / dataset.count
    if sampling.max() > 2 * sampling.min():
        case_weight = (sampling * is_event).amax(-1, keepdim=True) * (1 + 1e-9)
        events, light = ((rows * dataset.count).sum(-1, keepdim=True) for rows in (is_event, sampling <= case_weight))
        if_event = of_one_row * torch.where(events > BY_OUTCOME * (light + 1), case_weight / sampling, 1).clamp(max=1)
    of_missed_event = (shares * if_event**2).sum(-1) / (shares * if_event).sum(-1)
    return (of_missed_event / (shares * of_one_row).sum(-1)).nan_to_num(1)


def _overdispersion(is_event: Tensor, dataset: Dataset) -> Tensor | float:
    """[points]: how many events come together, by the variance of the clusters' counts over their mean."""
    if dataset.cluster is None:
        return 1.0
    counts, sizes = (group_sums(rows * dataset.count, dataset.cluster, dataset.units, -1) for rows in (is_event, 1))
    total = counts.sum(-1, keepdim=True)
    return ((counts - total * sizes / sizes.sum()).square() / total).sum(-1).nan_to_num(1).clamp(min=1)


def is_indicator(outcomes: Tensor) -> Tensor:
    """Whether they are all 0 or 1 along the last axis; or 0 or -1, as in a summand that is subtracted."""
    return ((outcomes == 0) | (outcomes == 1)).all(-1) | ((outcomes == 0) | (outcomes == -1)).all(-1)


def _uniforms(weights: Tensor, dataset: Dataset) -> Tensor:
    """[replicates, points]: uniform numbers that two estimates share as far as they rest on the same records."""
    noisy = weights * normal(weights.shape[-1:], generator(dataset.seed, "pseudo-events"), weights)
    return mid_ranks(multiplier_bootstrap(dataset.multipliers, noisy))


def mid_ranks(values: Tensor) -> Tensor:
    """Each value's rank along the first axis, as a share strictly between 0 and 1."""
    return (values.argsort(0).argsort(0).double() + 0.5) / len(values)
