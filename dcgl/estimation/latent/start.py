"""The linear model from which a district's fit starts, and the convention for the signs of its latents."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from dcgl.diagnostics import error, listed
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.families.likelihood import CONSTANT_RIDGE
from dcgl.estimation.latent.district import District
from dcgl.estimation.latent.likelihood import PARAMS, MarginalLikelihood, Slot
from dcgl.estimation.latent.quadrature import MAX_POINTS, QuadratureRule
from dcgl.estimation.latent.regression import LatentRegression
from dcgl.estimation.learners.regression import standardising
from dcgl.estimation.parameters import STARTS
from dcgl.identify.explicit import InputConfounder, predictors_of
from dcgl.model import terms as t
from dcgl.model.graph import Node
from dcgl.model.parts import within
from dcgl.nn.encoding import Encoding
from dcgl.nn.family import FamilySpec
from dcgl.nn.losses import LOSSES, MultinomialLoss
from dcgl.nn.predictor import Output
from dcgl.nn.seeds import generator, normal, permutation
from dcgl.units import UNITS, Moments

FIXED = 1e10
"""A ridge that holds a coefficient at 0."""
LATENT_RIDGE = 0.1
"""The ridge on a loading and on a log spread. Of fits that are equally likely, it prefers the least confounded."""
LOADING = 0.5
"""The size of a loading at the start."""
SPREAD_RANGE = 14.0
"""How far the logarithm of a spread may go from that of the node's whole spread."""
TRIES = 4
"""How many random starts there are."""


def linear_start(
    district: District, dataset: Dataset, families: Mapping[str, FamilySpec]
) -> tuple[MarginalLikelihood, dict[str, Encoding]]:
    """One member with linear means that have no slope yet and with constant spreads; and each predictor's encoding."""
    regressions: dict[Slot, LatentRegression] = {}
    if district.params:
        ones = dataset.weight.new_ones(1, len(district.params), 1)
        regressions[PARAMS] = LatentRegression(Output(LOSSES["squared"], 0.0, 1.0), ones, ones.new_zeros(1), {})
    likelihood = MarginalLikelihood(district, dataset, families, regressions, QuadratureRule(0, 1, dataset.device))
    domains, values = district.study.domains, likelihood.known(likelihood.all_rows)
    for name in values:
        hint = "ask a question that is identified without `assuming model`, or leave that node out"
        district.study.require_few_levels(name, "a node that is fitted with a latent", hint)
    encodings = {
        name: Encoding.of(domains[name], value.flatten(), dataset.weight).one_hot for name, value in values.items()
    }
    values |= {actual: values[name] for name, actual in district.actual.items()}
    scores = torch.special.ndtri((likelihood.all_rows.double() + 0.5) / len(dataset))
    for node in district.steps:
        name = node.name
        if node.formula:
            values |= likelihood.computed(node, values)
        else:
            predictors = {} if node.is_written else {x: encodings[x] for x in predictors_of(node, district.graph)}
            if isinstance(node, InputConfounder):
                predictors = {district.actual.get(x, x): encoding for x, encoding in predictors.items()}
            regressions |= _regressions(likelihood, node, predictors)
        if name in district.hidden:
            noise = scores[permutation(len(scores), generator(dataset.seed, name), dataset.device)].view(1, -1, 1)
            values[name] = likelihood.unit(node, values, likelihood.raws(node, values)).ranked.sample(noise)
        if name in values and name not in encodings:
            seen = likelihood.discrete.get(name, values[name].flatten())
            encodings[name] = Encoding.of(domains[name], seen, torch.ones_like(seen)).one_hot

    dimensions = len(set(district.hidden) - likelihood.discrete.keys())
    rule = QuadratureRule(dimensions, 5 if dimensions == 1 else 3, dataset.device)
    if rule.size * likelihood.combinations > MAX_POINTS:
        message = (
            f"{listed(district.hidden)} must be integrated out together, over {rule.size * likelihood.combinations:,} "
            f"points a row; the limit is {MAX_POINTS:,}, which is 7 continuous latents"
        )
        hint = "let one latent stand for several, or ask without `assuming model`"
        raise error("limit", district.graph.nodes[district.hidden[0]].span, message, hint)
    return replace(likelihood, rule=rule), encodings


