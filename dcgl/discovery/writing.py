"""A proposal as the text of a model."""

from collections.abc import Sequence
from pathlib import Path

from dcgl.data.whole import data_statement
from dcgl.discovery.links import Link
from dcgl.discovery.options import SearchOptions
from dcgl.discovery.problem import SearchProblem
from dcgl.formats.model_text import comment, written
from dcgl.model import terms as t
from dcgl.model.graph import by_depth
from dcgl.model.printer import show
from dcgl.syntax.formatter import format_text
from dcgl.syntax.statements import blank_comments
from dcgl.syntax.tree import Syntax

_REWRITTEN = ("data", "node", "edge", "forbid", "tiers")


def model_text(problem: SearchProblem, links: Sequence[Link], options: SearchOptions, path: Path | None) -> str:
    """All that the knowledge says besides its arrows is kept: families, formulas, queries and the like."""
    graph, declared = problem.graph, problem.program.scope.declared
    fixed = {declared[name].statement.span.text for name, node in graph.nodes.items() if problem.is_fixed(node)}
    kept = [line for line in problem.statements if line.kind not in _REWRITTEN or line.span.text in fixed]
    questions = [statement.span.text for statement in kept if statement.kind in ("query", "assert")]
    sections = [
        [*map(comment, _heading(problem, links, options))],
        _data(problem, path),
        [
            *_nodes(problem, links),
            *(statement.span.text for statement in kept if statement.kind not in ("query", "assert")),
        ],
        [
            f"edge {written(link.a)} -- {written(link.b)}{_remark([_annotation(link)])}"
            for link in links
            if link.kind == "--"
        ],
        [
            f"confounder {written(link.a)} <-> {written(link.b)}{_remark([_annotation(link)])}"
            for link in links
            if link.kind in ("<->", "<?>") and not (graph.nodes[link.a].is_written or graph.nodes[link.b].is_written)
        ],
        questions,
    ]
    return format_text("\n\n".join("\n".join(lines) for lines in sections if lines) + "\n")


def _heading(problem: SearchProblem, links: Sequence[Link], options: SearchOptions) -> list[str]:
    method = options.method + (f", score {options.score}" if options.score else "")
    lines = [f"Proposed by dcgl discover (method {method}) from {problem.rows:,} rows. Check it against what you know."]
    if options.method != "fci":
        lines.append("It assumes that no hidden cause acts on two columns, and that no effects cancel exactly.")
    if options.resamples:
        lines.append(f"A percentage is the bootstrap stability: the share of {options.resamples} resamples that agree.")
    if any(link.basis == "noise" for link in links):
        lines.append('"by noise" marks a direction that rests on curved effects, or on noise that is not Normal.')
    if any(link.kind == "--" for link in links):
        lines.append("The data leaves the direction of an `edge` open. A query that depends on it gets bounds.")
    return lines + [f"{name} is left out: {reason}" for name, reason in problem.skipped.items()]


def _data(problem: SearchProblem, path: Path | None) -> list[str]:
    """A frame has no path, so it gets a statement only if that has clauses."""
    clauses = next((statement.children[1:] for statement in problem.statements if statement.kind == "data"), ())
    more = [_text(clause) for clause in clauses if clause.kind in ("where", "survey", "cluster", "panel", "time")]
    line = " ".join([data_statement(problem.data, path), *more])
    bare = problem.data.path is None
    return [] if bare and line.endswith('.csv"') else [line]


def _nodes(problem: SearchProblem, links: Sequence[Link]) -> list[str]:
    """In causal order, and otherwise in that of the table."""
    graph, declared = problem.graph, problem.program.scope.declared
    names = [name for name in declared if name in graph.nodes and name not in problem.skipped]
    into = {name: [link for link in links if link.kind == "->" and link.b == name] for name in names}
    parents: dict[str, list[str]] = {name: [] for name in names}
    for a, b in dict.fromkeys([*graph.arrows, *((link.a, link.b) for link in links if link.kind == "->")]):
        parents[b].append(a)
    parents |= {name: list(t.names_in(formula)) for name, formula in problem.formulas.items()}
    lines = []
    for name in by_depth(parents, names.index):
        if name in problem.formulas:
            lines.append(f"node {written(name)} = {show(problem.formulas[name])}")
        elif not problem.is_fixed(graph.nodes[name]):
            before, after = (
                [_text(part) for kind in kinds for part in declared[name].statement.parts(kind)]
                for kinds in (("source", "family"), ("options",))
            )
            arrow = ["<-", ", ".join(map(written, parents[name]))] if parents[name] else []
            remark = _remark([f"{link.a} {said}" for link in into[name] if (said := _annotation(link))])
            lines.append(" ".join(["node", written(name), *before, *arrow, *after]) + remark)
    return lines


def _text(syntax: Syntax) -> str:
    return " ".join(line.strip() for line in blank_comments(syntax.span.text).splitlines())


def _annotation(link: Link) -> str:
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
