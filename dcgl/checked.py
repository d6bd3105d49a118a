"""A program joined with its data and judged: all that can be known before fitting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dcgl.data.study import Study, join
from dcgl.diagnostics import Diagnostic, Log
from dcgl.model import terms as t
from dcgl.model.build import Program
from dcgl.model.coercion import checked_assertion, checked_query
from dcgl.model.typecheck import Checker
from dcgl.planner.answer import AnswerData
from dcgl.planner.designs.feedback import GFormula
from dcgl.planner.estimand import Estimand, method_of
from dcgl.planner.plan import FactorKey
from dcgl.planner.planner import Planner
from dcgl.planner.policies import gain_query
from dcgl.planner.resolver import judge_policy, measures, resolve, rows_in
from dcgl.report.answer import Answer
from dcgl.report.explanation import explain
from dcgl.report.summary import NodeSummary, PolicySummary, Report


@dataclass(frozen=True)
class Checked:
    """A program with its data and the verdicts on its queries."""

    program: Program
    planner: Planner
    estimands: dict[str, Estimand]
    warnings: list[Diagnostic]

    @classmethod
    def of(cls, program: Program, data: Any, asked: Sequence[str] | None, log: Log) -> "Checked":
        """`data` is a path, a frame or a study that is joined already."""
        program = asking(program, asked, log)
        study = data if isinstance(data, Study) else join(program.graph, data, log)
        program = check_types(program, Checker(study.graph, study.domains, log))
        log.stop_if_failed()
        planner, estimands = Planner(study), {}
        for query in program.every_query:
            with log.catching():
                estimands[query.name] = resolve(query, planner, log)
        log.stop_if_failed()
        return cls(program, planner, estimands, list(log))

    def report(self, planned: bool = False) -> Report:
        """The verdicts, with no numbers. If `planned`, each answer also names the method that would compute it."""
        study = self.planner.study
        answers: list[AnswerData] = []
        for query in self.program.queries:
            estimand, method = self.estimands[query.name], None
            if planned and estimand.terms:
                cases = measures(estimand.terms, rows_in(query, study, Log()))
                method = method_of(estimand, (self.planner_for(estimand).strategy(*case) for case in cases))
            level = study.graph.options.updated(query.settings).level
            answers.append(Answer.of(query, estimand.judgement, level, method))
        nodes = self.as_declared(map(NodeSummary.declared, study.graph.nodes.values()))
        rows = study.table.size if study.table else None
        return Report(study.graph.options.seed, rows, nodes, answers, list(self.warnings), 0, self.policies())

    def policies(self) -> list[PolicySummary]:
        """Each policy with its verdict."""
        summaries = []
        for name, policy in self.planner.study.graph.policies.items():
            judgement = judge_policy(name, self.planner)
            judged = judgement.verdict, judgement.reason, judgement.assumptions, judgement.hint
            summaries.append(PolicySummary(name, policy.treatment, *judged))
        return summaries

    def factors_asked_about(self) -> list[FactorKey]:
        """The own factors of the nodes that the queries read, and of their ancestors. With no query, those of all.

        Where the plans read nothing of a factor but its mean, the key says so.
        """
        planner, graph = self.planner, self.planner.study.graph
        read = set(graph.parametric if self.estimands else graph.nodes)
        planned, shaped = set[FactorKey](), set[FactorKey]()
        for query in (*self.program.every_query, *(gain_query(name, graph) for name in graph.policies)):
            estimand = resolve(query, planner, Log()) if query.name in graph.policies else self.estimands[query.name]
            terms = [term for oriented in estimand.orientations or [estimand] for term in oriented.terms]
            read.update(name for term in terms for name in t.names_in(term, ()) if name in graph.nodes)
            read.update(name for term in estimand.designs if isinstance(term, GFormula) for name in term.needed)
            for case in measures(estimand.terms, rows_in(query, planner.study, Log())):
                for plan in self.planner_for(estimand).strategy(*case).plans:
                    planned.update(plan.factors)
                    shaped.update(plan.shaped)
        needed = graph.ancestors(read)
        return [
            replace(key, mean_only=key in planned - shaped) for key in planner.keys.values() if key.target in needed
        ]

    def plans(self) -> list[list[str]]:
        """For each query, the lines that `dcgl explain` prints."""
        pairs = [(query, self.estimands[query.name]) for query in self.program.queries]
        return [explain(query, estimand, self.planner_for(estimand)) for query, estimand in pairs]

    def planner_for(self, estimand: Estimand) -> Planner:
        planner = estimand.planner or self.planner
        return planner.with_latents if estimand.fits_latents else planner

    def as_declared(self, nodes: Iterable[NodeSummary]) -> list[NodeSummary]:
        order = {name: index for index, name in enumerate(self.program.scope.declared)}
        return sorted((node for node in nodes if node.name in order), key=lambda node: order[node.name])


def check_types(program: Program, checker: Checker) -> Program:
    """The program with the dates and labels of its questions coerced. Mistakes go to the checker's log."""
    queries = tuple(checked_query(query, checker) for query in program.queries)
    assertions = tuple(checked_assertion(assertion, checker) for assertion in program.assertions)
    return replace(program, queries=queries, assertions=assertions)


def asking(program: Program, asked: Sequence[str] | None, log: Log) -> Program:
    """The program with these queries in place of its own queries and assertions."""
    if asked is None:
        return program
    queries = tuple(program.ask(f"q{number}", text, log) for number, text in enumerate(asked, 1))
    return replace(program, queries=queries, assertions=())
