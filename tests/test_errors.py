"""Mistakes in a model. In each case « marks where the errors point, and there must be no others."""

import random
import re
from pathlib import Path

import pytest
from conftest import errors_of

import dcgl

NODES = """\
node x ~ Normal(0, 1)
node t ~ Bernoulli(0.5)
node c ~ Categorical(["red", "blue"], [0.5, 0.5])
node y ~ Normal(x + t, 1)
"""

# A model, the code of its error, and words from the message or the hint.
MODELS = [
    ("«nod a\nnode b <- a", "syntax", "did you mean node?"),
    ("node a «b\nnode c <- a, b", "syntax", "commas"),
    ("node my«-column", "syntax", "backticks"),
    ("node x1..x9 «x\nnode y <- x5", "syntax", "commas"),
    ("node «if", "syntax", "found `if`"),
    ("node a\n  «node b <- a\nnode c <- b", "syntax", "remove the indentation"),
    ("«a -> b", "syntax", "node child <- parent"),
    ("node a\nnode b <- a «~ Normal", "syntax", "before the arrow"),
    ("node a ~ Normal«(0, 1\nnode b <- a", "syntax", "never closed"),
    ('data «"table.csv', "syntax", "never closed"),
    ("data «table.csv", "syntax", "in quotes"),
    ('data "t.csv" «wieght n', "syntax", "did you mean weight?"),
    ("def f(a) = a +«\nnode b = f(1)", "syntax", "expected an expression"),
    ("node size\nnode y <- «sise", "unknown-node", "did you mean size?"),
    ("node x1..x3\nnode y <- «x1..x9", "unknown-node", "x4"),
    ("node y <- «shift", "unknown-node", "node shift"),
    ("group g = «a\nnode y, z <- g", "unknown-node", "node a"),
    ("node «x3..x1", "range", "rising"),
    ("node a\nparam «a", "duplicate", "already a node, on line 1"),
    ("node a, «a", "duplicate", "already a node"),
    ("def f = 1\ndef «f = 2", "duplicate", "twice"),
    ("def «exp(a) = a", "duplicate", "built in"),
    ("node a <- b\nnode «b <- a\nquery q = E(a)", "cycle", "a -> b -> a"),
    ("group g = «g\nnode y <- g", "cycle", "contains itself"),
    ("node a ~ «normal\nnode b <- a\nquery q = E(b)", "unknown-family", "did you mean Normal?"),
    ("node a ~ Normal(«mean = 0)", "arguments", "loc, scale"),
    ("node a ~ Normal(0, «-1)", "parameter", "above 0"),
    ("node a ~ Bernoulli(«1.5)", "parameter", "between 0 and 1"),
    ("node a ~ Categorical([1, 2], [«0.5, 0.6])", "parameter", "add up to 1"),
    ("node a ~ «Categorical([1, 2], [1])", "arguments", "1 probs for 2 levels"),
    ("node a ~ «Categorical(probs = [0.5, 0.5])", "arguments", "list the levels"),
    ("node a\nquery q = E(a) with seed = 1 «assuming model", "syntax", "the order is"),
    ("node a ~ Categorical([1, «1])", "duplicate", "listed twice"),
    ("node a = «Normal(0, 1)", "misplaced", "~ Normal"),
    ("node a\nnode b = «E(a)", "misplaced", "only in a query"),
    ("node a\nnode b ~ Input «<- a", "input", "no parents"),
    ("node a, b «from log(c)", "source", "on its own"),
    ('node a from «"Income"', "no-column", "backticks"),
    ("param «slope", "idle-parameter", "cannot be learned"),
    ("set «sed = 1", "unknown-option", "did you mean seed?"),
    ("set level = «95", "option", "0.95"),
    ("node a with «level = 0.9", "option", "set level = 0.9"),
    ("def f(a) = f(a)\nnode b = «f(1)", "recursion", "uses itself"),
    ("def f(a) = g(a)\ndef g(a) = a + missing\nnode b = «f(1)", "unknown-node", "missing"),
    ('«import "absent.dcg"\nnode y <- from_there', "file", "absent.dcg"),
    (NODES + "node z = «lookup([t], [[0, 5]])", "lookup", "no row for t = 1"),
    (NODES + "node z = lookup([t], [[0, 5], [1, 6], [«0, 7]])", "lookup", "repeated"),
    (NODES + "node z = lookup([t], [[0, 5], «[1]])", "lookup", "needs 2"),
    (NODES + "node z = lookup([«x], [[0, 5]])", "lookup", "continuous"),
    (NODES + 'node z = lookup([c], [["red", 5], [«"blu", 6]])', "unknown-level", 'did you mean "blue"?'),
    (NODES + "assert «y > 0", "type", "E(y)"),
    (NODES + "assert «E(y)", "type", "E(y) > 0"),
    (NODES + "query a = E«(y\nquery b = a + 1\nassert b > 0", "syntax", "never closed"),
    (NODES + "query a = v for v in 1..2\nquery b = «a + 1", "type", "swept"),
]

