"""Learned treatment rules. Each takes a tensor for each node that it reads, and gives the code of an action."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.nn.encoding import level_buffer
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.units.tensors import torch_on


class TreeRule(nn.Module):
    """A tree, as the `if` expression that is printed for it."""

    def __init__(self, names: Sequence[str], formula: t.Term) -> None:
        super().__init__()
        self.names, self.formula = tuple(names), formula

    def forward(self, values: Sequence[Tensor]) -> Tensor:
        values = torch.broadcast_tensors(*values)
        columns = dict(zip(self.names, values, strict=True))
        action = evaluate_on(columns, self.formula, torch_on(values[0].device))
        return action.expand_as(values[0])


class RegressionRule(nn.Module):
    """Gives the action with the greatest predicted gain over the control, if that gain is over a threshold."""

    def __init__(self, predictors: Sequence[Predictor], loadings: Tensor, actions: Tensor, threshold: float) -> None:
        """`actions` has their codes, with the control first. `loadings` [predictors, actions - 1] takes the
        predictors' means to the gain of each other action."""
        super().__init__()
        self.predictors, self.threshold = nn.ModuleList(predictors), threshold
        self.loadings, self.action_bits = nn.Buffer(loadings), level_buffer(actions)

    @property
    def actions(self) -> Tensor:
        return self.action_bits.view(torch.float64)

    def gains(self, values: Sequence[Tensor]) -> Tensor:
        """[..., actions - 1]: the predicted gain of each action over the control; NaN where a value is."""
        values = torch.broadcast_tensors(*values)
        flat = [column.reshape(1, 1, -1) for column in values]
        is_known = torch.stack(flat).isfinite().all(0)
        means = [predictor([column.nan_to_num() for column in flat], Members()) for predictor in self.predictors]
        gains = torch.stack([torch.where(is_known, mean, torch.nan) for mean in means], -1) @ self.loadings.double()
        return gains.view(*values[0].shape, -1)

    def forward(self, values: Sequence[Tensor]) -> Tensor:
        gain, index = self.gains(values).max(-1)
        return torch.where(gain.isnan(), gain, self.actions[(1 + index) * (gain > self.threshold)])


Rule = TreeRule | RegressionRule
