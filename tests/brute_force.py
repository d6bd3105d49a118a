"""Random small discrete models, and their answers by enumerating every cell of their noise."""

from dataclasses import dataclass, field, replace
from itertools import permutations, product

import numpy as np
import pandas as pd


@dataclass
class RandomModel:
    """Node `name` takes the value whose cumulative probability, given its parents, first passes its uniform noise."""

    parents: dict
    tables: dict
    latents: tuple = ()
    shuffles: dict = field(default_factory=dict)

    @classmethod
    def on(cls, parents, rng, sizes=None, latents=()):
        """Probabilities are whole tenths, so ten cells of noise for each node are exact."""
        sizes = sizes or dict.fromkeys(parents, 2)
        tables = {}
        for name, own in parents.items():
            shape = [sizes[parent] for parent in own]
            rows = [
                1 + rng.multinomial(10 - sizes[name], rng.dirichlet(np.ones(sizes[name]))) for _ in np.ndindex(*shape)
            ]
            tables[name] = np.reshape(rows, (*shape, sizes[name]))
        return cls(parents, tables, tuple(latents))

    @classmethod
    def drawn(cls, rng, nodes=5):
        names = [f"v{index}" for index in range(nodes)]
        return cls.on(
            {name: [each for each in names[:index] if rng.random() < 0.55] for index, name in enumerate(names)}, rng
        )

    @classmethod
    def confounded(cls, rng, nodes, latents, size=2):
        """With latents that have two or three children each, and sometimes a parent."""
        names = [f"v{index}" for index in range(nodes)]
        parents = {name: [each for each in names[:index] if rng.random() < 0.45] for index, name in enumerate(names)}
        ordered = {name: [] for name in names}
        for index in range(latents):
            children = sorted(rng.choice(nodes, rng.choice([2, 2, 2, 3]), replace=False))
            cause = [names[rng.integers(children[0])]] if children[0] and rng.random() < 0.2 else []
            ordered[names[children[0]]].append((f"u{index}", cause))
            for child in children:
                parents[names[child]].append(f"u{index}")
        graph = dict(each for name in names for each in [*ordered[name], (name, parents[name])])
        sizes = {name: size if name in names else 2 for name in graph}
        return cls.on(graph, rng, sizes, [name for name in graph if name not in names])

    def shuffled(self, rng):
        """The same distributions, with each row of a table reading the noise in an order of its own."""
        orders = {
            name: rng.permuted(np.broadcast_to(np.arange(10), (*table.shape[:-1], 10)), axis=-1)
            for name, table in self.tables.items()
        }
        return replace(self, shuffles=orders)

    def text(self):
        """The model written out. Its nodes must be binary."""
        lines = []
        for name, own in self.parents.items():
            p = self.tables[name][..., 1] / 10
            rows = [[*key, float(p[key])] for key in product((0, 1), repeat=len(own))]
            formula = f"lookup([{', '.join(own)}], {rows})" if own else rows[0][0]
            lines.append(f"{'latent' if name in self.latents else 'node'} {name} ~ Bernoulli({formula})")
        return "\n".join(lines)

    def world(self, assignments=None):
        """Each node's value in every cell. An assignment is a value, or a function of the world and its own value."""
        noise = np.indices([10] * len(self.parents), sparse=True)
        values = {}
        for cell, (name, own) in zip(noise, self.parents.items(), strict=True):
            row = tuple(values[parent] for parent in own)
            rank = self.shuffles[name][(*row, cell)] if self.shuffles else cell
            natural = (self.tables[name].cumsum(-1)[row] <= rank[..., None]).sum(-1)
            assigned = (assignments or {}).get(name, natural)
            values[name] = np.asarray(assigned(values, natural) if callable(assigned) else assigned).astype(int)
        return values

    def joint(self, do=None):
        """Every combination of values, with a whole number in proportion to its probability."""
        sizes = [table.shape[-1] for table in self.tables.values()]
        frame = pd.DataFrame(product(*map(range, sizes)), columns=list(self.tables)).assign(n=1)
        for name, own in self.parents.items():
            chances = self.tables[name][tuple(frame[each] for each in (*own, name))]
            frame["n"] *= frame[name] == do[name] if name in (do or {}) else chances
        return frame[frame.n > 0]

    def graph(self, clauses=""):
        """The model's graph alone, to be learned from a table of counts."""
        lines = [f'data "counts.csv" weight n {clauses}']
        for name, own in self.parents.items():
            lines.append(f"{'latent' if name in self.latents else 'node'} {name}{' <- ' * bool(own)}{', '.join(own)}")
        return "\n".join(lines)

    def mean(self, value, given=True):
        """NaN if the evidence cannot happen."""
        value, given = np.broadcast_arrays(value, given)
        return value[given].mean() if given.any() else np.nan


def equivalence_class(size: int, arrows: set[tuple[int, int]]) -> list[frozenset[tuple[int, int]]]:
    """Every graph with the same skeleton and colliders, by trying each order of the nodes."""

    def colliders(graph: frozenset[tuple[int, int]]) -> set[tuple[int, int, int]]:
        meeting = [(a, b, c) for (a, b), (c, d) in permutations(graph, 2) if b == d]
        return {(a, b, c) for a, b, c in meeting if (a, c) not in graph and (c, a) not in graph}

    graphs = {
        frozenset((a, b) if rank[a] < rank[b] else (b, a) for a, b in arrows) for rank in permutations(range(size))
    }
    return [graph for graph in graphs if colliders(graph) == colliders(frozenset(arrows))]