QUERIES = [
    ("«E[y]", "syntax", "E(...)"),
    ("E(y | x«<-1)", "syntax", "< -"),
    ("E(y | t = 1 «&& x > 0)", "syntax", "`and`"),
    ("E(y *«* 2)", "syntax", "^"),
    ("E(y | t in 0«..1)", "syntax", "[1..3]"),
    ("P(t in «1)", "type", "in brackets"),
    ("P(«y = 3)", "continuous-event", "density(y = ...)"),
    ("P(«y)", "type", "y > 0"),
    ("E(«c)", "type", "is text"),
    ("«y", "type", "E(y)"),
    ("«mean(y)", "arguments", "E(node)"),
    ("«E(y, x)", "arguments", "after a |"),
    ("quantile(y, «90)", "type", "between 0 and 1"),
    ("«sample(y) + 1", "type", "whole of its query"),
    ("«q + 1", "cycle", "depends on itself"),
    ("P(y > 1 | do(t = 1), «t = 0)", "evidence-on-assigned", "P(y[t = 1] > 1 | t = 0)"),
    ("E(«y[t = 0] | do(x = 1))", "bracket-with-do", "every assignment"),
    ("E(y[«x = x])", "idle-assignment", "x = x[]"),
    ("E(«y[t = 1][x = 0])", "two-brackets", "y[t = 1, x = 0]"),
    ("E(«y[x = y])", "cycle", "[]"),
    ("E(y | do(t = 1), «do(x = 1))", "two-dos", "join them"),
    ("E(y[t = 1, «t = 0])", "duplicate", "twice"),
    ("E(y[t ~ «Bernoulli])", "arguments", "written out"),
    ('E(y | do(t = «"yes"))', "unknown-level", "its levels are 0, 1"),
    ('E(y | c = «"Red")', "unknown-level", 'did you mean "red"?'),
    ("E(y | c = «red)", "unknown-node", 'in quotes: "red"'),
    ("«ate(c, y)", "unknown-level", 'treated = "blue"'),
    ("ate(t, «yy)", "unknown-node", "did you mean y?"),
    ("ate(t, y, «treatd = 1)", "arguments", "did you mean treated?"),
    ("«ate(t)", "arguments", "needs a value for y"),
    ("«Ate(t, y)", "unknown-definition", "did you mean ate?"),
    ("E(y[t = v]) for v in [0, «2]", "unknown-level", "no level 2"),
    ("E(y) for «x in 1..3", "duplicate", "hide a node"),
    ("v for v in «3..1", "range", "1..3"),
    ("v for v in «levels(x)", "type", "grid(x, 20)"),
    ("v for v in «grid(t, 5)", "type", "levels(t)"),
    ("«r.x", "unknown-node", "r is not declared"),
    ('P(«grade < "high")', "unknown-node", "grade"),
    ("«r.x for r in 1..2", "type", "rows()"),
]


def errors_in(marked):
    """The model's errors, which must stand at the marks."""
    places = [mark.start() - count for count, mark in enumerate(re.finditer("«", marked))]
    errors = errors_of(marked.replace("«", ""))
    assert [error.span.start for error in errors] == places, errors
    return errors


@pytest.mark.parametrize(("text", "code", "words"), MODELS)
def test_a_mistake_in_a_model(text, code, words):
    (found,) = errors_in(text)
    assert found.code == code
    assert words in f"{found.message} {found.hint}"


@pytest.mark.parametrize(("text", "code", "words"), QUERIES)
def test_a_mistake_in_a_query(text, code, words):
    (found,) = errors_in(f"{NODES}query q = {text}")
    assert found.code == code
    assert words in f"{found.message} {found.hint}"


def test_one_run_reports_every_mistake():
    found = errors_in(NODES + 'node a «b\nnode z <- «w\nquery q = E(«u + «v | c = «"green")\nset seed = «-1')
    assert [each.code for each in found] == ["syntax", *["unknown-node"] * 3, "unknown-level", "option"]


def test_an_error_shows_its_line_with_a_caret_under_the_word():
    (found,) = errors_in("node size, 体重\nnode y <- 体重, «sise")
    assert str(found).splitlines() == [
        "error[unknown-node]: sise is not declared",
        " --> <model>:2:15",
        "2 | node y <- 体重, sise",
        "  |                 ^^^^",
        "  = hint: did you mean size?",
    ]


