"""`dcgl graph`, the files of `run --out`, the page of `run --report`, and what a notebook shows."""

import csv
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from io import StringIO
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import ROOT, program_of

import dcgl
from dcgl.cli.pictures import file_names
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.results import Results
from dcgl.report.as_json import BATCH, pieces
from dcgl.report.page import page as report_page
from dcgl.report.printing import print_report
from dcgl.report.summary import PolicySummary, Report

RED = "#c4271c"
BOW = "node z\nlatent u\nnode t <- z, u\nnode y <- t, u\nnode w <- y\nquery fine = ate(z, y)\nquery no = ate(t, y)\n"
NAME, LEVEL = '<script>"&amp; \\N $', "=1+<i>$x$"
AWKWARD = f"""
node `{NAME}` ~ Categorical(['{LEVEL}', "b"], [0.25, 0.75])  # </pre><img src=x>
query `../up` = P(`{NAME}` = value) for value in levels(`{NAME}`)
query `<h1>` = sample(`{NAME}`) with draws = 8
"""


def drawn(cli, text, *options):
    """Each node's and edge's outline, by its title, and the picture's texts."""
    Path("m.dcg").write_text(text, "utf-8")
    assert cli("graph", "m.dcg", "-o", "g.svg", *options).exit_code == 0
    root = ElementTree.parse("g.svg").getroot()
    parts = [element for element in root.iterfind(".//{*}g") if element.get("class") in ("node", "edge")]
    return {part[0].text: part for part in parts}, [element.text for element in root.iterfind(".//{*}text")]


def having(parts, attribute, value=None):
    return {name for name, part in parts.items() if (own := part[1].get(attribute)) and value in (None, own)}


def test_a_latent_is_dashed_and_the_culprit_red(cli):
    parts, texts = drawn(cli, BOW)
    assert having(parts, "stroke-dasharray") == {"u"}
    assert having(parts, "stroke", RED) == {"u", "t", "y", "u->t", "u->y", "t->y"}
    assert "in red: why no is refused" in texts


@pytest.mark.parametrize("options", [["--plain"], ["-q", "fine"], ["-q", "ate(y, w)"]])
def test_nothing_is_red_without_a_refusal(cli, options):
    assert having(drawn(cli, BOW, *options)[0], "stroke", RED) == set()


def test_a_confounder_has_two_heads_and_an_open_edge_none(cli):
    parts, _ = drawn(cli, "node a, b, c, d\nedge a -- b\nconfounder c <-> d\n")
    heads = {name: len(part.findall("{*}polygon")) for name, part in parts.items() if "->" in name}
    assert heads == {"a->b": 0, "c->d": 2}
    assert having(parts, "stroke-dasharray") == {"c->d"}


def test_many_like_inputs_share_a_box_that_names_them_all(cli):
    parts, texts = drawn(
        cli, 'data "later.csv"\nnode x1..x25\nnode t <- x1..x25\nnode y <- t, x1..x25\nquery e = ate(t, y)'
    )
    assert len(parts) == 3 + 3
    assert set(re.findall(r"x\d+", " ".join(texts))) == {f"x{n}" for n in range(1, 26)}


def test_a_name_stays_text_in_the_graph(cli):
    assert drawn(cli, AWKWARD)[1] == [NAME]


@pytest.mark.parametrize(
    ("suffix", "start"),
    [
        ("png", b"\x89PNG"),
        ("pdf", b"%PDF"),
        ("dot", b"digraph"),
        ("dagitty", b"dag {"),
        ("mmd", b"flow"),
        ("gml", b"graph ["),
    ],
)
def test_the_suffix_chooses_the_format(cli, suffix, start):
    assert cli("graph", ROOT / "examples/vitamin_a.dcg", "-o", f"g.{suffix}").exit_code == 0
    assert Path(f"g.{suffix}").read_bytes().startswith(start)


def test_the_dot_of_a_refusal_imports_as_the_same_graph(cli):
    Path("m.dcg").write_text(BOW + "node c <- y\nconfounder w <-> c\n")
    cli("graph", "m.dcg", "-o", "g.dot")
    assert cli("import", "g.dot", "-o", "back.dcg").exit_code == 0
    there, back = (
        set(cli("graph", name, "-o", f"{name}.dagitty") and Path(f"{name}.dagitty").read_text().splitlines())
        for name in ("m.dcg", "back.dcg")
    )
    assert there == back and "  u [latent]" in back


