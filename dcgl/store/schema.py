"""What a saved fit holds: a record for each stored class. docs/fit-format.md describes each tag and field.

Tags and field names are the format, and never change. The classes and their arguments may be renamed freely. To store
a new class, add its line here and its row to that page. A new field needs a default, which older files then take.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dcgl.engine.debiasing.debiased import Debiased
from dcgl.engine.designs.threshold import ThresholdFit
from dcgl.estimation.instruments import SlopeEstimate
from dcgl.estimation.latent.fitting import DistrictFit
from dcgl.estimation.outline import ColumnSummary, Outline, SupportSummary
from dcgl.estimation.policies.learned import LearnedPolicy
from dcgl.estimation.store import Learned
from dcgl.estimation.variants import Variant
from dcgl.identify.formulas import Regime
from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.model.options import Options
from dcgl.model.timeline import Timeline
from dcgl.nn import losses
from dcgl.nn.adjustments import ArmMixture, CandidateShift
from dcgl.nn.bases.anova import AnovaBasis
from dcgl.nn.bases.arms import Arms
from dcgl.nn.bases.kernels import KernelFeatures
from dcgl.nn.bases.levels import CrossedEffects, LevelEffects
from dcgl.nn.bases.network import Network
from dcgl.nn.bases.periodic import Harmonics
from dcgl.nn.bases.ridge import RidgeFunctions
from dcgl.nn.bases.splines import ObliqueSplines, Splines, Transitions, WeightedSums
from dcgl.nn.bases.varying import VaryingCoefficients
from dcgl.nn.encoding import Encoding
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.family import FamilySpec
from dcgl.nn.fluctuation import Propensity, Strata, TargetedPredictor
from dcgl.nn.hazard import HazardFactor
from dcgl.nn.members import Members
from dcgl.nn.predictor import Adjustment, BasisTerm, Output, Predictor, ResidualSummary
from dcgl.nn.rules import RegressionRule, TreeRule
from dcgl.nn.shape import ShapeModel, Standardisation
from dcgl.nn.sparse_factor import SparseFactor
from dcgl.planner.designs.summary import Curve, DesignSummary, DesignTest, Picture
from dcgl.planner.estimand import Slope
from dcgl.planner.plan import FactorKey
from dcgl.store.objects import Record
from dcgl.store.origin import Origin


@dataclass(frozen=True)
class TableSummary:
    """What a saved fit keeps of its table."""

    digest: str
    outline: Outline
    drawn: tuple[str, ...]
    """The columns whose joint density was fitted."""


@dataclass(frozen=True)
class SavedFit:
    origin: Origin
    table: TableSummary | None
    learned: dict[Variant, Learned]


def _predictor(
    conditioner: str,
    encodings: Sequence[Encoding],
    output: Output,
    coefficients: Tensor,
    terms: Sequence[BasisTerm],
    table: Tensor | None,
    unseen: Tensor | None,
    residuals: ResidualSummary | None,
    derived: Tensor | None = None,
    adjustments: Sequence[Adjustment] = (),
) -> Predictor:
    predictor = Predictor(conditioner, encodings, output, coefficients, terms, table, unseen, derived)
    predictor.residuals = residuals
    predictor.adjustments.extend(adjustments)
    return predictor


def _coefficients(module: Predictor | BasisTerm) -> Tensor:
    return module.coefficients.mT


# fmt: off
SCHEMA = (
    # The file
    Record("fit", SavedFit, "model=origin table variants=learned"),
    Record("model_digest", Origin, "nodes structure options"),
    Record("variant", Variant, "options fits_latents arrows synthetic"),
    Record("options", Options, "seed folds conditioner width depth heads"),
    Record("estimates", Learned, "members factors=node_factors params latent_fits=districts further=query_fits"),
    Record("members", Members, "folds rounds"),

    # The table
    Record("table", TableSummary, "digest outline density_of=drawn"),
    Record("outline", Outline, "rows effective_rows=units domains columns experiments exact_functions=formulas "
           "timeline"),
    Record("timeline", Timeline, "times constant are_dates is_series earlier_events censored late gaps missing "
           "unrecorded"),
    Record("domain", Domain, "kind levels closed nominal point_mass=spike date days ordered codes follow_up recorded"),
    Record("column", ColumnSummary, "support grid missing"),
    Record("support", SupportSummary, "levels range=ends"),
    Record("constant", t.Const, "value"),
    Record("variable", t.Var, "name"),
    Record("operation", t.Op, "name arguments=args"),

    # Factors
    Record("factor_key", FactorKey, "target given=predictors regime rough rich=high_capacity lean=fixed_capacity "
           "pooled mean_only quick"),
    Record("regime", Regime, "set=held not_set=free"),
    Record("factor", Factor, "family predictors levels residual_quantiles quality "
           "shape_model", residual_quantiles=lambda factor: factor.arguments[3]),
    Record("sparse_factor", SparseFactor, "levels entries shares position edges quality"),
    Record("hazard_factor", HazardFactor, "hazard baseline=curve edges whole=is_whole quality"),
    Record("family", FamilySpec, "name=base empirical rounded_from=least point_mass winsor_limits "
           "mean_limits mean_matched=matched parts settings bounds grids"),
    Record("quality", Quality, "heldout_loglik misfit"),
    Record("shape_model", ShapeModel, "encodings layers coefficients=last slopes standardisation"),
    Record("standardisation", Standardisation, "around_centre=anchored loc scale centre_loc centre_scale knots"),

    # Predictors
    Record("predictor", Predictor, "learner=conditioner encodings link=output coefficients terms "
           "cell_effects=table empty_cells=unseen residuals derived adjustments", _predictor,
           coefficients=_coefficients),
    Record("arm_mixture", ArmMixture, "position encoding level reference_level=reference fits effects shares"),
    Record("candidate_shift", CandidateShift, "predictor multiples"),
    Record("encoding", Encoding, "levels nominal centre scale transform calendar indexed=is_indexed "
           "level_means"),
    Record("link", Output, "loss centre scale low high"),
    Record("squared_loss", losses.SquaredLoss, ""),
    Record("poisson_loss", losses.PoissonLoss, ""),
    Record("gamma_loss", losses.GammaLoss, ""),
    Record("multinomial_loss", losses.MultinomialLoss, ""),
    Record("binomial_loss", losses.BinomialLoss, ""),
    Record("residuals", ResidualSummary, "variance deviance grown=is_grown"),
    Record("basis_term", BasisTerm, "basis coefficients fold", coefficients=_coefficients),
    Record("splines", Splines, "features atoms=shapes products=terms"),
    Record("oblique_splines", ObliqueSplines, "sums splines"),
    Record("sums", WeightedSums, "features=read origins weights"),
    Record("transitions", Transitions, "splines weights"),
    Record("anova", AnovaBasis, "curved crossed"),
    Record("ridge_functions", RidgeFunctions, "arms features=read directions limits coefficients=heights"),
    Record("network", Network, "layers arms"),
    Record("varying_coefficients", VaryingCoefficients, "smooth limits length modifiers index"),
    Record("kernel_features", KernelFeatures, "features scales variances points projection"),
    Record("harmonics", Harmonics, "feature frequency count"),
    Record("level_effects", LevelEffects, "feature levels step times"),
    Record("crossed_effects", CrossedEffects, "codes edges cells"),
    Record("arms", Arms, "first_feature=first levels"),

    # Instruments and latents
    Record("slope_key", Slope, "cause effect instruments covariates other_causes=others"),
    Record("slope", SlopeEstimate, "values=members first_stage_f instruments grid=candidates "
           "anderson_rubin=statistics claim"),
    Record("latent_fit", DistrictFit, "nodes heldout_loglik factorised_loglik falls_short converged determined"),

    # Debiased answers and targeted factors
    Record("one_step", Debiased, "value replicate_errors=moves checks smoothed traits"),
    Record("targeted_predictor", TargetedPredictor, "initial strata propensities coefficients=moves",
           moves=lambda predictor: predictor.moves.mT),
    Record("strata", Strata, "position low step count"),
    Record("propensity", Propensity, "predictor positions"),

    # Policies
    Record("policy", LearnedPolicy, "rule fold_rules=folds text shares gains replicate_errors=moves"),
    Record("tree_rule", TreeRule, "given=names formula"),
    Record("regression_rule", RegressionRule, "predictors loadings actions threshold"),

    # Designs
    Record("design_summary", DesignSummary, "name facts tables tests pictures"),
    Record("design_test", DesignTest, "name p_value rejected estimate"),
    Record("picture", Picture, "x_label y_label series marks x_is_date shows_zero"),
    Record("series", Curve, "label x y style low high"),
    Record("threshold_fit", ThresholdFit, "sides value corrected replicate_errors=errors failed_checks=failed summary"),
)
# fmt: on
