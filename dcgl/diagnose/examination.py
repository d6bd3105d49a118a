"""Runs every check on a fit, and says in a warning what to do about each that fails."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from dcgl.data.study import Study
from dcgl.diagnose.calibration import calibrations
from dcgl.diagnose.censoring import with_censored_imputed
from dcgl.diagnose.diagnosis import Diagnosis
from dcgl.diagnose.effects import Effect, effects_in
from dcgl.diagnose.evidence.gathering import sensitivity_of
from dcgl.diagnose.findings import Relation, Suggestion
from dcgl.diagnose.further_lags import with_further_lags
from dcgl.diagnose.heterogeneity import heterogeneities
from dcgl.diagnose.independences import Independences
from dcgl.diagnose.overlap import overlaps
from dcgl.diagnose.placebos import placebos
from dcgl.diagnostics import Diagnostic, Log, Span, error
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.model.graph import Graph, Query
from dcgl.model.printer import show, show_name
from dcgl.planner.estimand import Estimand
from dcgl.planner.policies import gain_query
from dcgl.report.evidence import QueryEvidence, Sensitivity
from dcgl.stats.relations import exact_relations

MAX_PLACEBO_FITS = 6


def require_data(study: Study) -> None:
    if study.table is None:
        hint = 'add: data "table.csv"; or pass --data'
        raise error("no-data", Span(study.graph.source), "a diagnosis needs data, and the model has none", hint)


@torch.no_grad()
def examine(
    store: FactorStore,
    queries: Sequence[Query],
    estimands: Mapping[str, Estimand],
    evidence: list[QueryEvidence],
    skipped: Log,
) -> Diagnosis:
    """Runs every check. `skipped` gathers what could not be checked.

    A query that rests on a design gets that design's tests. Overlap, placebos and sensitivity are about the effects
    that the other queries ask for.
    """
    study, level = store.study, store.options.level
    uncensored = with_censored_imputed(store)
    diagnosis = Diagnosis(round(1 - level, 12), relations=_relations(uncensored), evidence=evidence)
    tested = with_further_lags(study) if study.graph.is_dynamic else uncensored
    diagnosis.independences, diagnosis.suggestions = Independences(tested, diagnosis.level, store.progress).run()
    by_design = {query.name: query for query in queries if estimands[query.name].designs}
    designs = [entry.design for entry in evidence if entry.design and entry.query in by_design]
    diagnosis.design_tests = list({test.name: test for design in designs for test in design.tests}.values())
    queries = [query for query in queries if query.name not in by_design and not study.graph.is_dynamic]
    queries += [gain_query(name, study.graph) for name in study.graph.policies]
    effects = effects_in(queries, study)
    censored = {effect for effect in effects if censored_above(study.graph, t.names_in(effect.outcome))}
    uncensored_effects = [effect for effect in effects if effect not in censored]
    adjusted = [effect for effect in uncensored_effects if effect.given is not None]
    with skipped.catching():
        diagnosis.calibration = calibrations(store, diagnosis.level)
    with skipped.catching():
        diagnosis.overlap = overlaps(store, effects, queries, estimands)
    diagnosis.placebos = placebos(store, adjusted[:MAX_PLACEBO_FITS], level, skipped)
    with skipped.catching():
        diagnosis.heterogeneity = heterogeneities(store, uncensored_effects, diagnosis.level)
    diagnosis.sensitivity = _sensitivities(store, queries, evidence, effects, censored, skipped)
    notes = [
        replace(note, code="not-checked", message=f"a check was left out: {note.message}", severity="warning")
        for note in skipped
    ]
    diagnosis.diagnostics = [*_warnings(diagnosis, study.graph), *notes]
    return diagnosis


def _sensitivities(
    store: FactorStore,
    queries: Sequence[Query],
    evidence: list[QueryEvidence],
    effects: Mapping[Effect, Span],
    censored: Collection[Effect],
    skipped: Log,
) -> list[Sensitivity]:
    """The analyses that the queries' evidence holds, and one for each other effect that allows it."""
    comparisons = (comparison for entry in evidence for comparison in entry.comparisons)
    results = [comparison.sensitivity for comparison in comparisons if comparison.sensitivity]
    done = {result.query for result in results}
    covered = effects_in([query for query in queries if query.name in done], store.study)
    for effect, span in effects.items():
        if effect in covered or replace(effect, levels=effect.levels[::-1]) in covered:
            continue
        if effect in censored:
            what = f"the placebos, sensitivity and modifiers of the effect of {effect.cause} on {effect.outcome_label}"
            skipped.warn("", span, f"{what}: they do not allow for censoring")
        elif effect.given is not None and (result := sensitivity_of(effect, store, skipped)):
            results.append(result)
        else:
            why = "no adjustment identifies it" if effect.given is None else "its covariates leave nothing to compare"
            skipped.warn("", span, f"the sensitivity of the effect of {effect.cause} on {effect.outcome_label}: {why}")
    return results


