"""A fit as a file: one that the user saves, or an entry of the cache."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from dcgl.data.study import Study, join
from dcgl.diagnostics import DcglError, Log, Span, error
from dcgl.engine.answering import answer
from dcgl.engine.designs.feedback.tables import fit_for_drawing
from dcgl.engine.runner import Runner
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.outline import Outline
from dcgl.estimation.store import FactorStore, Learned
from dcgl.estimation.summaries import node_summaries
from dcgl.estimation.targeting import targeted_factors
from dcgl.estimation.variants import Variant, Variants
from dcgl.model import terms as t
from dcgl.model.build import Program
from dcgl.model.graph import Data, Graph, Query
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.estimand import Estimand, Slope
from dcgl.planner.guards import most_incomplete
from dcgl.planner.planner import Planner
from dcgl.planner.resolver import measures, resolve, rows_in
from dcgl.store import digests
from dcgl.store.archive import UnreadableError, pack, unpack
from dcgl.store.cache import Cache
from dcgl.store.migration import migrated
from dcgl.store.objects import NotStorableError, Reader, Record, Writer
from dcgl.store.origin import Origin, exact_digest, loose_digest
from dcgl.store.schema import SCHEMA, SavedFit, TableSummary

_AGAIN = "fit the model again: dcgl fit MODEL -o FILE"
_CACHE_SCHEMA = (*SCHEMA, Record.of_every_field(Learned), Record.of_every_field(Dataset))
"""Filling in missing cells is training too, so unlike a saved fit, the cache keeps the rows that come of it."""


def saved_bytes(program: Program, planner: Planner, variants: Variants) -> bytes:
    """The file of a fit: all that it has learned, and what it takes to answer without the data."""
    study, table = planner.study, None
    if study.table:
        drawn = (_fit_histories if study.graph.is_dynamic else _fit_density)(program, planner, variants)
        for store in variants.stores.values():
            store.own_factors()
            _fit_missingness(store)
        table = TableSummary(loose_digest(study.table), Outline.of(study, program.graph), drawn)
    node_summaries(variants.store(planner), ())  # the likelihood of a written node needs the rows
    learned = {variant: replace(estimates, unsaved={}) for variant, estimates in variants.learned.items()}
    try:
        return _dumped(SavedFit(Origin.of(program.graph), table, learned), SCHEMA)
    except NotStorableError as failure:
        message = f"this fit cannot be saved: it holds {failure}, which a fit's file has no place for"
        hint = "a file holds numbers and no code, so a learner of your own must be fitted again in each process"
        raise error("fit", Span(program.graph.source), message, hint) from None


def read_fit(path: Path, graph: Graph, device: torch.device) -> SavedFit:
    """The fit in a file, which must be one of this graph."""
    span = Span(graph.source)
    try:
        saved: SavedFit = _loaded(path.read_bytes(), SCHEMA, SavedFit, span, device)
    except OSError as failure:
        raise error("fit", span, f"cannot read {path}: {failure.strerror}") from None
    except UnreadableError as failure:
        raise error("fit", span, f"{path} {failure}", _AGAIN) from None
    if differences := "; ".join(saved.origin.differences(Origin.of(graph))):
        hint = f"use the model and the options that it was fitted with, or {_AGAIN}"
        raise error("fit", span, f"{path} is a fit of a different model: {differences}", hint)
    return saved


def fitted_study(saved: SavedFit, graph: Graph, given: Any, path: Path, log: Log) -> Study:
    """The graph joined with its table, which must be the fit's. The table is typed as it was when the fit was saved."""
    clause, notes = graph.data or Data(Span(graph.source)), Log()
    study = join(graph, given, notes)
    if saved.table and not _is_table_of(saved, study):
        notes_in_0_1 = Log()
        in_0_1 = join(replace(graph, data=replace(clause, as_in_0_1=True)), given, notes_in_0_1)
        if _is_table_of(saved, in_0_1):
            study, notes = in_0_1, notes_in_0_1
    log.add(*notes)
    if study.table and not _is_table_of(saved, study):
        rows = f"{saved.table.outline.rows:,} rows" if saved.table else "no table"
        message = f"{path} was fitted to different data ({rows}) than {study.table.name} ({study.table.size:,} rows)"
        raise error("fit", clause.span, message, f"give the table that it was fitted to, or {_AGAIN}")
    return study


