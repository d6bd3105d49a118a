"""Finds jumps across curved boundaries, by smooth transition regression (Teräsvirta 1994).

The model is an additive one plus a few transitions. Each is a jump times the logistic function of a *score*, in the
sense of a risk score; the literature calls it the transition variable. A score is linear in the features, plus one of
three kinds of term: steps, as when points are added up; a quadratic, as in a distance; or a surface in two features, as
on a map. Its weights have priors by empirical Bayes, so a transition grows only as sharp as the rows can place it.
Transitions are added one at a time, and all are fitted by Gauss-Newton steps.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations_with_replacement, product

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.glm import GlmProblem
from dcgl.estimation.learners.empirical_bayes import RidgeFit, TrainingSample
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.spline_terms import LINE, STEEP_RAMP, STEP, Pieces, Term, is_step
from dcgl.estimation.weighted import group_sums, whitening
from dcgl.nn.bases.splines import Splines, Transitions
from dcgl.nn.losses import BinomialLoss

# These were set by hand, beside simulated surfaces.
MAX_TRANSITIONS = 3
MAX_READ, MAX_CROSSED = 12, 4
"""How many features a score may bend in, and how many of those a quadratic may multiply."""
STEPS_PER_FEATURE, RAMPS_PER_FEATURE = 2, 6
"""In a score that is a sum of steps, and in one that is a surface."""
CUTS, WIDTH = 13, 0.25
"""At how many quantiles of the earlier fit a transition is tried, and its scale there, in standard deviations."""
ITERATIONS, LATER_ROUNDS = 4, 3
"""How many Gauss-Newton steps make a round, and how many more rounds the best start gets, and the sharpening."""
FREEDOM_COST, MIN_GAIN = 3.0, 20.0
"""In units of chi-square: the cost of each effective parameter, and what a transition must gain beyond that."""
CHOOSING_ROWS = 4096
"""On how many rows the transitions are chosen. They are then sharpened on all."""
SCALE = 10
"""What a score's columns are multiplied by, so that the widest prior allows a sharp jump."""
START_RIDGE, DAMPING = 3.0, 0.5
"""Over the dispersion: the first ridge on a score's weights, and the penalty on the size of a step in them."""
COMPLETE = 0.9
"""How near to 1, and as near to 0, a logistic function must come in the rows, to count as a jump."""


@dataclass(frozen=True)
class _Score:
    """What one transition variable is linear in. Its weights are in a `_Fit`."""

    terms: list[Term]
    columns: Tensor
    """[rows, columns]: the intercept, the features and the terms, all times `SCALE`."""


@dataclass(frozen=True)
class _Fit:
    """Its coefficients are those of the additive columns, and then for each score a jump and the score's weights."""

    additive: Tensor
    """[rows, columns]"""
    scores: list[_Score]
    solution: RidgeFit

    @cached_property
    def parts(self) -> tuple[Tensor, ...]:
        """The coefficients of the additive columns, and those of each transition."""
        sizes = (1 + score.columns.shape[1] for score in self.scores)
        return self.solution.coefficients[0].split([self.additive.shape[1], *sizes])

    @cached_property
    def curves(self) -> list[Tensor]:
        """Each score's logistic function, [rows]."""
        return [(score.columns @ part[1:]).sigmoid() for score, part in zip(self.scores, self.parts[1:], strict=True)]

    @cached_property
    def raw(self) -> Tensor:
        """[rows]"""
        jumps = (part[0] * curve for part, curve in zip(self.parts[1:], self.curves, strict=True))
        return sum(jumps, self.additive @ self.parts[0])

    @property
    def are_jumps(self) -> bool:
        """Whether each logistic function runs from near 0 to near 1. The tail of a huge one extrapolates wildly."""
        return all(curve.max() > COMPLETE and curve.min() < 1 - COMPLETE for curve in self.curves)

    def jacobian(self) -> Tensor:
        """[rows, coefficients]"""
        columns = [self.additive]
        for score, part, curve in zip(self.scores, self.parts[1:], self.curves, strict=True):
            columns += [curve, (part[0] * curve * (1 - curve))[:, None] * score.columns]
        return torch.column_stack(columns)

    def raw_at(self, coefficients: Tensor) -> Tensor:
        """From other coefficients, [1, coefficients], to [1, rows]."""
        return replace(self, solution=replace(self.solution, coefficients=coefficients)).raw[None]


