"""What may be written at the cursor. The parser says what kind of word can stand there, and the model says which."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from os import scandir

from lark import Token, UnexpectedInput

from dcgl.diagnostics import Span
from dcgl.families import EVENT, FAMILIES
from dcgl.lsp.analysis import JoinedGraph
from dcgl.lsp.symbols import Symbols, statements_in
from dcgl.model.dates import PARTS
from dcgl.model.expressions import BUILT_IN
from dcgl.model.options import CONDITIONERS, NODE_OPTIONS, Options
from dcgl.model.printer import show_level, show_name
from dcgl.model.questions import ASSUMPTIONS
from dcgl.model.scope import Definition, path_beside
from dcgl.model.terms import Level
from dcgl.syntax.grammar import grammar
from dcgl.syntax.statements import blank_comments, statement_end
from dcgl.syntax.tree import Syntax
from dcgl.syntax.words import SPELLINGS

_CLOSED = re.compile(r"""(?:"[^"]*"|'[^']*'|`[^`]*`|[^"'`#])*""")
_VARIABLES = re.compile(r"\bfor\s+(\w+)\s+in\b")
_CLAUSES = ("from", "censored", "with", "assuming", "for", "~", "<-", "=")
_DECLARING = ("node", "latent", "param", "policy", "group", "query", "def")
_NAMES = ("NAME", "QUOTED", "LABEL")


@dataclass(frozen=True)
class Offer:
    text: str
    kind: str
    detail: str = ""


def complete(symbols: Symbols, joined: JoinedGraph | None, offset: int) -> tuple[Span, list[Offer]]:
    """The text to replace, and what could replace it."""
    source = symbols.sources[0]
    line = source.text[source.text.rfind("\n", 0, offset) + 1 : offset]
    unclosed = _CLOSED.sub("", line, count=1)
    typed = unclosed or re.split(r"\W", line)[-1]
    start, quote = offset - len(typed), unclosed[:1]
    context = _Context.at(symbols, joined, start) if quote != "#" else None
    if context is None:
        return Span(source, offset, offset), []
    if quote in ("'", '"'):
        folder = typed[1 : typed.rfind("/") + 1]
        if paths := list(context.paths(folder)):
            return Span(source, start + 1 + len(folder), offset), paths
        levels = [level for level in context.levels() if isinstance(level, str)]
        return Span(source, start + 1, offset), [Offer(level, "level") for level in levels]
    closes = bool(quote) and source.text.startswith("`", offset)
    return Span(source, start, offset + closes), list(context.offers())


