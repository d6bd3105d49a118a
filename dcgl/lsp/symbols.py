"""What each name in a model's files refers to. This needs only their syntax, so it works while they have errors."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os.path import realpath
from pathlib import Path

from dcgl.diagnostics import DcglError, Log, Source, Span
from dcgl.families import FAMILIES
from dcgl.model.files import define, standard_library
from dcgl.model.limits import check_size
from dcgl.model.names import declare
from dcgl.model.scope import Declaration, names_in_range, parameters_of, path_beside
from dcgl.syntax.parser import parse_file
from dcgl.syntax.tree import Syntax

Reader = Callable[[Path], Source]
"""A file as the editor has it, saved or not."""


@dataclass(frozen=True)
class Symbol:
    kind: str
    """node, group, parameter, query, definition, variable (of a sweep or a definition), family or column."""
    name: str
    home: Span | None = None
    """Where it is declared."""


_Variables = dict[str, Symbol]
_Mentions = Iterator[tuple[Span, Symbol]]


@lru_cache(maxsize=64)
def statements_in(source: Source) -> list[Syntax]:
    statements = []
    with suppress(DcglError):
        for statement in parse_file(source, Log()):
            statements.append(statement)
    return statements


def with_imports(source: Source, read: Reader) -> list[Source]:
    """The file and all that it imports, each once, leaving out those that cannot be read."""
    sources = [source]
    for importer in sources:
        for statement in statements_in(importer):
            if statement.kind == "import":
                with suppress(DcglError, ValueError):
                    imported = read(Path(realpath(path_beside(statement.children[0]))))
                    sources += [imported] if all(earlier.name != imported.name for earlier in sources) else []
    return sources


class Symbols:
    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.statements = [statement for source in sources for statement in statements_in(source)]
        self.declared: dict[str, Declaration] = {}
        self.definitions = standard_library()
        with suppress(DcglError):
            check_size(self.statements)
            self.declared = declare(self.statements, Log())
            self.definitions = define(self.statements, self.definitions, Log())

    @cached_property
    def mentions(self) -> list[tuple[Span, Symbol]]:
        return [mention for statement in self.statements for mention in self._within(statement, {})]

    def statement_at(self, offset: int) -> Syntax | None:
        """The last statement of the first file that starts at or before the offset."""
        return next(
            (statement for statement in reversed(statements_in(self.sources[0])) if statement.span.start <= offset),
            None,
        )

    def at(self, offset: int) -> tuple[Span, Symbol] | None:
        statement = self.statement_at(offset)
        mentions = self._within(statement, {}) if statement else ()
        touched = [(span, symbol) for span, symbol in mentions if span.start <= offset <= span.end]
        return max(touched, key=lambda mention: mention[0].start, default=None)

    def range_with(self, name: str) -> Span | None:
        """A range of names that stands for this one among others."""
        pending = list(self.statements)
        for syntax in pending:
            pending += syntax.children
            if syntax.kind == "range" and all(end.kind == "name" for end in syntax.children):
                with suppress(DcglError):
                    if any(member.text == name for member in names_in_range(syntax)):
                        return syntax.span
        return None

    def _within(self, syntax: Syntax, variables: _Variables, columns: bool = False) -> _Mentions:
        parts = syntax.children
        match syntax.kind:
            case "broken":
                return
            case "name":
                symbol = Symbol("column", syntax.text) if columns else self._value(syntax.text, variables)
                yield from [(syntax.span, symbol)] if symbol else []
            case "data" | "source" | "censored":
                columns = True
            case "option":
                parts = parts[1:] if parts[0].text == "heads" else ()
            case "assumption":
                parts = parts[1:]
            case "def":
                yield from self._callee(parts[0], {})
                parts, variables = parts[1:], _variables([label for label, *_ in parameters_of(syntax)])
            case "question" | "function":
                for sweep in syntax.parts("sweep"):
                    yield from self._within(sweep.children[1], variables, columns)
                    variables = variables | _variables([sweep.children[0]])
                    yield from self._within(sweep.children[0], variables)
                parts = tuple(part for part in parts if part.kind != "sweep")
            case "family" if parts[0].kind == "name" and parts[0].text not in variables:
                yield from self._callee(parts[0], {})
                return
            case "call":
                yield from self._call(syntax, variables, columns)
                return
        for part in parts:
            yield from self._within(part, variables, columns)

    def _call(self, call: Syntax, variables: _Variables, columns: bool) -> _Mentions:
        """`name =` is the callee's parameter if it has one of that name, and otherwise compares a node."""
        head, *arguments = call.children
        yield from self._callee(head, variables)
        definition, family = self.definitions.get(head.text), FAMILIES.get(head.text)
        parameters = _variables([label for label, *_ in parameters_of(definition.statement)]) if definition else {}
        for argument in arguments:
            label = argument.children[0] if argument.kind == "named" else None
            if label and label.text in parameters:
                yield label.span, parameters[label.text]
            binds = label and label.text in (parameters if definition or not family else family.parameters)
            yield from self._within(argument.children[1] if binds else argument, variables, columns)

    def _callee(self, name: Syntax, variables: _Variables) -> _Mentions:
        if symbol := self._definition(name.text) or variables.get(name.text) or _family(name.text):
            yield name.span, symbol

    def _value(self, name: str, variables: _Variables) -> Symbol | None:
        if name not in variables and (declaration := self.declared.get(name)):
            return Symbol(declaration.kind, name, declaration.name.span)
        return variables.get(name) or self._definition(name) or _family(name)

    def _definition(self, name: str) -> Symbol | None:
        definition = self.definitions.get(name)
        return Symbol("definition", name, definition.statement.children[0].span) if definition else None


def _family(name: str) -> Symbol | None:
    return Symbol("family", name) if name in FAMILIES else None


def _variables(names: list[Syntax]) -> _Variables:
    return {name.text: Symbol("variable", name.text, name.span) for name in names}
