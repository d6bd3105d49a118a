"""The stores of factors of one fit: the model's own, and one for each query that must be fitted otherwise."""

from dataclasses import dataclass, field, replace

import torch

from dcgl.estimation.store import FactorStore, Learned
from dcgl.model.options import Options, Settings, fit_settings
from dcgl.model.pattern import Arrow
from dcgl.parallel import Local
from dcgl.planner.planner import Planner


@dataclass(frozen=True)
class Variant:
    """What tells the stores apart. A query may set an option of the fit, need the latents, or turn an open edge."""

    options: Options
    fits_latents: bool
    arrows: frozenset[Arrow]
    synthetic: bool
    """Whether it only draws new rows: see `FactorStore.synthetic`."""


@dataclass
class Variants:
    """Makes the `FactorStore` of each variant on first use."""

    progress: Local
    device: torch.device
    learned: dict[Variant, Learned]
    """What each variant has learned, in this process or in the one that wrote a saved fit or a cache entry."""
    stores: dict[Variant, FactorStore] = field(default_factory=dict)

    def store(self, planner: Planner, settings: Settings | None = None, synthetic: bool = False) -> FactorStore:
        """The store for a query with these settings."""
        graph = planner.study.graph
        options = graph.options.updated(fit_settings(settings or {}))
        fit_options = replace(options, level=Options.level, draws=None)
        variant = Variant(fit_options, planner.fits_latents, frozenset(graph.arrows), synthetic)
        if variant not in self.stores:
            learned = self.learned.get(variant)
            if synthetic and learned is None:
                ordinary = self.store(planner, settings)
                learned = replace(ordinary.learned, node_factors=ordinary.own_factors(), query_fits={})
            self.stores[variant] = FactorStore(planner, options, self.progress, learned, self.device, synthetic)
            self.learned[variant] = self.stores[variant].learned
        return self.stores[variant]
