"""A fitted model and what can be asked of it. Torch is imported only once one is made."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcgl.checked import Checked
from dcgl.diagnostics import DcglError, Diagnostic, Log
from dcgl.estimation.outline import know_levels
from dcgl.model import terms as t
from dcgl.model.build import Program
from dcgl.model.censoring import last_follow_up
from dcgl.model.coercion import checked_query
from dcgl.model.graph import Query
from dcgl.model.options import MAX_DRAWS
from dcgl.model.typecheck import Checker
from dcgl.parallel import Local, Progress, spread, worker_count, workers
from dcgl.planner.answer import AnswerData
from dcgl.planner.assertions import failure
from dcgl.planner.captioning import caption_of
from dcgl.planner.designs.censoring import EXTRAPOLATION
from dcgl.planner.estimand import Estimand
from dcgl.planner.orientations import CHOSEN
from dcgl.planner.plan import FactorKey
from dcgl.planner.policies import gain_query, validated_policies
from dcgl.planner.resolver import resolve
from dcgl.planner.spanning import spanning
from dcgl.report.answer import Answer, Answers
from dcgl.report.evidence import QueryEvidence
from dcgl.report.summary import NodeSummary, PolicySummary, Report
from dcgl.store.cache import Cache
from dcgl.store.files import replacing
from dcgl.store.reruns import names_own_code

if TYPE_CHECKING:
    import pandas
    import torch

    from dcgl.diagnose.diagnosis import Diagnosis
    from dcgl.estimation.store import FactorStore, Learned
    from dcgl.estimation.variants import Variant
    from dcgl.nn.graph import DeepCausalGraph
    from dcgl.store.saving import CacheEntry

_QUIET = Local()


class DcglWarning(UserWarning):
    """Something about the data or an answer that a careful user should know."""


class Fit:
    """A model that has learned from its data, ready for any query."""

    def __init__(
        self,
        checked: Checked,
        progress: Progress = _QUIET,
        device: str = "cpu",
        learned: "dict[Variant, Learned] | None" = None,
    ) -> None:
        """Nodes are fitted as queries need them, but for what was `learned` earlier from the same data."""
        from dcgl.estimation.variants import Variants

        self.checked, self.device = checked, device
        self._variants = Variants(Local(progress), _device(device), {} if learned is None else learned)
        self._cache_entry: CacheEntry | None = None
        self.store = self._variants.store(checked.planner)

    @classmethod
    def cached(cls, checked: Checked, cache: Cache | None, progress: Progress, device: str = "cpu") -> "Fit":
        """A fit that starts from what the cache holds of it, and keeps there what it learns."""
        from dcgl.store.saving import CacheEntry

        study = checked.planner.study
        if cache is None or study.table is None or names_own_code(checked.program):
            return cls(checked, progress, device)
        entry = CacheEntry(cache, checked.program.graph, study, _device(device))
        fit = cls(checked, progress, device, entry.learned)
        fit._cache_entry = entry
        entry.update()
        return fit

    @classmethod
    def restored(
        cls, program: Program, data: Any, path: Path, log: Log, progress: Progress = _QUIET, device: str = "cpu"
    ) -> "Fit":
        """The fit in a file. If no data is given and the model's own table is absent, draws stand in for the rows."""
        from dcgl.estimation.variants import Variants
        from dcgl.store.detached import stand_in
        from dcgl.store.saving import fitted_study, read_fit

        log.stop_if_failed()
        saved = read_fit(path, program.graph, _device(device))
        clause = program.graph.data
        if saved.table and data is None and not (clause and clause.path and clause.path.exists()):
            variants = Variants(Local(progress), _device(device), saved.learned)
            checked = Checked.of(program, stand_in(program, saved.table, variants, path, log), None, log)
        else:
            checked = Checked.of(program, fitted_study(saved, program.graph, data, path, log), None, log)
        return cls(checked, progress, device, saved.learned)

    @cached_property
    def module(self) -> "DeepCausalGraph":
        """The model as a torch module. It is a copy, made on first use: training or moving it changes no answer."""
        from dcgl.estimation.graph import deep_causal_graph

        if self.checked.program.graph.is_dynamic:
            raise ValueError("a module draws rows that stand alone, and a model with lags or events draws histories")
        return deep_causal_graph(self._variants.store(self.checked.planner, synthetic=True))

    @property
    def nodes(self) -> list[NodeSummary]:
        """Each node's family, conditioner and held-out log-likelihood."""
        return self._summaries(self.store.own_keys.values())

    @property
    def policies(self) -> dict[str, PolicySummary]:
        """Each policy's verdict, the share that it gives each level, and its `rule` if that is a tree."""
        return {summary.name: self._policy(summary) for summary in self.checked.policies()}

    def query(self, text: str) -> Answer:
        """The answer to all that may follow the `=` of a query: an expression, its sweeps and its options."""
        log = Log()
        answer = self._ask(self.checked.program.ask("query", text, log), log)
        warn([*log, *answer.diagnostics])
        return answer

    def run(self) -> dict[str, Answer]:
        """The answers to the model's own queries. An assertion that fails is a warning here."""
        report = self.report()
        if report.status == 1:
            raise DcglError(*report.diagnostics)
        warn(diagnostic for diagnostic in report.diagnostics if diagnostic not in self.checked.warnings)
        return Answers.of(report.answers)

    def report(self) -> Report:
        """The answers, the outcome of each assertion and every diagnostic. An error in one query stops no other."""
        checked = self.checked
        log = Log()
        answers = {}
        report = replace(checked.report(), nodes=self._summaries(checked.factors_asked_about()))
        for index, summary in enumerate(report.policies):
            with log.catching():
                report.policies[index] = self._policy(summary)
                log.add(*self._overlap_warnings(summary))
        for outcome in self._outcomes():
            log.add(*outcome.diagnostics)
            if isinstance(outcome, Answer):
                answers[outcome.name] = outcome
        self._update_cache()
        failures = [fault for assertion in checked.program.assertions if (fault := failure(assertion, answers))]
        report.answers = [answers.get(answer.name, answer) for answer in report.answers]
        report.diagnostics += [*log, *failures]
        report.assertions_held = len(checked.program.assertions) - len(failures)
        return report

    def sample(self, n: int, do: str | None = None, seed: int | None = None) -> "pandas.DataFrame":
        """A table of `n` new rows, without the latents. `do` is what a `do(...)` holds, such as "t = 1"."""
        answer = self.simulate(n, do, seed)
        if answer.verdict == "refused":
            raise ValueError(f"these rows cannot be drawn: {answer.reason}")
        warn(diagnostic for diagnostic in answer.diagnostics if diagnostic.code in ("open-edges", "independent-rows"))
        return answer.to_frame()

    def simulate(self, n: int, do: str | None = None, seed: int | None = None) -> Answer:
        """The same rows as `sample`, as an answer with its verdict."""
        if not 1 <= n <= MAX_DRAWS:
            raise ValueError(f"n must be from 1 to {MAX_DRAWS:,}")
        log = Log()
        query = self.checked.program.draws(do, self.checked.planner.observed.graph.nodes, log)
        settings = {"draws": n} if seed is None else {"draws": n, "seed": seed}
        answer = self._ask(replace(query, settings=settings), log, synthetic=not self.checked.program.graph.is_dynamic)
        self._update_cache()
        return replace(answer, diagnostics=(*answer.diagnostics, *self._sample_warnings(query, answer.assumptions)))

    def _sample_warnings(self, query: Query, assumptions: Sequence[str]) -> Iterator[Diagnostic]:
        """Warnings of what drawn rows rest on, since a table of them has no place for an answer's assumptions."""
        graph = self.checked.program.graph
        domains = self.store.study.domains
        for chosen in (text for text in assumptions if text.startswith(CHOSEN)):
            yield Diagnostic("open-edges", query.span, f"the rows are drawn under one {chosen}", severity="warning")
        for name, node in graph.nodes.items():
            has_follow_up = node.censored and domains[name].follow_up is not None
            if has_follow_up and EXTRAPOLATION + (end := last_follow_up(name, domains[name])) in assumptions:
                yield Diagnostic("extrapolation", node.span, f"values past {end}, are extrapolated", severity="warning")
        has_table = self.store.study.table and self.store.has_rows
        if graph.data and (column := graph.data.time or graph.data.panel) and not (graph.is_dynamic or has_table):
            message = "without the data, each row is drawn on its own, and the rows do not follow units over time"
            yield Diagnostic("independent-rows", column.span, message, "pass --data", severity="warning")

    def evidence(self) -> dict[str, QueryEvidence]:
        """For each of the model's queries: its arms, their balance, other estimators, its sensitivity and methods."""
        report = self.with_evidence(self.report())
        if report.status == 1:
            raise DcglError(*report.diagnostics)
        return report.evidence or {}

    def with_evidence(self, report: Report) -> Report:
        """A report of this fit, with the evidence for its answers."""
        log = Log()
        evidence = self._evidence({answer.name: answer for answer in report.answers}, log)
        self._update_cache()
        return replace(report, evidence=evidence, diagnostics=[*report.diagnostics, *log])

    def diagnose(self) -> "Diagnosis":
        """Tests of the graph and the fit against the data, and the evidence for the model's effects."""
        if not self.store.has_rows:
            raise ValueError("a diagnosis needs the fit's data")
        diagnosis = self.examined()
        warn(diagnosis.diagnostics)
        return diagnosis

    def examined(self) -> "Diagnosis":
        """The diagnosis, which keeps its warnings and raises none."""
        from dcgl.diagnose.evidence.gathering import is_effect
        from dcgl.diagnose.examination import examine, require_data

        require_data(self.store.study)
        queries = self.checked.program.every_query
        estimands = self.checked.estimands
        skipped = Log()
        answers = {}
        for query in (query for query in queries if is_effect(query) or estimands[query.name].designs):
            with skipped.catching():
                answers[query.name] = self._answer(query, estimands[query.name])
        evidence = self._evidence(answers, skipped)
        self._update_cache()
        return examine(self.store, queries, estimands, [*evidence.values()], skipped)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with all that its queries need and the inputs' joint density, and none of the data's rows."""
        from dcgl.store.saving import saved_bytes

        if not self.store.has_rows:
            raise ValueError("a fit without its data has nothing new to save; copy its file")
        for summary in self.checked.policies():
            self._policy(summary)
        self._prepare()
        content = saved_bytes(self.checked.program, self.checked.planner, self._variants)
        with replacing(Path(path)) as draft:
            draft.write_bytes(content)

    def _repr_html_(self) -> str:
        from dcgl.report.page import fit_html

        return fit_html(self.checked.program, self.nodes)

    def _evidence(self, answers: Mapping[str, AnswerData], log: Log) -> dict[str, QueryEvidence]:
        """A query whose evidence fails keeps its answer, and gets a warning."""
        from dcgl.diagnose.evidence.gathering import evidence_for

        evidence = {}
        failures = Log()
        for query in self.checked.program.every_query:
            answer = answers.get(query.name)
            estimand = self.checked.estimands[query.name]
            if answer and (answer.results or answer.design):
                with failures.catching():
                    evidence[query.name] = evidence_for(query, estimand, answer, self._store_for(query, estimand))
        for fault in failures:
            log.warn("not-checked", fault.span, f"the evidence for an answer: {fault.message}")
        return evidence

    def _summaries(self, keys: Iterable[FactorKey]) -> list[NodeSummary]:
        from dcgl.estimation.summaries import node_summaries

        return self.checked.as_declared(node_summaries(self.store, keys))

    def _policy(self, summary: PolicySummary) -> PolicySummary:
        """The summary with what is learned, unless the policy is refused."""
        from dcgl.engine.policy_learning import learn_policy

        if summary.verdict == "refused":
            return summary
        learned = learn_policy(summary.name, self.store)
        return replace(summary, rule=learned.text, shares=learned.shares)

    def _overlap_warnings(self, policy: PolicySummary) -> list[Diagnostic]:
        """Whether the rule gives rows a level that rows like them hardly get, unless a query of its effects says so."""
        graph, queries = self.checked.planner.study.graph, self.checked.program.every_query
        is_valued = any(policy.name in validated_policies(query.term, graph) for query in queries)
        if is_valued or policy.verdict == "refused" or not self.store.has_rows:
            return []
        query = gain_query(policy.name, graph)
        gain = self._answer(query, resolve(query, self.checked.planner, Log()))
        return [warning for warning in gain.diagnostics if warning.code == "poor-overlap"]

    def _prepare(self) -> None:
        """Fit what the model's own queries need. A query that fails here fails again, aloud, when it is answered."""
        from dcgl.store.saving import prepare

        for query in self.checked.program.every_query:
            estimand = self.checked.estimands[query.name]
            for oriented in estimand.orientations or [estimand]:
                with suppress(DcglError):
                    if oriented.judgement.verdict != "refused":
                        prepare(query, oriented, self._store_for(query, oriented))

    def _outcomes(self) -> list[Answer | DcglError]:
        """A sweep over rows spreads its own points. Other queries, if there are several, go to a worker each."""
        program = self.checked.program
        long = []
        with workers(1) if names_own_code(program) else nullcontext():
            if worker_count() > 1:
                long = [number for number, query in enumerate(program.every_query) if _sweeps_rows(query)]
                if long or len(program.every_query) > 1:
                    self._prepare()
            short = [number for number in range(len(program.every_query)) if number not in long]
            return [*spread(self._outcome, short), *map(self._outcome, long)]

    def _outcome(self, number: int) -> Answer | DcglError:
        know_levels(self.checked.planner.study.domains)
        query = self.checked.program.every_query[number]
        try:
            return self._answer(query, self.checked.estimands[query.name])
        except DcglError as error:
            return error

    def _ask(self, query: Query, log: Log, synthetic: bool = False) -> Answer:
        """Type-checks the query, identifies it (`resolve`) and answers it."""
        planner = self.checked.planner
        query = checked_query(query, Checker(planner.study.graph, planner.study.domains, log))
        log.stop_if_failed()
        return self._answer(query, resolve(query, planner, log), synthetic)

    def _answer(self, query: Query, estimand: Estimand, synthetic: bool = False) -> Answer:
        """A refusal, or the engine's answer. If edges are open, it spans the answers under each of their directions."""
        from dcgl.store.detached import answer_without_rows

        if estimand.judgement.verdict == "refused":
            answer = Answer.of(query, estimand.judgement, self.store.options.updated(query.settings).level)
        elif estimand.orientations:
            answers = [self._answer(query, oriented, synthetic) for oriented in estimand.orientations]
            answer = spanning(estimand, answers)
        elif self.store.has_rows:
            answer = self._execute(query, estimand, synthetic)
        else:
            answer = answer_without_rows(query, estimand, partial(self._execute, query, estimand, synthetic), synthetic)
        study = self.checked.planner.study
        return replace(answer, caption=caption_of(query, study if self.store.has_rows else replace(study, table=None)))

    def _execute(self, query: Query, estimand: Estimand, synthetic: bool) -> Answer:
        from dcgl.engine.answering import answer

        return answer(query, estimand, self._store_for(query, estimand, synthetic), synthetic)

    def _store_for(self, query: Query, estimand: Estimand, synthetic: bool = False) -> "FactorStore":
        """The store that fits what the query needs. Its policies are learned from the rows, without the latents."""
        from dcgl.engine.policy_learning import learn_policy

        store = self._variants.store(self.checked.planner_for(estimand), query.settings, synthetic)
        for name in store.study.graph.policies_in(query.term):
            store.policies[name] = learn_policy(name, self._variants.store(self.checked.planner, query.settings))
        return store

    def _update_cache(self) -> None:
        if self._cache_entry:
            self._cache_entry.update()


def _device(name: str) -> "torch.device":
    from dcgl.estimation.devices import device_named

    return device_named(name)


def _sweeps_rows(query: Query) -> bool:
    return any(isinstance(part, t.RowsOf) for part in query.parts)


def warn(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        warnings.warn(f"{diagnostic.message} [{diagnostic.code}]", DcglWarning, stacklevel=3)