@dataclass(frozen=True)
class TransitionSearch:
    """The search in the rows of one fit."""

    sample: TrainingSample
    earlier: Expansion
    """The best fit so far, whose level sets are the first guesses at a boundary."""
    splines: Splines
    """What MARS has found. Its additive terms are kept, and the scores bend in the features that it reads most."""
    whole: "TransitionSearch | None" = None
    """If it has only some of another search's rows, that one, whose cuts it shares."""

    def is_promising(self) -> bool:
        """Whether the best start for a first transition already adds to the earlier fit."""
        if not self._read:
            return False
        (curve,) = self._best_start(self._additive_fit).curves
        design = self.earlier.design(self.sample.features)
        return bool(self._score_tests(curve[:, None], design, self._earlier_raw) ** 2 > MIN_GAIN)

    def transitions(self) -> Transitions | None:
        """The transitions that each lower the information criterion by `MIN_GAIN`, if any do."""
        fit = replace(self, sample=self.sample.only(0, CHOOSING_ROWS), whole=self)._chosen()
        if fit.scores and len(self.sample.target) > CHOOSING_ROWS:
            fit = _Fit(self._additive_fit.additive, [self._score(score.terms) for score in fit.scores], fit.solution)
            for _ in range(LATER_ROUNDS):
                fit = self._after_round(fit)
        bases = [self._pieces.basis(score.terms) for score in fit.scores]
        return Transitions(bases, [SCALE * part[1:].float() for part in fit.parts[1:]]) if bases else None

    def _chosen(self) -> _Fit:
        """Forward selection of transitions, from the additive fit."""
        fit = self._additive_fit
        for _ in range(MAX_TRANSITIONS if self._read else 0):
            best = self._best_start(fit)
            for _ in range(LATER_ROUNDS):
                best = self._after_round(best)
            if not (best.are_jumps and self._criterion(best) < self._criterion(fit) - MIN_GAIN):
                break
            fit = best
        return fit

    def _best_start(self, fit: _Fit) -> _Fit:
        """The fit with one more transition, of the kind that does best in a round.

        Curves in other features may hide a sum of points, so that is also guessed from the additive steps alone.
        """
        is_step_term = self.splines.counts(self.splines.is_sharp)[~self.splines.is_interaction] > 0
        guess = self._guess(fit, fit.parts[0])
        starts = [(terms, guess) for terms in (self._steps(guess), self._quadratics, self._surface)]
        if is_step_term.any():
            from_steps = self._guess(fit, fit.parts[0] * pad(is_step_term, (self.sample.design.shape[1], 0)))
            starts.append((self._steps(from_steps), from_steps))
        return min((self._after_round(self._with_transition(fit, *start)) for start in starts), key=self._criterion)

    def _guess(self, fit: _Fit, slopes: Tensor) -> Tensor:
        """[rows]: a first guess at a transition, as the smoothed cut of a surface with the greatest score test.

        That surface is what the fit misses of the earlier one, plus the additive columns times these slopes.
        """
        surface = self._earlier_raw - fit.raw + fit.additive @ slopes
        cuts = surface.quantile(torch.linspace(0.05, 0.95, CUTS, dtype=surface.dtype, device=surface.device))
        curves = ((surface[:, None] - cuts) / (WIDTH * surface.std())).nan_to_num(0).sigmoid()
        return curves[:, self._score_tests(curves, torch.column_stack([fit.additive, *fit.curves]), fit.raw).argmax()]

    def _steps(self, guess: Tensor) -> list[Term]:
        """Steps in each feature that is read, placed in turn where they best split what is left of the guess."""
        weights, terms = self.sample.weights[0], list[Term]()
        left = guess - weights @ guess / weights.sum()
        for feature in self._read * STEPS_PER_FEATURE:
            sums, masses = self._below_cuts(feature, weights * left), self._below_cuts(feature, weights)
            information = masses * (1 - masses / weights.sum())
            place = int((sums**2 / information).nan_to_num(0, 0).argmax())
            is_below = (self._bins[feature] <= place).double()
            left = left - (sums / information)[place] * (is_below - masses[place] / weights.sum())
            terms.append(((feature, STEP, place),))
        return terms

    def _with_transition(self, fit: _Fit, terms: list[Term], guess: Tensor) -> _Fit:
        """With a score in these terms that is fitted to the guess, and with all the jumps fitted again."""
        score = self._score(terms)
        zeros, width = score.columns.new_zeros(1, score.columns.shape[1]), fit.additive.shape[1]
        problem = GlmProblem(score.columns, guess[:, None], BinomialLoss(), zeros[0] + START_RIDGE, zeros)
        weights = problem.solve(self.sample.weights, zeros[None], negligible=1.0).coefficients[0, 0]
        design = torch.column_stack([fit.additive, *fit.curves, (score.columns @ weights).sigmoid()])
        groups = pad(self._groups(fit.additive, []), (0, 1 + len(fit.scores)))
        linear = self.sample.regress(design, groups, rounds=4)
        slopes, *jumps = linear.coefficients[0].split([width, *[1] * (1 + len(fit.scores))])
        weights_by_score = [*(part[1:] for part in fit.parts[1:]), weights]
        coefficients = torch.cat([slopes, *chain(*zip(jumps, weights_by_score, strict=True))])
        ridge = torch.cat([linear.ridge[0, :width], fit.solution.ridge[0, width:]])
        ridge = pad(ridge, (0, 1 + len(weights)), value=START_RIDGE * self._dispersion)
        return _Fit(fit.additive, [*fit.scores, score], RidgeFit(coefficients[None], ridge[None]))

    def _after_round(self, fit: _Fit) -> _Fit:
        """After Gauss-Newton steps in all the coefficients, with priors fitted at each, and moves of the knots."""
        sample, groups = self.sample, self._groups(fit.additive, fit.scores)
        is_weight = [0 * fit.parts[0], *(pad(torch.ones_like(part[1:]), (1, 0)) for part in fit.parts[1:])]
        damping = DAMPING * self._dispersion * torch.cat(is_weight).diag()
        for _ in range(ITERATIONS):
            goal = sample.shrunk_step(fit.jacobian(), fit.raw[None], fit.solution, groups, 2, damping)
            fit = replace(fit, solution=sample.line_search(fit.raw_at, fit.solution.coefficients, goal))
        return self._with_knots_moved(fit)

    def _with_knots_moved(self, fit: _Fit) -> _Fit:
        """Each step of the last score in turn, moved to the cut with the least deviance."""
        sample, score, jump, weights = self.sample, fit.scores[-1], fit.parts[-1][0], fit.parts[-1][1:]
        others, total, terms = fit.raw - jump * fit.curves[-1], score.columns @ weights, list(score.terms)
        for number, ((feature, kind, place), *_) in enumerate(score.terms):
            if kind == STEP:
                weight = SCALE * weights[sample.design.shape[1] + number]
                total = total - weight * (self._bins[feature] > place)
                raws = others + jump * torch.stack([total, total + weight]).sigmoid()
                low, high = sample.loss.deviance(raws[..., None], sample.target)
                place = int(self._below_cuts(feature, sample.weights[0] * (low - high)).argmin())
                total = total + weight * (self._bins[feature] > place)
                terms[number] = ((feature, STEP, place),)
        return fit if terms == score.terms else replace(fit, scores=[*fit.scores[:-1], self._score(terms)])

    def _criterion(self, fit: _Fit) -> float:
        """An information criterion, in units of chi-square."""
        misfit = 2 * float(self.sample.deviance(fit.raw[None])) / self._dispersion
        knots = sum(is_step(term[0]) for score in fit.scores for term in score.terms)
        return misfit + FREEDOM_COST * (fit.solution.degrees_of_freedom + knots)

    def _score_tests(self, columns: Tensor, design: Tensor, raw: Tensor) -> Tensor:
        """The z statistic for adding each of `columns` [rows, any] to a fit with this design and linear predictor.

        Its variance is the greater of the model's and the sandwich, since a transition may isolate a few outliers.
        """
        (weights,), (residuals,) = self.sample.working(raw[None])
        design, columns = (part * weights.sqrt()[:, None] for part in (design, columns))
        whiten = whitening(design.T @ design)
        left = columns - design @ (whiten @ (whiten.T @ (design.T @ columns)))
        scores = left.T * (weights.sqrt() * residuals)
        variances = (scores**2 / self.sample.count).sum(1).maximum(self._dispersion * left.square().sum(0))
        return (scores.sum(1) / variances.sqrt()).nan_to_num(0)

    def _groups(self, additive: Tensor, scores: list[_Score]) -> Tensor:
        """[coefficients]: the group whose prior each shares. The scores share groups that nothing else has."""
        linear = self.sample.groups
        count = int(linear.max()) + 1
        groups = [pad(linear, (0, additive.shape[1] - len(linear)), value=count)]
        for score in scores:
            by_column = pad(linear, (0, len(score.terms)), value=count)
            groups.append(pad(torch.where(by_column > 0, by_column + count, 0), (1, 0)))
        return torch.cat(groups)

    def _score(self, terms: list[Term]) -> _Score:
        return _Score(
            terms, SCALE * torch.cat([self.sample.design, self._pieces.basis(terms)(self.sample.features)], 1)
        )

    def _below_cuts(self, feature: int, values: Tensor) -> Tensor:
        """From [rows] to [cuts]: the sum over the rows under each of a feature's cuts."""
        return group_sums(values, self._bins[feature], 1 + self._pieces.sizes[feature]).cumsum(0)[:-1]

    @cached_property
    def _additive_fit(self) -> _Fit:
        terms = self.splines(self.sample.features)[:, ~self.splines.is_interaction]
        columns = torch.cat([self.sample.design, terms], 1)
        return _Fit(columns, [], self.sample.regress(columns, self._groups(columns, []), rounds=4))

    @cached_property
    def _pieces(self) -> Pieces:
        return self.whole._pieces if self.whole else Pieces(self.sample.features)

    @cached_property
    def _read(self) -> list[int]:
        """The features that a score may bend in, by how many pieces of MARS read them, and then by their slopes."""
        slopes = self._additive_fit.parts[0][1 : self.sample.design.shape[1]].abs()
        importance = self.splines.features.bincount(minlength=len(slopes)) + slopes / (slopes.max() + 1e-30)
        ranked = importance.argsort(descending=True, stable=True)[: int((importance > 0.1).sum())].tolist()
        return [feature for feature in ranked if self._pieces.sizes[feature] > 1][:MAX_READ]

    @cached_property
    def _bins(self) -> dict[int, Tensor]:
        """For each feature that is read, how many of its cuts each row is above."""
        columns, cuts = self.sample.features.T.float().contiguous(), self._pieces.cuts
        return {feature: torch.searchsorted(cuts[feature], columns[feature]) for feature in self._read}

    @cached_property
    def _quadratics(self) -> list[Term]:
        """The square of each feature that is read, and the products of those that are read most."""
        lines = [(feature, LINE, 0) for feature in self._read]
        return [*combinations_with_replacement(lines[:MAX_CROSSED], 2), *((line, line) for line in lines[MAX_CROSSED:])]

    @cached_property
    def _surface(self) -> list[Term]:
        """A tensor product of ramps in the two features that are read most."""
        sizes, quantiles = self._pieces.sizes, [(ramp + 0.5) / RAMPS_PER_FEATURE for ramp in range(RAMPS_PER_FEATURE)]
        ramps = [[(feature, STEEP_RAMP, int(at * sizes[feature])) for at in quantiles] for feature in self._read[:2]]
        return list(dict.fromkeys([*((ramp,) for ramp in chain(*ramps)), *product(*ramps)]))

    @cached_property
    def _earlier_raw(self) -> Tensor:
        return self.earlier.raw(self.sample.features)[:, 0]

    @cached_property
    def _dispersion(self) -> float:
        (weights,), (residuals,) = self.sample.working(self._earlier_raw[None])
        return float(self.sample.dispersion((weights @ residuals**2)[None], 0))
