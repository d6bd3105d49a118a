"""Seeded random models, drawn from the grammar's own rules. DCGL_FUZZ=20 makes twenty times as many."""

import os
import random
import re
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

import dcgl
from dcgl.diagnostics import Log, Source
from dcgl.families import FAMILIES
from dcgl.lsp.analysis import analyse
from dcgl.lsp.completion import complete
from dcgl.lsp.hover import hover
from dcgl.lsp.renaming import Refusal, rename
from dcgl.lsp.symbols import Symbols
from dcgl.model.expressions import BUILT_IN, FUNCTIONS, MEASURES, REDUCERS
from dcgl.model.files import standard_library
from dcgl.syntax.formatter import format_text
from dcgl.syntax.grammar import grammar
from dcgl.syntax.parser import parse_file
from dcgl.syntax.words import SPELLINGS

SCALE = int(os.environ.get("DCGL_FUZZ", "1"))

GRAPH = """node a, g
latent u
node t <- a, g
node y <- t, a, u
node w ~ Bernoulli(0.3)
group all = a, g
def f(p, k = 2) = p * k
query one = E(y)
"""
TABLE = "a,g,t,y,w,n\n" + "".join(f"{i / 4},{'pq'[i % 2]},{i % 3 % 2},{i * i % 7 + 0.5},{i % 2},2\n" for i in range(20))

CALLEES = [*FAMILIES, *BUILT_IN, *standard_library(), "f", "f", "linear", "monotone"]
NAMES = [*"aaggttttyyyywwuvr", "all", "one", "f", "n", "model", "seed", "draws", "x1", "x3", "Normal", "weight", "é"]
WORDS = {
    "NAME": NAMES,
    "LABEL": ["t", "g", "k", "treated", "scale", "p", "levels", "low"],
    "QUOTED": ["`a`", "`t`", "`y`", "`y`", "`a #b`"],
    "STRING": ['"p"', "'q'", '""', '"t.csv"', "'\"'"],
    "NUMBER": ["0", "1", "1", "2", "3", "0.5", ".5", "1e308", "1e-320"],
    "COMPARISON": ["=", "=", "==", "!=", "<", "<=", ">", ">="],
    "MEASURE": MEASURES,
    "FUNCTION": FUNCTIONS + REDUCERS,
    "_DO": ["do"],
} | {name: [word] for name, word in SPELLINGS.items()}
JUNK = [*"()[],.|=~\"'`#\n\t\0\r\\≤“\u00a0\u0301\u2028\ufeff🙂", "<-", "..", "\n  ", "if", "1e", "node "]

RULES = defaultdict(list)
for rule in grammar().rules:
    RULES[rule.origin.name].append([symbol.name for symbol in rule.expansion])
SHORTEST = {}
for _ in RULES:
    for name, alternatives in RULES.items():
        SHORTEST[name] = min(sum(SHORTEST.get(it, 99) if it in RULES else 1 for it in each) for each in alternatives)


def derive(symbol, rng, room):
    """The words of one derivation. Short alternatives are the likelier, and the only ones once room runs out."""
    if symbol not in RULES:
        return [rng.choice(WORDS.get(symbol) or [grammar().get_terminal(symbol).pattern.value])]
    lengths = [sum(SHORTEST.get(it, 1) for it in each) - SHORTEST[symbol] for each in RULES[symbol]]
    odds = [(1 if not extra else 0.6 if symbol == "atom" else 0.1) * (extra <= max(room, 0)) for extra in lengths]
    (chosen,) = rng.choices(RULES[symbol], odds)
    words = [word for each in chosen for word in derive(each, rng, room - 2 * (len(chosen) > 1))]
    return [rng.choice(CALLEES), *words[1:]] if symbol == "call" else words


def statement(rng):
    if rng.random() < 0.35:
        kind = rng.choice([each for (each,) in RULES["statement"]])
        words = derive(kind, rng, 8)
        return [words[0], "new", *words[2:]] if kind in ("node", "deterministic", "latent", "def", "query") else words
    if rng.random() < 0.15:
        return ["node", "new", "~", rng.choice(list(FAMILIES)), *derive("call", rng, 8)[1:]]
    sweep = ["for", rng.choice("vr"), "in", rng.choice(["1..3", "levels(g)", "grid(a, 3)", "rows()", "rows(t, y)"])]
    return ["query", "new", "=", *derive(rng.choice(["measure", "measure", "call"]), rng, 8), *sweep * rng.randrange(2)]


def parsed(text):
    log = Log()
    shapes = [each.shape for each in parse_file(Source("m.dcg", text), log)]
    return None if log.failed else shapes


def garbled(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(JUNK) + text[at + rng.randrange(3) :]
    return text


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text(TABLE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def outcome(text, data):
    try:
        dcgl.parse(text).check(data)
    except dcgl.DcglError as failure:
        assert "error[" in str(failure), text
        return failure.diagnostics[0].code
    except Exception as failure:
        raise AssertionError(f"{failure!r} from:\n{text}") from failure
    return "sound"


def test_the_checker_ends_in_a_verdict_or_an_error(folder):
    rng = random.Random(0)
    texts = [GRAPH + " ".join(statement(rng)) for _ in range(500 * SCALE)]
    outcomes = Counter(outcome(text, rng.choice([None, "t.csv"])) for text in texts)
    assert outcomes["sound"] > len(texts) / 10
    assert len(outcomes) > 12


def test_the_parser_takes_any_text(folder):
    rng = random.Random(1)
    texts = [garbled("node a, t, y\n" + " ".join(statement(rng)), rng) for _ in range(300 * SCALE)]
    assert Counter(outcome(text, None) for text in texts)["syntax"] > len(texts) / 2


def test_the_formatter_keeps_the_tree_and_the_comments_and_then_changes_nothing():
    rng, tried = random.Random(2), 0
    gaps = [" "] * 30 + ["  ", "\t", "\n  ", " # c{}\n\n # d\n   "]
    for _ in range(100 * SCALE):
        statements = [statement(rng) for _ in range(3)]
        statements.append(
            ["node", "long", "=", *(word for _ in range(12) for word in (*derive("sum", rng, 4), "-")), "1"]
        )
        lines = ["".join(word + rng.choice(gaps).format(rng.randrange(99)) for word in each) for each in statements]
        if tree := parsed(text := "\n".join(lines)):
            formatted, tried = format_text(text), tried + 1
            assert parsed(formatted) == tree, text
            assert re.findall(r"# \w+", formatted) == re.findall(r"# \w+", text), text
            assert format_text(formatted) == formatted, text
    assert tried > 50 * SCALE


def test_the_language_server_has_a_reply_at_any_place(folder):
    rng, joined, offered = random.Random(3), None, 0
    for _ in range(60 * SCALE):
        line = " ".join(statement(rng))
        source = Source(str(folder / "m.dcg"), f'data "t.csv"\n{GRAPH}{rng.choice([line, garbled(line, rng)])}')
        *_, analysis = analyse(source, joined)
        symbols, joined = Symbols([source]), analysis.joined
        for offset in (len(source.text) - rng.randrange(len(line)) for _ in range(4)):
            hover(symbols, analysis, offset)
            offered += bool(complete(symbols, joined, offset)[1])
            if mention := symbols.at(offset):
                with suppress(Refusal):
                    assert mention[0] in rename(mention[1], "fresh", symbols, None)
    assert offered > 60 * SCALE
