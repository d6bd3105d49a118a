"""A proposal as the text of a model."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from pathlib import Path

from dcgl.data.whole import data_statement
from dcgl.discovery.choices import Choices
from dcgl.discovery.links import Link
from dcgl.discovery.problem import Problem
from dcgl.formats.model_text import comment, written
from dcgl.model import terms as t
from dcgl.model.printer import show
from dcgl.syntax.formatter import format_text
from dcgl.syntax.statements import blank_comments
from dcgl.syntax.tree import Syntax

_REWRITTEN = ("data", "node", "edge", "forbid", "tiers")


def model_text(problem: Problem, links: Sequence[Link], choices: Choices, path: Path | None) -> str:
    """All that the knowledge says besides its arrows is kept: families, formulas, queries and the like."""
    graph, declared = problem.graph, problem.program.scope.declared
    fixed = {declared[name].statement.span for name, node in graph.nodes.items() if problem.is_fixed(node)}
    kept = [
        each for each in problem.statements if each.kind not in _REWRITTEN or each.span.text in {s.text for s in fixed}
    ]
    questions = [each.span.text for each in kept if each.kind in ("query", "assert")]
    sections = [
        [*map(comment, _heading(problem, links, choices))],
        _data(problem, path),
        [*_nodes(problem, links), *(each.span.text for each in kept if each.kind not in ("query", "assert"))],
        [f"edge {written(it.a)} -- {written(it.b)}{_remark([_said(it)])}" for it in links if it.kind == "--"],
        [
            f"confounder {written(it.a)} <-> {written(it.b)}{_remark([_said(it)])}"
            for it in links
            if it.kind in ("<->", "<?>") and not (graph.nodes[it.a].is_written or graph.nodes[it.b].is_written)
        ],
        questions,
    ]
    return format_text("\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")


def _heading(problem: Problem, links: Sequence[Link], choices: Choices) -> list[str]:
    method = choices.method + (f", score {choices.score}" if choices.score else "")
    lines = [f"Proposed by dcgl discover (method {method}) from {problem.rows:,} rows. Check it against what you know."]
    if choices.method != "fci":
        lines.append("It assumes that no hidden cause acts on two columns, and that no effects cancel exactly.")
    if choices.resamples:
        lines.append(f"A percentage is the bootstrap stability: the share of {choices.resamples} resamples that agree.")
    if any(link.basis == "noise" for link in links):
        lines.append('"by noise" marks a direction that rests on curved effects, or on noise that is not Normal.')
    if any(link.kind == "--" for link in links):
        lines.append("The data leaves the direction of an `edge` open. A query that depends on it gets bounds.")
    return lines + [f"{name} is left out: {reason}" for name, reason in problem.skipped.items()]


def _data(problem: Problem, path: Path | None) -> list[str]:
    """A frame has no path, so it gets a statement only if that has clauses."""
    own = next((each.children[1:] for each in problem.statements if each.kind == "data"), ())
    more = [_text(each) for each in own if each.kind in ("where", "survey", "cluster")]
    line, bare = " ".join([data_statement(problem.data, path), *more]), problem.data.path is None
    return [] if bare and line.endswith('.csv"') else [line]


def _nodes(problem: Problem, links: Sequence[Link]) -> list[str]:
    """In causal order, and otherwise in that of the table."""
    graph, declared = problem.graph, problem.program.scope.declared
    names = [name for name in declared if name in graph.nodes and name not in problem.skipped]
    into = {name: [link for link in links if link.kind == "->" and link.b == name] for name in names}
    parents: dict[str, list[str]] = {name: [] for name in names}
    for a, b in dict.fromkeys([*graph.arrows, *((link.a, link.b) for link in links if link.kind == "->")]):
        parents[b].append(a)
    parents |= {name: list(t.names_in(formula)) for name, formula in problem.formulas.items()}
    sorter, lines = TopologicalSorter(parents), []
    sorter.prepare()
    while ready := sorted(sorter.get_ready(), key=names.index):
        sorter.done(*ready)
        for name in ready:
            if name in problem.formulas:
                lines.append(f"node {written(name)} = {show(problem.formulas[name])}")
            elif not problem.is_fixed(graph.nodes[name]):
                before, after = (
                    [_text(part) for kind in kinds for part in declared[name].statement.parts(kind)]
                    for kinds in (("source", "family"), ("options",))
                )
                arrow = ["<-", ", ".join(map(written, parents[name]))] if parents[name] else []
                remark = _remark([f"{link.a} {said}" for link in into[name] if (said := _said(link))])
                lines.append(" ".join(["node", written(name), *before, *arrow, *after]) + remark)
    return lines


def _text(syntax: Syntax) -> str:
    return " ".join(line.strip() for line in blank_comments(syntax.span.text).splitlines())


def _said(link: Link) -> str:
    if link.basis == "known":
        return "known"
    if link.kind == "<?>":
        return "not ruled out"
    notes = [f"joined {link.joined:.0%}"] if link.joined != link.stability else []
    notes += {"noise": ["by noise"], "leaning": [f"leans {link.a} -> {link.b}"]}.get(link.basis or "", [])
    share = [] if link.stability is None else [f"{link.stability:.0%}"]
    return " ".join([*share, *([f"({', '.join(notes)})"] if notes else [])])


def _remark(notes: list[str]) -> str:
    return f"  {comment(', '.join(notes))}" if any(notes) else ""
