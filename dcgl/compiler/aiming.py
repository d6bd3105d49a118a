"""Takes the bias of regularisation out of a factor, along the nodes that a query reads.

A conditioner that is best for prediction drops or shrinks what the data barely shows, and with it part of an effect. So
its residuals are fitted again, on the assigned node, its propensity and the nodes of the evidence. The residuals are
then balanced over the propensity, and an average is right to first order if either the fit or the propensity is. It is
the targeting step of van der Laan and Rubin (2006), with Little and An's (2004) spline of the propensity in place of
its inverse, which would let a few rows decide.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, zip_longest
from math import inf

import torch
from torch import Tensor

from dcgl.compiler.calibration import calibrated
from dcgl.compiler.conditioners.choice import regress
from dcgl.compiler.conditioners.regression import Task
from dcgl.compiler.corrections import Bumps, Columns, Corrected, Profile, Propensity
from dcgl.compiler.encoding import Encoding
from dcgl.compiler.factors import Factor
from dcgl.compiler.heads import Head
from dcgl.compiler.learning import rows_of
from dcgl.compiler.losses import LOSSES, Relative
from dcgl.compiler.module import DeepCausalGraph
from dcgl.compiler.newton import Problem
from dcgl.compiler.records import Members, generator
from dcgl.planner.plan import Aim, FactorKey, Plan
from dcgl.store.outline import StandIn
from dcgl.units import Moments

MISSED = 5.0
"""The prior variance of what a fit may have missed in a part of the data, over the sampling variance there."""
MISSED_BY_ROW = 3.0
"""The same for all the interactions together, in the answer for one row. They widen its interval and do not move it."""
MAX_PROFILES = 3
MAX_LEVELS = 24
PROPENSITY_BUMPS = 3
_CHUNK = 2**21


def factors_of(plan: Plan, module: DeepCausalGraph) -> dict[FactorKey, Factor]:
    """The plan's factors, corrected for what it asks."""
    factors, known = module.factors_for(plan.factors), module.learned.aimed
    if plan.aim is None:
        return factors
    for key, factor in factors.items():
        if (key, plan.aim) not in known:
            known[key, plan.aim] = _aimed(factor, key, plan.aim, module)
    return {key: known[key, plan.aim] for key in factors}


def _aimed(factor: Factor, key: FactorKey, aim: Aim, module: DeepCausalGraph) -> Factor:
    study, node = module.study, module.study.graph.nodes[key.target]
    usable = [
        name for name in key.predictors if not (own := study.domains[name]).nominal or len(own.levels) <= MAX_LEVELS
    ]
    assigned, moved, given = (
        [each for each in usable if each in group] for group in (aim.assigned, aim.moved, aim.given)
    )
    names = list(dict.fromkeys([*(assigned or moved[:1]), *given, *moved]))[:MAX_PROFILES]
    if not names or module.latent_districts:
        return factor
    records, aiming = module.records, _Aiming(key, aim, names, module)
    weight, value = records.weight * rows_of(key, study, records), records.values[key.target]
    heads = {
        role: aiming.corrected(head, moments, weight * used)
        for role, (moments, used) in factor.regressions(value, node.written).items()
        if isinstance(head := factor.heads[role], Head) and head.noise
    }
    factor = factor.with_heads(heads) if heads else factor
    chosen = not (node.distribution or factor.candidate.is_finite or isinstance(study.table, StandIn))
    if not (chosen and key.target in aim.shaped):
        return factor
    columns = [records.values[name] for name in (*key.predictors, key.target)]
    return calibrated(factor, aiming.profile(names[0], weight), columns, weight, records)


