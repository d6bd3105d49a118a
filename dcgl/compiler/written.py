"""Mechanisms that the model writes out: their parameters in each record, their units, and whether they are valid."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from dcgl.families import FAMILIES, SIMPLEX_TOLERANCE
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate
from dcgl.model.graph import Graph, Node
from dcgl.units import UNITS, Unit
from dcgl.units.base import Written


def written_of(
    node: Node, graph: Graph, values: Mapping[str, Tensor], params: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The written parameters of a node, given its parents' values. A deterministic parent with none is computed."""

    @cache
    def leaf(term: t.Term) -> Tensor:
        assert isinstance(term, t.Var | t.Param)
        if isinstance(term, t.Param):
            return params[term.name]
        formula = graph.nodes[term.name].formula
        return values[term.name] if term.name in values or formula is None else evaluate(torch, formula, leaf)

    items = {name: term.items if isinstance(term, t.Vector) else (term,) for name, term in node.written.items()}
    return gathered({name: [evaluate(torch, term, leaf) for term in terms] for name, terms in items.items()})


def gathered(entries: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
    """Parameters from their entries: those of `probs` go along a last axis, and any other has one."""
    return {
        name: torch.stack(torch.broadcast_tensors(*each), -1) if name == "probs" else each[0]
        for name, each in entries.items()
    }


def written_unit(
    distribution: t.Distribution, written: Written, mean: Tensor | None = None, spread: Tensor | None = None
) -> Unit:
    if distribution.levels:
        written = {**written, "levels": torch.tensor([*map(encode, distribution.levels)], dtype=torch.float64)}
    return UNITS[distribution.family].assemble(mean, spread, written)


def violations(family: str, name: str, value: Tensor) -> Tensor:
    """Where a written parameter has a value that its family does not allow."""
    match FAMILIES[family].parameters[name]:
        case "positive":
            return ~((value > 0) & value.isfinite())
        case "nonnegative":
            return ~((value >= 0) & value.isfinite())
        case "probability":
            return ~((value >= -1e-12) & (value <= 1 + 1e-12))
        case "simplex":
            return ~((value >= -1e-12).all(-1) & ((value.sum(-1) - 1).abs() <= SIMPLEX_TOLERANCE))
    return ~value.isfinite()
