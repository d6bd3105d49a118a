"""What names mean: the model's one namespace, its definitions, and the bindings inside a definition."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import Literal

from dcgl.diagnostics import DcglError, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.printer import show_level, show_name
from dcgl.syntax.parser import MAX_DEPTH, parse
from dcgl.syntax.tree import Syntax

MAX_NAMES = 100_000
MAX_STEPS = 2_000
"""How often definitions may pass one argument on."""

Kind = Literal["node", "group", "parameter", "query", "broken"]


@dataclass(frozen=True)
class Declaration:
    kind: Kind
    name: Syntax
    statement: Syntax


@dataclass(frozen=True)
class Definition:
    name: str
    span: Span
    """Its statement, which is parsed on first use, as a model needs little of the standard library."""
    siblings: dict[str, "Definition"] = field(repr=False, compare=False)
    """The definitions that its body can see."""

    @cached_property
    def statement(self) -> Syntax:
        return parse(self.span, "statement")

    @cached_property
    def parameters(self) -> dict[str, Syntax | None]:
        """Each parameter's default."""
        return {label.text: next(iter(default), None) for label, *default in parameters_of(self.statement)}

    @property
    def body(self) -> Syntax:
        return self.statement.children[-1]


def parameters_of(definition: Syntax) -> list[tuple[Syntax, ...]]:
    """Each parameter's name, with its default if it has one."""
    return [parameter.children for signature in definition.parts("signature") for parameter in signature.children]


@dataclass(frozen=True)
class Argument:
    """What a caller wrote, to be read with the caller's names wherever the definition uses it."""

    syntax: Syntax
    scope: "Scope"
    default_of: str = ""


