"""A first model of a table: a node for each column, and no arrow that the user has not asked for."""

from pathlib import Path

import numpy as np

from dcgl.data.cells import ANSWERS
from dcgl.data.table import Table
from dcgl.data.whole import Whole
from dcgl.diagnostics import listed
from dcgl.formats.diagram import Diagram, fresh
from dcgl.formats.model_text import comment, effect_queries, listing, written
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level
from dcgl.syntax.formatter import format_text


def starter(whole: Whole, model: Path | None, effect: tuple[str, str] | None = None) -> str:
    """`effect` is a treatment and an outcome. Every other column is then drawn as a cause of both."""
    table = whole.table
    answers = [name for name, domain in table.domains.items() if _is_yes_or_no(domain)]
    domains = table.domains | dict.fromkeys(answers, BINARY)

    def node(name: str, parents: str = "") -> str:
        family = " ~ Bernoulli" if name in answers else ""
        return f"node {written(name)}{family}{parents and ' <- '}{parents}  {comment(_summary(table, name))}"

    others = [name for name in table.values if name not in (effect or ())]
    lines = [f"{whole.statement(model)}  {comment(f'{table.size:,} rows')}", ""]
    lines += [comment(f"{name} is left out: {reason}") for name, reason in whole.skipped.items()]
    lines += ["", *map(node, others), ""]
    if effect is None:
        lines += _examples(others, domains)
    else:
        treatment, outcome = effect
        group = [fresh("covariates", table.values)] if others else []
        lines += [
            "# The answer is right only if none of these is affected by the treatment, and no common cause is missing."
        ]
        lines += [listing(f"group {name} =", others) for name in group]
        lines += [node(treatment, "".join(group)), node(outcome, ", ".join([written(treatment), *group]))]
        lines += [comment(f"If one may be missing, add: confounder {written(treatment)} <-> {written(outcome)}"), ""]
        diagram = Diagram((*table.values, *group), exposures=frozenset([treatment]), outcomes=frozenset([outcome]))
        lines.append(effect_queries(diagram, domains))
    return format_text("\n".join(lines) + "\n")


def _is_yes_or_no(domain: Domain) -> bool:
    words = {str(level).casefold() for level in domain.levels}
    return domain.kind == "text" and words <= ANSWERS.keys() and {ANSWERS[word] for word in words} == {0, 1}


def _summary(table: Table, name: str) -> str:
    values, domain = table.values[name], table.domains[name]
    text = f"{np.nanmin(values):.6g} to {np.nanmax(values):.6g}"
    if domain.kind == "text" or 0 < len(domain.levels) <= 6:
        text = listed((show_level(level)[:20] for level in domain.levels), 6)
    gaps = int(table.counts[np.isnan(values)].sum())
    return text + (f"; {gaps:,} missing" if gaps else "")


def _examples(names: list[str], domains: dict[str, Domain]) -> list[str]:
    """A query that needs no arrows, about a column of numbers if there is one."""
    name = next((each for each in reversed(names) if not domains[each].nominal), names[-1])
    level = fresh("level", names)
    query = f"query {fresh('average', names)} = E({written(name)})"
    if domains[name].nominal:
        query = f"query {fresh('share', names)} = P({written(name)} = {level}) for {level} in levels({written(name)})"
    return [
        "# No node causes another yet. List each one's causes after an arrow, and then ask for an effect:",
        "#   node outcome <- treatment, age",
        "#   query effect = ate(treatment, outcome)",
        "# Where numbers are only codes for names, add: ~ Categorical",
        query,
    ]
