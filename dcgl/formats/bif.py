"""A Bayesian network in the BIF format, as the text of a model that is written out."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import product
from math import prod

from lark import Token

from dcgl.diagnostics import DcglError, Diagnostic, Halt, Log, Source, Span, error, listed, nearest
from dcgl.formats.model_text import written
from dcgl.formats.parsing import Tree, parse, span_of
from dcgl.model.files import MAX_MODEL_BYTES
from dcgl.model.graph import cycle_in
from dcgl.model.limits import MAX_ALL_TERMS, MAX_TERMS
from dcgl.model.printer import show_level

LEAST_SLACK, MOST_SLACK = Decimal("1e-6"), Decimal("0.02")
"""A row may miss 1 by what its decimal places explain, within these limits. The least is that of single precision."""

Row = list[float]


@dataclass
class _Variable:
    name: str
    span: Span
    states: list[str]
    parents: list["_Variable"] = field(default_factory=list)
    rows: dict[tuple[str, ...], Row] = field(default_factory=dict)
    block: Span | None = None
    """The head of its probability block."""

    def settings(self) -> list[tuple[str, ...]]:
        return list(product(*(parent.states for parent in self.parents)))

    def where(self, key: tuple[str, ...]) -> str:
        given = [f"{parent.name} = {state}" for parent, state in zip(self.parents, key, strict=True)]
        return f"{self.name} given {', '.join(given)}" if key else self.name


def from_bif(source: Source) -> str:
    """The text of a .dcg model with the network's nodes, in the order of the file. States become text levels."""
    tree, reader, log = parse(source, "BIF"), _BifReader(source), Log()
    passes: dict[str, Callable[..., None]] = {"variable": reader.declare, "probability": reader.fill}
    for kind, read in passes.items():
        for block in tree.children:
            if block.data == kind:
                with log.catching():
                    read(*block.children)
        log.stop_if_failed()
    reader.check_network()
    text = "\n".join(map(_statement, reader.variables.values()))
    if len(text.encode()) > MAX_MODEL_BYTES:
        raise error("limit", Span(source), f"this network makes a model larger than {MAX_MODEL_BYTES // 10**6} MB")
    return text


def _statement(variable: _Variable) -> str:
    def listing(*items: object) -> str:
        return f"[{', '.join(map(str, items))}]"

    head = f"node {written(variable.name)} ~ Categorical({listing(*map(show_level, variable.states))}, probs = "
    if not variable.parents:
        return f"{head}{variable.rows[()]})\n"
    parents = listing(*(written(parent.name) for parent in variable.parents))
    rows = ",\n".join(f"  {listing(*map(show_level, key), variable.rows[key])}" for key in variable.settings())
    return f"{head}lookup({parents}, [\n{rows}]))\n"


def _text(token: Token) -> str:
    return unicodedata.normalize("NFC", token.value.strip('"'))


