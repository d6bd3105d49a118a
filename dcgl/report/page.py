"""A report as one HTML page that needs no other file, and its parts for a notebook. Users' text is escaped."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import PurePath
from typing import Any
from xml.etree import ElementTree

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.token import Keyword

from dcgl.diagnostics import DcglError, Source
from dcgl.model.build import Program
from dcgl.planner.answer import AnswerData
from dcgl.report import evidence_tables, marks, wording
from dcgl.report.drawing import picture
from dcgl.report.summary import NodeSummary, Report
from dcgl.report.tables import (
    answer_table,
    design_line,
    design_tables,
    design_tests_table,
    nodes_table,
    policy_shares,
    printable,
    show_p_value,
    show_point,
)
from dcgl.syntax.highlight import DcgLexer

MAX_LISTING = 100_000
"""Characters of a model file."""


def page(report: Report, program: Program) -> str:
    of_answers = {diagnostic for answer in report.answers for diagnostic in answer.diagnostics}
    others = [diagnostic for diagnostic in report.diagnostics if diagnostic not in of_answers]
    return str(_parts().page(report, program, others, version("dcgl")))


def answers_html(answers: Iterable[AnswerData]) -> str:
    return str(_parts().answers(list(answers)))


def model_html(program: Program) -> str:
    return str(_parts().model(program))


def fit_html(program: Program, nodes: Sequence[NodeSummary]) -> str:
    return str(_parts().fit(program, nodes))


@cache
def _parts() -> Any:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals |= {
        "wording": wording, "answer_table": answer_table, "nodes_table": nodes_table, "plot": _plot, "graph": _graph,
        "policy_shares": policy_shares, "prose": _prose, "code": _code, "listing": _listing, "sources": _sources,
        "evidence_tables": evidence_tables, "design_line": design_line, "design_tables": design_tables,
        "design_tests_table": design_tests_table, "show_p_value": show_p_value, "marks": marks,
        "show_point": show_point, "tree_lines": _tree_lines, "file_name": lambda source: PurePath(source.name).name,
    }  # fmt: skip
    return environment.get_template("page.jinja").module


def _plot(answer: AnswerData) -> Markup:
    from dcgl.report.plots import image, plot

    return _inline(image(plot(answer, titled=False), "svg"), f"plot of {answer.name}")


def _graph(program: Program, answer: AnswerData | None = None) -> Markup:
    label = f"the graph, with the culprit of {answer.name} in red" if answer else "the model's graph"
    try:
        return _inline(picture(program, "svg", [answer] if answer else [], captioned=False), label)
    except DcglError as failure:
        return Markup("<p>{}</p>").format(failure.diagnostics[0].message)


def _inline(svg: bytes, label: str) -> Markup:
    """An SVG file as an element of a page: with no namespace or style sheet, and with ids that no other picture has."""
    root = ElementTree.fromstring(svg)
    prefix = "p" + blake2b(svg + label.encode(errors="replace"), digest_size=4).hexdigest()
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        for name, value in element.attrib.items():
            if name == "id":
                element.set(name, prefix + value)
            elif name in ("href", "clip-path", "style"):
                element.set(name, re.sub(r"(^|url\()#", rf"\1#{prefix}", value))
    root.attrib |= {"role": "img", "aria-label": printable(label)}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _prose(text: str) -> Markup:
    """A message, with what it has in backticks set as code."""
    parts = re.split(r"`([^`]+)`", printable(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in enumerate(parts)
    )


def _code(text: str) -> Markup:
    lexer = DcgLexer(stripnl=False, ensurenl=False)
    return Markup(highlight(printable(text.expandtabs(4)), lexer, HtmlFormatter(nowrap=True)).rstrip("\n"))


def _tree_lines(rule: str) -> str:
    """A policy's nested `if`, with a line for each leaf. All are indented, so that they continue one statement."""
    text, depth = "  ", 0
    for token, word in DcgLexer(ensurenl=False).get_tokens(rule):
        if token is Keyword:
            depth += {"then": 1, "else": -1}.get(word, 0)
            if word == "else" or (word == "if" and text.endswith(" then ")):
                text = f"{text.rstrip()}\n  {'    ' * depth}"
        text += word
    return text


def _listing(source: Source) -> Markup:
    text = source.text
    if len(text) > MAX_LISTING:
        left = text.count("\n", MAX_LISTING)
        text = f"{text[:MAX_LISTING]}\n# … and {left:,} more lines"
    return _code(text)


def _sources(program: Program) -> list[Source]:
    """The model's file, and those that it takes nodes or queries from."""
    imported = (declaration.name.span.source for declaration in program.scope.declared.values())
    return list(dict.fromkeys([program.graph.source, *imported]))