def test_a_wrong_file_name_is_refused_before_anything_is_written(cli):
    Path("m.dcg").write_text(BOW)
    assert cli("graph", "m.dcg", "-o", "m.dcg").exit_code == cli("run", "m.dcg", "--report", "m.dcg").exit_code == 2
    assert Path("m.dcg").read_text() == BOW
    assert "cannot write" in cli("graph", "m.dcg", "-o", "nowhere/g.svg").stderr


def test_a_graph_too_large_to_draw_is_refused(cli):
    Path("m.dcg").write_text(
        "node x1..x60\nnode y1..y90 <- x1..x60\n" + "".join(f"node z{n} <- x{n}\n" for n in range(1, 61))
    )
    result = cli("graph", "m.dcg", "-o", "g.svg")
    assert result.exit_code == 1 and "5,000 nodes and edges" in result.stderr


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_names_and_levels_stay_text_in_files_and_in_the_page(cli):
    Path("m.dcg").write_text(AWKWARD, "utf-8")
    assert cli("run", "m.dcg", "--out", "a/b", "--report", "a/b/r.html").exit_code == 0
    written = {str(path) for path in Path("a").rglob("*.*")}
    assert written == {
        "a/b/r.html",
        *(f"a/b/{stem}.{kind}" for stem in ("_up", "_h1_") for kind in ("csv", "svg", "png", "md", "tex")),
        *("a/b/answers.md", "a/b/answers.tex"),
    }
    rows = list(csv.DictReader(Path("a/b/_up.csv").read_text("utf-8").splitlines()))
    assert {row["for value"]: float(row["value"]) for row in rows} == pytest.approx({f" {LEVEL}": 0.25, "b": 0.75})
    page = Page(Path("a/b/r.html").read_text("utf-8"))
    assert not {"script", "img", "i"} & set(page.tags) and page.tags.count("h1") == 1
    assert AWKWARD.strip() in page.text


def test_the_page_stands_alone_and_says_each_verdict(cli):
    model = ROOT / "examples/vitamin_a.dcg"
    asked = ["ate(offered, survived)", "ate(took, survived)", "quantile(survived[took = 1], 0.1)"]
    asked.append("a * b * E(survived) for a in 1..4 for b in 1..4")
    result = cli("run", model, "--report", "r.html", "--json", *(f"--query={each}" for each in asked))
    assert [query["verdict"] for query in result.json["queries"]] == ["identified", "bounded", "refused", "identified"]
    html = Path("r.html").read_text("utf-8")
    page = Page(html)
    ids = [value for name, value in page.attributes if name == "id"]
    links = [value for name, value in page.attributes if name in ("href", "src")] + re.findall(r"url\((.*?)\)", html)
    assert len(ids) == len(set(ids))
    assert [link for link in links if link[1:] not in ids and not link.startswith("data:")] == []
    assert html.count("<figure><svg") == 1 + 3 + 1  # the graph, the plots and the culprit
    for words in ("the data determines this answer", "between -0.195 and 0.005", "No number is given", "23,682 rows"):
        assert words in page.text


def test_out_keeps_the_data_and_leaves_no_stale_numbers(cli):
    table = (ROOT / "examples/vitamin_a.csv").read_text()
    Path("effect.csv").write_text(table)
    model = 'data "effect.csv" weight children\nnode took\nnode survived <- took\n'
    model += "query effect = quantile(survived[took = 1], 0.5)\n"
    for more, lines in [("", 2), ("confounder took <-> survived", 1)]:
        Path("m.dcg").write_text(model + more)
        cli("run", "m.dcg", "--out", ".")
        assert len(Path("effect.answer.csv").read_text().splitlines()) == lines
    assert Path("effect.csv").read_text() == table


def test_answers_are_printed_even_if_the_page_cannot_be_written(cli):
    Path("m.dcg").write_text("node y ~ Bernoulli(0.25)\nquery q = E(y)")
    result = cli("run", "m.dcg", "--report", "nowhere/r.html")
    assert (result.exit_code, "0.25" in result.stdout, "cannot write" in result.stderr) == (1, True, True)


