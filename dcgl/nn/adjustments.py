"""Adjustments of a fitted predictor: model averaging in one arm, and model-selection uncertainty in its replicates."""

from collections.abc import Sequence

from torch import Tensor, nn

from dcgl.nn.encoding import Encoding
from dcgl.nn.interpolation import RawFunction
from dcgl.nn.members import Members
from dcgl.nn.predictor import Adjustment, Output, Predictor


class ArmMixture(Adjustment):
    """Where one predictor has one level, the mean is a convex combination of the pooled fit and fits to that arm.

    An *effect* adds to the pooled linear predictor at the reference level. Any other fit is the arm's mean outright.
    Between two numeric levels, the mixture fades into the pooled fit.
    """

    def __init__(
        self,
        position: int,
        encoding: Encoding,
        level: int,
        reference: int,
        fits: Sequence[Predictor],
        effects: int,
        shares: Tensor,
    ) -> None:
        """`level` and `reference` index the levels of `encoding`, which is that of the predictor at `position`.

        The `fits` read the other predictors, and the first so many are `effects`. `shares` is [members, fits], and the
        pooled fit has what is left of 1.
        """
        super().__init__()
        self.position, self.encoding, self.level, self.reference = position, encoding, level, reference
        self.fits, self.effects = nn.ModuleList(fits), effects
        self.shares = nn.Buffer(shares)

    def forward(self, raw_of: RawFunction, output: Output, predictors: Sequence[Tensor], members: Members) -> Tensor:
        raw, before, after = raw_of(predictors, members), predictors[: self.position], predictors[self.position + 1 :]
        index, onward = self.encoding.between(predictors[self.position])
        membership = (1 - (index + onward - self.level).abs()).clamp(min=0)[..., None]
        if not membership.any():
            return raw
        shares, pooled = self.shares[: members.size], output(raw)
        if shares[:, : self.effects].any():
            baseline = raw_of([*before, self.encoding.levels[self.reference].view(1, 1, 1), *after], members)
        mean = pooled
        for number, (fit, share) in enumerate(zip(self.fits, shares.T, strict=True)):
            if share.any():
                fitted = fit([*before, *after], members)
                fitted = output(baseline + fitted[..., None]) if number < self.effects else fitted
                mean = mean + share.view(-1, *[1] * (pooled.ndim - 1)) * (fitted - pooled)
        return raw.lerp(output.link(mean), membership.to(raw.dtype))

    def differs_among(self, folds: int) -> bool:
        return any(fit.differs_among(folds) for fit in self._predictors)

    def pooled(self, folds: int) -> "ArmMixture":
        fits, shares = [fit.pooled(folds) for fit in self._predictors], self.shares[:1].clone()
        return ArmMixture(self.position, self.encoding, self.level, self.reference, fits, self.effects, shares)

    @property
    def _predictors(self) -> list[Predictor]:
        return [fit for fit in self.fits if isinstance(fit, Predictor)]


class CandidateShift(Adjustment):
    """Shifts each replicate by a random multiple of the gap from its fold's fit to a candidate that was not chosen."""

    def __init__(self, predictor: Predictor, multiples: Tensor) -> None:
        """`predictor` has a member for each fold, and no replicates. `multiples` is [members], and 0 for the folds."""
        super().__init__()
        self.predictor = predictor
        self.multiples = nn.Buffer(multiples)

    def forward(self, raw_of: RawFunction, output: Output, predictors: Sequence[Tensor], members: Members) -> Tensor:
        raw, folds = raw_of(predictors, members), members.folds
        if not members.rounds:
            return raw
        candidate = self.predictor.raw([values[:folds] for values in predictors], Members(folds))
        gap = output.confined(candidate) - output.confined(raw[:folds])
        multiples = self.multiples[: members.size].view(-1, folds, 1, 1, 1)
        return raw.unflatten(0, (-1, folds)).addcmul(multiples, gap).flatten(0, 1)
