"""Mechanisms that the model writes out: their parameters in each row, their units, and whether they are valid."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from dcgl.diagnostics import error, listed
from dcgl.families import REQUIREMENTS, SIMPLEX_TOLERANCE
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate
from dcgl.model.graph import Graph, Node
from dcgl.model.parts import bound_beside, constraint_of, spoken
from dcgl.model.printer import show_level
from dcgl.nn.assembly import simple_unit
from dcgl.nn.family import FamilySpec
from dcgl.units import Unit
from dcgl.units.base import Written
from dcgl.units.tensors import device_of, torch_on


def written_of(
    node: Node,
    graph: Graph,
    values: Mapping[str, Tensor],
    params: Mapping[str, Tensor],
    device: torch.device | None = None,
) -> dict[str, Tensor]:
    """The written parameters of a node, given its parents' values. Pass `device` if there may be no values."""
    value_of = evaluator(graph, values, params, device or device_of(values, params))
    return gathered({name: [*map(value_of, t.entries(term))] for name, term in node.written.items()})


def evaluator(
    graph: Graph, values: Mapping[str, Tensor], params: Mapping[str, Tensor], device: torch.device
) -> Callable[[t.Term], Tensor]:
    """The function that gives the value of any term over nodes and `param`s.

    A deterministic node that is not among the values is computed from its formula, once.
    """
    xp = torch_on(device)

    @cache
    def leaf(term: t.Term) -> Tensor:
        assert isinstance(term, t.Var | t.Param)
        if isinstance(term, t.Param):
            return params[term.name]
        formula = graph.nodes[term.name].formula
        return values[term.name] if term.name in values or formula is None else evaluate(xp, formula, leaf)

    return lambda term: evaluate(xp, term, leaf)


def gathered(entries: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
    """Parameters from their entries: those of a list go along a last axis, and any other has one."""
    return {
        name: torch.stack(torch.broadcast_tensors(*values), -1) if is_list(name) else values[0]
        for name, values in entries.items()
    }


def is_list(name: str) -> bool:
    return name == "probs" or name.rpartition(".")[2] == "weights"


def written_unit(distribution: t.Distribution, written: Written, device: torch.device | None = None) -> Unit:
    """The unit of a distribution whose every parameter is written out."""
    device = device or device_of(written)
    if distribution.levels:
        levels = torch.tensor([*map(encode, distribution.levels)], dtype=torch.float64, device=device)
        written = {**written, "levels": levels}
    return simple_unit(FamilySpec.of(distribution), written, {}, device)


def out_of_range(distribution: t.Distribution, name: str, written: Written) -> Tensor:
    """Where a written parameter has a value that its family does not allow."""
    value = written[name]
    match constraint_of(distribution, name):
        case "positive":
            return ~((value > 0) & value.isfinite())
        case "nonnegative":
            return ~((value >= 0) & value.isfinite())
        case "probability":
            return ~((value >= -1e-12) & (value <= 1 + 1e-12))
        case "simplex":
            return ~((value >= -1e-12).all(-1) & ((value.sum(-1) - 1).abs() <= SIMPLEX_TOLERANCE))
        case "lower":
            return ~((value < bound_beside(distribution, name, written)) & value.isfinite())
        case "upper":
            return ~((value > bound_beside(distribution, name, written)) & value.isfinite())
    return ~value.isfinite()


def require_valid(
    node: str, distribution: t.Distribution, written: Written, own: slice, live: Tensor | bool = True
) -> None:
    """Raises an error if a written parameter is out of range in the fit's `own` members, in a draw that is `live`.

    Bootstrap replicates of a learned parameter may stray past a bound.
    """
    for name, value in written.items():
        faulty = out_of_range(distribution, name, written)
        if (faulty := (faulty[own] if faulty.ndim == 3 else faulty) & live).any():
            entries = (value if is_list(name) else value[..., None])[own if value.ndim > 2 else ...]
            example = listed(map(show_level, entries.expand(*faulty.shape, -1)[faulty][0].tolist()))
            rule = REQUIREMENTS[constraint_of(distribution, name)]
            message = f"{spoken(name)} of {node} must be {rule}, and its formula can give {example}"
            hint = "keep it in range, for instance with sigmoid(...), exp(...) or max(...)"
            raise error("parameter", dict(distribution.written)[name].span, message, hint)
