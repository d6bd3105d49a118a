"""The store of factors: all the fitting that a model and its queries need, done on demand and once."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dcgl.data.history import without_first_period
from dcgl.diagnostics import DcglError, Span, error, listed
from dcgl.estimation.crossfit import CrossFit
from dcgl.estimation.dataset import LONG, Dataset, dataset_of
from dcgl.estimation.factors import FactorFitter, rows_of
from dcgl.estimation.instruments import SlopeEstimate, estimate_slope
from dcgl.estimation.latent.fitting import DistrictFit, fit_latents
from dcgl.estimation.missing.graph import ImputationGraph
from dcgl.estimation.missing.missingness import fit_missingness
from dcgl.estimation.missing.stochastic_em import imputed
from dcgl.estimation.outline import StandIn
from dcgl.estimation.parameters import ParamLikelihood
from dcgl.estimation.policies.learned import LearnedPolicy
from dcgl.estimation.weighted import support
from dcgl.model.graph import Node
from dcgl.model.options import Options
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.nn.written import written_of
from dcgl.parallel import LocalCache, Progress, parallel_map
from dcgl.planner.estimand import Slope
from dcgl.planner.plan import FactorKey, Plan
from dcgl.planner.planner import Planner
from dcgl.units.base import Written

T = TypeVar("T")

_CPU = torch.device("cpu")
_HELD_OUT_PARAMS = ("held_out_params",)


@dataclass
class Learned:
    """All that a store has fitted. A saved fit holds it, so only `unsaved` may have an entry for each row."""

    members: Members | None = None
    """The leading axis of every estimate. It is settled when the table is first read."""

    node_factors: dict[FactorKey, Factor] = field(default_factory=dict)
    """Each node's distribution given its parents, which is called its own factor, if it has been fitted yet."""
    params: dict[str, Tensor] = field(default_factory=dict)
    """Each `param`, as [members]."""
    districts: list[DistrictFit] = field(default_factory=list)
    """How well each district with latents is fitted."""

    query_fits: dict[Hashable, Any] = field(default_factory=dict)
    """All else that queries have needed: other conditional distributions, out-of-fold models, debiased estimates."""
    unsaved: dict[Hashable, Any] = field(default_factory=dict)
    """What queries have needed and a saved fit must not hold. `FactorStore.once` fills this and `query_fits`."""


