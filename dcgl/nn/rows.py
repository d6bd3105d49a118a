"""Values as a Deep Causal Graph takes and gives them, and as its factors read them: in float64, with text as codes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcgl.diagnostics import listed
from dcgl.model.arithmetic import encode
from dcgl.model.dates import as_date
from dcgl.model.domains import Domain
from dcgl.model.printer import show_level
from dcgl.nn.structure import Structure
from dcgl.units.tensors import with_gradient_of

AVERAGE_OVER = "a query such as E(y | r) for r in rows(...) averages over what is missing"


@dataclass(frozen=True)
class ObservedRows:
    """Observed values, as float64 vectors. A missing cell is NaN, and a node with no column is absent."""

    values: dict[str, Tensor]
    set_in: dict[str, Tensor] = field(default_factory=dict)
    """For each node that an experiment sets, the rows in which it does."""
    censored: dict[str, Tensor] = field(default_factory=dict)
    """For each censored node, the rows in which its true value is greater than the one in `values`."""

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def present(self, name: str) -> Tensor:
        """The rows that have a value of the node."""
        if name in self.values:
            return ~self.values[name].isnan()
        return next(iter(self.values.values())).new_zeros(len(self), dtype=torch.bool)

    def natural(self, name: str) -> Tensor:
        """The rows that have a value of the node which no experiment has set."""
        return self.present(name) & ~self.set_in[name] if name in self.set_in else self.present(name)

    def require_complete(self, structure: Structure, scored: Iterable[str]) -> None:
        """Raises ValueError if a cell depends on a missing one, or a `scored` node on a natural value that is not seen.

        Either would take an integral, and a Monte Carlo estimate of it can be far off with no sign of that.
        """
        for name in self.values:
            natural = self.natural(name)
            for source in sorted(structure.sources(name)):
                if (lacking := natural & ~self.present(source)).any():
                    row = int(lacking.int().argmax())
                    raise ValueError(f"the row at index {row} has {name} but not {source}; {AVERAGE_OVER}")
        for name in scored:
            for source in structure.sources(name).intersection(structure.districts.get(name, ()), self.set_in):
                if (self.set_in[source] & ~self.set_in.get(name, ~self.set_in[source])).any():
                    raise ValueError(f"{name} has no factor for the rows in which an experiment sets {source}")


Reader = Callable[[Any], ObservedRows]
"""From a frame or a file to the values of the nodes."""


def from_columns(columns: Mapping[str, Any], domains: Mapping[str, Domain]) -> ObservedRows:
    """The rows of a tensor or a sequence for each node, as `encoded` takes them."""
    values = {name: encoded(name, column, domains) for name, column in columns.items()}
    shapes = {column.shape for column in values.values()}
    if len(shapes) != 1 or any(len(shape) != 1 or not shape[0] for shape in shapes):
        raise ValueError("rows need a vector for each node, all of one length")
    return ObservedRows(values)


def encoded(name: str, given: Any, domains: Mapping[str, Domain]) -> Tensor:
    """Levels, numbers or a tensor as a node's float64 values. A tensor stays on its device, and the rest is on the CPU.

    Text in a tensor is an index into the node's levels. A closed domain allows its levels alone, except that a tensor
    which requires a gradient may lie between numeric levels.
    """
    if name not in domains:
        raise ValueError(f"the module has no node {name}; it has {listed(domains)}")
    domain = domains[name]
    if domain.kind == "text" and isinstance(given, Tensor):
        if given.is_floating_point() or ((given < 0) | (given >= len(domain.levels))).any():
            raise ValueError(f"a tensor for {name} must hold integer indices into its {len(domain.levels)} levels")
        return _codes(domain, given.device)[given.long()]
    if not isinstance(given, Tensor):
        items = np.asarray(given, dtype=object)
        if domain.date:
            items = np.vectorize(_days, otypes=[object])(items)
        if any(isinstance(item, str) != (domain.kind == "text") for item in items.flat):
            wanted = (
                _levels(domain) if domain.kind == "text" else "dates such as 2024-01-31" if domain.date else "numbers"
            )
            raise ValueError(f"{name} takes {wanted}")
        given = torch.from_numpy(np.array([*map(encode, items.flat)], dtype=float).reshape(items.shape))
    if not domain.closed:
        return given.double()
    # A level that was rounded to single precision is still that level.
    codes = _codes(domain, given.device)
    matches = given[..., None] == (codes.to(given.dtype) if given.is_floating_point() else codes)
    is_level = matches.any(-1)
    is_between = given.requires_grad and not domain.nominal and (given >= codes.min()) & (given <= codes.max())
    if not (is_level | is_between | given.isnan()).all():
        raise ValueError(f"{name} takes {_levels(domain)}")
    exact = torch.where(is_level, codes[matches.int().argmax(-1)], given)
    return with_gradient_of(given.double(), exact)


def returned(values: Tensor, domain: Domain, dtype: torch.dtype) -> Tensor:
    """A node's values as a user gets them: numbers in `dtype`, and text as int64 indices into its levels."""
    if domain.kind != "text":
        return values.to(dtype)
    codes, order = _codes(domain, values.device).sort()
    return order[torch.searchsorted(codes, values.contiguous())]


def _days(date: object) -> float | str:
    """A date, or its text, as days since 1970. A number is taken as that already, and other text is left as it is."""
    if isinstance(date, Real):
        return float(date)
    days = as_date(str(date))
    return str(date) if days is None else days


def _codes(domain: Domain, device: torch.device) -> Tensor:
    return torch.tensor([*map(encode, domain.levels)], dtype=torch.float64, device=device)


def _levels(domain: Domain) -> str:
    return f"one of the levels {listed(map(show_level, domain.levels))}"
