"""Past a limit comes an error from `check`, just under it there is none, and no model runs code."""

import ast
import os
from pathlib import Path

import pytest
from conftest import ROOT, errors_of

import dcgl


def lines(template, count):
    return "".join(template.format(index, index + 1) + "\n" for index in range(count))


COIN = "node x ~ Bernoulli(0.5)\n"
DOUBLING = "def f0(a) = a + a\n" + lines("def f{1}(a) = f{0}(a) + f{0}(a)", 10)

TOO_LARGE = {
    "text": ("#" * 20_000_001, "20 MB"),
    "calls that make no term": (
        "def f0(a) = a\n" + lines("def f{1}(a) = f{0}(f{0}(a))", 60) + "node y = f60(1)",
        "2,000 times",
    ),
    "brackets, before they are parsed": ("node y = " + "(" * 10**5, "120 deep"),
    "many ranges": (lines("node a{0}_1..a{0}_90000", 1000), "100,000 names"),
    "arrows": ("node x1..x40000\ngroup g = x1..x40000\nnode y1..y40000 <- g", "5,000,000 words"),
    "tiers": ("node a, b1..b3000, c1..c3000\ntiers a then b1..b3000 then c1..c3000", "5,000,000 words"),
    "one group, often": (f"node x1..x9000\ngroup g = x1..x9000\nnode y <- {'g, ' * 1000}g", "5,000,000 words"),
    "one formula, often": (f"node y1..y50000 ~ Normal({'1 + ' * 100}1, 1)", "5,000,000 words"),
    "grid": (COIN + "query q = a + b for a in 1..3000 for b in 1..3000", "9,000,000 points"),
    "nested sweeps": (COIN + "query q = sum(a + b for a in 1..3000) for b in 1..3000", "9,000,000 points"),
    "a sweep in an assertion": ("assert sum(sum(a * b for a in 1..3000) for b in 1..3000) > 0", "9,000,000 points"),
    "grids without data": ("node x\nquery q = a + b for a in grid(x, 9000) for b in grid(x, 9000)", "81,000,000"),
    "draws at each point": (COIN + "query q = sample(x + a) for a in 1..10001", "10,000,000 in all"),
    "draws set for the model": (COIN + "set draws = 6e6\nquery q = sample(x) for a in 1..2", "10,000,000 in all"),
    "drawn values": ("node x1..x26 ~ Bernoulli(0.5)\nquery q = sample(x1..x26) with draws = 1e7", "260,000,000"),
    "errors": (lines("node y{0} <- absent", 300), "over 250 errors"),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_past_a_limit(kind):
    text, said = TOO_LARGE[kind]
    assert any(diagnostic.code == "limit" and said in diagnostic.message for diagnostic in errors_of(text))


@pytest.mark.parametrize(
    ("limit", "text"),
    [
        ("MAX_ALL_TERMS", lines("query q{0} = v for v in 1..300", 4)),
        ("MAX_ALL_TERMS", lines("query q{0} = v for v in linspace(0, 1, 300)", 4)),
        ("MAX_ALL_EXPANDED", DOUBLING + lines("node y{0} = f6(1)", 4)),
    ],
)
def test_expressions_count_towards_the_limits_of_their_model(limit, text, monkeypatch):
    monkeypatch.setattr(f"dcgl.model.limits.{limit}", 1000)
    dcgl.parse("\n".join(text.splitlines()[:-2]))
    assert [diagnostic.code for diagnostic in errors_of(text)] == ["limit"]


@pytest.mark.parametrize(
    "query",
    ["a + b for a in 1..2500 for b in 1..2000", "sample(x + a) for a in 1..10000", "sample(x) with draws = 1e7"],
)
def test_at_a_limit(query):
    assert dcgl.parse(f"{COIN}query q = {query}").check()["q"].verdict == "specified"


def test_the_rows_of_a_table_count_as_points(cli):
    Path("t.csv").write_text("x\n" + lines("{0}", 3000))
    Path("m.dcg").write_text("node x\nquery q = a.x - b.x for a in rows() for b in rows()")
    assert cli("check", "m.dcg").exit_code == 0
    assert [
        diagnostic["code"] for diagnostic in cli("check", "m.dcg", "--data", "t.csv", "--json").json["diagnostics"]
    ] == ["limit"]


def test_rows_need_data_where_nothing_else_would_ask_for_it():
    assert [diagnostic.code for diagnostic in errors_of(COIN + "query q = E(x | r) for r in rows()")] == ["no-data"]


def test_imports_have_a_depth_and_a_size_in_all(tmp_path, in_a_folder, monkeypatch):
    for index in range(60):
        Path(f"{index}.dcg").write_text(f'import "{index + 1}.dcg"' if index < 59 else "node x")
    assert "50 deep" in errors_of('import "0.dcg"')[0].message
    dcgl.parse('import "20.dcg"')
    monkeypatch.setattr("dcgl.model.files.MAX_MODEL_BYTES", 100)
    assert [diagnostic.code for diagnostic in errors_of('import "20.dcg"')] == ["limit"]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_odd_files_are_errors_and_keep_no_one_waiting(tmp_path, in_a_folder):
    os.mkfifo("pipe.dcg")
    Path("loop.dcg").symlink_to("loop.dcg")
    Path("a.dcg").write_text('import "alias.dcg"')
    Path("alias.dcg").symlink_to("a.dcg")
    codes = [errors_of(f'import "{name}"')[0].code for name in ("pipe.dcg", "loop.dcg", ".", "\0", "a.dcg")]
    assert codes == ["file", "file", "file", "file", "cycle"]


def test_a_mistake_at_the_end_of_a_long_statement_is_found():
    text = f"node {', '.join(f'x{index}' for index in range(5000))} <- a b"
    assert [diagnostic.span.start for diagnostic in errors_of(text)] == [len(text) - 1]


@pytest.mark.parametrize(
    "template",
    [
        "node y = {}",
        "node x\nnode y from {}",
        "set seed = {}",
        "def f = {}\nquery q = f",
        "node y ~ {}",
        'import "code.py"',
        'data "code.py"\nnode x',
        'data "t.csv" encoding "code"\nnode x',
        'data "t.csv" where `{}` > 0\nnode x',
    ],
)
def test_python_in_a_model_is_only_a_mistake(template, cli):
    code = "open('ran', 'w')"
    Path("code.py").write_text(code)
    Path("t.csv").write_text("x\n" + lines("{0}", 9))
    Path("m.dcg").write_text(template.format(code))
    assert cli("run", "m.dcg").exit_code == 1
    assert not Path("ran").exists()


def test_nothing_in_dcgl_evaluates_text_or_unpickles_a_file():
    banned = {"eval", "exec", "compile", "__import__", "os.system", "os.popen", "torch.load", "joblib.load"}
    banned |= {"pickle.load", "marshal.load", "pandas.read_pickle", "pd.read_pickle"}
    trees = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "dcgl").rglob("*.py")}
    calls = [(path, each.func) for path, tree in trees.items() for each in ast.walk(tree) if isinstance(each, ast.Call)]
    assert len(calls) > 1000
    assert [(path.name, ast.unparse(callee)) for path, callee in calls if ast.unparse(callee) in banned] == []
