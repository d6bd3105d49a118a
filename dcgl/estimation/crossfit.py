"""Cross-fitting: a fit to all the rows, beside a fit without each fold (Chernozhukov et al. 2018)."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.glm import Bootstrap, GlmProblem
from dcgl.estimation.mestimator import Quadratic, solve, with_ridge
from dcgl.nn.chunks import chunks

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class CrossFit(Generic[M]):
    """A predictor or a factor that can be evaluated at any inputs, either from all the rows or without a row's fold."""

    whole: M
    """Fitted to all the rows, with a member for each fold and each bootstrap replicate."""
    folds: tuple[M, ...] = ()
    """For each fold, the fit that has not seen it, with one member. Empty if `whole` cannot overfit, as a full table
    of cell means cannot."""

    def without(self, fold: int) -> M:
        """The fit for the rows of this fold. Evaluate it with `Members()`."""
        return self.folds[fold] if self.folds else self.whole


@dataclass(frozen=True, kw_only=True)
class FoldedGlm(GlmProblem):
    """A GLM that sums its rows fold by fold, so that the passes for one fit also give the fit without each fold."""

    folds: list[Tensor]
    """The indices of each fold's rows."""
    _passes: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """For each pass so far: its coefficients, and the folds' gradients and informations there."""

    @classmethod
    def of(cls, problem: GlmProblem, dataset: Dataset) -> "FoldedGlm":
        return cls(**vars(problem), folds=dataset.fold_records)

    def without_folds(self) -> Tensor:
        """[folds, outputs, columns]: one Newton step without each fold, from where `solve` or `expand` last stood.

        The gradient and Hessian without a fold are the totals less the fold's own. For least squares the step is exact.
        """
        coefficients, gradients, informations = self._passes[-1]
        gradients = gradients.sum(0) - gradients - (self.ridge * (coefficients - self.prior)).flatten(1)
        informations = with_ridge(informations.sum(0) - informations, self._flat_ridge)
        return coefficients + solve(informations, gradients[:, None]).view(-1, *coefficients.shape[1:])

    def _expand(
        self, coefficients: Tensor, weights: Tensor, bootstrap: Bootstrap | None = None
    ) -> tuple[Quadratic, Tensor | None]:
        # The folds take turns in each chunk of the table, which is then read from memory only once.
        chunk_count = len(chunks(len(self.target), len(self.ridge) // len(self.folds)))
        parts = [
            self.subset(rows)._expand(coefficients, weights[:, rows], bootstrap and bootstrap.subset(rows))
            for chunk in zip(*(rows.tensor_split(chunk_count) for rows in self.folds), strict=True)
            for rows in chunk
        ]
        sums = zip(*((local.value, local.gradient, local.information) for local, _ in parts), strict=True)
        values, gradients, informations = (torch.cat(part).unflatten(0, (chunk_count, -1)).sum(0) for part in sums)
        self._passes.append((coefficients, gradients, informations))
        total = Quadratic(*(by_fold.sum(0, keepdim=True) for by_fold in (values, gradients, informations)))
        bootstrap_gradients = [gradient for _, gradient in parts if gradient is not None]
        return total, torch.stack(bootstrap_gradients).sum(0) if bootstrap else None
