"""NOTEARS (Zheng and others, 2018): sparse least squares, under a growing penalty on cycles."""

import numpy as np
from scipy.linalg import expm
from scipy.optimize import minimize

from dcgl.arrays import Floats
from dcgl.discovery.graphs import Knowledge, Marks, downstream, members, pairs
from dcgl.discovery.moments import Additive
from dcgl.discovery.scores import Score

SPARSITY = 0.03
LEAST_SLOPE = 0.05
TOLERANCE = 1e-6
MOST_WEIGHT = 1e10


def notears(score: Additive, knowledge: Knowledge) -> Marks:
    """On standardised columns, so that it cannot read the order from their variances."""
    owners, (covariances, which) = score.owners, score.covariances()
    size, blocks = len(owners), np.eye(knowledge.size)[owners]
    free = (knowledge.allowed & ~knowledge.required.T)[np.ix_(owners, owners)]
    prices = SPARSITY * ~knowledge.joined[np.ix_(owners, owners)]
    limits = [(0, None if each else 0) for each in np.tile(free.ravel(), 2)]

    def slopes_of(parts: Floats) -> Floats:
        return parts[: size * size].reshape(size, size) - parts[size * size :].reshape(size, size)

    def cycles(slopes: Floats) -> tuple[float, Floats]:
        paths = expm(np.minimum(blocks.T @ slopes**2 @ blocks + knowledge.required, 4))
        return float(np.trace(paths)) - len(paths), 2 * slopes * (blocks @ paths.T @ blocks.T)

    def loss(parts: Floats, weight: float, multiplier: float) -> tuple[float, Floats]:
        slopes = slopes_of(parts)
        misses, gradient = slopes - np.eye(size), np.zeros((size, size))
        for number, covariance in enumerate(covariances):
            gradient[:, which[owners] == number] = covariance @ misses[:, which[owners] == number]
        amount, pull = cycles(slopes)
        value = (misses * gradient).sum() / 2 + (weight * amount / 2 + multiplier) * amount
        gradient += (weight * amount + multiplier) * pull
        return value + np.tile(prices.ravel(), 2) @ parts, np.concatenate(
            [prices + gradient, prices - gradient]
        ).ravel()

    parts, weight, multiplier, amount = np.zeros(2 * size * size), 1.0, 0.0, np.inf
    while amount > TOLERANCE and weight < MOST_WEIGHT:
        options = {"maxiter": 200, "ftol": 1e-6}
        parts = minimize(loss, parts, (weight, multiplier), "L-BFGS-B", jac=True, bounds=limits, options=options).x
        before, amount = amount, cycles(slopes_of(parts))[0]
        multiplier += weight * amount
        weight *= 10 if amount > before / 4 else 1
    return pruned(
        strongest(np.sqrt(blocks.T @ slopes_of(parts) ** 2 @ blocks), LEAST_SLOPE, knowledge), score, knowledge
    )


def strongest(strengths: Floats, least: float, knowledge: Knowledge) -> Marks:
    """The arrows that must be there and then the others, strongest first, but for any that would close a cycle."""
    dag = knowledge.required.copy()
    wanted = pairs(knowledge.allowed & (knowledge.joined | (strengths > least)))
    for a, b in sorted(wanted, key=lambda pair: (not knowledge.joined[pair], -strengths[pair])):
        if a not in downstream(dag, b) and (knowledge.joined[a, b] or dag[:, b].sum() < knowledge.most_parents):
            dag[a, b] = True
    return dag


def pruned(dag: Marks, score: Score, knowledge: Knowledge) -> Marks:
    """Without the arrows that do not pay their way."""
    dag = dag.copy()
    for node in range(len(dag)):
        while loose := sorted(members(dag[:, node] & ~knowledge.joined[node])):
            parents = members(dag[:, node])
            best, weakest = max((score.local(node, parents - {each}), each) for each in loose)
            if best < score.local(node, parents):
                break
            dag[weakest, node] = False
    return dag
