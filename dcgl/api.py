"""The Python interface. The commands are built on it. Nothing here imports torch until a model is fitted."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcgl.data.study import join
from dcgl.diagnostics import DcglError, Diagnostic, Log, Source
from dcgl.model.build import Program, build
from dcgl.model.files import read_source
from dcgl.model.graph import Query
from dcgl.model.options import MAX_DRAWS, Options, fit_settings
from dcgl.model.pattern import Arrow
from dcgl.model.typecheck import Checker, node_domains
from dcgl.planner.answer import Answer
from dcgl.planner.assertions import failure
from dcgl.planner.estimand import Estimand
from dcgl.planner.planner import Planner, method_of
from dcgl.planner.resolver import measures, resolve, rows_in
from dcgl.planner.spanning import spanning
from dcgl.report.explanation import explain
from dcgl.report.summary import NodeSummary, Report

if TYPE_CHECKING:
    import pandas

    from dcgl.compiler.module import DeepCausalGraph


class DcglWarning(UserWarning):
    """Something about the data or an answer that a careful user should know."""


def load(path: str | PathLike[str], **options: Any) -> "Model":
    """The model in a .dcg file. Keywords, such as `seed=1`, replace its `set` statements."""
    return Model(read_source(Path(path)), options)


def parse(text: str, **options: Any) -> "Model":
    """The model in a text. Paths in it are relative to the working directory."""
    return Model(Source("<model>", re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff")), options)


class Model:
    """A model that has been read, and checked as far as it can be without its data."""

    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        log = Log()
        self._program = build(source, log, [f"{name} = {value}" for name, value in options.items()])
        graph = self._program.graph
        _check_types(self._program, Checker(graph, node_domains(graph, {}, log), log))
        log.stop_if_failed()
        _warn(log)

    def check(self, data: Any = None) -> dict[str, Answer]:
        """Each query's verdict, with no training and no numbers."""
        return {answer.name: answer for answer in self._study(data).report().answers}

    def fit(self, data: Any = None) -> "Fit":
        """Learn the model from a pandas, Polars or Arrow table or a path; by default, from the file that it names."""
        return Fit(self._study(data))

    def _study(self, data: Any) -> "Checked":
        checked = Checked.of(self._program, data, None, Log())
        _warn(checked.warnings)
        return checked


@dataclass(frozen=True)
class Checked:
    """A program with its data and the verdicts on its queries."""

    program: Program
    planner: Planner
    estimands: dict[str, Estimand]
    warnings: list[Diagnostic]

    @classmethod
    def of(cls, program: Program, data: Any, asked: Sequence[str] | None, log: Log) -> "Checked":
        """`asked` are queries to take the place of the program's own queries and assertions."""
        if asked is not None:
            queries = tuple(program.ask(f"q{number}", text, log) for number, text in enumerate(asked, 1))
            program = replace(program, queries=queries, assertions=())
        study = join(program.graph, data, log)
        _check_types(program, Checker(study.graph, study.domains, log))
        log.stop_if_failed()
        planner, estimands = Planner(study), {}
        for query in program.every_query:
            with log.catching():
                estimands[query.name] = resolve(query, planner, log)
        log.stop_if_failed()
        return cls(program, planner, estimands, list(log))

    def report(self, planned: bool = False) -> Report:
        study, answers = self.planner.study, []
        for query in self.program.queries:
            estimand, method = self.estimands[query.name], None
            if planned and estimand.terms:
                cases = measures(estimand.terms, rows_in(query, study, Log()))
                method = method_of(estimand, (self.planner_for(estimand).strategy(*case) for case in cases))
            level = study.graph.options.updated(query.settings).level
            answers.append(Answer.of(query, estimand.judgement, level, method))
        nodes = self.as_declared(map(NodeSummary.declared, study.graph.nodes.values()))
        rows = study.table.size if study.table else None
        return Report(study.graph.options.seed, rows, nodes, answers, list(self.warnings))

    def plans(self) -> list[list[str]]:
        pairs = [(query, self.estimands[query.name]) for query in self.program.queries]
        return [explain(query, estimand, self.planner_for(estimand)) for query, estimand in pairs]

    def planner_for(self, estimand: Estimand) -> Planner:
        planner = estimand.planner or self.planner
        return planner.with_latents if estimand.fits_latents else planner

    def as_declared(self, nodes: Iterable[NodeSummary]) -> list[NodeSummary]:
        order = {name: index for index, name in enumerate(self.program.scope.declared)}
        return sorted(nodes, key=lambda node: order[node.name])


