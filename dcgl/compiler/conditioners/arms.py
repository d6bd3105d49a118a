"""A parent with few levels, each of which gets a function of its own, as the arms of a trial might."""

import torch
from torch import Tensor, nn

from dcgl.compiler.conditioners.sample import Sample


class Arms(nn.Module):
    """Which of its few levels one predictor is nearest to, one-hot. With no levels, there are no columns."""

    def __init__(self, first: int, levels: Tensor) -> None:
        """`levels` has each level's encoding, which starts at the feature `first`."""
        super().__init__()
        self.first, self.levels = first, nn.Buffer(levels)

    def __len__(self) -> int:
        return len(self.levels)

    def forward(self, features: Tensor) -> Tensor:
        if not len(self):
            return features[..., :0]
        own = features.T[self.first : self.first + self.levels.shape[1]]
        distances = (own - self.levels[..., None]).square_().sum(1)
        nearest = distances == distances.amin(0)
        return (nearest & (nearest.cumsum(0) == 1)).to(features.dtype).T


NO_ARMS = Arms(0, torch.zeros(0, 1))


def interplay(sample: Sample, raw: Tensor, arms: Arms) -> float:
    """Above 0 if, by more than chance, the arms' residuals go with the features or the fit in different ways."""
    weights, residuals = sample.working(raw)
    centred, gates = raw.mean(0) - raw.mean(), arms(sample.features)
    columns = torch.column_stack([sample.features, centred, centred**2 - centred.var()])
    scores = (gates - gates.mean(0))[:, 1:].T * (weights * residuals).mean(0)
    squares = (scores @ columns).square() / (scores.square() / sample.count @ columns.square() + 1e-30)
    return float((squares - 3).clamp(min=0).sum()) - 6 - 0.25 * squares.numel()