@dataclass(frozen=True)
class Scope:
    """The names that can be seen at one place: the model's, and inside a definition its arguments."""

    declared: dict[str, Declaration]
    definitions: dict[str, Definition]
    bound: dict[str, Argument | t.Swept] = field(default_factory=dict)
    call: Span | None = None
    """Inside a definition, the user's call, where errors are shown."""
    expanding: tuple[Definition, ...] = ()
    outer: "Scope | None" = None

    @property
    def top(self) -> "Scope":
        """The scope of the model's own statements."""
        return self.outer or self

    def at(self, syntax: Syntax) -> Span:
        return self.call or syntax.span

    def binding(self, name: str, value: t.Swept) -> "Scope":
        return replace(self, bound=self.bound | {name: value}, outer=self.top)

    def follow(self, syntax: Syntax, on_call: Callable[[], None] = lambda: None) -> tuple[Syntax, "Scope"]:
        """What the syntax stands for, once brackets, arguments and calls of definitions are seen through."""
        scope, start = self, self.at(syntax)
        for _ in range(MAX_STEPS):
            if syntax.kind == "paren":
                syntax = syntax.children[0]
            elif syntax.kind == "name" and isinstance(argument := scope.bound.get(syntax.text), Argument):
                syntax, scope = argument.syntax, argument.scope
            elif definition := scope._called(syntax):
                on_call()
                syntax, scope = definition.body, scope._enter(definition, syntax.children[1:], scope.at(syntax))
            else:
                return syntax, scope
        raise error("limit", start, f"definitions pass this on more than {MAX_STEPS:,} times")

    def _called(self, syntax: Syntax) -> Definition | None:
        """A bare name calls only a definition that needs no arguments, so a column may be called `shift`."""
        if syntax.kind == "call":
            return self.definitions.get(syntax.children[0].text)
        if not self._is_global(syntax) or syntax.text in self.declared:
            return None
        definition = self.definitions.get(syntax.text)
        return definition if definition and all(definition.parameters.values()) else None

    def _enter(self, definition: Definition, given: Sequence[Syntax], call: Span) -> "Scope":
        if any(definition is outer for outer in self.expanding):
            raise error("recursion", call, f"the definition of {definition.name} uses itself")
        if len(self.expanding) > MAX_DEPTH:
            raise error("limit", call, f"definitions use one another more than {MAX_DEPTH} deep")
        inside = Scope(self.declared, definition.siblings, {}, call, (*self.expanding, definition), self.top)
        passed = self.match(definition.name, list(definition.parameters), given, call)
        for name, default in definition.parameters.items():
            if name in passed:
                inside.bound[name] = Argument(passed[name], self)
            elif default:
                inside.bound[name] = Argument(default, replace(inside, bound=dict(inside.bound)), name)
            else:
                usage = f"{definition.name}({', '.join(definition.parameters)})"
                raise error("arguments", call, f"{definition.name} needs a value for {name}", f"it is {usage}")
        return inside

    def match(self, callee: str, parameters: list[str], given: Sequence[Syntax], call: Span) -> dict[str, Syntax]:
        """Arguments by parameter. `name = ...` binds only if the callee has such a parameter, and else compares."""
        passed: dict[str, Syntax] = {}
        positional = []
        for index, argument in enumerate(given):
            if argument.kind != "named":
                positional.append(argument)
                continue
            label, value = argument.children
            if label.text in passed:
                raise error("arguments", self.at(label), f"{label.text} is given twice")
            if label.text in parameters and not self._is_evidence(given, index, parameters):
                passed[label.text] = value
            elif label.text in self.declared or label.text in self.bound:
                positional.append(parse(argument.span, "expr"))
            else:
                hint = nearest(label.text, [*parameters, *self.declared]) or f"it takes {listed(parameters) or 'none'}"
                raise error("arguments", self.at(label), f"{callee} has no parameter called {label.text}", hint)
        free = [name for name in parameters if name not in passed]
        if len(positional) > len(free):
            message = f"{callee} takes {len(parameters)} arguments, and {len(given)} are given"
            raise error("arguments", call, message, f"it takes {listed(parameters) or 'none'}")
        return passed | dict(zip(free, positional, strict=False))

    def _is_evidence(self, arguments: Sequence[Syntax], index: int, parameters: list[str]) -> bool:
        """Whether a named argument gives a node a value in the place of `given`, as in cate(t, y, t = 1)."""
        label, value = arguments[index].children
        labels = [argument.children[0].text if argument.kind == "named" else None for argument in arguments]
        is_in_place = parameters[index : index + 1] == ["given"] and not any(labels[:index]) and all(labels[index:])
        names_node = value.kind == "name" and value.text in self.declared
        return is_in_place and "given" not in labels and label.text in self.declared and not names_node

    def node(self, syntax: Syntax) -> str:
        """The one node that the syntax names."""
        name, scope = self.follow(syntax)
        if not scope._is_global(name):
            raise error("not-a-node", scope.at(name), f"a node is needed here, and `{name.span.text}` is not one")
        declaration = self.declared.get(name.text)
        if declaration is None:
            raise scope.unknown(name)
        if declaration.kind == "broken":
            raise DcglError
        if declaration.kind != "node":
            raise error("not-a-node", scope.at(name), f"a node is needed here, and {name.text} is a {declaration.kind}")
        return name.text

    def spread(self, items: Iterable[Syntax]) -> list[tuple[Syntax, "Scope"]]:
        """The items of a list, with groups and ranges of names written out."""
        spread = []
        for item in items:
            syntax, scope = self.follow(item)
            if syntax.kind == "range" and all(map(scope._is_global, syntax.children)):
                spread += [(name, scope) for name in names_in_range(syntax)]
            elif scope._is_group(syntax):
                spread += [(name, self.top) for name in self.top._members((syntax.text,), set())]
            else:
                spread.append((item, self))
            if len(spread) > MAX_NAMES:
                raise error("limit", self.at(item), f"a list may hold at most {MAX_NAMES:,} items")
        return spread

    def _members(self, groups: tuple[str, ...], seen: set[str]) -> Iterator[Syntax]:
        """The names in the last of these nested groups, each once."""
        for item in self.declared[groups[-1]].statement.children[1].children:
            for name in names_in_range(item) if item.kind == "range" else [item]:
                if name.text in groups:
                    raise error("cycle", name.span, f"the group {name.text} contains itself")
                if len(groups) > MAX_DEPTH:
                    raise error("limit", name.span, f"groups are nested more than {MAX_DEPTH} deep")
                if name.text not in seen:
                    seen.add(name.text)
                    yield from self._members((*groups, name.text), seen) if self._is_group(name) else [name]

    def _is_group(self, syntax: Syntax) -> bool:
        return self._is_global(syntax) and syntax.text in self.declared and self.declared[syntax.text].kind == "group"

    def _is_global(self, syntax: Syntax) -> bool:
        return syntax.kind == "name" and syntax.text not in self.bound

    def unknown(self, name: Syntax, may_be_level: bool = False) -> DcglError:
        remedy = f"declare it: node {show_name(name.text)}"
        if may_be_level:
            remedy += f"; or if it is a level, put it in quotes: {show_level(name.text)}"
        hint = nearest(name.text, [*self.declared, *self.bound]) or remedy
        return error("unknown-node", self.at(name), f"{name.text} is not declared", hint)


def names_in_range(syntax: Syntax) -> list[Syntax]:
    """`x1..x3` as x1, x2, x3. Leading zeros are kept."""
    stem, numbers, digits = numbers_in_range(syntax)
    return [Syntax("name", (), syntax.span, f"{stem}{number:0{digits}}") for number in numbers]


def numbers_in_range(syntax: Syntax) -> tuple[str, range, int]:
    """The stem, the numbers, and how many digits they have at least."""
    first, last = (re.fullmatch(r"(.*?)([0-9]{1,9})", end.text) for end in syntax.children)
    if not first or not last or first[1] != last[1] or int(first[2]) > int(last[2]):
        raise error("range", syntax.span, "a range of names needs one stem and rising numbers, as in x1..x25")
    numbers = range(int(first[2]), int(last[2]) + 1)
    if len(numbers) > MAX_NAMES:
        raise error("limit", syntax.span, f"a range may hold at most {MAX_NAMES:,} names")
    return first[1], numbers, len(first[2])


def path_beside(string: Syntax) -> Path:
    """A path in a model is relative to the file that it is written in."""
    return Path(string.span.source.name).parent / expanduser(string.text)