def scattered(likelihood: MarginalLikelihood) -> MarginalLikelihood:
    """Several starts, since the likelihood has a saddle where all loadings are 0, and can have several maxima."""
    district, places = likelihood.district, likelihood.places
    rng = generator(likelihood.dataset.seed, district.nodes)
    count = TRIES + len(STARTS) * bool(district.params)
    coefficients = likelihood.coefficients.repeat(count, 1)
    random = normal(coefficients.shape, rng, coefficients)
    for slot, regression in likelihood.regressions.items():
        for latent in regression.encodings.keys() - district.recorded:
            place = places[slot][:, regression.columns(latent)]
            coefficients[:, place] = LOADING * random[:, place]
            coefficients[0, place[-1]] = LOADING * (1 + random[0, place[-1]] / 10)
    if district.params:
        place = places[PARAMS][:, 0]
        starts = random.new_tensor(STARTS)[:, None]
        coefficients[:, place] = torch.cat([starts, starts[1:2].expand(TRIES, 1)]) * (1 + random[:, place] / 10)
        coefficients[-(TRIES // 2) :, place] = random[-(TRIES // 2) :, place]
        coefficients[-TRIES : -(TRIES // 2), place] = random[-TRIES : -(TRIES // 2), place].sigmoid()
    return likelihood.at(coefficients)


def oriented(likelihood: MarginalLikelihood) -> MarginalLikelihood:
    """The same linear fit, with each latent of arbitrary direction turned so that its first child rises with it."""
    district, places, coefficients = likelihood.district, likelihood.places, likelihood.coefficients
    for latent in reversed(district.hidden):
        readers = {
            slot: places[slot][:, regression.columns(latent)]
            for slot, regression in likelihood.regressions.items()
            if latent in regression.encodings
        }
        if not (readers and district.is_arbitrary(latent) and _is_symmetric(likelihood, latent)):
            continue
        loading = coefficients[0, next(iter(readers.values()))][:, 0]
        if (loading[-1] - loading[0] if len(loading) > 1 else loading[0]) < 0:
            for place in [*readers.values(), *(places[slot] for slot in places if slot == (latent, "mean"))]:
                coefficients[:, place] *= -1
    return likelihood.at(coefficients)


def _is_symmetric(likelihood: MarginalLikelihood, latent: str) -> bool:
    node = likelihood.district.graph.nodes[latent]
    if node.family in ("Normal", "Laplace", "StudentT"):
        return "loc" not in node.written or isinstance(node.written["loc"], t.Const)
    halves = isinstance(chance := node.written.get("p"), t.Const) and chance.value == 0.5
    return len(likelihood.levels(latent)) == 2 and (halves or not node.written)


def _regressions(
    likelihood: MarginalLikelihood, node: Node, predictors: Mapping[str, Encoding]
) -> dict[Slot, LatentRegression]:
    """The regressions of a node's mean, spread, spike and shape, scaled to its values, or for a latent, to 1."""
    if node.is_written:
        return {}
    district, dataset = likelihood.district, likelihood.dataset
    spec, is_hidden = likelihood.families[node.name], node.name in district.hidden
    value = torch.ones_like(dataset.weight) if is_hidden else dataset.values[node.name]
    rows = dataset.showing([] if is_hidden else [node.name])
    if (spike := spec.point_mass) is not None:
        rows &= value != spike
    value, share = value[rows], dataset.weight[rows] / dataset.weight[rows].sum()
    written = dict.fromkeys(node.written, share @ value)
    if spec.base == "Truncated":
        spec, written = spec.parts[0], within(written, 1)
    if spec.base == "LogNormal":
        written = dict.fromkeys(written, share @ value.log())
    if spec.base in ("Categorical", "Ordinal"):
        written["levels"] = likelihood.levels(node.name)
    family = UNITS[spec.base]
    mean = family.mean_of(value, written)
    targets = {
        "mean": mean,
        "spread": family.spread_of(value, share @ mean.target if mean else None, written),
        "spike": None if spike is None else Moments("class", value.new_zeros(len(value), 2)),
    }
    regressions = {}
    for role, moments in targets.items():
        if moments is None:
            continue
        loss = LOSSES[moments.loss]
        output = Output(loss, 0.0, 1.0) if is_hidden else standardising(loss, moments.target, share)
        if is_hidden and role == "spread" and spec.base in ("Beta", "Gamma"):
            output = replace(output, scale=0.2)
        slope, intercept = loss.ridge, loss.ridge / 10
        if role == "spread":
            output, intercept = replace(output, low=-SPREAD_RANGE, high=SPREAD_RANGE), LATENT_RIDGE
        if is_hidden and not isinstance(loss, MultinomialLoss):
            slope, intercept = (LATENT_RIDGE, FIXED) if district.is_arbitrary(node.name) else (1e-9, 1e-9)
        coefficients = value.new_zeros(1, moments.target.view(len(value), -1).shape[1], 1)
        regression = LatentRegression(output, coefficients, value.new_tensor([intercept]), {})
        if role != "spread" or not targets["mean"]:
            regression = regression.reading(predictors, LATENT_RIDGE if role == "spread" else slope)
            for latent in predictors.keys() - district.recorded:
                regression.ridge[regression.columns(latent)] = LATENT_RIDGE
        regressions[node.name, role] = regression
    for shape in family.shapes.keys() - written.keys():
        raw, ridge = Output(LOSSES["squared"], 0.0, 1.0), value.new_tensor([CONSTANT_RIDGE])
        regressions[node.name, shape] = LatentRegression(raw, value.new_zeros(1, 1, 1), ridge, {})
    return regressions
