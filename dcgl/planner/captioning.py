"""A query's caption, from its terms and the data."""

from math import ceil

import numpy as np

from dcgl.data.study import Study
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.graph import Query
from dcgl.planner.caption import MAX_BINS, MAX_PANELS, TAIL, Axis, Caption, Histogram, Kind

_GIVEN = (t.Const, t.Swept)


def caption_of(query: Query, study: Study) -> Caption:
    roles = {sweep.name: _role(sweep, query.term) for sweep in query.sweeps}
    nodes = [node for node, _ in roles.values()]
    axes = {}
    for sweep in query.sweeps:
        node, role = roles[sweep.name]
        what = f"{node}, {role}" if role and nodes.count(node) > 1 else node
        axes[sweep.name] = Axis(f"{what} ({sweep.name})" if node else sweep.name, _kind(sweep, node, study))
    shown = list(_distributed(query.term).items())[:MAX_PANELS]
    histograms = {key: histogram for key, node in shown if (histogram := _histogram(node, study))}
    sweeps = " ".join(sweep.span.text for sweep in query.sweeps)
    return Caption(_in_one_line(query.span.text), _in_one_line(sweeps), axes, histograms, no_effect(query.term))


def _in_one_line(text: str) -> str:
    return " ".join(text.split())


def _bare(term: t.Term) -> t.Term:
    return _bare(term.body) if isinstance(term, t.In) else term


def _equated(term: t.Term) -> tuple[str, str] | None:
    """The sweep variable and the node of `node = variable`."""
    match _bare(term):
        case t.Op("eq", (left, t.Swept(name))) | t.Op("eq", (t.Swept(name), left)):
            return (name, node.name) if isinstance(node := _bare(left), t.Var) else None
    return None


def _role(sweep: t.Sweep, term: t.Term) -> tuple[str | None, str]:
    """The node whose values the variable takes, and whether that node is set to them or seen at them."""
    if isinstance(sweep.values, t.RowsOf):
        return "row", ""
    if isinstance(sweep.values, t.AncestorsOf):
        return "node", ""
    for part in t.walk(term):
        match part:
            case t.Assignment(node, t.Swept(sweep.name)):
                return node, "set"
            case t.Op() if (pair := _equated(part)) and pair[0] == sweep.name:
                return pair[1], "observed"
    return sweep.values.node if isinstance(sweep.values, t.GridOf | t.LevelsOf) else None, ""


def _kind(sweep: t.Sweep, node: str | None, study: Study) -> Kind:
    if isinstance(sweep.values, t.RowsOf):
        return "row"
    if isinstance(sweep.values, t.AncestorsOf):
        return "share"
    return "level" if node in study.domains and study.domains[node].nominal else "number"


def _distributed(term: t.Term) -> dict[str, str]:
    """The nodes whose distribution the query traces, by the sweep variable or the label that stands for each."""
    match term:
        case t.Measure("sample", args, _, labels):
            bodies = zip(labels, map(_bare, args), strict=False)
            return {label: body.name for label, body in bodies if isinstance(body, t.Var)}
        case t.Measure("density", (event,)) if pair := _equated(event):
            return dict([pair])
    return {}


def no_effect(term: t.Term) -> float | None:
    """The value that says that there is no effect: 0 for a difference, 1 for a ratio, and None for any other term."""
    match _bare(term):
        case t.Op("sub", (left, right)) if not (isinstance(left, _GIVEN) or isinstance(right, _GIVEN)):
            return 0.0
        case t.Op("sub", (ratio, t.Const(1.0)) | (t.Const(1.0), ratio)) | t.Op("log", (ratio,)) if (
            no_effect(ratio) == 1
        ):
            return 0.0
        case t.Attribution():
            return 0.0
        case t.Op("div" | "mul" | "neg", (left, *_)) if no_effect(left) == 0:
            return 0.0
        case t.Op("mul", (_, right)) if no_effect(right) == 0:
            return 0.0
        case t.Op("add", args) if all(no_effect(arg) == 0 for arg in args):
            return 0.0
        case t.Op("exp", (arg,)) if no_effect(arg) == 0:
            return 1.0
        case t.Op("div", (left, right)) if _measured(left) == _measured(right) and t.names_in(left, ()):
            return 1.0
        case t.Measure("E", (body,)) | t.Reduce("mean", body) if no_effect(body) == 0:
            return 0.0
    return None


def _measured(term: t.Term) -> tuple[set[str], set[str]]:
    """The kinds of measure that a term takes, and the nodes that it measures, whatever it sets or is given."""
    measures = [part for part in t.walk(term) if isinstance(part, t.Measure)]
    bodies = [arg for measure in measures for arg in measure.args] or [term]
    names = {name for body in bodies for name in t.names_in(body, (t.Assignment,))}
    return {"E" if measure.kind == "P" else measure.kind for measure in measures}, names


def _histogram(node: str, study: Study) -> Histogram | None:
    """The node's histogram, in the rows where it was not set. An outlier or a point mass is counted, but has no bin."""
    if study.table is None or node not in study.table.values:
        return None
    table, domain = study.table, study.domains[node]
    kept = ~np.isnan(table.values[node]) & ~table.set_in.get(node, np.False_)
    if not kept.any() or (domain.date and not domain.levels):
        return None
    values, weights = table.values[node][kept], table.weights[kept]
    weights = weights / weights.sum()
    if domain.levels:
        levels, which = np.unique(values, return_inverse=True)
        seen = dict(zip(decode(levels, domain.date), np.bincount(which, weights).tolist(), strict=True))
        in_order = dict.fromkeys(() if domain.date else domain.levels, 0.0) | seen
        return Histogram(tuple(in_order), tuple(in_order.values()))
    low, high = table.quantiles(np.where(kept, table.values[node], np.nan), [TAIL, 1 - TAIL])
    bins = min(MAX_BINS, ceil(table.counts[kept].sum() ** 0.5))
    width = (high - low) / bins or 1.0
    if (values == values.round()).all():
        low, width = low - 0.5, ceil((high - low + 1) / bins)
        bins = ceil((high - low) / width)
    smooth = np.where(values == domain.spike, 0, weights) if domain.kind == "mixed" else weights
    shares, edges = np.histogram(values, bins, (low, max(high, low + bins * width)), weights=smooth)
    return Histogram(tuple((edges[:-1] + width / 2).tolist()), tuple((shares / width).tolist()), float(width))