class FactorStore:
    """Fits a model's nodes, and whatever else its queries need, when they first need it.

    Each estimate is fitted alone and depends on its key alone, so no answer depends on which other queries were asked.
    Only nodes that share a latent, a `param` or a network's hidden layers (its trunk) are fitted together, at the
    start. `get` gives a factor fitted to all the rows, and `cross_fit` its out-of-fold models too.
    """

    def __init__(
        self,
        planner: Planner,
        options: Options,
        progress: Progress,
        learned: Learned | None = None,
        device: torch.device = _CPU,
        synthetic: bool = False,
    ) -> None:
        """What was `learned` earlier from the same data is not fitted again."""
        self.options, self.progress, self.device = options, progress, device
        self.study = planner.observed
        self.declared = planner.study
        """The study with its latents, which `study` has only if they are fitted."""
        self.synthetic = synthetic
        """Whether it only draws new rows. Those need no intervals, so further factors get one round of replicates."""
        self.learned = learned or Learned()
        self.policies: dict[str, LearnedPolicy] = {}
        """The policies that plans may apply. The engine learns them, from this store or another of the same rows."""
        self._planner = planner
        self._unfinished = LocalCache()
        """For a factor of which only the mean is fitted, the regressions so far, in case its shape is needed too."""
        self._extents: dict[tuple[str, bool], Tensor] = {}
        unknown = [node for node in self.study.graph.nodes.values() if node.is_learned]
        if unknown and self.study.table is None:
            message = f"{listed(node.name for node in unknown)} must be learned, and the model has no data"
            hint = 'add: data "table.csv"; or pass --data; or write every parameter out'
            raise error("no-data", unknown[0].span, message, hint)
        if learned is None and not self.has_rows:
            raise _needs_data(Span(self.study.graph.source), "a fit of its own")
        if learned is None and unknown and (planner.fits_latents or self._joint_nodes):
            self._fit_joint_nodes()

    @cached_property
    def own_keys(self) -> dict[str, FactorKey]:
        """The key of each learned node's own factor, in causal order."""
        return self._planner.keys | {key.target: key for key in self.learned.node_factors}

    def own_factors(self) -> dict[FactorKey, Factor]:
        """Each learned node's own factor. This fits those that no query has needed yet."""
        factors = self.factors_for(self.own_keys.values())
        return {key: factors[key] for key in self.own_keys.values()}

    def is_own(self, key: FactorKey) -> bool:
        """Whether it is a node's factor in the model itself, and not a further one that only some query needs."""
        return self.own_keys.get(key.target) == key

    @property
    def params(self) -> dict[str, Tensor]:
        return self.learned.params

    @property
    def held_out_params(self) -> dict[str, Tensor]:
        """Each `param`'s estimate without each fold, as [folds]. A saved fit has none."""
        return self.learned.unsaved.get(_HELD_OUT_PARAMS, {})

    @property
    def latent_districts(self) -> list[DistrictFit]:
        return self.learned.districts

    @property
    def fitted_keys(self) -> list[FactorKey]:
        """The keys of all the factors that have been fitted so far."""
        return [*self.learned.node_factors, *(key for key in self.learned.query_fits if isinstance(key, FactorKey))]

    @property
    def fits_latents(self) -> bool:
        """Whether it serves `assuming model`."""
        return self._planner.fits_latents

    @property
    def has_rows(self) -> bool:
        """False for a saved fit without its data, whose table only stands in for the rows."""
        return not isinstance(self.study.table, StandIn)

    def once(self, key: Hashable, fit: Callable[[], T], saved: bool = True) -> T:
        """The estimate under this key, which `fit` makes on first use.

        The cache keeps it, and so does a saved fit if it is `saved`. Both need its classes in `dcgl.store.schema`.
        """
        estimates = self.learned.query_fits if saved else self.learned.unsaved
        if key not in estimates:
            with torch.no_grad():
                estimates[key] = fit()
        return estimates[key]

    def require_rows(self, span: Span, what: str) -> None:
        """Raises an error in a saved fit that lacks its table. `what` is the estimate that needs the rows."""
        if not self.has_rows:
            raise _needs_data(span, what)

    def get(self, key: FactorKey) -> Factor:
        """The factor, fitted to all the rows."""
        return self.factors_for([key])[key]

    def factors_for(self, keys: Iterable[FactorKey]) -> dict[FactorKey, Factor]:
        """The factors, in the order of their keys. Those that are new are fitted now, spread over the workers."""
        keys = sorted(keys)
        for fits in parallel_map(self._fit_alone, [key for key in keys if not self._serving_key(key)].copy):
            self._keep(fits)
        serving = {key: self.resolved(key) for key in keys}
        return {key: self._dict_for(serving_key)[serving_key] for key, serving_key in serving.items()}

    def factors_of(self, plan: Plan) -> dict[FactorKey, Factor]:
        """A plan's factors, by its own keys. Of those whose shape it does not read, only the mean is fitted."""
        needed = {key: replace(key, mean_only=key not in plan.shaped) for key in plan.factors}
        factors = self.factors_for(needed.values())
        return {key: factors[needed_key] for key, needed_key in needed.items()}

    def resolved(self, key: FactorKey) -> FactorKey:
        """The key under which the factor is kept, once it is fitted."""
        if not self._serving_key(key):
            self._keep(self._fit_alone(key))
        return self._serving_key(key) or key

    def cross_fit(self, key: FactorKey) -> CrossFit[Factor]:
        """The factor, with the models that have not seen each fold. Those that a saved fit lacks are trained now.

        There are none for a factor that was fitted with latents, nor for a stand-in, whose rows no fit has seen.
        """
        key = self.resolved(key)
        whole = self.get(key)
        if not self.has_rows or (self.is_own(key) and key.target in self._beside_latents):
            return CrossFit(whole)
        return CrossFit(whole, self.once(self._fold_models_key(key), lambda: self._fit_alone(key)[key].folds))

    def param(self, name: str, members: Members) -> Tensor:
        """The value of a `param` for each member."""
        return self.params[name][: members.size]

    def slope(self, slope: Slope) -> SlopeEstimate:
        """The estimate of a slope from its instruments."""

        def fit() -> SlopeEstimate:
            if not self.has_rows:
                raise _needs_data(slope.span, f"the slope of {slope.effect} on {slope.cause}")
            dataset = self.full_dataset if slope.effect in self.imputation_graph.left else self.dataset
            return estimate_slope(slope, self.study, dataset, self.options, self.progress)

        return self.once(slope, fit)

    def missingness(self, key: FactorKey) -> Predictor:
        """The missingness model of a factor: the chances that a row lacks and has its cells, given its predictors."""

        def fit() -> Predictor:
            if not self.has_rows:
                raise _needs_data(self._node(key).span, f"the chance that {key.target} is missing")
            return fit_missingness(key, self.study, self.dataset, self.options, self.progress)

        return self.once(("missingness", key), fit)

    def planner_for(self, plans: Iterable[Plan]) -> Planner:
        """A planner that knows which factors of these plans have turned out to have finitely many levels."""
        domains = {key: self.study.domains[key.target] for plan in plans for key in plan.factors}
        unsettled = [key for key, domain in domains.items() if domain.levels and not domain.closed]
        finite = {key for key in unsettled if self.get(replace(key, mean_only=True)).levels is not None}
        return self._planner.knowing(finite)

    # The rows

    @cached_property
    def dataset(self) -> Dataset:
        """The rows, with missing cells imputed but for those of nodes that nothing reads."""
        dataset = self._imputed(self.imputation_graph)
        if self.synthetic and dataset.imputed_multipliers is None:
            return replace(dataset, members=Members(self.options.folds, 1))
        return dataset

    @cached_property
    def full_dataset(self) -> Dataset:
        """The rows with every missing cell imputed."""
        if not self.imputation_graph.left:
            return self.dataset
        return self._imputed(ImputationGraph.of(self.study, everything=True))

    def extent(self, node: str, when_set: bool) -> Tensor:
        """The levels that the data shows of a node, or else the `support` of its values."""
        if (node, when_set) not in self._extents:
            seen = self.dataset.values[node][self.dataset.measured([node], [node] if when_set else [])]
            closed = self.study.domains[node].closed
            self._extents[node, when_set] = seen.unique() if closed else support(seen)
        return self._extents[node, when_set]

    def is_unconverged(self, node: str) -> bool:
        """Whether the node's cells have been imputed by models that EM did not settle."""
        return ("unconverged", node) in self.learned.query_fits

    @cached_property
    def imputation_graph(self) -> ImputationGraph:
        return ImputationGraph.of(self.study)

    def _imputed(self, graph: ImputationGraph) -> Dataset:
        def fit() -> Dataset:
            dataset = imputed(graph, self.study, self.raw_dataset, self.options, self.progress)
            self.learned.query_fits |= {("unconverged", name): True for name in sorted(dataset.unconverged)}
            return dataset

        if not self.has_rows or self.study.graph.is_dynamic:
            return self.raw_dataset
        return self.once(("imputed", *graph.filled), fit, saved=False) if graph.filled or graph.weighted else fit()

    @cached_property
    def raw_dataset(self) -> Dataset:
        """The table in folds, with no cell imputed, and as many replicates as all that was fitted to it before."""
        table = self.study.table
        share = 1.0
        assert table is not None
        if isinstance(table, StandIn):
            # Each row counts for a fraction of one, so that the replicates vary as much as those of the data.
            share = table.units / len(table.counts)
            table = replace(table, values=table.complete, counts=np.ones(len(table.counts)))
        elif self.study.graph.is_dynamic:
            table = without_first_period(table, self.study.graph)
        dataset = dataset_of(table, self.options.folds, self.options.seed, self.device, self.study.graph)
        self.learned.members = self.learned.members or dataset.members
        return replace(
            dataset, count=dataset.count * share, weight=dataset.weight * share, members=self.learned.members
        )

    # The fitting

    @torch.no_grad()
    def _fit_joint_nodes(self) -> None:
        """First the districts with latents. Then, of the nodes that read a `param` or share a trunk, the means, the
        `param`s, and the spreads and shapes."""
        graph, dataset, learned = self.study.graph, self.dataset, self.learned
        if self._planner.fits_latents:
            latents = fit_latents(self.study, dataset, self.options, self.progress)
            learned.districts = latents.districts
            learned.node_factors |= latents.factors
            learned.params |= latents.params
        done = self._beside_latents
        keys = {name: key for name, key in self._planner.keys.items() if name in self._joint_nodes - done}
        fitter = self._fitter(keys.values(), dataset)
        fitter.written = {key: dict.fromkeys(self._node(key).written, dataset.weight) for key in keys.values()}
        fitter.fit_means()
        if params := {name: span for name, span in graph.params.items() if name not in learned.params}:
            users = [node for name, node in graph.nodes.items() if name in graph.parametric - done and not node.formula]
            means = {node.name: fitter.mean(keys[node.name]) for node in users if node.name in keys}
            estimates = ParamLikelihood(replace(graph, params=params), dataset, users, means).estimate()
            learned.params |= zip(params, estimates.members.unbind(1), strict=True)
            learned.unsaved[_HELD_OUT_PARAMS] = dict(zip(params, estimates.held_out.unbind(1), strict=True))
        fitter.written = {key: self._written(key, dataset) for key in keys.values()}
        self._keep(fitter.cross_fits())

    @torch.no_grad()
    def _fit_alone(self, key: FactorKey) -> dict[FactorKey, CrossFit[Factor]]:
        """Fits one factor. The result may be under the `mean_only` key, the plain one, or both."""
        graph = self.study.graph
        reads_only_inputs = graph.sources([key.target, *key.predictors]) <= set(graph.inputs)
        if not (self.has_rows or reads_only_inputs or self.study.regimes == [frozenset()]):
            # Where there are experiments, a stand-in shows how the inputs go together and no more.
            raise _needs_data(self._node(key).span, f"a further distribution of {key.target}")
        # A node's recorded cells are typical only given its own predictors. Any other use imputes the rest.
        unimputed = self.imputation_graph.left
        is_own = self.is_own(replace(key, high_capacity=False, fixed_capacity=False, mean_only=False))
        needs_imputed = set(unimputed.get(key.target, ())) - {*key.predictors} or unimputed.keys() & key.predictors
        dataset = self.full_dataset if needs_imputed and not is_own else self.dataset
        if key.quick and len(dataset) > LONG:
            # Its replicates are never read, and one round is the fewest that a fit can have.
            rows, members = dataset.sample(rows_of(key, self.study, dataset), LONG), Members(dataset.members.folds, 1)
            dataset = replace(dataset.subset(rows, dataset.multipliers[: members.replicates, rows]), members=members)
        fitter = self._fitter([key], dataset)
        fitter.written = {key: self._written(key, dataset)} if is_own else {}
        whole_key = replace(key, mean_only=False)
        fitter.regressions = self._unfinished.pop(whole_key, fitter.regressions)
        fits = fitter.fit_means().cross_fits()
        if whole_key not in fits:
            self._unfinished[whole_key] = fitter.regressions
        return fits

    def _keep(self, fits: dict[FactorKey, CrossFit[Factor]]) -> None:
        for key, fit in fits.items():
            self._dict_for(key).setdefault(key, fit.whole)
            if self.has_rows and not self.synthetic:
                self.learned.query_fits[self._fold_models_key(key)] = fit.folds

    def _dict_for(self, key: FactorKey) -> dict[Any, Any]:
        """Where a factor is kept: among the nodes' own, or among those that queries have needed."""
        return self.learned.node_factors if self.is_own(key) else self.learned.query_fits

    def _serving_key(self, key: FactorKey) -> FactorKey | None:
        """The key of the fitted factor that serves for this one. A mean has none of its own if its family is simple."""
        return next((other for other in (key, replace(key, mean_only=False)) if other in self._dict_for(other)), None)

    def _fold_models_key(self, key: FactorKey) -> tuple[str, FactorKey, str]:
        """Saved fold models are of use only while the rows are dealt into the same folds, so the key says how."""
        return "fold_models", key, self.folds_digest

    @cached_property
    def folds_digest(self) -> str:
        return blake2b(self.dataset.fold.cpu().numpy().tobytes(), digest_size=8).hexdigest()

    def _fitter(self, keys: Iterable[FactorKey], dataset: Dataset) -> FactorFitter:
        options = {key: self.options.updated(self._node(key).settings) for key in keys}
        quick = [key for key in options if key.quick and options[key].is_automatic]
        options |= {key: options[key].updated({"conditioner": "splines"}) for key in quick}
        return FactorFitter(self.study, dataset, options, self.progress)

    def _written(self, key: FactorKey, dataset: Dataset) -> Written:
        """The parameters that a node's declaration writes out, in each row."""
        params = {name: values[0] for name, values in self.params.items()}
        return written_of(self._node(key), self.study.graph, dataset.values, params)

    def _node(self, key: FactorKey) -> Node:
        return self.study.graph.nodes[key.target]

    @cached_property
    def _joint_nodes(self) -> set[str]:
        """The nodes that are fitted together, since they read a `param` or share a trunk."""
        graph = self.study.graph
        sharing = {name for name in self._planner.keys if self.options.updated(graph.nodes[name].settings).shares_trunk}
        return graph.parametric | sharing

    @property
    def _beside_latents(self) -> set[str]:
        return {name for district in self.latent_districts for name in district.nodes}


def _needs_data(span: Span, what: str) -> DcglError:
    hint = "pass --data; or put the query in the model before `dcgl fit`, which then saves what it needs"
    return error("no-data", span, f"this query needs {what}, which cannot be learned without the data", hint)
