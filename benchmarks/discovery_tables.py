"""Random causal models for the discovery benchmarks, and the count of a proposed graph's errors."""

import numpy as np

CURVES = [
    lambda x: np.tanh(2 * x),
    lambda x: np.sin(2 * x),
    lambda x: x**2 / 2,
    np.abs,
    lambda x: np.maximum(x, 0) * 1.5,
    lambda x: x + x**3 / 6,
]
KINDS = ("linear", "additive", "network", "skewed", "monotone", "mixed")


def random_dag(rng, nodes, arrows_per_node=2.0):
    """[a, b] is the arrow a -> b. The nodes' numbers say nothing of their order."""
    dag = np.triu(rng.random((nodes, nodes)) < 2 * arrows_per_node / (nodes - 1), 1)
    shuffle = rng.permutation(nodes)
    return dag[np.ix_(shuffle, shuffle)]


def simulate(kind, nodes, rows, seed, arrows_per_node=2.0):
    """A graph and a standardised table.

    linear: Normal noise. skewed: linear with exponential or uniform noise. monotone: linear, then seen through exp.
    additive: a random curve on each arrow. network: a random tanh network of all the parents.
    mixed: additive, with a third of the nodes cut into two or three levels.
    """
    rng = np.random.default_rng([KINDS.index(kind), nodes, rows, seed])
    dag, table = random_dag(rng, nodes, arrows_per_node), np.zeros((rows, nodes))
    for node in np.argsort(np.linalg.matrix_power(dag + np.eye(nodes), nodes).astype(bool).sum(0), kind="stable"):
        parents, noise = table[:, dag[:, node]], rng.normal(size=rows)
        slopes = rng.uniform(0.5, 1.5, parents.shape[1]) * rng.choice([-1, 1], parents.shape[1])
        if kind == "skewed":
            noise = rng.exponential(size=rows) if rng.random() < 0.5 else rng.uniform(0, 12**0.5, rows)
        if kind in ("linear", "skewed", "monotone") or not parents.size:
            table[:, node] = parents @ slopes + rng.uniform(0.7, 1.3) * noise
            continue
        parents = standardised(parents)
        if kind == "network":
            hidden = np.tanh(parents @ rng.normal(0, 1.2, (len(slopes), 10)) + rng.normal(size=10))
            mean = 1.5 * standardised(hidden @ rng.normal(size=10))
        else:
            mean = np.column_stack([CURVES[rng.integers(len(CURVES))](each) for each in parents.T]) @ slopes
        table[:, node] = mean + rng.uniform(0.5, 1) * noise
        if kind == "mixed" and rng.random() < 1 / 3:
            table[:, node] = np.digitize(table[:, node], np.quantile(table[:, node], [0.4, 0.75][: rng.integers(1, 3)]))
    return dag, standardised(np.exp(standardised(table)) if kind == "monotone" else table)


def standardised(values):
    return (values - values.mean(0)) / values.std(0)


def cpdag(dag):
    """The equivalence class, by Chickering's labelling of compelled arrows. An open edge is marked both ways."""
    rank = np.linalg.matrix_power(dag + np.eye(len(dag)), len(dag)).astype(bool).sum(0)
    compelled = np.zeros_like(dag)
    for y in np.argsort(rank, kind="stable"):
        if dag[:, y].any():
            x = max(np.flatnonzero(dag[:, y]), key=rank.__getitem__)
            others = dag[:, y] & (np.arange(len(dag)) != x)
            every = (compelled[:, x] & ~dag[:, y]).any() or (others & ~dag[:, x]).any()
            compelled[:, y] = dag[:, y] if every else compelled[:, x]
    return dag | (dag & ~compelled).T


def errors(found, dag, either=False):
    """The pairs whose edge is not the class's. With `either`, the true direction of an open edge is right too."""
    wrong = [(found != truth) | (found != truth).T for truth in (cpdag(dag), dag)]
    return int(np.triu(wrong[0] & wrong[1] if either else wrong[0]).sum())


def separated(dag, a, b, given):
    """1 if the nodes given d-separate a and b, else 0, from the moral graph of their ancestors."""
    reach = np.linalg.matrix_power(dag + np.eye(len(dag)), len(dag)) > 0
    upstream = dag & reach[:, [a, b, *given]].any(1)
    moral = upstream | upstream.T | (upstream @ upstream.T)
    moral[list(given)] = False
    return float(not np.linalg.matrix_power(moral + np.eye(len(dag)), len(dag))[a, b])