def test_an_import_cycle_is_shown_in_the_file_that_closes_it(tmp_path):
    (tmp_path / "a.dcg").write_text('import "b.dcg"')
    (tmp_path / "b.dcg").write_text('node x\nimport "a.dcg"')
    with pytest.raises(dcgl.DcglError, match=r"(?s)imports itself.*b\.dcg:2:1"):
        dcgl.load(tmp_path / "a.dcg")


def tower(first, step, height):
    return "\n".join([first, *(step.format(i + 1, i) for i in range(height))])


TOO_LARGE = {
    "doubling": tower("def f0(a) = a + a", "def f{0}(a) = f{1}(a) + f{1}(a)", 40) + "\nnode x\nnode y = f40(x)",
    "squaring": tower("def f0(a) = a + a", "def f{0}(a) = f{1}(f{1}(a))", 40) + "\nnode x\nnode y = f40(x)",
    "aliases": tower("def f0 = 1", "def f{0} = f{1}", 200) + "\nnode y = f200",
    "queries": tower("node x\nquery q0 = E(x)", "query q{0} = q{1} + q{1}", 20),
    "queries from the top": tower("node x\nquery q200 = E(x)", "query q{1} = q{0} + 1", 200),
    "brackets": f"query q = {'(' * 2000}1{')' * 2000}",
    "names": "node x1..x999999999",
    "values": "query q = v for v in 1..1e12",
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_model_beyond_a_limit_is_an_error(kind):
    with pytest.raises(dcgl.DcglError) as caught:
        dcgl.parse(TOO_LARGE[kind])
    assert {diagnostic.code for diagnostic in caught.value.diagnostics} == {"limit"}


SEED_MODEL = """\
data "t.csv" weight n where a < 9 missing ["?"]
node a
node g ~ Ordinal(["lo", "hi"])
group base = a, g
node t <- base with conditioner = linear
param slope
node y from log(b) ~ Normal(slope * a + t, 1)
latent u
node w ~ Categorical(["p", "q"], lookup([t], [[0, [0.5, 0.5]], [1, [0.1, 0.9]]]))
node z = if w = "p" and g < "hi" then y ^ 2 else min(u, 1)
def lift(t, y, by = 1) = E(y[t = by]) / E(y[t = 0])
query q1 = ate(t, y) + lift(t, y) * slope with draws = 10
query q2 = P(z > v | do(t ~ Bernoulli(0.3)), g in ["lo"]) for v in linspace(0, 1, 3)
query q3 = E(y[t = 1 - t] - r.y | r) for r in rows(a, t, y)
query q4 = argmax(quantile(y, 0.5 | do(a = v)) for v in grid(a, 3))
query q5 = sample(y, w[t = 1] | g = v) for v in levels(g)
query q6 = density(y = 1, t = 1 | a = 2)
assert q1 > 0 or not E(y) < 1
"""
SEED_TABLE = "a,g,t,b,n\n" + "".join(f"{i / 4},{['lo', 'hi'][i % 2]},{i % 3 % 2},{i + 1.5},2\n" for i in range(20))


def mutant(generator):
    """The seed model with a few words dropped, repeated or replaced, mostly by words of their own kind."""
    words = re.findall(r'"[^"]*"|[\w.]+|<-|\s+|.', SEED_MODEL)
    for _ in range(generator.randint(1, 2)):
        place = generator.choice([index for index, word in enumerate(words) if word.strip()])
        alike = [
            word
            for word in words
            if word.strip() and (word[0] in '"_' or word[0].isalnum()) == words[place][0].isalnum()
        ]
        short = [word for word in alike if len(word) <= 3]
        choices = ["", words[place] * 2, generator.choice(words), generator.choice(alike), *generator.sample(short, 4)]
        words[place] = generator.choice(choices)
    return "".join(words)


def test_no_mutant_of_a_model_ends_in_a_traceback(cli):
    Path("t.csv").write_text(SEED_TABLE)
    generator, statuses = random.Random(0), []
    for text in [SEED_MODEL, *(mutant(generator) for _ in range(150))]:
        Path("m.dcg").write_text(text)
        result = cli("explain", "m.dcg", "--json")
        assert (result.exit_code == 1) == any(
            diagnostic["severity"] == "error" for diagnostic in result.json["diagnostics"]
        ), text
        statuses.append(result.exit_code)
    assert statuses[0] != 1
    assert 1 in statuses


def test_a_level_that_is_like_none_gets_no_suggestion():
    with pytest.raises(dcgl.DcglError) as failure:
        dcgl.parse('node sex ~ Categorical(["f", "m"])\nquery q = P(sex = "x")')
    assert [(diagnostic.code, diagnostic.hint) for diagnostic in failure.value.diagnostics] == [("unknown-level", None)]
