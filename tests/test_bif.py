"""Importing BIF: small networks against their own tables, bad files, and the bnlearn networks."""

import re

import numpy as np
import pytest

import dcgl
from dcgl.diagnostics import DcglError, Source
from dcgl.formats.bif import from_bif
from dcgl.identify.worlds import Worlds

VARIABLES = """\
variable rain { type discrete [ 2 ] { no, yes }; }
variable hose { type discrete [ 3 ] { off, low, high }; }
variable wet { type discrete [ 2 ] { no, yes }; }
probability ( rain ) { table 0.8, 0.2; }
probability ( hose ) { table 0.5, 0.25, 0.25; }
"""
MODEL = """\
node rain ~ Categorical(["no", "yes"], probs = [0.8, 0.2])

node hose ~ Categorical(["off", "low", "high"], probs = [0.5, 0.25, 0.25])

node wet ~ Categorical(["no", "yes"], probs = lookup([rain, hose], [
  ["no", "off", [1.0, 0.0]],
  ["no", "low", [0.6, 0.4]],
  ["no", "high", [0.1, 0.9]],
  ["yes", "off", [0.3, 0.7]],
  ["yes", "low", [0.1, 0.9]],
  ["yes", "high", [0.1, 0.9]]]))
"""


def imported(text):
    return from_bif(Source("test.bif", text))


def wet(entries):
    return f"{VARIABLES}probability ( wet | rain, hose ) {{ {entries} }}"


@pytest.mark.parametrize(
    "entries",
    [
        "(yes, high) .1 .9; (no, low) .6 .4; (yes, off) .3 .7; (no, off) 1 0; (yes, low) .1 .9; (no, high) .1 .9;",
        "(no, low) 6e-1, 4E-1; default 0.1, 0.9; (yes, off) 0.3, 0.7; (no, off) 1., 0.;",
        "table 1 0.6 0.1 0.3 0.1 0.1  0 0.4 0.9 0.7 0.9 0.9;",
    ],
)
def test_rows_defaults_and_tables_give_the_same_model(entries):
    assert imported(wet(entries)) == MODEL


def test_awkward_names_comments_and_properties():
    text = imported("""// A comment
network "Two words" { property "a; b" ; property version 1.0; }
probability ( "if" "x-ray" table ) { /* before its
  variables */ property p = (1, 2); default 0.5 0.5; (Asy/Patch 0) 0.25 0.75; }
variable "x-ray" { property position = (1, 2); type discrete[4] { <5, 12+, Asy/Patch, "it's # so" }; }\r
variable if { type discrete [2] { "true" "false" }; property "x"; }
variable table { type discrete [2] { 0, default }; }  // states are text
probability ( x-ray ) { table 0.1, 0.2, 0.3, 0.4; }
probability ( table ) { table 0.5, 0.5; }""")
    assert """node `x-ray` ~ Categorical(["<5", "12+", "Asy/Patch", "it's # so"]""" in text
    answer = dcgl.parse(text + 'query q = P(`if` = "false" | `x-ray` = "Asy/Patch", table = "0")').check()["q"]
    assert answer.verdict == "specified"
    assert '["Asy/Patch", "0", [0.25, 0.75]]' in text


@pytest.mark.parametrize("third", ["0.33", "0.333", "0.3333333", "0.3333333432674408"])
def test_rounding_is_undone(third):
    text = imported(f"variable x {{ type discrete [3] {{a, b, c}}; }} probability (x) {{ table {f'{third} ' * 3}; }}")
    assert f"probs = {[1 / 3] * 3}" in text