class Fit:
    """A model that has learned from its data, ready for any query."""

    def __init__(self, checked: Checked, progress: Callable[[str, float], None] = lambda what, share: None) -> None:
        self._checked, self._progress = checked, progress
        self._modules: dict[tuple[Options, bool, tuple[Arrow, ...]], DeepCausalGraph] = {}
        self.module = self._module(checked.planner, {})
        """The torch module."""

    @property
    def nodes(self) -> list[NodeSummary]:
        """Each node's family, conditioner and held-out log-likelihood."""
        return self._checked.as_declared(self.module.summary())

    def query(self, text: str) -> Answer:
        """The answer to all that may follow the `=` of a query: an expression, its sweeps and its options."""
        log = Log()
        answer = self._ask(self._checked.program.ask("query", text, log), log)
        _warn([*log, *answer.diagnostics])
        return answer

    def run(self) -> dict[str, Answer]:
        """The answers to the model's own queries. An assertion that fails is a warning here."""
        report = self.report()
        if report.status == 1:
            raise DcglError(*report.diagnostics)
        _warn(each for each in report.diagnostics if each not in self._checked.warnings)
        return {answer.name: answer for answer in report.answers}

    def report(self) -> Report:
        """The answers, the outcome of each assertion and every diagnostic. An error in one query stops no other."""
        checked, log, answers = self._checked, Log(), {}
        report = replace(checked.report(), nodes=self.nodes)
        for query in checked.program.every_query:
            with log.catching():
                answers[query.name] = self._answer(query, checked.estimands[query.name])
                log.add(*answers[query.name].diagnostics)
        failures = [found for each in checked.program.assertions if (found := failure(each, answers))]
        report.answers = [answers.get(answer.name, answer) for answer in report.answers]
        report.diagnostics += [*log, *failures]
        report.assertions_held = len(checked.program.assertions) - len(failures)
        return report

    def sample(self, n: int, do: str | None = None, seed: int | None = None) -> "pandas.DataFrame":
        """A table of `n` new rows, without the latents. `do` is what a `do(...)` holds, such as "t = 1"."""
        answer = self.simulate(n, do, seed)
        if answer.verdict == "refused":
            raise ValueError(f"these rows cannot be drawn: {answer.reason}")
        return answer.to_frame()

    def simulate(self, n: int, do: str | None = None, seed: int | None = None) -> Answer:
        """The same rows as `sample`, as an answer with its verdict."""
        if not 1 <= n <= MAX_DRAWS:
            raise ValueError(f"n must be from 1 to {MAX_DRAWS:,}")
        log = Log()
        query = self._checked.program.draws(do, self._checked.planner.observed.graph.nodes, log)
        settings = {"draws": n} if seed is None else {"draws": n, "seed": seed}
        return self._ask(replace(query, settings=settings), log, synthetic=True)

    def save(self, path: str | PathLike[str]) -> None:
        raise NotImplementedError("saving a fit is not supported yet")

    def _ask(self, query: Query, log: Log, synthetic: bool = False) -> Answer:
        planner = self._checked.planner
        Checker(planner.study.graph, planner.study.domains, log).query(query)
        log.stop_if_failed()
        return self._answer(query, resolve(query, planner, log), synthetic)

    def _answer(self, query: Query, estimand: Estimand, synthetic: bool = False) -> Answer:
        from dcgl.engine.answering import answer

        if estimand.judgement.verdict == "refused":
            return Answer.of(query, estimand.judgement, self.module.options.updated(query.settings).level)
        if estimand.orientations:
            return spanning(estimand, [self._answer(query, each, synthetic) for each in estimand.orientations])
        return answer(query, estimand, self._module(self._checked.planner_for(estimand), query.settings), synthetic)

    def _module(self, planner: Planner, settings: dict[str, Any]) -> "DeepCausalGraph":
        """The module for a query. One that needs the latents, or sets an option of the fit, gets a fit of its own."""
        from dcgl.compiler.module import DeepCausalGraph

        graph = planner.study.graph
        key = graph.options.updated(fit_settings(settings)), planner.fits_latents, graph.arrows
        if key not in self._modules:
            self._modules[key] = DeepCausalGraph(planner, key[0], self._progress)
        return self._modules[key]


def _check_types(program: Program, checker: Checker) -> None:
    for query in program.queries:
        checker.query(query)
    for assertion in program.assertions:
        checker.assertion(assertion)


def _warn(diagnostics: Iterable[Diagnostic]) -> None:
    for diagnostic in diagnostics:
        warnings.warn(f"{diagnostic.message} [{diagnostic.code}]", DcglWarning, stacklevel=3)