@dataclass(frozen=True)
class _Aiming:
    key: FactorKey
    aim: Aim
    names: list[str]
    module: DeepCausalGraph

    def corrected(self, head: Head, moments: Moments, weight: Tensor) -> Head:
        assert head.noise is not None
        records, columns = self.module.records, self._columns(head, weight)
        blocks = [each[0, 0] for each in columns.blocks(self._predictors)]
        prior = head.noise.variance * self._prior(blocks, weight)
        rng, outputs = generator(records.seed, self.key, self.names), head.coefficients.shape[2]
        moves = torch.randn(records.members.size, outputs, len(prior), generator=rng, dtype=torch.float64)
        moves *= prior.nan_to_num(posinf=0).sqrt() * (torch.arange(len(moves)) >= records.members.folds)[:, None, None]
        if not isinstance(self.module.study.table, StandIn):
            design = torch.cat(blocks[:1] if self.aim.by_row else blocks, 1).double()
            fitted = self._fitted(head, moments, weight, design, prior[: design.shape[1]], self._doubt(blocks, weight))
            moves[..., : design.shape[1]] = fitted
        return Corrected(head, columns, moves)

    def profile(self, name: str, weight: Tensor) -> Profile:
        records, place = self.module.records, self.key.predictors.index(name)
        encoding = Encoding.of(self.module.study.domains[name], records.values[name], weight, ranked=True)
        count = min(8, 2 + round(records.units**0.2 / 1.5))
        cuts = tuple(at for own, at in self.aim.cuts if own == name and not encoding.nominal)[: MAX_LEVELS - 1]
        if cuts or encoding.nominal or 0 < len(encoding.levels) <= count:
            return Profile(place, encoding, cuts=cuts)
        return Profile(place, encoding, Bumps.over(encoding(self._predictors[place][0, 0])[:, -1], weight, count))

    @cached_property
    def _predictors(self) -> list[Tensor]:
        return [self.module.records.values[name].nan_to_num()[None, None] for name in self.key.predictors]

    def _columns(self, head: Head, weight: Tensor) -> Columns:
        profiles = [self.profile(name, weight) for name in self.names]
        propensity = self._propensity(head, weight) if self.names[0] in self.aim.assigned else None
        return Columns(profiles, propensity, head.encodings if self.aim.by_row else None)

    def _propensity(self, head: Head, weight: Tensor) -> Propensity | None:
        """The assigned node's own mean if the factor reads all that it does, else one fitted to what it does read."""
        name, module = self.names[0], self.module
        moved, encodings = (
            module.study.graph.descendants([name]),
            dict(zip(self.key.predictors, head.encodings, strict=True)),
        )
        others = tuple(each for each in self.key.predictors if each not in moved)
        if not others or isinstance(module.study.table, StandIn):
            return None
        key, own = next(((key, own) for key, own in module.learned.own.items() if key.target == name), (None, None))
        if key and own and {*key.predictors} <= {*others} and "mean" in own.heads:
            others, mean = key.predictors, own.heads["mean"]
        else:
            values, encoding = module.records.values[name].nan_to_num(), encodings[name]
            moments = Moments("squared", encoding(values)[:, -1])
            if encoding.nominal or len(encoding.levels) == 2:
                moments = Moments("class", (values[:, None] == encoding.levels).double())
            conditioner = "linear" if moments.target[0].numel() > 2 else "splines"
            task = Task(f"{name} propensity", others, moments, weight, replace(module.options, conditioner=conditioner))
            mean = regress([task], encodings, module.records, module.progress)[0].finish()
        assert isinstance(mean, Head)
        found = Propensity(mean, tuple(map(self.key.predictors.index, others)))
        raw = found.raw(self._predictors)[0, 0]
        if not raw.std(0).max() > 1e-6:
            return None
        return replace(found, bumps=Bumps.over(raw[:, 0], weight, PROPENSITY_BUMPS)) if raw.shape[1] == 1 else found

    def _prior(self, blocks: list[Tensor], weight: Tensor) -> Tensor:
        """Each column's prior variance, in units of the variance of an overall mean. The plain columns have none."""
        plain, lead, *crossed = blocks
        least = 1 / self.module.records.units

        def rarities(block: Tensor) -> Tensor:
            return 1 / (weight @ block.double() / weight.sum()).clamp(min=least)

        rarity = rarities(lead).clamp(
            max=inf if self.names[0] in self.aim.given or lead.shape[1] == 2 else 10 * lead.shape[1]
        )
        parts = [torch.full((plain.shape[1],), torch.inf), MISSED * rarity * (not self.aim.by_row)]
        for block, name in zip_longest(crossed, [] if self.aim.by_row else self.names[1:]):
            cells = block.shape[1] // lead.shape[1]
            even = rarity.repeat_interleave(cells) * (MISSED_BY_ROW / cells if self.aim.by_row else MISSED * cells)
            # A group that is asked about speaks for itself, however few its rows.
            parts.append(even.maximum(MISSED * rarities(block)) if name in self.aim.given else even)
        return torch.cat(parts)

    def _doubt(self, blocks: list[Tensor], weight: Tensor) -> Tensor:
        """What widens each record's residual as Student's t would, if its part of the data has only a few rows."""
        records, given = self.module.records, [name in self.aim.given for name in self.names[1:]]
        counts = records.count * (weight > 0) * records.units / records.count.sum()
        parts = [each.double() for each in (blocks[1], *compress(blocks[2:], given))]
        leverage = torch.stack([each @ (1 / (counts @ each).clamp(min=2)) for each in parts]).amax(0)
        return (1 - leverage.clamp(max=0.5)) ** -2

    def _fitted(
        self, head: Head, moments: Moments, weight: Tensor, design: Tensor, prior: Tensor, doubt: Tensor
    ) -> Tensor:
        """The coefficients of every member. Each corrects its own member of the head, and so undoes its error."""
        records, own = self.module.records, head.output.loss
        assert head.noise is not None
        raw = torch.cat([each.mean(0) for _, each in self._raws(head, Members(records.members.folds))])
        raw = raw.clamp(head.output.low, head.output.high)
        target = head.output.standardised(moments.target, weight)
        # Unlike the Gamma loss, the Poisson one makes the residuals add up to 0 in the target's own units.
        loss = LOSSES["count"] if isinstance(own, Relative) else own
        information = weight @ loss.derivatives(raw, target)[1].mean(1)
        ridge = (head.noise.variance * information / prior).clamp(min=loss.ridge)
        problem = Problem(design, target, loss, ridge, design.new_zeros(target.shape[1], len(ridge)), raw)
        whole = problem.solve(weight[None], problem.prior[None])[0]

        shifts = ((rows, each - raw[rows]) for rows, each in self._raws(head, records.members))
        members, fitted = whole + problem.answering(whole, weight, shifts), problem.raw(whole[None])[0]
        # Residuals of the rows that were fitted are smaller than those of new ones.
        flattery = head.noise.deviance * weight.sum() / (weight @ own.deviance(fitted, target) + 1e-300)
        rng, excess = (
            generator(records.seed, self.key, "aim"),
            records.excess * (doubt * flattery.clamp(1, 4).sqrt()).float(),
        )
        members[records.members.folds :] += problem.replicates(whole, weight, fitted, excess, rng)
        return members

    def _raws(self, head: Head, members: Members) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, _CHUNK // max(members.size, head.width))
        for rows in (slice(start, start + size) for start in range(0, len(self.module.records), size)):
            raw = head.raw([each[..., rows] for each in self._predictors], members)[:, 0]
            yield rows, raw.clamp(head.output.low, head.output.high)
