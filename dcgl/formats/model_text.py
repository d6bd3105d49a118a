"""A diagram as the statements of a model."""

from collections.abc import Iterable, Mapping
from graphlib import TopologicalSorter

from dcgl.formats.diagram import Diagram, fresh
from dcgl.model.domains import UNKNOWN, Domain
from dcgl.model.printer import show_level, show_name
from dcgl.syntax.formatter import format_text


def written(name: str) -> str:
    """A name as a model must spell it. Formulas show a primed name bare, which the language does not allow."""
    return f"`{name}`" if name.endswith("′") else show_name(name)


def comment(text: str) -> str:
    return f"# {' '.join(text.split())}"


def listing(head: str, names: Iterable[str]) -> str:
    return f"{head} {', '.join(map(written, names))}"


def statements(diagram: Diagram) -> str:
    """The declarations of the nodes, parents first, and then the other edges. The arrows must form no cycle."""
    # A `confounder` joins only nodes that have columns.
    diagram = diagram.with_causes_of(pair for pair in diagram.bidirected if diagram.latent.intersection(pair))
    parents: dict[str, list[str]] = {name: [] for name in diagram.nodes}
    for parent, child in diagram.arrows:
        parents[child].append(parent)
    kinds = {name: "latent" if name in diagram.latent else "node" for name in diagram.nodes}
    roots = {kind: [name for name in kinds if kinds[name] == kind and not parents[name]] for kind in ("node", "latent")}
    lines = [listing(kind, names) for kind, names in roots.items() if names]
    children = [name for name in TopologicalSorter(parents).static_order() if parents[name]]
    lines += [listing(f"{kinds[name]} {written(name)} <-", parents[name]) for name in children]
    lines += [f"confounder {written(a)} <-> {written(b)}" for a, b in diagram.bidirected]
    lines += [f"edge {written(a)} -- {written(b)}" for a, b in diagram.undirected]
    return format_text("".join(f"{line}\n" for line in lines))


def effect_queries(diagram: Diagram, domains: Mapping[str, Domain]) -> str:
    """A query for the effect of the exposures on each outcome, in the form that their values allow."""
    exposures = [name for name in diagram.nodes if name in diagram.exposures]
    outcomes = [name for name in diagram.nodes if name in diagram.outcomes and exposures]
    taken, lines = set(diagram.nodes), []
    if outcomes and any(domains.get(name, UNKNOWN).kind == "unknown" for name in exposures):
        lines.append('# The exposure is set to 1 and to 0. For other values: ate(t, y, treated = "A", control = "B")\n')
    for outcome in outcomes:
        name = fresh("effect" if len(outcomes) == 1 else f"effect_on_{outcome}", taken)
        taken.add(name)
        lines.append(f"query {written(name)} = {_effect(exposures, outcome, domains, taken)}\n")
    return "".join(lines)


def _effect(exposures: list[str], outcome: str, domains: Mapping[str, Domain], taken: set[str]) -> str:
    """A contrast for an exposure of two values, and otherwise the outcome at each value of the exposures."""
    of_y, of_t = domains.get(outcome, UNKNOWN), domains.get(exposures[0], UNKNOWN)
    y = f"{written(outcome)} == {show_level(of_y.levels[-1])}" if of_y.nominal else written(outcome)
    if len(exposures) == 1 and (of_t.kind == "unknown" or len(of_t.levels) == 2):
        control, treated = map(show_level, of_t.levels or (0, 1))
        values = "" if (control, treated) == ("0", "1") else f", treated = {treated}, control = {control}"
        return f"ate({written(exposures[0])}, {y}{values})"
    settings, sweeps = [], []
    for name in exposures:
        domain = domains.get(name, UNKNOWN)
        value = written(fresh(f"{name}_set", taken))
        many = f"grid({written(name)}, {10 if len(exposures) == 1 else 3})"
        values = "[0, 1]" if domain.kind == "unknown" else f"levels({written(name)})" if domain.levels else many
        settings.append(f"{written(name)} = {value}")
        sweeps.append(f"for {value} in {values}")
    return f"E({y} | do({', '.join(settings)})) {' '.join(sweeps)}"
