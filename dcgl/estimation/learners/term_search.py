"""The search for the terms of MARS and of trees.

Terms are added, dropped and swapped while each pays for its description length, a local heuristic in place of
generalised cross-validation. A term is cheap if its features are in use already, so that an interaction with a cause
that matters needs less evidence than one among idle parents. On a long table the search starts on a few rows, and goes
on to four times as many at each stage.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from math import log, sqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.glm import GlmProblem
from dcgl.estimation.learners.base import MAX_ROWS_BY_FOLD, MAX_SAMPLE
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.proposals import Proposals
from dcgl.estimation.learners.spline_terms import LINE, STEP, Pieces, Term, is_hinge, is_ramp
from dcgl.estimation.learners.stepwise import MIN_GAIN, Pool
from dcgl.estimation.weighted import symmetric_product
from dcgl.nn.bases.splines import ObliqueSplines, Transitions, WeightedSums
from dcgl.nn.chunks import chunks
from dcgl.nn.seeds import generator, uniform

# The limits and costs were set by hand, beside simulated surfaces and the benchmarks.
MAX_ROWS = 2**17
STAGES = (MAX_SAMPLE // 4, MAX_SAMPLE, 4 * MAX_SAMPLE, MAX_ROWS)
"""How many records of a long table are searched, in turn."""
MIN_STAGE_GAIN = 0.01
"""The chi-square a row that a stage of over `MAX_SAMPLE` records must gain, for the search to go on."""
MAX_ROUNDS, MAX_LATER_ROUNDS = 12, 5
"""The most rounds in the first stage, and in each later one."""
HINGE_ROUNDS, HINGE_SHARE = 3, 0.85
"""In so many of the first rounds, a feature's ramps are held back if a hinge has that share of their gain. A ramp that
has rounded a kink is seldom swapped for the hinge, whereas ramps readily take over from the hinges along a curve."""
MAX_MOVES = 32
"""The most additions, drops and swaps in one round."""
MIN_ROUND_GAIN, MIN_ROUND_SHARE = 6.0, 1e-3
"""The chi-square that a round must gain, in all and for each row, for there to be another."""
TERMS_PER_ROOT = 1.5
"""There may be so many terms times the root of the number of records, or `MIN_TERM_LIMIT`."""
MIN_TERM_LIMIT = 96
HIGH_CAPACITY_FACTOR = 2
"""A high-capacity task that has no further rows to go on to has so many times the rounds."""
SHORTLIST = 96
"""How many of a round's proposals enter its pool, besides one for each present term."""
SHRINK_EVERY = 3
"""After so many rounds the priors of the linear columns are fitted again, since terms take over from them."""
MAX_FIRST_RIDGE = 0.01
"""Under least squares, the most ridge a row on a linear column, until its prior is fitted again. A V is a hinge plus a
line, and the linear fit, which had no use for that line, would have shrunk it away."""
MIN_SUPPORT = 4
"""In how many rows a term must differ from 0."""
TERM_COST, KNOT_COST, FEATURE_COST = 2.0, 2.0, 0.8
"""In units of chi-square: for a term, for each knot in it, and for each nat that it takes to name its features."""
LINE_SHARE, STEP_SHARE = 0.25, 1.5
"""What a line and a sharp step cost beside another knot. A step's many distinct cuts gain more by chance."""
COLLINEAR = 1e-4
"""The share of a term's sum of squares that the other terms must leave."""
PERTURBED_SEARCHES, SEARCHES_PER_POOL = 12, 4
"""Over how many sets of rules trees are averaged, and how many successive sets come from one pool of proposals."""


@dataclass(frozen=True)
class SearchJob:
    """The search for one of a sample's fits."""

    sample: TrainingSample
    fit: int
    slopes: Tensor
    """[1 + features]: the linear fit to start from."""
    ridge: Tensor
    labels: list[int]
    """The features that get no terms."""
    only_steps: bool
    high_capacity: bool
    sums: WeightedSums | Transitions | None = None
    """What the pieces may read besides the features."""


