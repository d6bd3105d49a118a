"""A predictor's mean for one row and member, in NumPy, by the formulas of docs/fit-format.md."""

import numpy as np
from scipy.special import expit, softmax

INVERSE_LINKS = {
    "squared_loss": lambda total: total,
    "poisson_loss": np.exp,
    "gamma_loss": np.exp,
    "multinomial_loss": softmax,
    "binomial_loss": lambda total: expit(np.r_[-total, total]),
}
CENTRES, RATES = np.arange(-2, 3), np.array([-1, -0.5, 0.5, 1])


def predict(predictor, row, member, folds):
    encoded = list(zip(predictor["encodings"], row, strict=False))
    x = np.concatenate([[], *(features(encoding, value) for encoding, value in encoded)])
    total = predictor["coefficients"][member] @ np.r_[1, x]
    for term in predictor["terms"]:
        if term["fold"] in (None, member % folds):
            coefficients = term["coefficients"][member if term["fold"] is None else member // folds]
            total = total + coefficients @ BASES[term["basis"]["type"]](term["basis"], x)
    if predictor["cell_effects"] is not None:
        cell = 0
        for encoding, value in encoded:
            cell = cell * len(encoding["levels"]) + list(encoding["levels"]).index(value)
        total = total + predictor["cell_effects"][member, cell]
    link = predictor["link"]
    return link["centre"] + link["scale"] * INVERSE_LINKS[link["loss"]["type"]](total.clip(link["low"], link["high"]))


def features(encoding, value):
    levels, columns = encoding["levels"], [value]
    if encoding["nominal"]:
        columns = value == (levels[1:] if len(levels) == 2 else levels)
    elif encoding["transform"]:
        columns = [value, np.interp(value, *encoding["transform"])]
    return (columns - encoding["centre"]) / encoding["scale"]


def indicators(arms, x):
    if arms is None or not len(levels := arms["levels"]):
        return np.zeros(0)
    distances = np.square(x[arms["first_feature"] :][: levels.shape[1]] - levels).sum(1)
    return np.eye(len(levels))[distances.argmin()]


def splines(basis, x):
    knot, low, high, slope, offset, floor, ceiling = basis["atoms"].T
    u = ((x[basis["features"]].clip(low, high) - knot) * slope + offset).clip(floor, ceiling)
    u = np.where((ceiling == 1) & (abs(slope) <= 1), u**2 * (3 - 2 * u), u)
    return np.r_[1, u][basis["products"]].prod(1)


def network(basis, x):
    h = 3 * np.arcsinh(x / 3)
    for weight, bias in zip(basis["layers"][::2], basis["layers"][1::2], strict=True):
        sums = h @ weight[0] + bias[0, 0]
        h = sums * expit(sums)
    return np.r_[h, np.kron(indicators(basis["arms"], x), np.r_[1, x, h])]


def ridge_functions(basis, x):
    g, z = indicators(basis["arms"], x), x[basis["features"]]
    functions, derivatives = [], []
    for direction, limits, coefficients in zip(
        basis["directions"], basis["limits"].T, basis["coefficients"], strict=True
    ):
        s = np.clip(direction @ z, *limits)
        kernels, growths = np.exp(-((s - CENTRES) ** 2) / 2), np.exp(np.minimum(RATES * s, 5))
        tangents = np.r_[1, s, (CENTRES - s) * kernels, RATES * growths * (RATES * s < 5)]
        values = np.r_[s, s**2 / 2, kernels, growths] + tangents * (direction @ z - s)
        functions.append(np.kron(np.r_[1, g], values))
        derivatives.append(np.r_[1, g] @ coefficients @ tangents * z)
    return np.concatenate([np.kron(g[1:] - 0.5 if len(g) == 2 else g, z), *functions, *derivatives])


BASES = {"splines": splines, "network": network, "ridge_functions": ridge_functions}
