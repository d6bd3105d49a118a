"""A district fitted with no latent: each node given the earlier ones and what they read (Tian and Pearl 2002).

Nothing in it is hard to train, so it shows what likelihood a fit of the latents should reach.
It holds in the rows where no experiment touches the district.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.factors import FactorFitter
from dcgl.estimation.latent.district import District
from dcgl.estimation.latent.likelihood import present_loglk
from dcgl.identify.formulas import Regime
from dcgl.model.options import Options
from dcgl.nn.family import FamilySpec
from dcgl.nn.members import Members
from dcgl.parallel import Progress
from dcgl.planner.plan import FactorKey


@dataclass(frozen=True)
class Baseline:
    """The cross-fitted likelihood of a district's factorisation."""

    families: dict[str, FamilySpec]
    """The family that suits each observed node."""
    weight: Tensor
    """[records], and 0 where it does not hold."""
    loglk: Tensor
    """[records], lowered so that its mean is the held-out one."""
    is_linear: bool
    """Whether it holds in every row, with means that are all linear."""

    @classmethod
    def of(cls, district: District, dataset: Dataset, options: Options, progress: Progress) -> "Baseline":
        graph, nodes, keys = district.graph, dict(district.graph.nodes), []
        for index, name in enumerate(district.observed):
            earlier = [other for other in district.observed[:index] if not dataset.values[other].isnan().any()]
            reads = district.upstream([name, *earlier]) & district.recorded
            keys.append(FactorKey(name, graph.ordered([*earlier, *reads]), Regime(free=district.settable)))
            if distribution := nodes[name].distribution:
                # A family that is put together from others has little left of it without what is written out.
                plain = not FamilySpec.of(distribution).is_flexible and distribution.family not in ("Uniform", "Point")
                nodes[name] = replace(nodes[name], distribution=replace(distribution, written=()) if plain else None)
        study = replace(district.study, graph=replace(graph, nodes=nodes))
        automatic = options.updated({"conditioner": "auto"})
        factors = (
            FactorFitter(study, dataset, dict.fromkeys(keys, automatic), progress, simple_only=True)
            .fit_means()
            .finish()
        )

        weight = dataset.weight * dataset.showing(district.settable)
        share, total = weight / weight.sum(), torch.zeros_like(dataset.weight)
        for key, factor in factors.items():
            value = dataset.values[key.target]
            predictors = [dataset.values[name].view(1, 1, -1) for name in key.predictors]
            loglk = present_loglk(factor(predictors, {}, Members(dataset.members.folds)), value).mean((0, 1))
            loglk = loglk.nan_to_num(0, 0, 0)
            total += loglk - share @ loglk + factor.quality.heldout_loglik * share[~value.isnan()].sum()
        families = {
            key.target: replace(factor.family, empirical=False, winsor_limits=None, mean_limits=None)
            for key, factor in factors.items()
        }
        means = [fit.predictor(role) for fit in factors.values() for role in fit.predictors if role != "spread"]
        is_linear = not district.settable and all(mean.conditioner in ("constant", "linear") for mean in means)
        return cls(families, weight, total, is_linear)
