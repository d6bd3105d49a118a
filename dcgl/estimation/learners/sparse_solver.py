"""Solves the sparse positive definite equations of effects whose levels are nested, crossed, or both.

Nested levels, random slopes and levels that few records link make conjugate gradients stall, but Gaussian elimination
removes them with hardly any fill. Levels that are crossed at random are the other way round. So the unknowns with few
neighbours are eliminated first, as in the minimum degree ordering, and another method gets the core that is left.
"""

import numpy as np
from scipy import sparse

from dcgl.arrays import Floats

# These are local heuristics, set by judgement.
MAX_DEGREE = 10
"""The most entries in the row of an unknown that is eliminated. The fill grows as their square."""
LEAST_SHARE = 0.05
"""Elimination stops once a round would remove a smaller share of the unknowns."""
ITERATIONS_COST = 5000
"""A dense solution is taken to cost the cube of the size, and conjugate gradients this much for each entry and
right-hand side: about 100 iterations, at a fiftieth of the speed."""
MAX_DENSE = 2**12
"""The most unknowns that are solved for densely, whose matrix then takes 128 MiB."""
RESIDUAL_TOLERANCE = 1e-7
MAX_ITERATIONS = 2000
"""When conjugate gradients stop. Levels that are crossed at random take about 20 iterations."""
JITTER = 1e-13
"""Added to a diagonal of 1. Fixed effects are collinear, and rounding may have lost their ridge."""


def solve_sparse(matrix: sparse.sparray, right: Floats) -> Floats:
    """The inverse of `matrix` times `right` [size, count]."""
    unit = sparse.diags_array(matrix.diagonal() ** -0.5)
    scaled = unit @ matrix @ unit + JITTER * sparse.eye_array(len(right))
    return unit @ _by_elimination(scaled.tocsr(), unit @ right)


def _by_elimination(matrix: sparse.csr_array, right: Floats) -> Floats:
    """Solves by eliminating the unknowns whose degree is a local minimum, and recursing on the Schur complement.

    Ties are broken at random, so no two of those unknowns are neighbours, and their block is diagonal.
    """
    degree = np.diff(matrix.indptr)
    rank = degree + np.random.default_rng(0).random(len(degree))
    is_leaf = (rank == np.minimum.reduceat(rank[matrix.indices], matrix.indptr[:-1])) & (degree <= MAX_DEGREE)
    if is_leaf.mean() < LEAST_SHARE:
        return _solve_core(matrix, right)
    pivots = matrix.diagonal()[is_leaf]
    solution = np.empty_like(right)
    solution[is_leaf] = alone = right[is_leaf] / pivots[:, None]
    if not is_leaf.all():
        rest = matrix[~is_leaf]
        links = rest[:, is_leaf]
        loadings = sparse.diags_array(1 / pivots) @ links.T
        complement = rest[:, ~is_leaf] - links @ loadings
        solution[~is_leaf] = core = _by_elimination(complement, right[~is_leaf] - links @ alone)
        solution[is_leaf] -= loadings @ core
    return solution


def _solve_core(matrix: sparse.csr_array, right: Floats) -> Floats:
    """Solves what elimination has left: densely if that is cheaper, or else by conjugate gradients.

    Those take all the columns at once, with Jacobi's preconditioner. They stall only if few records link the levels,
    in which case the LU factors are sparse and are used instead.
    """
    size, count = right.shape
    if size <= MAX_DENSE and size**3 < ITERATIONS_COST * matrix.nnz * count:
        return np.linalg.solve(matrix.toarray(), right)
    norms = np.linalg.norm(right, axis=0) + 1e-300
    stacked = sparse.linalg.LinearOperator(
        (right.size,) * 2, lambda flat: (matrix @ flat.reshape(right.shape)).ravel(), dtype=float
    )
    jacobi = sparse.diags_array(np.repeat(1 / matrix.diagonal(), count))
    solution, has_stalled = sparse.linalg.cg(
        stacked, (right / norms).ravel(), rtol=RESIDUAL_TOLERANCE, maxiter=MAX_ITERATIONS, M=jacobi
    )
    if has_stalled:
        return sparse.linalg.splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve(right)
    return solution.reshape(right.shape) * norms