@dataclass
class _BifReader:
    source: Source
    variables: dict[str, _Variable] = field(default_factory=dict)
    terms: int = 0
    """How many terms the tables read so far will take in the model."""

    def declare(self, name: Token, count: Token, states: Tree) -> None:
        if _text(name) in self.variables:
            raise self._error("duplicate", name, f"the variable {_text(name)} is declared twice")
        if not _text(name) or "`" in name:
            raise self._error("syntax", name, "a name cannot be empty or hold a backtick")
        if int(count) != len(states.children):
            message = f"{_text(name)} is said to have {count} states, and lists {len(states.children)}"
            raise self._error("arguments", count, message, "put a state that holds a space or a comma in double quotes")
        self.variables[_text(name)] = _Variable(_text(name), self._span(name), self._distinct(states.children))

    def fill(self, head: Tree, *entries: Tree) -> None:
        variable, *parents = map(self._variable, head.children)
        self._distinct(head.children[1:])
        if variable.block:
            raise self._error("duplicate", head, f"{variable.name} has two probability blocks")
        self._check_size(variable, parents, head)
        variable.parents, variable.block, default = parents, self._span(head), None
        for entry in entries:
            if entry.data != "default":
                for key, numbers in self._rows(variable, entry):
                    if key in variable.rows:
                        raise self._error("lookup", entry, f"the row for {variable.where(key)} is repeated")
                    variable.rows[key] = self._row(variable, numbers, variable.where(key))
            elif default:
                raise self._error("lookup", entry, f"{variable.name} has two default rows")
            else:
                default = self._row(variable, entry.children[0].children, f"{variable.name} by default")
        for key in variable.settings():
            if not variable.rows.setdefault(key, default or []):
                raise self._error("lookup", head, f"there is no row for {variable.where(key)}")

    def check_network(self) -> None:
        if not self.variables:
            raise error("syntax", Span(self.source), "this file declares no variable", "is it a BIF file?")
        for variable in self.variables.values():
            if variable.block is None:
                raise error("lookup", variable.span, f"{variable.name} has no probability block")
        parents = {name: [parent.name for parent in node.parents] for name, node in self.variables.items()}
        if cycle := cycle_in(parents):
            span = self.variables[cycle[0]].block or Span(self.source)
            raise error("cycle", span, f"the network has a cycle: {' -> '.join(cycle)}")

    def _check_size(self, variable: _Variable, parents: list[_Variable], head: Tree) -> None:
        """Holds a table to the limits of a model before it is written out, since one `default` can fill any number."""
        rows = prod(len(parent.states) for parent in parents)
        terms = rows * (len(parents) + len(variable.states) + 2) + len(parents) + 3  # each list is a term too
        self.terms += terms
        if terms > MAX_TERMS or self.terms > MAX_ALL_TERMS:
            message = f"with the {rows:,} rows of {variable.name}, the network is too large for a model"
            hint = f"a table may have {MAX_TERMS:,} terms (its numbers and labels), and all together {MAX_ALL_TERMS:,}"
            raise Halt(Diagnostic("limit", self._span(head), message, hint))

    def _rows(self, variable: _Variable, entry: Tree) -> list[tuple[tuple[str, ...], list[Token]]]:
        numbers = entry.children[-1].children
        if entry.data == "row":
            return [(self._key(variable, entry.children[0]), numbers)]
        # In a table the variable's own state changes slowest, and that of its last parent fastest.
        keys = variable.settings()
        if len(numbers) != (needed := len(keys) * len(variable.states)):
            raise self._error("arguments", entry, f"this table has {len(numbers)} numbers, and needs {needed}")
        return [(key, numbers[index :: len(keys)]) for index, key in enumerate(keys)]

    def _key(self, variable: _Variable, labels: Tree) -> tuple[str, ...]:
        if len(labels.children) != len(variable.parents):
            message = f"this row names {len(labels.children)} states, and needs one for each parent of {variable.name}"
            parents = listed(parent.name for parent in variable.parents)
            raise self._error("lookup", labels, message, f"they are {parents}" if parents else "it has no parents")
        for token, parent in zip(labels.children, variable.parents, strict=True):
            if _text(token) not in parent.states:
                hint = nearest(_text(token), parent.states) or f"its states are {listed(parent.states)}"
                raise self._error("unknown-level", token, f"{parent.name} has no state {_text(token)}", hint)
        return tuple(map(_text, labels.children))

    def _row(self, variable: _Variable, tokens: list[Token], where: str) -> Row:
        span = Span(self.source, self._span(tokens[0]).start, self._span(tokens[-1]).end)
        if len(tokens) != len(variable.states):
            message = f"this row has {len(tokens)} numbers, and {variable.name} has {len(variable.states)} states"
            raise error("arguments", span, message)
        numbers = [Decimal(token.value) for token in tokens]
        if min(numbers) < 0:
            raise self._error("parameter", tokens[numbers.index(min(numbers))], "a probability cannot be negative")
        total = sum(numbers, Decimal(0))
        last_place = min(int(number.as_tuple().exponent) for number in numbers)
        rounding = len(numbers) * Decimal(10) ** last_place / 2
        if abs(total - 1) >= min(max(rounding, LEAST_SLACK), MOST_SLACK):
            raise error("parameter", span, f"the probabilities of {where} add up to {float(total):.9g}, not to 1")
        return [float(number / total) for number in numbers]

    def _variable(self, token: Token) -> _Variable:
        if _text(token) not in self.variables:
            hint = nearest(_text(token), self.variables)
            raise self._error("unknown-name", token, f"there is no variable called {_text(token)}", hint)
        return self.variables[_text(token)]

    def _distinct(self, tokens: list[Token]) -> list[str]:
        seen: dict[str, None] = {}
        for token in tokens:
            if _text(token) in seen:
                raise self._error("duplicate", token, f"{_text(token)} is listed twice")
            seen[_text(token)] = None
        return list(seen)

    def _span(self, part: Token | Tree) -> Span:
        return span_of(self.source, part)

    def _error(self, code: str, part: Token | Tree, message: str, hint: str | None = None) -> DcglError:
        return error(code, self._span(part), message, hint)