def _is_table_of(saved: SavedFit, study: Study) -> bool:
    if not (saved.table and study.table and saved.table.digest == loose_digest(study.table)):
        return False
    texts = {name: domain for name, domain in saved.table.outline.domains.items() if domain.kind == "text"}
    return all(domain.levels == study.domains[name].levels for name, domain in texts.items())


class CacheEntry:
    """What earlier runs of the same model on the same table have learned. A fit adds to `learned`."""

    def __init__(self, cache: Cache, graph: Graph, study: Study, device: torch.device) -> None:
        assert study.table is not None
        key = digests.of_code(), Origin.of(graph), exact_digest(study.table), study.domains, device.type
        self._cache, self._name = cache, digests.of_value(key) + ".fit"
        self.learned: dict[Variant, Learned] = {}
        with suppress(UnreadableError):
            content = cache.read(self._name) or b""
            self.learned = _loaded(content, _CACHE_SCHEMA, dict[Variant, Learned], Span(graph.source), device)
        self._written_size = self._size()

    def update(self) -> None:
        """Writes the entry, if more has been learned and all of it can be stored."""
        if self._written_size != self._size():
            self._written_size = self._size()
            with suppress(NotStorableError):
                self._cache.write(self._name, _dumped(self.learned, _CACHE_SCHEMA))

    def _size(self) -> int:
        return sum(
            len(learned.node_factors) + len(learned.query_fits) + len(learned.unsaved)
            for learned in self.learned.values()
        )


@torch.no_grad()
def prepare(query: Query, estimand: Estimand, store: FactorStore) -> None:
    """Fits what a query needs, and keeps its debiased estimates."""
    cases = list(measures(estimand.terms, rows_in(query, store.declared, Log())))
    planner = store.planner_for(())
    modelled = [case for case in cases if not planner.influences(*case, store.options)]
    if len(modelled) < len(cases) or estimand.designs:
        answer(query, estimand, store)
    for measure, rows in modelled:
        strategy = Runner.of(store).strategy(measure, rows, store.synthetic)
        guards = [] if store.synthetic else [guard.plan for guard in strategy.guards]
        for plan in filter(None, [*strategy.plans, strategy.evidence, *guards]):
            targeted_factors(plan, store)
    for part in (part for term in estimand.terms for part in t.walk(term)):
        if isinstance(part, Slope):
            store.slope(part)


def _fit_density(program: Program, planner: Planner, variants: Variants) -> tuple[str, ...]:
    """Fits the joint density of the table's columns, or failing that in experiments, of its inputs. Returns which."""
    study, log = planner.observed, Log()
    assert study.table is not None
    unseen = study.graph.descendants(frozenset.intersection(*study.regimes))
    columns = tuple(name for name in study.graph.nodes if name in study.table.values and name not in unseen)
    inputs = tuple(name for name in study.graph.inputs if name in columns)
    for names in [columns, inputs] if study.table.set_in else [columns]:
        with suppress(DcglError):
            query = program.draws(None, names, log)
            if names and (estimand := resolve(query, planner, log)).judgement.verdict != "refused":
                prepare(query, estimand, variants.store(planner, synthetic=True))
                return names
    return ()


def _fit_histories(program: Program, planner: Planner, variants: Variants) -> tuple[str, ...]:
    """Fits what `simulate` needs in a model with lags or events, if it can draw at all. No stand-in is drawn."""
    with suppress(DcglError):
        term = resolve(program.draws(None, planner.observed.graph.nodes, Log()), planner, Log()).term
        if isinstance(term, GFormula):
            fit_for_drawing(term, variants.store(planner))
    return ()


def _fit_missingness(store: FactorStore) -> None:
    """Fits where each factor's cells are missing, which a stand-in for the rows cannot show."""
    if store.synthetic:
        return
    for key in store.fitted_keys:
        if key.predictors and most_incomplete(store.study, key):
            store.missingness(key)


def _dumped(value: object, schema: Sequence[Record]) -> bytes:
    writer = Writer(schema)
    return pack({"version": version("dcgl"), "root": writer.write(value), "objects": writer.objects}, writer.arrays)


def _loaded(content: bytes, schema: Sequence[Record], annotation: Any, span: Span, device: torch.device) -> Any:
    try:
        envelope, arrays = unpack(content)
        document = envelope["fit"]
        if envelope["format"] == 1:
            document, arrays = migrated(document, arrays, envelope["sha256"])
        return Reader(schema, arrays, span, device).read(document["objects"], document["root"], annotation)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise UnreadableError("is damaged") from None
