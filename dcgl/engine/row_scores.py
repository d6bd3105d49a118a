"""Each row's doubly robust score: its own term in the one-step estimator of a mean."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dcgl.engine.debiasing.estimator import MAX_HELD, known_terms, nuisances_for, with_richer_fits
from dcgl.engine.debiasing.functionals import Summand
from dcgl.engine.debiasing.nuisances import Nuisances
from dcgl.engine.evaluation import Evaluation
from dcgl.engine.plug_in import Effort
from dcgl.engine.runner import Runner
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.nn.members import Members
from dcgl.planner.influence.derivation import Influence
from dcgl.planner.policies import validated_policies
from dcgl.planner.sweeps import Points

_ONE_POINT = Points()


@dataclass(frozen=True)
class RowScores:
    """One summand of a mean, such as one arm of an effect. Tensors are [points, records], from cross-fitted nuisances.

    With `mean` the weighted mean over the records, the summand is `mean(scores) / mean(evidence)`.
    """

    influence: Influence
    nuisances: Nuisances = field(repr=False)
    scores: Tensor
    evidence: Tensor
    """The score of the evidence alone. It is 1 if there is none."""
    regression: Tensor
    """The part of `scores` that is the fitted model's prediction, before any residual corrects it."""
    weights: Tensor
    """The inverse probability weights of the rows that show the outcome, times the evidence. The weights alone have
    mean 1, and are 0 outside the assigned arm."""
    outcomes: Tensor
    """The summand's expression on the record's own cells, where it has a weight."""
    population: Tensor
    """The part of `evidence` that goes with `regression`."""
    residuals: Tensor
    """`outcomes` less their regression on the record's own treatments and covariates. NaN where that is not known, or
    where the evidence follows the treatment."""

    @property
    def dataset(self) -> Dataset:
        """The records, with their weights and bootstrap multipliers."""
        return self.nuisances.dataset

    def propensity(self, treatment: str, level: float) -> Tensor | None:
        """[records]: the held-out chance of the level with this code, untruncated. None if no stage weighs by one."""
        key = self.influence.propensities.get(treatment)
        if key is None or not self.nuisances.store.study.domains[treatment].closed:
            return None
        return self.nuisances.chance(key, level)


@torch.no_grad()
def row_scores(
    measure: t.Measure, store: FactorStore, points: Points = _ONE_POINT, as_answered: bool = False
) -> list[RowScores]:
    """The scores of each summand of an `E` or a `P`, all on the same records; none if it has no influence function.

    They come from the ordinary fits, unless they are wanted `as_answered` and the answer has gone on to richer ones.
    """
    summands = store.planner_for(()).row_influences(measure)
    if not summands:
        return []
    evaluation = Evaluation(Runner.of(store), Effort(Members(), 0))
    known = {term: evaluation.value(term, points, {})[0].expand(points.size) for term in known_terms(summands)}
    nuisances = nuisances_for(measure, summands, store, bool(validated_policies(measure, store.study.graph)))
    chunks = torch.arange(points.size).split(max(1, MAX_HELD // len(nuisances.dataset)))

    has_refits = as_answered and any(key.high_capacity for key in store.fitted_keys)

    def scored(influence: Influence) -> RowScores:
        parts, used = [], nuisances
        for chunk in chunks:
            summand = Summand("E", influence, nuisances, {term: at[chunk] for term, at in known.items()}, len(chunk))
            columns = torch.stack(_columns(summand))
            if has_refits and (remedy := with_richer_fits(summand, summand.estimate())):
                richer, is_biased = remedy
                columns = torch.where(is_biased[:, None], torch.stack(_columns(richer)), columns)
                used = richer.nuisances
            parts.append(columns)
        return RowScores(influence, used, *torch.cat(parts, 1))

    return [scored(influence) for influence in summands]


def _columns(summand: Summand) -> tuple[Tensor, ...]:
    """The tensors of `RowScores`, at the widest bandwidth. Each stage's weights are scaled as in the estimator."""
    one_step = summand.of_mean()
    weight = summand.nuisances.dataset.weight
    scales = [(weight.sum() / weight / mass[0, :, None]).nan_to_num(0, 0, 0) for mass in one_step.masses]
    terms = [stage.totals[:, 0] * scale for stage, scale in zip(one_step.stages, scales, strict=True)]
    evidence, scores = torch.stack(terms).sum(0)
    outcome = one_step.stages[summand.influence.outcome]
    weights = outcome.given_evidence[0] * scales[summand.influence.outcome]
    of_evidence, of_outcome, baseline = outcome.residuals
    residuals = (of_outcome / baseline).where(of_evidence.abs() <= 1e-9 * baseline.abs(), torch.nan)
    return scores, evidence, terms[0][1], weights, outcome.values, terms[0][0], residuals
