"""Subset selection in least squares, by greedy moves that need inner products alone."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

MIN_GAIN = 0.5
"""The least gain of a greedy move, in units of chi-square. Set by hand."""


@dataclass(frozen=True)
class Pool:
    """Columns to choose from, each with a cost. A subset is worth the sum of squares that it explains, less its costs.

    All is divided by the noise's variance, and so is in units of chi-square.
    """

    gram: Tensor
    """[pool, pool]: the columns' inner products. For `gains`, the leading columns that hold the chosen ones will do."""
    squares: Tensor
    """[pool]: each column's inner product with itself."""
    with_target: Tensor
    costs: Tensor
    least: Tensor
    """[pool]: a column whose sum of squares the chosen ones bring under this is not added."""

    def gains(self, chosen: list[int]) -> tuple[Tensor, Tensor]:
        """The net gain from adding each column and dropping each chosen one, and the chosen ones' coefficients.

        The gains are [pool + 1, chosen + 1], where the last is none.
        """
        places = self.gram.new_tensor(chosen, dtype=torch.long)
        with_chosen = self.gram.index_select(1, places)
        ridge = 1e-2 * self.least
        inverse = torch.linalg.inv(with_chosen[places] + torch.diag(ridge[places]))
        slopes, loadings = inverse @ self.with_target[places], with_chosen @ inverse
        unexplained = self.squares + ridge - (loadings * with_chosen).sum(1)
        scores = self.with_target - with_chosen @ slopes
        # A swap drops first, so that a column which is nearly the same can take the place. Dropping a chosen column
        # gives back to each other one the sum of squares and the score that it had explained.
        freed = pad(loadings / inverse.diagonal(), (0, 1))
        unexplained = unexplained[:, None] + freed * pad(loadings, (0, 1))
        scores = scores[:, None] + freed * pad(slopes, (0, 1))
        adding = (scores**2 / unexplained - self.costs[:, None]).where(unexplained > self.least[:, None], -torch.inf)
        dropping = self.costs[places] - slopes**2 / inverse.diagonal()
        gains = pad(adding.index_fill(0, places, -torch.inf), (0, 0, 0, 1)) + pad(dropping, (0, 1))
        return gains.nan_to_num(-torch.inf, -torch.inf), slopes

    def improved(self, chosen: list[int], moves: int, most: int) -> tuple[list[int], Tensor, float]:
        """After greedy additions, drops and swaps: at `most` so many columns, their coefficients, and the net gain."""
        total = 0.0
        gains, slopes = self.gains(chosen)
        for _ in range(moves):
            if len(chosen) >= most:
                gains[:-1, -1] = -torch.inf
            added, dropped = divmod(int(gains.argmax()), gains.shape[1])
            if not (gain := float(gains[added, dropped])) > MIN_GAIN:
                break
            chosen = chosen[:dropped] + chosen[dropped + 1 :]
            if added < len(self.gram):
                chosen.append(added)
            total += gain
            gains, slopes = self.gains(chosen)
        return chosen, slopes, total
