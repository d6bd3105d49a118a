"""A first model of a table: a node for each column, and no arrow that the user has not asked for."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from dcgl.data.cells import ANSWERS
from dcgl.data.long_tables import clause_hints
from dcgl.data.table import Table
from dcgl.data.thresholds import threshold_advice
from dcgl.data.whole import Whole, data_statement
from dcgl.diagnostics import Log, Span, listed
from dcgl.formats.diagram import Diagram, fresh
from dcgl.formats.model_text import comment, effect_queries, listing, written
from dcgl.model.dates import spell
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level
from dcgl.syntax.formatter import format_text

CONTROLS = ("control", "placebo", "untreated", "unexposed", "none", "baseline", "before", "pre")
"""Names of a treatment's level that `init` takes for the untreated one, where the file gives the levels no order."""
DURATIONS = re.compile("time|duration|tenure|surv|follow|days|weeks?$|months|years$", re.IGNORECASE)
EVENTS = re.compile("event|status|die|death|dead|fail|censor|observed|recur|relapse|churn|arrest", re.IGNORECASE)
"""What is usual in the name of a time to an event, and in that of the column which says whether it was seen."""


def starter(whole: Whole, model: Path | None, effect: tuple[str, str] | None, log: Log) -> str:
    """`effect` is a treatment and an outcome. Every other column is then drawn as a cause of both."""
    table = whole.table
    answers = [name for name, domain in table.domains.items() if _is_yes_or_no(domain)]
    domains = table.domains | dict.fromkeys(answers, BINARY)

    def node(name: str, parents: str = "") -> str:
        family = " ~ Bernoulli" if name in answers else ""
        return f"node {written(name)}{family}{parents and ' <- '}{parents}  {comment(_summary(table, name))}"

    others = [name for name in table.values if name not in (effect or ())]
    lines = [
        f"{data_statement(whole.data, model)}  {comment(f'{table.size:,} rows')}",
        *clause_hints(whole, effect),
        "",
    ]
    lines += [comment(f"{name} is left out: {reason}") for name, reason in whole.skipped.items()]
    lines += [*_censoring_hint(table, effect[1] if effect else None), "", *map(node, others), ""]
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
        lines += ["", *map(comment, threshold_advice(table, treatment, outcome))]
    return format_text("\n".join(lines) + "\n")


def _censoring_hint(table: Table, outcome: str | None) -> list[str]:
    """A comment, if by their names and values two columns look like a duration and whether its event was seen."""
    names = [name for name, domain in table.domains.items() if domain.kind != "text" and not domain.date]
    flags = [name for name in names if table.domains[name].levels in ((0, 1), (1, 2)) and EVENTS.search(name)]
    durations = [
        name
        for name in names
        if DURATIONS.search(name) and len(table.domains[name].levels) != 2 and np.nanmin(table.values[name]) >= 0
    ]
    if not (flags and durations):
        return []
    flag, duration = (outcome if outcome in columns else columns[0] for columns in (flags, durations))
    level = table.domains[flag].levels["censor" in flag.casefold()]
    return [
        comment(f"If {duration} ends early in rows that had no event, leave out {flag} and write:"),
        comment(f"  node {written(duration)} censored {written(flag)} = {show_level(level)} <- ..."),
    ]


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
        text = listed((show_level(level)[:20] for level in domain.levels), 6)
    gaps = int(table.counts[np.isnan(values)].sum())
    return text + (f"; {gaps:,} missing" if gaps else "")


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