@pytest.mark.parametrize(
    ("text", "message", "marked"),
    [
        (VARIABLES + "probability ( wet | rian ) { default 1, 0; }", "no variable called rian", "rian"),
        (wet("(no, lo) 1, 0;"), "hose has no state lo", "lo"),
        (wet("(off, no) 1, 0;"), "rain has no state off", "off"),
        (wet("(no) 1, 0;"), "needs one for each parent", "no"),
        (wet("(no, off) 1, 0;"), "no row for wet given rain = no, hose = low", "wet | rain, hose"),
        (wet("(no, off) 1, 0; (no, off) 0, 1;"), "is repeated", "(no, off) 0, 1;"),
        (wet("default 1, 0; default 0, 1;"), "two default rows", "default 0, 1;"),
        (wet("default 0.5, 0.4;"), "add up to 0.9,", "0.5, 0.4"),
        (wet("default 0.500, 0.498;"), "add up to 0.998,", "0.500, 0.498"),
        (wet("default 0, 0;"), "add up to 0,", "0, 0"),
        (wet("default 1.5, -0.5;"), "negative", "-0.5"),
        (wet("default 1, 0, 0;"), "3 numbers", "1, 0, 0"),
        (wet("table 1, 0;"), "needs 12", "table 1, 0;"),
        (wet("default 1, nan;"), "`nan` cannot stand here", "nan"),
        (wet("default 1, 0"), "`}` cannot stand here", "}"),
        (wet('("no, off) 1, 0;'), '`"` cannot stand here', '"'),
        (VARIABLES + "probability ( wet ) {", "ends too soon", ""),
        (VARIABLES, "wet has no probability block", "wet"),
        (VARIABLES + "probability ( rain ) { table 1, 0; }", "two probability blocks", "rain"),
        (VARIABLES + "probability ( wet | rain, rain ) { default 1, 0; }", "listed twice", "rain"),
        (VARIABLES + "probability ( wet | wet ) { default 1, 0; }", "cycle: wet -> wet", "wet | wet"),
        (wet("default 1, 0;").replace("( rain ) { table", "( rain | wet ) { default"), "rain -> wet", "rain | wet"),
        (VARIABLES + "variable wet { type discrete [1] { a }; }", "declared twice", "wet"),
        ("variable x { type discrete [3] { a, b }; }", "lists 2", "3"),
        ("variable x { type discrete [2] { a, a }; }", "listed twice", "a"),
        ("variable x { type continuous; }", "`continuous` cannot stand here", "continuous"),
        ('variable "a`b" { type discrete [1] { a }; }', "backtick", '"a`b"'),
        ("", "declares no variable", ""),
    ],
)
def test_a_bad_file_is_an_error_at_its_place(text, message, marked):
    with pytest.raises(DcglError, match=re.escape(message)) as caught:
        imported(text)
    assert caught.value.diagnostics[0].span.text == marked


def uniform_network(parent_states, children, states=100):
    """Children of two parents. Each table is one default row, which stands for parent_states² rows."""

    def variable(name, size, parents=""):
        labels, row = ", ".join(f"s{n}" for n in range(size)), f"{1 / size} " * size
        block = f"probability ({name} {parents}) {{ default {row}; }}"
        return f"variable {name} {{ type discrete [{size}] {{ {labels} }}; }} {block}\n"

    roots = variable("a", parent_states) + variable("b", parent_states)
    return roots + "".join(variable(f"c{n}", states, "| a, b") for n in range(children))


def test_a_table_may_be_as_large_as_a_model_allows():
    assert imported(uniform_network(50, 1)).count("0.01") == 50 * 50 * 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (uniform_network(100, 1), "10,000 rows of c0, the network is too large"),
        (uniform_network(90, 4), "8,100 rows of c3, the network is too large"),
        (uniform_network(100, 2, states=70), "larger than 20 MB"),
    ],
    ids=["one table", "all tables", "text"],
)
def test_a_network_that_no_model_could_hold_is_refused(text, message):
    with pytest.raises(DcglError, match=message):
        imported(text)


@pytest.mark.parametrize("name", ["asia", "cancer", "earthquake", "survey", "sachs", "child", "insurance", "alarm"])
def test_bnlearn_networks_become_models(shared, name):
    original = shared(f"cases/bnlearn/{name}.bif").read_text()
    variables = re.findall(r"variable (\S+) \{\s*type discrete \[ \d+ \] \{ ([^,]+),", original)
    text = imported(original)
    assert re.findall(r'node (\S+) ~ Categorical\(\["([^"]+)"', text) == variables
    node, state = variables[-1]
    assert dcgl.parse(f'{text}query q = P({node} = "{state}")').check()["q"].verdict == "specified"


def test_a_table_of_constants_adds_no_step_for_each_entry():
    """Or a query on one of bnlearn's largest tables would take minutes."""
    rng = np.random.default_rng(0)
    prior, table = rng.dirichlet(np.ones(40)), rng.dirichlet(np.ones(10), 40)
    rows = ", ".join(f"[{level}, {table[level].tolist()}]" for level in rng.permutation(40))
    model = dcgl.parse(
        f"node a ~ Categorical({list(range(40))}, {prior.tolist()})\n"
        f"node b ~ Categorical({list(range(10))}, lookup([a], [{rows}])) <- a"
    )
    fit = model.fit()
    assert fit.query("P(a = 7 | b = 3)").value == pytest.approx(prior[7] * table[7, 3] / (prior @ table[:, 3]))
    worlds = Worlds(fit.checked.program.graph)
    worlds.value("b")
    assert len(worlds.steps) < 100
