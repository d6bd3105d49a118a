"""The greatest or least of several estimates, without the winner's curse.

The greatest estimate is biased upward, and its bootstrap replicates more so. So the options are estimated as a sweep,
and those that a one-sided sup-t test cannot put below the winner are the candidates (subset selection; Gupta 1965).
The interval's lower end allows for the candidates being tied (Chernozhukov, Lee and Rosen 2013), and its upper end for
any of them being the best. With one candidate, the value and the interval are that option's own.

A sum of nonlinear functions of many estimates has a like bias: the mean of `abs(effect)` is positive if no effect is.
The summands' noise averages out and their biases do not, so the interval allows for those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dcgl.arrays import Indices
from dcgl.engine import chunks
from dcgl.engine.checks import Checks, merge, place
from dcgl.engine.intervals import ROUNDING, Estimate, sup_t_critical, t_critical, t_statistics
from dcgl.engine.monte_carlo import MonteCarlo
from dcgl.engine.reductions import Grid
from dcgl.model import terms as t
from dcgl.model.arithmetic import apply, look_up
from dcgl.nn.members import Members
from dcgl.planner.estimand import Slope, rewritten
from dcgl.planner.sweeps import Points, variables_in
from dcgl.units.tensors import torch_on

_ESTIMATED = (t.Measure, t.Attribution, t.Param, Slope, t.DesignTerm)
BIAS_FACTOR = 1 / (2**0.5 - 1)
"""The multiple of a summand's bootstrap bias that is allowed for. That bias is right for a square, but at the corner
of `abs` it is only √2 - 1 of the true one, and at the jump of a comparison its sign says nothing."""


def selects(term: t.Term) -> bool:
    """Whether the term picks among estimates or signs, has a measure that reads such a pick, or adds up biases."""
    parts = t.walk(term, _ESTIMATED)
    return any(_is_extreme(part) or _drops_sign(part) or _choice_in(part) or _adds_biases(part) for part in parts)


def _choice_in(term: t.Term) -> t.Reduce | None:
    """The first `argmin` or `argmax` that a measure reads, as in `do(t = argmax(...))`."""
    children = t.children(term) if isinstance(term, t.Measure) else ()
    parts = (part for child in children for part in t.walk(child, (t.Measure, t.Reduce)))
    return next(
        (it for it in parts if isinstance(it, t.Reduce) and it.kind.startswith("arg") and _is_extreme(it)), None
    )


def _is_extreme(term: t.Term) -> bool:
    if isinstance(term, t.Reduce):
        return term.kind not in ("sum", "mean") and _is_estimated(term.body)
    return isinstance(term, t.Op) and term.name in ("min", "max") and sum(map(_is_estimated, term.args)) > 1


def _drops_sign(term: t.Term) -> bool:
    """Whether it is an estimate's absolute value, or an even power of it."""
    match term:
        case t.Op("abs", (estimate,)):
            return _is_estimated(estimate)
        case t.Op("pow", (estimate, t.Const(float(power)))):
            return power > 0 and power % 2 == 0 and _is_estimated(estimate)
        case t.Op("mul", (estimate, other)):
            return estimate == other and _is_estimated(estimate)
    return False


def _adds_biases(term: t.Term) -> bool:
    """Whether it sums a nonlinear function of estimates. Those for single rows share one fit, and so their noise."""
    if not (isinstance(term, t.Reduce) and term.kind in ("sum", "mean")):
        return False
    is_by_row = any(isinstance(sweep.values, t.RowsOf) for sweep in term.sweeps)
    return not is_by_row and any(map(_is_nonlinear, t.walk(term.body, _ESTIMATED)))


def _is_nonlinear(term: t.Term) -> bool:
    """Whether it is an operation that is not linear in any one of its estimates. An extreme has its own correction."""
    if not isinstance(term, t.Op) or term.name in ("add", "sub", "neg") or _is_extreme(term):
        return False
    if term.name == "mul":
        return _drops_sign(term)
    return any(map(_is_estimated, term.args[1:] if term.name == "div" else term.args))


