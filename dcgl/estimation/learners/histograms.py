"""Scores candidate terms from sums over the bins of each feature."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from dcgl.estimation.learners.spline_terms import EDGES, STEP, Pieces, SplinePiece, Term
from dcgl.nn.chunks import chunks

CHUNK_ROWS = 2048
_BINS = len(EDGES) + 1


class Histograms:
    """Some rows, binned twice: at all the cuts of each feature, and at its few `EDGES` for screening products."""

    def __init__(self, pieces: Pieces, columns: Tensor) -> None:
        """`columns` is [features, rows]."""
        self.pieces = pieces
        self.columns = columns
        self.fine_bins = torch.searchsorted(pieces.cuts, columns)
        edges = self.fine_bins.new_tensor([[int(at * size) for at in EDGES] for size in pieces.sizes])
        every_bin = torch.arange(pieces.cuts.shape[1] + 1, device=edges.device).repeat(len(edges), 1)
        bins = torch.searchsorted(edges, every_bin).gather(1, self.fine_bins)
        counts = columns.new_zeros(len(columns), _BINS).scatter_add_(1, bins, torch.ones_like(columns))
        means = torch.zeros_like(counts).scatter_add_(1, bins, columns) / counts.clamp(min=1)
        modes = counts.argmax(1, keepdim=True)

        # Each coarse piece is shifted to be 0 in its feature's fullest bin, whose rows then need no summing.
        features = bins.new_tensor([feature for feature, _, _ in pieces.coarse])
        bin_values = pieces.basis([(piece,) for piece in pieces.coarse]).across(means)
        bin_values = bin_values - bin_values.gather(1, modes[features])
        places = torch.arange(len(features), device=bins.device) - torch.searchsorted(features, features)
        self._bin_values = bin_values.new_zeros(len(columns), int(places.max()) + 1, _BINS)
        self._bin_values[features, places] = bin_values
        self._places = features * self._bin_values.shape[1] + places
        cells = bins + _BINS * torch.arange(len(columns), device=bins.device)[:, None]
        self._bags = []
        for chunk, is_read in zip(cells.split(CHUNK_ROWS, 1), (bins != modes).split(CHUNK_ROWS, 1), strict=True):
            ascending, order = chunk[is_read].int().sort(stable=True)
            starts = torch.searchsorted(ascending, torch.arange(counts.numel(), device=bins.device))
            self._bags.append((is_read.nonzero()[order, 1], starts))

    def product_gains(self, parents: list[Term], weights: Tensor, residuals: Tensor) -> Tensor:
        """[parents, coarse pieces]: the weighted squares that each product would explain, beyond its parent alone."""
        basis, sums, totals = self.pieces.basis(parents), weights.new_zeros(()), weights.new_zeros(())
        parts = (part.split(CHUNK_ROWS, -1) for part in (self.columns, weights, weights * residuals))
        for (rows, starts), columns, weight, score in zip(self._bags, *parts, strict=True):
            values = basis.across(columns)
            summands = torch.cat([values * score, values.square() * weight]).T.contiguous()
            sums = sums + embedding_bag(rows, summands, starts, mode="sum")
            totals = totals + summands.sum(0)
        sums = sums.unflatten(0, (-1, _BINS))
        covariance, mass = (self._bin_values @ sums).flatten(0, 1)[self._places].chunk(2, 1)
        squares = (self._bin_values.square() @ sums[..., len(parents) :]).flatten(0, 1)[self._places]
        total_score, total_mass = totals.chunk(2)
        means = mass / (total_mass + 1e-30)
        variance = (squares - means * mass).maximum(1e-4 * squares) + 1e-30
        return ((covariance - means * total_score).square() / variance).T

    def cut_gains(
        self, rests: Sequence[Term], steps: Sequence[SplinePiece], slopes: Tensor, weights: Tensor, residuals: Tensor
    ) -> Tensor:
        """[steps, cuts]: up to a constant for each step, what moving it to each cut would take off the squares.

        Each step times its one of the `rests` is a term of the fit, which keeps its coefficient in `slopes`.
        """
        features, kinds, places = self.fine_bins.new_tensor(steps).T[..., None]
        signs, basis = torch.where(kinds == STEP, 1, -1), self.pieces.basis(rests)
        sums = weights.new_zeros(len(steps), self.pieces.cuts.shape[1] + 1)
        for rows in chunks(len(weights), 2 * len(steps)):
            bins = self.fine_bins[:, rows].index_select(0, features[:, 0])
            jumps = basis.across(self.columns[:, rows]).mul_(signs * slopes[:, None])
            towards = torch.where(bins > places, jumps, -jumps).add_(residuals[rows], alpha=2)
            sums.scatter_add_(1, bins, towards.mul_(jumps).mul_(weights[rows]))
        return -sums.cumsum(1)[:, :-1].where(self.pieces.cuts[features[:, 0]].isfinite(), torch.inf)