def test_a_long_sweep_is_written_as_json_a_piece_at_a_time():
    values = [*map(float, range(2 * BATCH)), float("inf")]
    results = Results.of(dcgl.Result({"r": row}, value) for row, value in enumerate(values))
    answers = [
        dcgl.Answer("long", "assumed", "why", results=results),
        dcgl.Answer("none", "refused", "why"),
    ]
    written = list(pieces(Report(answers=answers)))
    long, none = json.loads("".join(written))["queries"]
    assert [result["value"] for result in long["results"]] == [*values[:-1], None]
    assert (none["name"], none["results"]) == ("none", [])
    assert max(piece.count('"at"') for piece in written) == BATCH


def test_a_designs_table_is_printed_once_however_many_answers_share_it():
    def answer(name, donor):
        design = DesignSummary("synthetic control", tables={"donor_weights": ({"donor": donor, "weight": 1.0},)})
        return dcgl.Answer(name, "assumed", "why", design=design)

    print_report(Report(answers=[answer("a", "Utah"), answer("b", "Ohio"), answer("c", "Utah")]), text := StringIO())
    assert [text.getvalue().count(words) for words in ("Utah", "Ohio", "synthetic control")] == [1, 1, 3]


def test_a_policy_shows_its_assumptions_and_the_page_gives_each_leaf_a_line():
    rule = 'if `else` < 2 then if x = " then if " then 1 else 0 else if x < 3 then 0 else 2'
    report = Report(policies=[PolicySummary("p", "t", "assumed", "why", ("missing at random: x",), rule=rule)])
    print_report(report, text := StringIO())
    assert text.getvalue().splitlines()[1:3] == ["  assumes missing at random: x", f"  {rule}"]
    shown = Page(report_page(report, program_of("node x"))).text
    assert "missing at random: x" in shown
    lines = ["if `else` < 2 then", '    if x = " then if " then 1', "    else 0", "else if x < 3 then 0", "else 2"]
    assert "\n  ".join(lines) in shown


def test_a_samples_quantiles_are_the_least_draws_that_reach_them():
    results = Results.of([dcgl.Result({}, None, samples={"y": [5.0, 35.0, 5.0]})])
    assert str(dcgl.Answer("q", "specified", "why", results=results)).split()[-3:] == ["5", "5", "35"]


def test_file_names_differ_on_every_file_system():
    names = ["Effect", "effect", "effect-2", "a/b", "a\\b", "..", "nul", "-rf", "é" * 300]
    assert [*file_names(names)] == ["Effect", "effect-2", "effect-2-2", "a_b", "a_b-2", "_", "nul_", "rf", "é" * 50]


def test_models_fits_and_answers_show_themselves_in_a_notebook():
    model = dcgl.load(ROOT / "examples/kidney.dcg")
    fit = model.fit()
    answers = fit.run()
    shown = [Page(each._repr_html_()) for each in (model, fit, model.check(), answers, answers["caused"])]
    assert [page.tags.count("svg") for page in shown] == [1, 1, 0, 3, 1]
    for page, words in zip(
        shown, ["node treatment <- size", "Bernoulli", "adjust for size", "0.05", "0.83"], strict=True
    ):
        assert words in page.text
    assert "<svg" in answers["caused"].plot()._repr_svg_()


def test_without_pygraphviz_only_the_picture_of_the_graph_is_lost(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    model, advice = ROOT / "examples/kidney.dcg", "pip install pygraphviz"
    assert cli("run", model, "--report", "r.html").exit_code == 0
    page = Page(Path("r.html").read_text("utf-8"))
    assert advice in page.text and "0.8325" in page.text and "svg" in page.tags
    assert advice in dcgl.load(model)._repr_html_()
    assert '"size" -> "treatment"' in cli("graph", model).stdout
    refusal = cli("graph", model, "-o", "g.svg")
    assert (refusal.exit_code, advice in refusal.stderr, Path("g.svg").exists()) == (1, True, False)


def test_a_graph_needs_neither_torch_nor_matplotlib_and_is_quiet(tmp_path):
    script = "import sys; from dcgl.cli import main; main(sys.argv[1:], standalone_mode=False); "
    script += "print({'torch', 'matplotlib'} & set(sys.modules))"
    arguments = ["graph", ROOT / "examples/kidney.dcg", "-o", tmp_path / "g.svg"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert (result.stdout.strip(), result.stderr) == ("set()", "")
