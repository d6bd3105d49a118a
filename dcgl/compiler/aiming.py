"""Takes the bias of regularisation out of a factor, along the nodes that a query reads.

A conditioner that is best for prediction drops or shrinks what the data barely shows, and with it part of an effect. So
its residuals are fitted again, on the assigned node, its propensity and the nodes of the evidence. The residuals are
then balanced over the propensity, and an average is right to first order if either the fit or the propensity is. It is
the targeting step of van der Laan and Rubin (2006), with Little and An's (2004) spline of the propensity in place of
its inverse, which would let a few rows decide.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from dcgl.compiler.calibration import calibrated
from dcgl.compiler.conditioners.choice import regress
from dcgl.compiler.conditioners.regression import Task
from dcgl.compiler.corrections import Bumps, Columns, Corrected, Profile, Propensity
from dcgl.compiler.encoding import Encoding
from dcgl.compiler.factors import Factor
from dcgl.compiler.heads import Head, Noise
from dcgl.compiler.learning import rows_of
from dcgl.compiler.module import DeepCausalGraph
from dcgl.compiler.records import LONG, generator
from dcgl.compiler.refitting import Refit
from dcgl.planner.plan import Aim, FactorKey, Plan
from dcgl.store.outline import StandIn
from dcgl.units import Moments

MAX_PROFILES = 3
MAX_LEVELS = 24
PROPENSITY_BUMPS = 3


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
        role: aiming.corrected(head, head.noise, moments, weight * used)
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

    def corrected(self, head: Head, noise: Noise, moments: Moments, weight: Tensor) -> Head:
        records, profiles = self.module.records, [self.profile(name, weight) for name in self.names]
        propensity = self._propensity(head, weight) if self.names[0] in self.aim.assigned else None
        columns = Columns(profiles, propensity, head.encodings if self.aim.by_row else [])
        refit = Refit(head, noise, columns, self._predictors, weight, records)
        rng, has_rows = generator(records.seed, self.key, self.names), not isinstance(self.module.study.table, StandIn)
        return Corrected(head, columns, refit.fitted(moments.target, rng) if has_rows else refit.drawn(rng))

    def profile(self, name: str, weight: Tensor) -> Profile:
        records, place = self.module.records, self.key.predictors.index(name)
        encoding = Encoding.of(self.module.study.domains[name], records.values[name], weight, ranked=True)
        count = min(8, 2 + round(records.units**0.2 / 1.5))
        cuts = tuple(at for own, at in self.aim.cuts if own == name and not encoding.nominal)[: MAX_LEVELS - 1]
        found = Profile(place, encoding, name in self.aim.given, cuts=cuts)
        if cuts or encoding.nominal or 0 < len(encoding.levels) <= count:
            return found
        rows = records.sample(weight > 0, LONG)
        return replace(found, bumps=Bumps.over(encoding(records.values[name][rows])[:, -1], weight[rows], count))

    @cached_property
    def _predictors(self) -> list[Tensor]:
        return [self.module.records.values[name].nan_to_num()[None, None] for name in self.key.predictors]

    def _propensity(self, head: Head, weight: Tensor) -> Propensity | None:
        """The assigned node's own mean if the factor reads all that it does, else one fitted to what it does read."""
        name, module = self.names[0], self.module
        moved = module.study.graph.descendants([name])
        encodings = dict(zip(self.key.predictors, head.encodings, strict=True))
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
        rows = module.records.sample(weight > 0, LONG)
        raw = found.raw([each[..., rows] for each in self._predictors])[0, 0]
        if not raw.std(0).max() > 1e-6:
            return None
        if raw.shape[1] > 1:
            return found
        return replace(found, bumps=Bumps.over(raw[:, 0], weight[rows], PROPENSITY_BUMPS))
