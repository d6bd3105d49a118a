"""The scores of a marginal likelihood in its coefficients, and its observed information by Louis's identity (1982)."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dcgl.compiler.latent.likelihood import Likelihood, Slot, present_loglk
from dcgl.model.graph import Node

NUDGE = 1e-6
IDLE = 1e-9
FLAT = 1e-6
"""The share of the complete data's information under which a direction counts as left open."""


@dataclass(frozen=True)
class Information:
    scores: Tensor
    """[members, rows, coefficients], each times its row's weight."""
    observed: Tensor
    """Minus the Hessian."""
    outer: Tensor
    """The sum of the outer products of the rows' scores."""
    complete: Tensor
    """What that would be if the latents were seen."""

    @classmethod
    def of(cls, likelihood: Likelihood, rows: Tensor, weights: Tensor) -> "Information":
        """`weights` is [members, records]."""
        scores, matrices = [], torch.zeros(())
        for chunk in likelihood.chunks(rows):
            score, parts = _of_chunk(likelihood, chunk, weights[:, chunk])
            scores.append(score)
            matrices = matrices + parts
        return cls(torch.cat(scores, 1), *matrices)

    def open_directions(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Where the first member's likelihood is level in the `free` coefficients, as the columns of two matrices.

        The first has the directions that seeing the latents would not settle either, and the second has the rest.
        """
        scale = torch.where(free, (self.complete[0].diagonal() + 1e-300).rsqrt(), 0)
        values, vectors = torch.linalg.eigh(self.complete[0] * scale * scale[:, None])
        idle = values < IDLE
        basis = vectors[:, ~idle] * values[~idle].rsqrt()
        shares, directions = torch.linalg.eigh(basis.T @ (self.outer[0] * scale * scale[:, None]) @ basis)
        return vectors[:, idle], torch.linalg.qr(basis @ directions[:, shares < FLAT]).Q


def _of_chunk(likelihood: Likelihood, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    terms, values = likelihood.terms(rows)
    posterior, places = terms.softmax(-1).nan_to_num(), likelihood.places
    mass = (posterior * weights[..., None])[..., None]
    size = len(likelihood.ridge)
    pointwise, curvature = terms.new_zeros(*terms.shape, size), terms.new_zeros(len(terms), size, size)
    for name in likelihood.district.nodes:
        node = likelihood.district.graph.nodes[name]
        if not (slots := likelihood.slots(node)):
            continue
        designs = {slot: likelihood.regressions[slot].design(values) for slot in slots}
        raws = {slot: likelihood.regressions[slot].raw(values).expand(*terms.shape, -1) for slot in slots}
        slopes = _slopes(likelihood, node, values, raws)
        for slot in slots:
            design = designs[slot].expand(*terms.shape, -1)
            for output, place in enumerate(places[slot]):
                pointwise[..., int(place[0]) : int(place[-1]) + 1].addcmul_(slopes[slot][..., output, None], design)
                nudged = raws[slot].clone()
                nudged[..., output] += NUDGE
                for other, slope in _slopes(likelihood, node, values, raws | {slot: nudged}).items():
                    bend = (mass * (slope - slopes[other]) / NUDGE)[..., None] * designs[other][..., None, :]
                    block = design.flatten(1, 2).mT @ bend.flatten(3).flatten(1, 2)
                    curvature[:, place[:, None], places[other].flatten()] -= block
    scores = (posterior[..., None, :] @ pointwise)[..., 0, :]
    weighted, rooted = scores * weights[..., None], pointwise.mul_(mass.sqrt()).flatten(1, 2)
    outer, complete = weighted.mT @ scores, rooted.mT @ rooted
    return weighted, torch.stack([(curvature + curvature.mT) / 2 - complete + outer, outer, complete])


@torch.enable_grad()
def _slopes(
    likelihood: Likelihood, node: Node, values: Mapping[str, Tensor], raws: Mapping[Slot, Tensor]
) -> dict[Slot, Tensor]:
    """The derivative of the node's log-likelihood in each raw output, at each point."""
    free = {slot: raw.detach().requires_grad_() for slot, raw in raws.items()}
    loglk = present_loglk(likelihood.unit(node, values, free), values[node.name])
    slopes = torch.autograd.grad(loglk.sum(), list(free.values()))
    return {slot: slope.nan_to_num(0, 0, 0) for slot, slope in zip(free, slopes, strict=True)}