@dataclass(frozen=True)
class _Context:
    symbols: Symbols
    joined: JoinedGraph | None
    tokens: list[Token]
    """The statement's tokens, up to the cursor."""
    accepts: set[str]
    statement: str

    @classmethod
    def at(cls, symbols: Symbols, joined: JoinedGraph | None, start: int) -> "_Context | None":
        source, text = symbols.sources[0], ""
        if statement := symbols.statement_at(start - 1):
            text, margin = blank_comments(source.text[statement.span.start : start]), statements_in(source)[0].span
            text = text if statement_end(text + "x", 0, margin.column - 1) > len(text) else ""
        parser = grammar().parse_interactive(text, "statement")
        try:
            tokens = parser.exhaust_lexer()
        except UnexpectedInput:
            return None
        return cls(symbols, joined, tokens, parser.accepts(), statement.span.text if statement else "")

    def offers(self) -> Iterator[Offer]:
        if "NAME" in self.accepts:
            yield from (Offer(show_level(level), "level") for level in self.levels())
            yield from self._names()
        yield from (Offer(word, "keyword") for name, word in SPELLINGS.items() if name in self.accepts)

    def paths(self, folder: str) -> Iterator[Offer]:
        if self.tokens in (["data"], ["import"]) or self.tokens[-2:] == ["rows", "("]:
            written = Syntax("string", (), Span(self.symbols.sources[0]), folder)
            with suppress(OSError, ValueError), scandir(path_beside(written)) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    suits = entry.name.endswith(".dcg") == (self.tokens == ["import"])
                    if (entry.is_dir() or suits) and not entry.name.startswith("."):
                        yield Offer(entry.name + "/" * entry.is_dir(), "file")

    def levels(self) -> Iterable[Level]:
        subject = self._subject()
        if not (subject and self.joined):
            return ()
        if self._reads_columns():
            return self.joined.file.texts(subject) if self.joined.file else ()
        domain = self.joined.planner.study.domains.get(subject)
        return domain.levels if domain else ()

    def _names(self) -> Iterator[Offer]:
        head, last, clause, bare = self.tokens[0], self.tokens[-1], self._clause(), not self._opened()
        columns, declared = self.joined.columns if self.joined else [], self.symbols.declared
        if last == "~":
            yield from self._families()
            yield from self._definitions()
        elif last.type in ("_SET", "_WITH") or (last == "," and bare and clause == "with"):
            names = ("share", *NODE_OPTIONS) if head == "policy" else (option.name for option in fields(Options))
            yield from (Offer(name, "option") for name in names)
        elif head == "policy" and last == "=" and len(self.tokens) == 3:
            yield Offer("best", "function", "t, value, control = 0")
        elif self.tokens[-2:] == ["conditioner", "="]:
            yield from (Offer(learner, "level") for learner in CONDITIONERS)
        elif last.type in ("_ASSUME", "_ASSUMING") or (last == "," and bare and clause == "assuming"):
            yield from (Offer(name, "keyword", usage) for name, usage in ASSUMPTIONS.items())
        elif self._reads_columns():
            yield from (Offer(show_name(name), "column") for name in columns)
        elif (head in _DECLARING and not clause) or last.type == "_FOR":
            new = [name for name in columns if name not in declared and head == "node"]
            yield from (Offer(show_name(name), "column") for name in new)
        else:
            in_expression = "NUMBER" in self.accepts
            yield from self._variables()
            for name, declaration in declared.items():
                is_own = declaration.statement.span.text == self.statement
                if not is_own and (in_expression or declaration.kind in ("node", "group", "broken")):
                    yield Offer(show_name(name), "node" if declaration.kind == "broken" else declaration.kind)
            is_timed = any(statement.part("time") for statement in self.symbols.statements)
            if is_timed and (in_expression or clause == "<-") and "lag" not in self.symbols.definitions:
                yield Offer("lag", "function", "node, periods = 1")
            if in_expression:
                yield from self._definitions()
                yield from (Offer(name, "function") for name in BUILT_IN)
                yield from (Offer(name, "function", "date") for name in PARTS if name not in self.symbols.definitions)
                yield from [] if "since" in self.symbols.definitions else [Offer("since", "function", "treatment")]
                yield from self._families() if clause == "~" or head == "def" else ()

    def _families(self) -> Iterator[Offer]:
        yield from (Offer(name, "family", ", ".join(family.parameters)) for name, family in FAMILIES.items())
        yield Offer(EVENT, "family", "0 until it happens, and then the unit's rows end")

    def _definitions(self) -> Iterator[Offer]:
        for name, definition in self.symbols.definitions.items():
            yield Offer(show_name(name), "definition", ", ".join(definition.parameters))

    def _variables(self) -> Iterator[Offer]:
        """The sweeps' variables, the parameters of the definition that this is, and those of the one being called."""
        names = _VARIABLES.findall(self.statement)
        if self.tokens[0] == "def" and "(" in self.tokens[2:3]:
            names += [argument[0] for argument in self._arguments(2) if argument]
        yield from (Offer(name, "variable") for name in dict.fromkeys(names))
        if (opened := self._opened()) and self.tokens[-1] in ("(", ","):
            callee = _word(self.tokens[opened[-1] - 1])
            called = self.symbols.definitions.get(callee) or FAMILIES.get(callee)
            yield from (Offer(f"{show_name(name)} = ", "option") for name in (called.parameters if called else ()))

    def _reads_columns(self) -> bool:
        return self.tokens[0] == "data" or self._clause() in ("from", "censored")

    def _clause(self) -> str:
        """The last word or symbol outside brackets that starts a part of the statement."""
        depth, clause = 0, ""
        for token in self.tokens:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if not depth and token in _CLAUSES and token.type not in _NAMES and not (token == "=" and clause):
                clause = str(token)
        return clause

    def _opened(self, end: int | None = None) -> list[int]:
        """The places of the brackets that are open before a token."""
        opened = []
        for index, token in enumerate(self.tokens[:end]):
            if token in ("(", "["):
                opened.append(index)
            elif token in (")", "]"):
                opened.pop()
        return opened

    def _arguments(self, opening: int) -> list[list[Token]]:
        arguments: list[list[Token]] = [[]]
        depth = 0
        for token in self.tokens[opening + 1 :]:
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if depth < 0:
                break
            if token == "," and not depth:
                arguments.append([])
            else:
                arguments[-1].append(token)
        return arguments

    def _subject(self) -> str | None:
        """The node or column that a value here would be compared with, or assigned to."""
        tokens, opened = self.tokens, self._opened()
        if len(tokens) < 3:
            return None
        if tokens[-1] in ("[", ",") and opened and tokens[opened[-1] - 1].type == "_IN":
            place = opened[-1] - 2
        elif tokens[-1] == "=" or tokens[-1].type == "COMPARISON":
            place = len(tokens) - 2
        else:
            return None
        if tokens[place] == "]":
            place = self._opened(place)[-1] - 1
        name = _word(tokens[place])
        definition = self.symbols.definitions.get(_word(tokens[opened[-1] - 1])) if opened else None
        if tokens[place].type == "LABEL" and definition and name in definition.parameters:
            return self._passed(_assigned_to(name, definition), definition, opened[-1])
        return name

    def _passed(self, parameter: str | None, definition: Definition, opening: int) -> str | None:
        arguments = [argument for argument in self._arguments(opening) if argument]
        named = {_word(argument[0]): argument[2:] for argument in arguments if argument[0].type == "LABEL"}
        free = [name for name in definition.parameters if name not in named]
        passed = named | dict(
            zip(free, (argument for argument in arguments if argument[0].type != "LABEL"), strict=False)
        )
        return _word(passed[parameter][0]) if parameter and passed.get(parameter) else None


def _word(token: Token) -> str:
    return token.strip("`")


def _assigned_to(parameter: str, definition: Definition) -> str | None:
    """What the definition sets to one of its parameters: `t` for `treated`, in y[t = treated]."""
    pending = [definition.body]
    for syntax in pending:
        if syntax.kind == "assign" and syntax.children[1].text == parameter:
            return syntax.children[0].text
        pending += syntax.children
    return None
