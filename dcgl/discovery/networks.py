"""GraN-DAG (Lachapelle et al. 2020) and DCDI (Brouillard et al. 2020), on the masked conditioner.

Each mechanism of each node is one network of a batch. Both methods maximise the likelihood under a growing acyclicity
penalty. GraN-DAG reads an arrow's strength from the paths through the weights; DCDI learns the chance of each mask.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats
from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Knowledge
from dcgl.nn.bases.network import LayerSizes, hidden, squash

WIDTH = 12
BATCH = 96
ROUNDS = 24
STEPS = 60
"""In a round."""
FREE_ROUNDS = 4
GROWTH = 2.0
"""The acyclicity penalty is 0 for the `FREE_ROUNDS`, and then grows by this factor in each round."""
ARROW_PENALTY = 0.01
"""In nats a row."""


def strengths(sample: SearchData, knowledge: Knowledge, gated: bool, progress: Callable[[float], None]) -> Floats:
    """[causes, effects]: each arrow's probability if `gated` (DCDI), and else its mean absolute Jacobian (GraN-DAG)."""
    with torch.enable_grad():
        return _MaskedNetworks(sample, knowledge, gated).trained(progress).numpy().astype(float)


class _MaskedNetworks:
    def __init__(self, sample: SearchData, knowledge: Knowledge, gated: bool) -> None:
        self.gated, self.rng = gated, torch.Generator().manual_seed(sample.seed)
        blocks = [column.linear for column in sample.columns]
        self.features = squash(torch.from_numpy(np.hstack(blocks)))
        owners = torch.repeat_interleave(torch.tensor([block.shape[1] for block in blocks]))
        self.blocks = torch.eye(sample.size)[owners]
        mechanisms = [(node, regimes) for node in range(sample.size) for regimes in sample.mechanisms(node)]
        self.nodes, columns = torch.tensor([node for node, _ in mechanisms]), [sample.columns[n] for n, _ in mechanisms]
        self.holds = torch.from_numpy(np.array([np.isin(sample.regimes[1], regimes) for _, regimes in mechanisms]))
        self.targets = torch.from_numpy(np.array([column.jittered for column in columns])).float()
        self.discrete = torch.tensor([column.discrete for column in columns])[:, None]
        levels = torch.tensor([column.levels if column.discrete else 1 for column in columns])
        self.unused = torch.arange(int(levels.max()))[None, None] >= levels[:, None, None]
        self.chances = torch.from_numpy(sample.weight)
        self.allowed = torch.from_numpy(knowledge.allowed & ~knowledge.required.T).float()
        self.required = torch.from_numpy(knowledge.required).float()
        self.shape = LayerSizes(len(owners), WIDTH, 2, int(levels.max()))
        self.weights = self.shape.initial(len(mechanisms), len(owners), self.rng).requires_grad_()
        self.log_scales = torch.zeros(len(mechanisms), 1, requires_grad=True)
        self.gates = torch.full((sample.size, sample.size), 3.0, requires_grad=True)

    def trained(self, progress: Callable[[float], None]) -> Tensor:
        """Runs Adam, raising the acyclicity penalty each round. Returns the strengths, [causes, effects]."""
        groups = [{"params": [self.weights, self.log_scales], "lr": 0.01}, {"params": [self.gates], "lr": 0.05}]
        optimiser, weight = torch.optim.Adam(groups, betas=(0.9, 0.99)), 0.0
        for number in range(ROUNDS):
            progress(number / ROUNDS)
            # Every arrow starts out present, so the penalty is first set against what it then is.
            if number == FREE_ROUNDS:
                weight = 0.01
            for _ in range(STEPS):
                rows = torch.multinomial(self.chances, BATCH, True, generator=self.rng)
                arrows = self._arrows()
                cycles = torch.linalg.matrix_exp(arrows.double().clamp(max=1)).trace().log() - np.log(len(arrows))
                loss = self._negative_loglik(rows, self._inputs(rows)) + ARROW_PENALTY * arrows.sum()
                loss = loss + weight * len(arrows) * cycles
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            weight *= GROWTH
        return self._arrows().detach() if self.gated else self._mean_jacobian()

    def _arrows(self) -> Tensor:
        if self.gated:
            return torch.maximum(self.gates.sigmoid() * self.allowed, self.required)
        first, _, second, _, last, skip, _ = (layer.abs() for layer in self.shape.unpack(self.weights))
        return torch.maximum(self._by_node((first @ second @ last + skip).sum(2)), self.required)

    def _by_node(self, amounts: Tensor) -> Tensor:
        """From [members, features] to [causes, effects]."""
        return (amounts @ self.blocks).T @ torch.eye(len(self.allowed))[self.nodes] * self.allowed

    def _inputs(self, rows: Tensor) -> Tensor:
        """[members, rows, features]. A gate is 0 or 1 in each row, by the straight-through Gumbel-sigmoid estimator."""
        masks = self.allowed.T[self.nodes, None]
        if self.gated:
            noise = torch.rand(len(self.nodes), len(rows), len(self.allowed), generator=self.rng).logit(1e-6)
            soft = (self.gates.T[self.nodes, None] + noise).sigmoid()
            masks = torch.maximum(masks * (soft.round() + soft - soft.detach()), self.required.T[self.nodes, None])
        return self.features[rows] * (masks @ self.blocks.T)

    def _outputs(self, inputs: Tensor) -> Tensor:
        *layers, last, skip, bias = self.shape.unpack(self.weights)
        return hidden(layers, inputs) @ last + inputs @ skip + bias

    def _negative_loglik(self, rows: Tensor, inputs: Tensor) -> Tensor:
        outputs, targets = self._outputs(inputs), self.targets[:, rows]
        nll = ((targets - outputs[..., 0]) * (-self.log_scales).exp()) ** 2 / 2 + self.log_scales
        if self.discrete.any():
            logs = outputs.masked_fill(self.unused, -1e9).log_softmax(2)
            codes = (targets * self.discrete).long()
            nll = torch.where(self.discrete, -logs.gather(2, codes[..., None])[..., 0], nll)
        return (nll * self.holds[:, rows]).mean(1).sum()

    def _mean_jacobian(self) -> Tensor:
        rows = torch.multinomial(self.chances, 8 * BATCH, True, generator=self.rng)
        inputs = self._inputs(rows).requires_grad_()
        outputs = self._outputs(inputs).masked_fill(self.unused, 0).sum((0, 1))
        gradients = [torch.autograd.grad(output, inputs, retain_graph=True)[0].abs().mean(1) for output in outputs]
        return self._by_node(torch.stack(gradients).amax(0))
