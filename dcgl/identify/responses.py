"""Response types: the ways in which one individual's nodes can respond to their parents.

A type fixes a response only once something asks for it. Thus an individual with x = 0 in every world needs no
responses for x = 1, and covariates add to the number of types where they would otherwise raise it to a power.
"""

from collections.abc import Hashable, Sequence
from math import inf, prod

from dcgl.arrays import Floats, Indices, np
from dcgl.identify.contingency import label


class TooManyTypes(Exception):
    pass


class Types:
    """A partition of all individuals that starts from their strata. In every array, the types are the last axis."""

    def __init__(self, strata: int, limit: float = inf) -> None:
        self.stratum: Indices = np.arange(strata)
        self.values: dict[Hashable, Floats] = {}
        """Whatever is stored here is kept in step with the types as they split."""
        self._limit = limit
        self._settings: dict[str, dict[bytes, int]] = {}
        """For each node, the settings of its parents that have been asked about, numbered."""
        self._responses: dict[str, Indices] = {}
        """For each node, [settings, types] of the index of its level; -1 where that is left open."""

    def __len__(self) -> int:
        return len(self.stratum)

    def respond(self, node: str, levels: Floats, parents: Sequence[Floats]) -> Floats:
        """The node's value when its parents have these values. Types that leave it open are split."""
        settings = self._numbered(node, parents)
        responses = self._responses.get(node, np.empty((0, len(self)), dtype=np.int64))
        responses = np.pad(responses, [(0, len(self._settings[node]) - len(responses)), (0, 0)], constant_values=-1)
        asked = np.zeros(responses.shape, dtype=bool)
        asked[settings, np.arange(len(self))] = True
        fresh = asked & (responses < 0)
        if sum(len(levels) ** count for count in fresh.sum(axis=0).tolist()) > self._limit:
            raise TooManyTypes

        # The digits of a new type's place among its siblings are its fresh responses.
        pieces = len(levels) ** fresh.sum(axis=0)
        origin = np.repeat(np.arange(len(self)), pieces)
        place = np.arange(len(origin)) - (pieces.cumsum() - pieces)[origin]
        digits = place // len(levels) ** (fresh.cumsum(axis=0) - fresh)[:, origin] % len(levels)
        self._split(origin)
        self._responses[node] = np.where(fresh[:, origin], digits, responses[:, origin])
        return levels[self._responses[node][settings[..., origin], np.arange(len(self))]]

    def _numbered(self, node: str, parents: Sequence[Floats]) -> Indices:
        shape = np.broadcast_shapes(self.stratum.shape, *(parent.shape for parent in parents))
        columns = np.reshape([np.broadcast_to(parent, shape) for parent in parents], (len(parents), prod(shape)))
        labels = label(columns, prod(shape))
        # Adding zero turns -0.0 into 0.0, whose bytes differ.
        distinct = columns.T[np.unique(labels, return_index=True)[1]] + 0.0
        numbers = self._settings.setdefault(node, {})
        return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in distinct])[labels].reshape(shape)

    def _split(self, origin: Indices) -> None:
        self.stratum = self.stratum[origin]
        self._responses = {node: responses[:, origin] for node, responses in self._responses.items()}
        self.values |= {key: value[..., origin] for key, value in self.values.items() if prod(value.shape[-1:]) > 1}
