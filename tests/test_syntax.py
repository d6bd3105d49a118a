"""The language as text: statements, names, precedence, definitions and imports."""

import math
from pathlib import Path

import pytest
from conftest import program_of

import dcgl
from dcgl.model.printer import show

NODES = """
node x ~ Normal(0, 1)
node t ~ Bernoulli(0.5)
node m ~ Normal(t, 1)
node y ~ Normal(x + m, 1)
"""


def parents(text):
    return {name: node.parents for name, node in program_of(text).graph.nodes.items()}


def term(query, definitions=""):
    return program_of(f"{NODES}{definitions}\nquery asked = {query}").queries[-1].term


@pytest.mark.parametrize(
    "text",
    [
        "node a, b\nnode c <- a, b",
        "node c <- a, b\nnode b\nnode a\n",
        "# a's comment (\nnode a, b  # node d\n\n\nnode c <- a, b # ]",
        "node a,\n  b\nnode c\n  # between\n\n  <- a, b",
        "    node a, b\n    node c <- a,\n      b\n",
        "node\ta,\tb\nnode c <-\n\ta, b",
        "node a, b\nnode c ~ Normal(\nscale = 1\n) <- a, b",
        "node `a`, b\nnode c<-a,`b`",
        "node a, b\ngroup g = a, h\ngroup h = b, a\nnode c <- g, b",
    ],
)
def test_layout_does_not_change_the_graph(text):
    assert parents(text) == {"a": (), "b": (), "c": ("a", "b")}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_may_have_a_byte_order_mark_and_any_line_end(tmp_path, line_end):
    text = line_end.join(["node a ~ Bernoulli(0.5)", "query q =", "  P(a)", ""])
    (tmp_path / "m.dcg").write_bytes(text.encode("utf-8-sig"))
    assert list(dcgl.load(tmp_path / "m.dcg").check()) == list(dcgl.parse("\ufeff" + text).check()) == ["q"]


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing"])
def test_an_empty_model_has_no_queries(text):
    assert dcgl.parse(text).check() == {}


@pytest.mark.parametrize(
    "name",
    "weight data E P node query in and or from with for do then mean exp Normal ate iffy note größe 体重 _a".split(),  # noqa: SIM905
)
def test_only_four_words_are_reserved(name):
    text = f"node {name}\nnode y <- {name}\nnode z = 2 * {name}\nquery q = E(y[{name} = 1] + {name} | {name} > 0)"
    assert parents(text) == {name: (), "y": (name,), "z": (name,)}


def test_backticks_hold_any_name():
    assert parents("node `if`, `Temp (°C) # 1`\nnode y <- `Temp (°C) # 1`, `if`")["y"] == ("Temp (°C) # 1", "if")


def test_a_name_is_the_same_however_its_accents_are_composed():
    assert parents("node caf\u00e9\nnode y <- cafe\u0301")["y"] == ("caf\u00e9",)


def test_ranges_of_names_keep_leading_zeros():
    assert parents("node x08..x11\nnode y <- x09..x10")["y"] == ("x09", "x10")


def test_parents_are_those_listed_and_those_named():
    assert parents("node a, b\nnode y ~ Normal(scale = exp(b)) <- a")["y"] == ("a", "b")


def test_inputs_are_parentless_with_no_parameter_written_out():
    text = """
        node a
        node b ~ Categorical(["u", "v"])
        node c ~ Normal
        node d ~ Input
        node e ~ Normal(scale = 1)
        node f <- a
        latent g
        confounder a <-> f
    """
    assert program_of(text).graph.inputs == ("a", "b", "c", "d")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2 * 3", 7),
        ("10 - 4 - 3", 3),
        ("24 / 4 / 2 * 3", 9),
        ("-2^2", -4),
        ("2^3^2", 512),
        ("2^-1", 0.5),
        ("1 - -1", 2),
        ("1e-2 + .5", 0.51),
        ("(1 < 2) + (2 <= 2) + (1 != 1) + (3 == 3)", 3),
        ("3 > 2 > 1", 1),
        ("0 < 2 <= 1", 0),
        ("-2 < -1", 1),
        ("true or false and false", 1),
        ("not 1 = 2", 1),
        ("not false and false", 0),
        ("if 1 < 2 then 3 else 4 + 5", 3),
        ("if false then 1 else if true then 2 else 3", 2),
        ("1 + 1 in [2, 5]", 1),
        ("4 in [1..3]", 0),
        ("'a' = \"a\"", 1),
        ("min(3, 1, 2) + max(1, 5)", 6),
        ("round(2.4) + floor(-0.5) + abs(-3)", 4),
        ("exp(1) + log(2) + sqrt(2)", math.e + math.log(2) + math.sqrt(2)),
        ("sigmoid(1) + logit(0.2)", 1 / (1 + math.exp(-1)) + math.log(0.25)),
        ("tanh(1) + sin(1) * cos(2)", math.tanh(1) + math.sin(1) * math.cos(2)),
    ],
)
def test_operators(text, value):
    assert term(text).value == pytest.approx(value)


