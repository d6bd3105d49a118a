"""The Pygments lexer."""

from pathlib import Path

import pytest
from pygments.lexers import get_lexer_for_filename
from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

from dcgl.syntax.highlight import DcgLexer
from dcgl.syntax.parser import grammar

ROOT = Path(__file__).parent.parent


def kinds(text):
    return {word: kind for kind, word in DcgLexer().get_tokens(text)}


def test_it_is_registered_for_dcg_files():
    assert isinstance(get_lexer_for_filename("model.dcg"), DcgLexer)


@pytest.mark.parametrize(
    "path", sorted([*ROOT.glob("examples/*.dcg"), *ROOT.glob("stdlib/*.dcg")]), ids=lambda p: p.name
)
def test_it_reads_every_shipped_model(path):
    assert Error not in kinds(path.read_text(encoding="utf-8")).values()


@pytest.mark.parametrize(
    ("text", "word", "kind"),
    [
        ("node a <- b  # why", "# why", Comment),
        ("node a <- b", "<-", Operator),
        ("node a ~ Normal(0, 1e-3)", "Normal", Name.Class),
        ("node a ~ Normal(0, 1e-3)", "1e-3", Number),
        ('data "a#b.csv" weight n', '"a#b.csv"', String),
        ("node `Temp (°C)`, größe", "`Temp (°C)`", Name),
        ("node `Temp (°C)`, größe", "größe", Name),
        ("node y <- weight, data", "weight", Name),
        ("node y <- weight, data", "data", Name),
        ("query q = E(y)", "E", Name.Builtin),
    ],
)
def test_kinds_of_word(text, word, kind):
    assert kinds(text)[word] in kind


def test_it_knows_every_keyword_of_the_grammar():
    patterns = [terminal.pattern.value for terminal in grammar().terminals]
    keywords = [pattern.removesuffix(r"\b") for pattern in patterns if pattern.endswith(r"\b")]
    assert "confounder" in keywords
    found = {word: kinds(f"{word} x")[word] for word in keywords}
    assert [word for word, kind in found.items() if kind not in Keyword and kind is not Operator.Word] == []
