"""A first model of a table: a node for each column, and no arrow that the user has not asked for."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dcgl.data.column_text import ANSWERS
from dcgl.data.design_hints import LongTable, censoring_hints, series_hints, threshold_hints
from dcgl.data.table import Table
from dcgl.data.whole import WholeTable, data_statement
from dcgl.diagnostics import Log, Span, listed
from dcgl.formats.diagram import Diagram, fresh
from dcgl.formats.model_text import comment, effect_queries, listing, written
from dcgl.model.dates import spell
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level
from dcgl.syntax.formatter import format_text

CONTROLS = ("control", "placebo", "untreated", "unexposed", "none", "baseline", "before", "pre")
"""Names of a treatment's level that `init` takes for the untreated one, where the file gives the levels no order."""


def starter(whole: WholeTable, model: Path | None, effect: tuple[str, str] | None, log: Log) -> str:
    """`effect` is a treatment and an outcome. Every other column is then drawn as a cause of both."""
    table = whole.table
    answers = [name for name, domain in table.domains.items() if _is_yes_or_no(domain)]
    domains = table.domains | dict.fromkeys(answers, BINARY)

    def node(name: str, parents: str = "") -> str:
        family = " ~ Bernoulli" if name in answers else ""
        return f"node {written(name)}{family}{parents and ' <- '}{parents}  {comment(_summary(table, name))}"

    others = [name for name in table.values if name not in (effect or ())]
    long_table = LongTable.of(whole, effect)
    lines = [
        f"{data_statement(whole.data, model)}  {comment(f'{table.size:,} rows')}",
        *(long_table.hints(effect) if long_table else series_hints(table, effect)),
        "",
    ]
    lines += [comment(f"{name} is left out: {reason}") for name, reason in whole.skipped.items()]
    lines += [] if long_table else censoring_hints(table, effect[1] if effect else None)
    lines += ["", *map(node, others), ""]
    if effect is None:
        lines += _examples(others, domains)
    else:
        treatment, outcome = effect
        domains |= {treatment: _control_first(domains[treatment])}
        _warn_of_choices(treatment, outcome, domains, whole.data.span, log)
        group = [fresh("covariates", table.values)] if others else []
        lines += [
            "# The answer is right only if none of these is affected by the treatment, and no common cause is missing."
        ]
        lines += [listing(f"group {name} =", others) for name in group]
        lines += [node(treatment, "".join(group)), node(outcome, ", ".join([written(treatment), *group]))]
        lines += [comment(f"If one may be missing, add: confounder {written(treatment)} <-> {written(outcome)}"), ""]
        diagram = Diagram((*table.values, *group), exposures=frozenset([treatment]), outcomes=frozenset([outcome]))
        lines.append(effect_queries(diagram, domains))
        lines += ["", *threshold_hints(table, treatment, outcome)]
    return format_text("\n".join(lines) + "\n")


def _control_first(domain: Domain) -> Domain:
    if domain.kind != "text" or domain.ordered:
        return domain
    return replace(domain, levels=tuple(sorted(domain.levels, key=lambda name: str(name).casefold() not in CONTROLS)))


def _warn_of_choices(treatment: str, outcome: str, domains: dict[str, Domain], span: Span, log: Log) -> None:
    """The query takes the last level as treated, and as the outcome. In plain text, which is last means nothing."""
    for name, role in ((treatment, "the treated one"), (outcome, "the one that is counted")):
        domain = domains[name]
        if domain.kind == "text" and not domain.ordered and (name == outcome or len(domain.levels) == 2):
            message = f"the levels of {name} have no order, and {show_level(domain.levels[-1])} is taken as {role}"
            log.warn("level-chosen", span, message, "if another is meant, change it in the query")


def _is_yes_or_no(domain: Domain) -> bool:
    words = {str(level).casefold() for level in domain.levels}
    return domain.kind == "text" and words <= ANSWERS.keys() and {ANSWERS[word] for word in words} == {0, 1}


def _summary(table: Table, name: str) -> str:
    values, domain = table.values[name], table.domains[name]
    text = f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}"
    if domain.date:
        text = " to ".join(spell([np.nanmin(values), np.nanmax(values)]))
    elif domain.kind == "text" or 0 < len(domain.levels) <= 6:
        text = listed(map(_shortened, map(show_level, domain.levels)), 6)
    gaps = int(table.counts[np.isnan(values)].sum())
    return text + (f"; {gaps:,} missing" if gaps else "")


def _shortened(level: str) -> str:
    """At most 20 characters, of which the last is still the closing quote."""
    return level if len(level) <= 20 else f"{level[:18]}…{level[-1]}"


def _examples(names: list[str], domains: dict[str, Domain]) -> list[str]:
    """A query that needs no arrows, about a column of numbers if there is one."""
    name = min(reversed(names), key=lambda name: (domains[name].date, domains[name].nominal))
    level = fresh("level", names)
    query = f"query {fresh('average', names)} = E({written(name)})"
    if domains[name].date:
        query = f"query {fresh('weekend', names)} = P(weekday({written(name)}) > 5)"
    elif domains[name].nominal:
        query = f"query {fresh('share', names)} = P({written(name)} = {level}) for {level} in levels({written(name)})"
    return [
        "# No node causes another yet. List each one's causes after an arrow, and then ask for an effect:",
        "#   node outcome <- treatment, age",
        "#   query effect = ate(treatment, outcome)",
        "# Where numbers are only codes for names, add: ~ Categorical",
        query,
    ]
