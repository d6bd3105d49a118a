"""NOTEARS (Zheng et al. 2018): the lasso under a smooth acyclicity constraint, by augmented Lagrangian."""

import numpy as np
from scipy.linalg import expm
from scipy.optimize import minimize

from dcgl.arrays import Floats
from dcgl.discovery.gaussian import GaussianScore
from dcgl.discovery.graphs import Adjacency, Knowledge, descendants, members, pairs
from dcgl.discovery.scores import Score

SPARSITY = 0.03
"""The lasso's penalty."""
MIN_COEFFICIENT = 0.05
TOLERANCE = 1e-6
MAX_PENALTY = 1e10
"""It stops when the acyclicity constraint is violated by less than the tolerance, or its penalty reaches this."""


def notears(score: GaussianScore, knowledge: Knowledge) -> Adjacency:
    """The DAG. Columns are standardised, lest their variances give the order away (Reisach et al. 2021)."""
    owners, (covariances, which) = score.owners, score.covariances()
    size, blocks = len(owners), np.eye(knowledge.size)[owners]
    free = (knowledge.allowed & ~knowledge.required.T)[np.ix_(owners, owners)]
    l1 = SPARSITY * ~knowledge.joined[np.ix_(owners, owners)]
    limits = [(0, None if is_free else 0) for is_free in np.tile(free.ravel(), 2)]

    def slopes_of(parts: Floats) -> Floats:
        return parts[: size * size].reshape(size, size) - parts[size * size :].reshape(size, size)

    def acyclicity(slopes: Floats) -> tuple[float, Floats]:
        paths = expm(np.minimum(blocks.T @ slopes**2 @ blocks + knowledge.required, 4))
        return float(np.trace(paths)) - len(paths), 2 * slopes * (blocks @ paths.T @ blocks.T)

    def loss(parts: Floats, penalty: float, multiplier: float) -> tuple[float, Floats]:
        slopes = slopes_of(parts)
        errors, gradient = slopes - np.eye(size), np.zeros((size, size))
        for number, covariance in enumerate(covariances):
            gradient[:, which[owners] == number] = covariance @ errors[:, which[owners] == number]
        violation, cycle_gradient = acyclicity(slopes)
        value = (errors * gradient).sum() / 2 + (penalty * violation / 2 + multiplier) * violation
        gradient += (penalty * violation + multiplier) * cycle_gradient
        value += np.tile(l1.ravel(), 2) @ parts
        return value, np.concatenate([l1 + gradient, l1 - gradient]).ravel()

    parts, penalty, multiplier, violation = np.zeros(2 * size * size), 1.0, 0.0, np.inf
    while violation > TOLERANCE and penalty < MAX_PENALTY:
        options = {"maxiter": 200, "ftol": 1e-6}
        parts = minimize(loss, parts, (penalty, multiplier), "L-BFGS-B", jac=True, bounds=limits, options=options).x
        before, violation = violation, acyclicity(slopes_of(parts))[0]
        multiplier += penalty * violation
        penalty *= 10 if violation > before / 4 else 1
    strengths = np.sqrt(blocks.T @ slopes_of(parts) ** 2 @ blocks)
    return pruned(strongest(strengths, MIN_COEFFICIENT, knowledge), score, knowledge)


def strongest(strengths: Floats, threshold: float, knowledge: Knowledge) -> Adjacency:
    """The arrows that must be there and then the others, strongest first, but for any that would close a cycle."""
    dag = knowledge.required.copy()
    wanted = pairs(knowledge.allowed & (knowledge.joined | (strengths > threshold)))
    for a, b in sorted(wanted, key=lambda pair: (not knowledge.joined[pair], -strengths[pair])):
        if a not in descendants(dag, b) and (knowledge.joined[a, b] or dag[:, b].sum() < knowledge.max_parents):
            dag[a, b] = True
    return dag


def pruned(dag: Adjacency, score: Score, knowledge: Knowledge) -> Adjacency:
    """Backward elimination: each node drops its weakest parent while that does not lower the score."""
    dag = dag.copy()
    for node in range(len(dag)):
        while removable := sorted(members(dag[:, node] & ~knowledge.joined[node])):
            parents = members(dag[:, node])
            best, weakest = max((score.local(node, parents - {parent}), parent) for parent in removable)
            if best < score.local(node, parents):
                break
            dag[weakest, node] = False
    return dag
