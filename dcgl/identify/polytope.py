"""The distributions over response types that agree with the data, and the extremes of a query over them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dcgl.arrays import Floats, Indices, np

BATCH_COLUMNS = 2048
"""Small programs are solved side by side as one, up to this size, since a call costs more than its solving."""
TOLERANCE = 1e-9
LEAST_WEIGHT = 1e-6
"""The least weight of a constraint, so that one with no data behind it still costs something to break."""


@dataclass(frozen=True)
class Polytope:
    """For each member, the q >= 0 with `matrix @ q = totals`. Within each stratum q adds up to 1."""

    matrix: Any
    """Sparse [rows, types]. A row marks the types that show some outcome. The first rows mark each whole stratum."""
    totals: Floats
    """[rows, members]"""
    stratum: Indices
    """The stratum of each row."""

    def __mul__(self, other: "Polytope") -> "Polytope":
        """What two independent districts imply together: any outcome of one is independent of any of the other."""
        rows, others = np.nonzero(self.stratum[:, None] == other.stratum)
        matrix = self.matrix[rows].multiply(other.matrix[others]).tocsr()
        return Polytope(matrix, self.totals[rows] * other.totals[others], self.stratum[rows])

    def nearest(self, weights: Floats) -> "Polytope":
        """The polytope that is not empty and has the nearest totals, by their weighted absolute differences."""
        from scipy import sparse

        strata, (rows, types) = self.stratum.max() + 1, self.matrix.shape
        slack = sparse.eye_array(rows, format="csr")[:, strata:]
        penalty = np.maximum(weights[strata:], LEAST_WEIGHT)
        costs = np.vstack([np.zeros((types, self.totals.shape[1])), penalty, penalty])
        q = _minimise(costs, sparse.hstack([self.matrix, slack, -slack]), self.totals)[:types]
        totals = self.matrix @ q
        return replace(self, totals=totals / totals[self.stratum])

    def least_ratio(self, fraction: Callable[[Floats], tuple[Floats, Floats]], is_linear: bool) -> Floats:
        """For each member the least of top·q / bottom·q, which is from 0 to 1; NaN if bottom·q is always 0.

        This is Dinkelbach's method: q beats a ratio r if (top - r bottom)·q < 0. It reaches the optimum of the
        Charnes-Cooper program, and also lets `fraction(r)` choose the [types, members] of top and bottom to suit r.
        `is_linear` says that bottom·q is always 1, so that one round is enough.
        """
        ratio = np.full(self.totals.shape[1], 2.0)
        active = np.arange(len(ratio))
        while len(active):
            top, bottom = (part[:, active] for part in fraction(ratio))
            q = _minimise(top - ratio[active] * bottom, self.matrix, self.totals[:, active])
            with np.errstate(invalid="ignore"):
                reached = (top * q).sum(axis=0) / (bottom * q).sum(axis=0)
            better = reached < ratio[active] - TOLERANCE
            ratio[active[better]] = reached[better]
            active = active[better & (not is_linear)]
        return np.where(ratio < 2, ratio, np.nan)


def _minimise(costs: Floats, matrix: Any, totals: Floats) -> Floats:
    """For each member, the q >= 0 with `matrix @ q = totals` that costs least."""
    from scipy import optimize, sparse

    costs = costs / np.maximum(np.abs(costs).max(axis=0), np.finfo(float).tiny)
    options = {"presolve": False, "primal_feasibility_tolerance": TOLERANCE, "dual_feasibility_tolerance": TOLERANCE}
    step, solutions = max(1, BATCH_COLUMNS // len(costs)), []
    for start in range(0, costs.shape[1], step):
        cost, total = costs.T[start : start + step], totals.T[start : start + step]
        blocks = sparse.kron(sparse.eye_array(len(cost)), matrix, format="csc")
        result = optimize.linprog(cost.ravel(), A_eq=blocks, b_eq=total.ravel(), method="highs-ds", options=options)
        if not result.success:
            raise ArithmeticError(f"the linear program for these bounds was not solved: {result.message}")
        solutions.append(result.x.reshape(cost.shape))
    q = np.concatenate(solutions).T
    return np.where(q > TOLERANCE**1.5, q, 0.0)