def _is_estimated(term: t.Term) -> bool:
    return any(isinstance(leaf, _ESTIMATED) for leaf in t.walk(term))


@dataclass(frozen=True)
class Selection:
    """Estimates terms as `MonteCarlo` does, and allows for each `min`, `max`, `argmin` and `argmax` in them."""

    monte_carlo: MonteCarlo
    sweep_size: int
    """The number of points in the query's whole sweep, over which the band of an `argmax` must hold."""

    def estimate(self, term: t.Term, points: Points, checks: Checks) -> Estimate:
        """The term, with `variants` if it selects. Adds to `checks` what its measures find."""
        if not (self.monte_carlo.is_learned and selects(term)):
            return self.monte_carlo.estimate(term, points, checks)
        if isinstance(term, t.Reduce):
            distinct, which = points.distinct(variables_in(term))
            estimate, own_checks = self._reduced(term, distinct)
            merge(checks, {key: share[which] for key, share in own_checks.items()})
            return _mapped(estimate, lambda tensor: tensor[..., which])
        if choice := _choice_in(term):
            return self._at_candidates(term, choice, points, checks)
        assert isinstance(term, t.Op | t.Lookup)
        parts = [self.estimate(child, points, checks) for child in t.children(term)]
        if isinstance(term, t.Op) and _is_extreme(term):
            return self._extreme(term.name, _joined([*map(_two_sided, parts)], partial(torch.stack, dim=-1)))
        if _drops_sign(term):
            parts[0] = _stopping_at_zero(parts[0])
        return _arithmetic(term, parts)

    def _at_candidates(self, measure: t.Term, choice: t.Reduce, points: Points, checks: Checks) -> Estimate:
        """The measure at the winner. Its variants are the least and the greatest that it is at any candidate."""
        chosen = self.estimate(choice, points, checks)
        assert chosen.variants is not None
        labels = torch.cat([chosen.value[None], chosen.variants[:, 0]])
        is_distinct = (labels - chosen.value).abs() > 0
        is_distinct[0] = True
        point = is_distinct.nonzero()[:, 1]
        variable = t.Swept(f"{choice.kind}#{choice.sweeps[0].name}", span=choice.span)
        pairs = points.take(point.cpu().numpy())
        pairs = replace(pairs, values=pairs.values | {variable.name: labels[is_distinct].cpu().numpy()})
        substitution: dict[t.Term, t.Term] = {choice: variable}
        pieces, parts, pair_checks = chunks.chunks(pairs.size), [], Checks()
        for indices in pieces:
            own_checks, monte_carlo = Checks(), self.monte_carlo.among(len(pieces))
            parts.append(monte_carlo.estimate(rewritten(measure, substitution.get), pairs.take(indices), own_checks))
            place(pair_checks, own_checks, indices, pairs.size)
        merge(checks, {key: share[: points.size] for key, share in pair_checks.items()})
        every = _joined(parts, partial(torch.cat, dim=-1))
        winners = _mapped(every, lambda tensor: tensor[..., : points.size])
        index = point.expand_as(every.replicates)
        sides = [winners.replicates.scatter_reduce(1, index, every.replicates, end) for end in ("amin", "amax")]
        return replace(winners, variants=torch.stack(sides))

    def _reduced(self, term: t.Reduce, points: Points) -> tuple[Estimate, Checks]:
        grid = Grid.of(term, points, self.monte_carlo.axis)
        checks = Checks()
        groups = chunks.chunks(points.size, grid.length)
        pieces = chunks.chunks(grid.length, len(groups[0]))
        inner = replace(self, monte_carlo=self.monte_carlo.among(len(groups) * len(pieces)))

        def body(outer: Indices, places: Indices) -> Estimate:
            """With a last axis for the places."""
            indices, own_checks = grid.indices(outer, places), Checks()
            estimate = inner.estimate(term.body, grid.points.take(indices), own_checks)
            place(checks, own_checks, indices, grid.points.size)
            estimate = estimate if estimate.variants is None else _two_sided(estimate)
            return _mapped(estimate, lambda tensor: tensor.unflatten(-1, (len(outer), -1)))

        reduce = self._added if term.kind in ("sum", "mean") else self._picked
        parts = [reduce(grid, pieces, partial(body, outer)) for outer in groups]
        return _joined(parts, partial(torch.cat, dim=-1)), grid.reduced_checks(checks)

    def _added(self, grid: Grid, pieces: list[Indices], body: Callable[[Indices], Estimate]) -> Estimate:
        store = self.monte_carlo.runner.store
        folds, sums, totals = store.options.folds, [], []
        for places in pieces:
            part = allowing_for_bias(body(places)) if _adds_biases(grid.term) else body(places)
            members = Members(folds, len(part.replicates) // folds)
            weights = grid.weights(places, store, members).expand(members.size, -1)[:, None]
            sums.append(_mapped(_scaled(part, weights[0], weights[folds:]), partial(torch.sum, dim=-1)))
            totals.append(weights.sum(2))
        summed = _joined(sums, lambda tensors: torch.stack(tensors).sum(0))
        if grid.term.kind == "sum":
            return summed
        total = torch.stack([part[: folds + len(summed.replicates)] for part in totals]).sum(0)
        return _scaled(summed, 1 / total[0], 1 / total[folds:])

    def _picked(self, grid: Grid, pieces: list[Indices], body: Callable[[Indices], Estimate]) -> Estimate:
        """The estimate for the best option. Options are tried a chunk at a time, and the best so far are kept."""
        kind, options = grid.term.kind, body(pieces[0])
        every_label = options.value.new_tensor(grid.labels).expand(len(options.value), -1)
        labels = every_label[:, pieces[0]]
        for places in pieces[1:]:
            options = _joined([options, body(places)], partial(torch.cat, dim=-1))
            labels = torch.cat([labels, every_label[:, places]], 1)
            order = options.value.argsort(dim=1, descending=kind.endswith("max"), stable=True)
            order = order.gather(1, (~options.value.isnan()).gather(1, order).byte().argsort(dim=1, stable=True))
            best = partial(_taken, indices=order[:, : chunks.CHUNK_POINTS])
            options, labels = _mapped(options, best), best(labels)
        return self._extreme(kind, options, labels)

    def _extreme(self, kind: str, options: Estimate, labels: Tensor | None = None) -> Estimate:
        """`options` has a last axis of options, which `labels`, [points, options], names for `argmin` and `argmax`."""
        sign = options.value.new_tensor(1 if kind.endswith("max") else -1)
        options = _scaled(options, sign, sign)
        level = self.monte_carlo.options.level
        units = self.monte_carlo.runner.store.dataset.units
        levels = level, 1 - (1 - level) / self.sweep_size
        winner, (candidates, simultaneous) = _candidates(options, levels, units)
        if not kind.startswith("arg"):
            return _scaled(_greatest(options, winner, candidates, level, units), sign, sign)
        assert labels is not None
        label = torch.where(options.value.isnan().any(1, keepdim=True), torch.nan, labels.gather(1, winner))
        value, variants = label[:, 0], torch.where(candidates, labels, label).T[:, None]
        band = torch.stack(torch.where(simultaneous, labels, label).aminmax(dim=1))
        return Estimate(value, torch.zeros_like(value), value.expand(len(options.replicates), -1), variants, band)


def _candidates(options: Estimate, levels: Sequence[float], units: int) -> tuple[Tensor, list[Tensor]]:
    """The winner, [points, 1]; and at each level, the options that may be as great as it, [points, options]."""
    best, winner = options.value.max(1, keepdim=True)
    moves = options.replicates - options.value
    moves = moves - _taken(moves, winner)
    sups = t_statistics(moves, best).amax(2)
    error = _root_mean_square(moves).nan_to_num(0)
    gaps = (best - options.value - ROUNDING * best.abs()).scatter_(1, winner, 0)
    criticals = (sup_t_critical(sups, level, gaps.shape[1] - 1, 1, units) for level in levels)
    return winner, [gaps <= critical[:, None] * error for critical in criticals]


def _greatest(options: Estimate, winner: Tensor, candidates: Tensor, level: float, units: int) -> Estimate:
    """The greatest value less its bias. Its two variants are for tied candidates, and for any being the best."""

    def among_candidates(values: Tensor) -> Tensor:
        return torch.where(candidates, values, -torch.inf)

    # The replicates' own mean is noise, which a noisy option must not lend to a precise one.
    is_open = candidates.sum(1, keepdim=True) > 1
    drift = torch.where(is_open, options.replicates.nanmean(0) - options.value, 0).nan_to_num(0, 0, 0)
    low, high = options.sides
    centre = options.centre(low)
    moves = low - drift - centre
    error = _root_mean_square(moves).nan_to_num(0, 0)
    uncertain = candidates & (error > ROUNDING * centre.abs())
    scores = (moves / error).nan_to_num_(0)

    # Under a tie the error is that of the luckiest candidate. Its scores are shifted to reach the sup-t critical value.
    luckiest = torch.where(uncertain, scores, torch.inf).amin(2, keepdim=True).nan_to_num(0, 0)
    sups = torch.where(uncertain, -t_statistics(moves, centre), -1e9).amax(2)
    critical = sup_t_critical(sups, (1 + level) / 2, uncertain.sum(1), 1, units)[:, None]
    reached = t_critical(level, len(moves), units) * luckiest.std(0) - luckiest.mean(0)
    luckiest = luckiest - torch.where(is_open, critical - reached, 0).clamp(min=0)
    surest = among_candidates(centre - critical * error).argmax(1, keepdim=True)
    tied = (_taken(centre, surest) + _taken(error, surest) * luckiest)[..., 0]

    gaps = (options.value - _taken(options.value, winner)) / error.maximum(_taken(error, winner))
    value = among_candidates(options.value - _bias(gaps, scores, uncertain) * is_open * error).amax(1)
    # The greatest is at least any average, and the most precise average has no winner's curse.
    precision = torch.where(uncertain & is_open, error**-2, 0)
    value = value.fmax((precision * options.value).nansum(1) / precision.sum(1))
    value = torch.where(options.value.isnan().any(1), torch.nan, value)
    correction = (value[:, None] - _taken(options.value + drift, winner)).nan_to_num(0)
    replicates = _taken(options.replicates, winner) + correction
    mc_error = _taken(options.mc_error, winner)
    variants = torch.stack([tied, among_candidates(high - drift).amax(2)])
    return Estimate(value, mc_error[:, 0], replicates[..., 0], variants)


def _bias(gaps: Tensor, scores: Tensor, among: Tensor) -> Tensor:
    """The bootstrap's bias of the greatest estimate, as [points, 1]. All is in standard errors.

    Noise spreads the estimates out, so a bootstrap around them finds too little bias. As a heuristic, the `gaps` below
    the winner are first shrunk, to nothing if it leads by no more than noise would put it ahead in a tie.
    """

    def lead(values: Tensor) -> Tensor:
        greatest = torch.where(among, values, -torch.inf).amax(-1, keepdim=True)
        return greatest - torch.where(among, values, torch.nan).nanmean(-1, keepdim=True)

    shrinkage = (1 - (lead(scores).mean(0) / lead(gaps)) ** 2).nan_to_num(0).clamp(min=0).sqrt()
    greatest = torch.where(among, shrinkage * gaps + scores, -torch.inf).amax(2, keepdim=True)
    return greatest.mean(0).nan_to_num(0).clamp(min=0)


def _arithmetic(term: t.Op | t.Lookup, parts: list[Estimate]) -> Estimate:
    """Each argument's Monte Carlo error and variants go through with the others held, and their effects add."""
    xp = torch_on(parts[0].value.device)

    def applied(values: list[Tensor], index: int = 0, changed: Tensor | None = None) -> Tensor:
        values = values if changed is None else [*values[:index], changed, *values[index + 1 :]]
        if isinstance(term, t.Op):
            return apply(xp, term.name, values)
        return look_up(xp, term.keys, values)

    count = min(len(part.replicates) for part in parts)
    values, replicates = [part.value for part in parts], [part.replicates[:count] for part in parts]
    value, plain = applied(values), applied(replicates)
    mc_error, lower, upper = torch.zeros_like(value), plain, plain
    for index, part in enumerate(parts):
        mc_error = mc_error.hypot((applied(values, index, part.value + part.mc_error) - value).nan_to_num(0, 0, 0))
        if part.variants is not None:
            least = most = applied(replicates, index, part.variants[0, :count])
            for variant in part.variants[1:, :count]:
                changed = applied(replicates, index, variant)
                least, most = least.fmin(changed), most.fmax(changed)
            lower, upper = lower + (least - plain), upper + (most - plain)
    return Estimate(value, mc_error, plain, torch.stack([lower, upper]))


def _root_mean_square(moves: Tensor) -> Tensor:
    return moves.square().nanmean(0).sqrt()


def _taken(tensor: Tensor, indices: Tensor) -> Tensor:
    """For each point, the options with these indices."""
    return tensor.gather(-1, indices.expand(*tensor.shape[:-1], -1))


def _two_sided(estimate: Estimate) -> Estimate:
    return replace(estimate, variants=torch.stack(estimate.sides), band=None)


def _stopping_at_zero(estimate: Estimate) -> Estimate:
    """The estimate with further variants, in which each replicate of the opposite sign is 0.

    `abs` would make those replicates positive, and its interval would then leave out 0.
    """
    sides = torch.stack(estimate.sides)
    return replace(estimate, variants=torch.cat([sides, sides * (sides * estimate.value > 0)]))


def allowing_for_bias(estimate: Estimate, sign: int = 0) -> Estimate:
    """The estimate with variants that allow for its bootstrap bias. A bias opposite to `sign` is ignored."""
    bias = BIAS_FACTOR * (estimate.replicates.nanmean(0) - estimate.value).nan_to_num(0, 0, 0)
    bias = (sign * bias).clamp(min=0) if sign else bias.abs()
    low, high = estimate.sides
    return replace(estimate, variants=torch.stack([low - bias, high + bias]))


def _scaled(estimate: Estimate, by: Tensor, replicates_by: Tensor) -> Estimate:
    variants = None if estimate.variants is None else estimate.variants * replicates_by
    return Estimate(estimate.value * by, estimate.mc_error * by.abs(), estimate.replicates * replicates_by, variants)


def _mapped(estimate: Estimate, change: Callable[[Tensor], Tensor]) -> Estimate:
    return _joined([estimate], lambda tensors: change(tensors[0]))


def _joined(parts: list[Estimate], join: Callable[[list[Tensor]], Tensor]) -> Estimate:
    """Each tensor joined with its like, over the replicates that all the parts have."""
    count = min(len(part.replicates) for part in parts)
    variants = [part.variants[:, :count] for part in parts if part.variants is not None]
    bands = [part.band for part in parts if part.band is not None]
    return Estimate(
        join([part.value for part in parts]),
        join([part.mc_error for part in parts]),
        join([part.replicates[:count] for part in parts]),
        join(variants) if variants else None,
        join(bands) if bands else None,
    )