def _relations(study: Study) -> list[Relation]:
    """The exact relations among columns that the model does not declare. One that was found in reading the data has
    become a formula, which has its node's span."""
    assert study.table is not None
    nodes = study.graph.nodes
    inferred = {name: node.formula for name, node in nodes.items() if node.formula and node.formula.span == node.span}
    random = {name: study.domains[name] for name, node in nodes.items() if not (node.formula or node.lag)}
    relations = [*inferred.items(), *exact_relations(study.table, random)]
    return [Relation(name, show(formula)) for name, formula in relations]


def _warnings(diagnosis: Diagnosis, graph: Graph) -> Iterator[Diagnostic]:
    def warning(code: str, node: str, message: str, hint: str) -> Diagnostic:
        span = graph.nodes[node].span if node in graph.nodes else Span(graph.source)
        return Diagnostic(code, span, message, hint, severity="warning")

    for suggestion in diagnosis.suggestions:
        message = f"{suggestion.a} and {suggestion.b} depend on one another in a way that the graph rules out"
        yield warning("missing-arrow", suggestion.b, message, _remedy(suggestion, graph))
    for relation in diagnosis.relations:
        if not graph.nodes[relation.node].formula:
            message = f"{relation.node} equals {relation.formula} in every row"
            hint = f"write: node {show_name(relation.node)} = {relation.formula}; or leave it out"
            yield warning("exact-function", relation.node, message, hint)
    for test in (test for test in diagnosis.design_tests if test.rejected):
        message = f"the data rejects `{test.name}`, which the design assumes"
        yield warning("design-rejected", "", message, "the answers that rest on the design may be biased")
    for node in (result.node for result in diagnosis.calibration if result.rejected):
        message = f"held-out values of {node} do not follow its fitted distribution"
        yield warning("poor-fit", node, message, "leave its family and conditioner out, or try others")
    for overlap in (result for result in diagnosis.overlap if result.poor):
        message = f"{overlap.node} = {overlap.value} is very unlikely for {overlap.unsupported:.0%} of the rows"
        hint = "an effect of setting it is extrapolated for them; ask about a narrower population, or a smaller change"
        yield warning("poor-overlap", overlap.node, message, hint)
    for placebo in (result for result in diagnosis.placebos if result.failed):
        if placebo.kind == "treatment":
            message = f"a made-up {placebo.cause} seems to affect {placebo.outcome}, so the adjustment is incomplete"
            hint = f"leave the family and conditioner of {placebo.outcome} out, and check the overlap"
        else:
            message = f"{placebo.cause} seems to affect {placebo.outcome}, which the graph says that it cannot"
            hint = "look for a hidden cause of both, which may bias the real effect too"
        yield warning("placebo", placebo.outcome, message, hint)


def _remedy(change: Suggestion, graph: Graph) -> str:
    a = show_name(change.a)
    b = show_name(change.b)
    node = graph.nodes[change.b]
    if change.kind == "confounder":
        remedy = f"write: confounder {a} <-> {b}"
    elif node.is_written:
        remedy = f"let the formula of {b} read {a}"
    else:
        remedy = f"write: node {b} <- {', '.join(map(show_name, (*node.parents, change.a)))}"
    alternatives = " or ".join(change.alternatives)
    return f"{remedy}; the data cannot tell that from {alternatives}" if alternatives else remedy