def test_a_long_run_of_operators_goes_from_left_to_right():
    signs = [-1 if number % 3 else 1 for number in range(1, 2000)]
    text = "0" + "".join(f" {'+' if sign > 0 else '-'} {number}" for number, sign in enumerate(signs))
    assert term(text).value == sum(number * sign for number, sign in enumerate(signs))
    assert term("1" + " * 4 / 2 / 3" * 30).value == pytest.approx((2 / 3) ** 30)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("E(y | do(t = 1), m > 0)", "E(y[t = 1] | (m > 0)[t = 1])"),
        ("E(y[x = 1, t = 0])", "E(y[t = 0, x = 1])"),
        ("E(y[t = x = 1])", "E(y[t = (x == 1)])"),
        ("E(y[t = x > 0 or m > 0])", "E(y[t = ((x > 0) or (m > 0))])"),
        ("E(-y[t = 1]^2)", "E(-((y[t = 1])^2))"),
        ("median(y | t = 1)", "quantile(y, 0.5 | t == 1)"),
        ("ate(t, y)", "E(y[t = 1] - y[t = 0])"),
        ("ate(control = 2, y = y, t = x)", "E(y[x = 1] - y[x = 2])"),
        ("att(t, y)", "E(y[t = 1] - y[t = 0] | t = 1)"),
        ("atc(t, y)", "E(y[t = 1] - y[t = 0] | t = 0)"),
        ("cate(t, y, x = 1 and m > 0)", "E(y[t = 1] - y[t = 0] | x = 1 and m > 0)"),
        ("risk_ratio(t, y)", "E(y[t = 1]) / E(y[t = 0])"),
        ("qte(t, y, 0.9)", "quantile(y[t = 1], 0.9) - quantile(y[t = 0], 0.9)"),
        ("shift(x, y, by = 2)", "E(y[x = x + 2] - y)"),
        ("nde(t, m, y)", "E(y[t = 1, m = m[t = 0]] - y[t = 0])"),
        ("nie(t, m, y)", "E(y[t = 0, m = m[t = 1]] - y[t = 0])"),
        ("cde(t, m, y, at = 3)", "E(y[t = 1, m = 3] - y[t = 0, m = 3])"),
        ("pns(t, y > 0)", "P((y > 0)[t = 1], not (y > 0)[t = 0])"),
    ],
)
def test_two_ways_to_ask_the_same(text, meaning):
    assert term(text) == term(meaning) == term(show(term(text)))


@pytest.mark.parametrize(
    ("definitions", "text", "meaning"),
    [
        ("def twice(a) = 2 * a", "E(twice(x + 1))", "E(2 * (x + 1))"),
        ("def f(x) = x + y", "E(f(m))", "E(m + y)"),
        ("def f(x, y) = x - y", "E(f(y, x))", "E(y - x)"),
        ("def g = x\ndef f(x) = g + x", "E(f(m))", "E(x + m)"),
        ("def f(a, b = a + 1) = a * b", "E(f(x))", "E(x * (x + 1))"),
        ("def Coin = Bernoulli(0.3)", "E(y[t ~ Coin])", "E(y[t ~ Bernoulli(0.3)])"),
        ("def f(F) = E(y[t ~ F])", "f(Bernoulli(0.3))", "E(y[t ~ Bernoulli(0.3)])"),
        ("def ate(a) = E(a)", "ate(y)", "E(y)"),
        ("query ate = ate(t, y)", "2 * ate", "2 * E(y[t = 1] - y[t = 0])"),
    ],
)
def test_definitions_are_hygienic(definitions, text, meaning):
    assert term(text, definitions) == term(meaning)


def test_a_sweep_in_a_definition_does_not_capture_the_caller_s_variable():
    total = term("total(v) for v in [5]", "def total(a) = sum(a * v for v in 1..3)")
    outer, inner = total.body.args
    assert outer.name == "v" != inner.name == total.sweeps[0].name


@pytest.mark.parametrize(
    ("values", "expected"),
    [("[3, 1]", [3, 1]), ("-1..2", [-1, 0, 1, 2]), ("linspace(0, 0.3, 4)", [0, 0.1, 0.2, 0.3]), ("['a']", ["a"])],
)
def test_sweep_values(values, expected):
    (sweep,) = program_of(f"query q = v for v in {values}").queries[0].sweeps
    assert [item.value for item in sweep.values.items] == expected


def test_imports_are_relative_to_their_file_and_read_once(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.dcg").write_text("node a\ndef double(v) = 2 * v")
    (tmp_path / "parts/more.dcg").write_text('import "base.dcg"\nnode b <- a')
    text = 'import "parts/more.dcg"\nimport "parts/base.dcg"\nnode c = double(b)'
    assert list(program_of(text, str(tmp_path / "m.dcg")).graph.nodes) == ["a", "b", "c"]


def chain(length):
    links = "".join(f"node x{i} ~ Normal(x{i - 1}, 1)\n" for i in range(1, length))
    return f"node x0 ~ Normal(0, 1)\n{links}query q = E(x{length - 1} | do(x0 = 1))"


LARGE = {
    "chain": chain(2000),
    "sum": f"node x1..x1000 ~ Normal(0, 1)\nnode y = {' + '.join(f'x{i + 1}' for i in range(1000))}\nquery q = E(y)",
    "lookup": f"""
        node a, b, c ~ Categorical(0..9, {[0.1] * 10})
        node y ~ Bernoulli(lookup([a, b, c], {[[i // 100, i // 10 % 10, i % 10, 0.5] for i in range(1000)]}))
        query q = P(y)""",
    "nesting": f"{NODES}query q = E({'abs(' * 115}y{')' * 115})",
    "groups": f"{NODES}group g0 = x\nquery q = sample(g60)\n"
    + "".join(f"group g{i + 1} = g{i}, g{i}\n" for i in range(60)),
}


@pytest.mark.parametrize("kind", LARGE)
def test_large_models(cli, kind):
    Path("m.dcg").write_text(LARGE[kind])
    assert [query["verdict"] for query in cli("explain", "m.dcg", "--json").json["queries"]] == ["specified"]