def search(job: SearchJob) -> Expansion:
    """Forward and backward stepwise selection of terms. Returns them with shrunk or, for trees, averaged slopes."""
    records = int(job.sample.weights[job.fit].count_nonzero())
    sizes = sorted({min(size, records) for size in STAGES}) if records > MAX_ROWS_BY_FOLD else [records]
    first_rounds = MAX_ROUNDS * (HIGH_CAPACITY_FACTOR if job.high_capacity and records <= MAX_SAMPLE else 1)
    state = _TermSearch(job)
    for size in sizes if state.pieces.coarse else ():
        gain = state.run(job.sample.only(job.fit, size), first_rounds if size == sizes[0] else MAX_LATER_ROUNDS)
        if size > MAX_SAMPLE and gain < MIN_STAGE_GAIN * state.sample.rows:
            break
    is_averaged = job.only_steps and state.terms and len(state.sample.target) <= MAX_SAMPLE
    return state.averaged() if is_averaged else state.shrunk()


class _TermSearch:
    """The state of a search: its terms, and their coefficients after those of the linear columns."""

    proposals: Proposals

    def __init__(self, job: SearchJob) -> None:
        self.sample = sample = job.sample.only(job.fit, MAX_SAMPLE)
        self.design = sample.design
        self.coefficients = job.slopes
        most_ridge = MAX_FIRST_RIDGE * float(sample.weights.sum()) if sample.loss.is_quadratic else torch.inf
        self.linear_ridge = job.ridge.clamp(max=most_ridge)
        self.dispersion = 1.0
        self.terms: list[Term] = []
        self.sums = job.sums
        inputs = self._inputs()
        self.pieces = Pieces(inputs.index_fill(1, sample.groups.new_tensor(job.labels), 0), job.only_steps)
        strength = job.slopes[1:].abs() * (sample.weights[0] @ sample.features.square()).sqrt()
        self.strength = pad(strength, (0, inputs.shape[1] - len(strength)), value=torch.inf)
        self.rng = generator("terms", job.fit)

    def run(self, sample: TrainingSample, rounds: int) -> float:
        """Each round selects terms on these rows' working problem of IRLS, and refits. Returns the net gain."""
        self.sample = sample
        self.proposals = Proposals(self.pieces, self._inputs(), self.strength, self.rng)
        self._refit(self.terms)
        total = 0.0
        hinge_rounds = HINGE_ROUNDS if self.pieces.seeks_kinks and not self.terms else 0
        for number in range(rounds):
            terms, pool = self._pool(prefers_hinges=number < hinge_rounds)
            chosen, _, gain = pool.improved(list(range(len(self.terms))), MAX_MOVES, self._term_limit)
            if not gain:
                break
            self._refit([terms[place] for place in chosen], shrink=number % SHRINK_EVERY == 1)
            total += gain
            if gain < max(MIN_ROUND_GAIN, MIN_ROUND_SHARE * float(sample.rows)):
                break
        return total

    def shrunk(self) -> Expansion:
        """The present fit, with priors by empirical Bayes."""
        fit = self._shrink(10)
        return self._expansion(fit.coefficients[0], fit.ridge[0], torch.zeros_like(fit.ridge[0]))

    def averaged(self) -> Expansion:
        """An approximate posterior mean, by perturb-and-MAP (Papandreou and Yuille 2011): costs get Gumbel noise.

        A term's prior is a Normal with its mean square as the variance, and a centre that makes its mean the optimum.
        """
        self._shrink(10)
        linear = len(self.linear_ridge)
        draws = defaultdict(list)
        for _ in range(PERTURBED_SEARCHES // SEARCHES_PER_POOL):
            terms, pool = self._pool()
            chosen = list(range(len(self.terms)))
            for gumbel in -(-uniform((SEARCHES_PER_POOL, len(terms)), self.rng, pool.costs).log()).log():
                perturbed = replace(pool, costs=pool.costs - 2 * gumbel)
                chosen, slopes, _ = perturbed.improved(chosen, MAX_MOVES, self._term_limit)
                for place, slope in zip(chosen, slopes.tolist(), strict=True):
                    draws[terms[place]].append(slope)
            self._refit([terms[place] for place in chosen])
        means = self.design.new_tensor([sum(slopes) / PERTURBED_SEARCHES for slopes in draws.values()])
        squares = self.design.new_tensor(
            [sum(slope**2 for slope in slopes) / PERTURBED_SEARCHES for slopes in draws.values()]
        )
        self._use(list(draws))
        self._solve(pad(self.linear_ridge, (0, len(means)), value=1e12), pad(means, (linear, 0)))
        (weights,), (residuals,) = self.sample.working((self.design @ self.coefficients)[None])
        ridge = self.dispersion / (squares + 1e-12)
        centres = means - (weights * residuals) @ self.design[:, linear:] / ridge
        return self._expansion(self.coefficients, torch.cat([self.linear_ridge, ridge]), pad(centres, (linear, 0)))

    @property
    def _term_limit(self) -> int:
        limit = max(MIN_TERM_LIMIT, TERMS_PER_ROOT * sqrt(len(self.sample.target)))
        return int(min(limit, float(self.sample.rows) / 4))

    def _inputs(self) -> Tensor:
        """[rows, inputs]: what the pieces may read."""
        return self.sums(self.sample.features) if self.sums else self.sample.features

    def _expansion(self, coefficients: Tensor, ridge: Tensor, prior: Tensor) -> Expansion:
        splines = self.pieces.basis(self.terms)
        basis = ObliqueSplines(self.sums, splines) if self.sums else splines
        return Expansion({basis: len(self.terms)} if self.terms else {}, coefficients[None], ridge, prior[None])

    def _use(self, terms: list[Term]) -> None:
        """Takes these terms, of which the new ones start at 0."""
        linear = len(self.linear_ridge)
        previous = dict(zip(self.terms, self.coefficients[linear:].tolist(), strict=True))
        slopes = self.coefficients.new_tensor([previous.get(term, 0) for term in terms])
        self.terms = terms
        self.coefficients = torch.cat([self.coefficients[:linear], slopes])
        self.design = torch.cat([self.sample.design.T, self.pieces.basis(terms).across(self.proposals.columns)]).T

    def _refit(self, terms: list[Term], shrink: bool = False) -> None:
        """Takes these terms and fits them with next to no ridge."""
        self._use(terms)
        if shrink:
            self._shrink(3)
        ridge = pad(self.linear_ridge, (0, len(terms)), value=self.sample.loss.ridge * min(1, self.dispersion))
        self._solve(ridge, torch.zeros_like(ridge))

    def _solve(self, ridge: Tensor, prior: Tensor) -> None:
        problem = GlmProblem(self.design, self.sample.target, self.sample.loss, ridge, prior[None])
        negligible = MIN_GAIN * self.dispersion
        solution = problem.solve(self.sample.weights, self.coefficients[None, None], negligible=negligible)
        self.coefficients = solution.coefficients[0, 0]

    def _shrink(self, rounds: int) -> RidgeFit:
        """The fit under priors by empirical Bayes, of which those of the linear columns are kept."""
        sample = self.sample
        groups = pad(sample.groups, (0, len(self.terms)), value=int(sample.groups.max()) + 1)
        start = RidgeFit(self.coefficients[None], torch.full_like(self.coefficients[None], 0.1))
        fit = sample.regress(self.design, groups, start, rounds)
        self.linear_ridge = fit.ridge[0, : len(self.linear_ridge)]
        return fit

    def _description_lengths(self, terms: list[Term]) -> Tensor:
        """[terms]: the cost of each, in units of chi-square, for naming its features and placing its knots."""
        uses = Counter(feature for term in self.terms for feature in {piece[0] for piece in term})
        share = 2 / len(self.strength) + (self.strength**2 > 9 * self.dispersion).double()
        share[list(uses)] += share.new_tensor(list(uses.values()))
        naming = [-2 * FEATURE_COST * log(chance) for chance in (share / share.sum()).tolist()]
        knotted = [KNOT_COST * (size > 1) for size in self.pieces.sizes]
        by_kind = {LINE: LINE_SHARE} | dict.fromkeys((STEP, STEP + 1), 1 if self.pieces.only_steps else STEP_SHARE)
        return share.new_tensor(
            [
                TERM_COST
                + sum(naming[feature] for feature in {piece[0] for piece in term})
                + sum(knotted[feature] * by_kind.get(kind, 1) for feature, kind, _ in term)
                for term in terms
            ]
        )

    def _pool(self, prefers_hinges: bool = False) -> tuple[list[Term], Pool]:
        """The present terms and then the best proposals, in the working problem with its linear part partialled out."""
        sample, linear, present = self.sample, len(self.linear_ridge), len(self.terms)
        (weights,), (residuals,) = sample.working((self.design @ self.coefficients)[None])
        self.dispersion = float(sample.dispersion((weights @ residuals**2)[None], present))
        weights = weights / self.dispersion
        slopes = self.coefficients[linear:]
        terms = self.proposals.around(self.terms, slopes, weights, residuals)

        products, squares, costs = self._moments(terms, weights, residuals)
        with_linear, with_present, with_residuals = products.split([linear, present, 1], 1)
        linear_gram = sample.design.T * weights @ sample.design + torch.diag(self.linear_ridge / self.dispersion)
        explained = torch.linalg.solve(linear_gram, with_linear.T).T
        with_present = with_present - explained @ with_linear[:present].T
        with_self = squares - (explained * with_linear).sum(1)
        with_target = with_residuals[:, 0] + with_present @ slopes
        gains, _ = Pool(with_present, with_self, with_target, costs, COLLINEAR * squares).gains(list(range(present)))

        gains = gains[:-1].amax(1)
        best = (present + gains[present:].argsort(descending=True)).tolist()
        if prefers_hinges:
            best = _without_rounding_ramps(terms, gains.tolist(), best)
        kept = [*range(present), *best[: SHORTLIST + present]]
        terms = [terms[place] for place in kept]
        basis = self.pieces.basis(terms)
        roots = weights.sqrt().float()
        gram = -explained[kept] @ with_linear[kept].T
        for rows in chunks(len(weights), len(terms)):
            values = basis.across(self.proposals.columns[:, rows]).mul_(roots[rows])
            gram += symmetric_product(values, values.T)
        return terms, Pool(gram, gram.diagonal(), with_target[kept], costs[kept], COLLINEAR * squares[kept])

    def _moments(self, terms: list[Term], weights: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each term's weighted products with the design's columns and the residuals, its sum of squares, and its cost.

        Where the noise is larger than elsewhere, chance gives larger gains, so the cost grows with the squared
        residuals under the term. But those hold the term's own effect too. So the cost is first changed from a bound
        on a likelihood ratio to the same bound on a score statistic, for the effective number of rows under the term.
        """
        basis = self.pieces.basis(terms)
        count = self.sample.count
        scores = weights * residuals
        shares = weights / weights.mean()
        against = torch.stack([weights, scores**2 / count, shares**2 / count, count]).float()
        products = sums = weights.new_zeros(())
        for rows in chunks(len(weights), len(terms)):
            values = basis.across(self.proposals.columns[:, rows])
            weighted = torch.cat([self.design[rows].T * weights[rows], scores[None, rows]]).float()
            products = products + (values @ weighted.T).double()
            second = values.square_() @ against[:2, rows].T
            fourth = values.square_() @ against[2, rows]
            sums = sums + torch.column_stack([second, fourth, values.sign_() @ against[3, rows]]).double()
        squares, score_variances, fourths, support = sums.T
        lengths = self._description_lengths(terms)
        effective_rows = (squares / weights.mean()) ** 2 / (fourths + 1e-30)
        bounds = -effective_rows * torch.expm1(-lengths / (effective_rows - 2).clamp(min=1e-3))
        costs = lengths.maximum(bounds * score_variances / (squares + 1e-30))
        return products, squares, costs.where(support >= MIN_SUPPORT, 1e30)


def _without_rounding_ramps(terms: list[Term], gains: list[float], places: list[int]) -> list[int]:
    """The `places` of the terms, less those with a ramp in a feature where a hinge has `HINGE_SHARE` of its gain."""
    of_hinges, of_ramps = defaultdict[int, float](float), defaultdict[int, float](float)
    for term, gain in zip(terms, gains, strict=True):
        for piece in term:
            feature = piece[0]
            if is_ramp(piece):
                of_ramps[feature] = max(of_ramps[feature], gain)
            elif is_hinge(piece):
                of_hinges[feature] = max(of_hinges[feature], gain)
    hinged = {feature for feature, gain in of_hinges.items() if gain > HINGE_SHARE * of_ramps[feature]}
    return [place for place in places if not any(is_ramp(piece) and piece[0] in hinged for piece in terms[place])]
