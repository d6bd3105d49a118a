"""Graphs to and from dagitty, DOT and GML."""

import random
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import pygraphviz
import pytest

from dcgl.diagnostics import DcglError, Log, Source
from dcgl.formats.diagram import Diagram
from dcgl.formats.dot import from_dot
from dcgl.formats.export import WRITERS, to_dot, to_mermaid
from dcgl.formats.gml import from_gml
from dcgl.model.build import build

ODD = ["Temp (°C)", 'a "b"', "back\\slash\\", "if", "node", "Graph", "edge", "x′", "1st", "a -> b", "<b>&amp;", "# no"]
ODD += ["effect", "ate", "年齢", "it's", "E", "dag", "\\N", "%5", "a;b", "subgraph"]


def read(text, log=None):
    reader = from_gml if text.startswith(("graph [", "graph[")) else from_dot
    return reader(Source("g", text), log or Log()).diagram()


def edges(diagram):
    return {f"{a} {kind} {b}" if kind == "->" or a < b else f"{b} {kind} {a}" for a, kind, b in diagram.edges}


def essence(diagram):
    return {name: diagram.roles(name) for name in diagram.nodes}, edges(diagram)


def of_model(text):
    log = Log()
    program = build(Source("m.dcg", text), log)
    log.stop_if_failed()
    return Diagram.of(program.graph, program.scope.declared, program.queries)


def random_diagram(seed):
    """Edges of every kind among odd names. Those with no direction keep to two pairs of their own."""
    draw = random.Random(seed)
    names = draw.sample(ODD, len(ODD))
    latent, seen, loose = names[:2], names[2:-4], names[-4:]
    arrows = [pair for pair in combinations(latent + seen, 2) if draw.random() < 0.2]
    both = [pair for pair in combinations(seen, 2) if draw.random() < 0.05]
    roles = frozenset(latent), frozenset(seen[:1]), frozenset(seen[-1:])
    return Diagram(tuple(names), tuple(arrows), tuple(both), (tuple(loose[:2]), tuple(loose[2:])), *roles)


@pytest.mark.parametrize("suffix", [".dagitty", ".dot", ".gml"])
@pytest.mark.parametrize("seed", range(4))
def test_a_diagram_survives_export_and_import(cli, suffix, seed):
    diagram = random_diagram(seed)
    Path(f"g{suffix}").write_text(WRITERS[suffix](diagram), encoding="utf-8")
    result = cli("import", f"g{suffix}")
    assert (result.exit_code, result.stderr) == (0, "")
    assert essence(of_model(result.stdout)) == essence(diagram)


def test_graphviz_shows_every_name_as_it_is():
    picture = pygraphviz.AGraph(string=to_dot(Diagram(tuple(ODD)))).draw(format="svg", prog="dot")
    shown = [each.text for each in ElementTree.fromstring(picture).iter("{http://www.w3.org/2000/svg}text")]
    assert sorted(shown) == sorted(ODD)


def test_mermaid_gets_no_markup():
    text = to_mermaid(Diagram(('<b>"_x_"', "a_b", "end"), (("a_b", "end"),), latent=frozenset(["end"])))
    assert text.splitlines()[1:5] == [
        '  n0["#60;b#62;#34;#95;x#95;#34;"]',
        '  n1["a_b"]',
        '  n2(["end"]):::latent',
        "  n1 --> n2",
    ]


def test_a_confounder_of_three_is_one_latent():
    diagram = of_model("node a, b, c\nconfounder a <-> b <-> c")
    (cause,) = diagram.latent
    assert edges(diagram) == {f"{cause} -> {name}" for name in "abc"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('dag {\nbb="0,0,1,1"\na [pos="-1.2,0.5"]\na -> b [pos="1,2"] c <- b\n}', "a -> b, b -> c"),
        ("x <- a -> m <-> b", "a -> x, a -> m, b <-> m"),
        ("dag{ x -> {a -> b} -> y }", "x -> a, x -> b, a -> b, a -> y, b -> y"),
        ("dag{ a -> b, c -> d }", "a -> b, c -> d"),
        ("pdag { a -- b; b -- a; graph [bb=1] }", "a -- b"),
        ("digraph { a -> b, c -> d }", "a -> b, a -> c, b -> d, c -> d"),
        ('/* c */ strict digraph "G 1" { rankdir=LR; node [shape=box]; a:e -> "b" + "c":n:w // d\n}', "a -> bc"),
        ("digraph { a -> b [dir=back]; b -> c [dir=both]; c -> d [dir=none] }", "b -> a, b <-> c, c -- d"),
        ("digraph { subgraph s { edge [dir=both]; a -> b } b -> c }", "a <-> b, b -> c"),
        ("digraph { a -> b; b -> c [style=invis]; {rank=same; a; c} }", "a -> b"),
        ("graph { a -- b }", "a -- b"),
        ("digraph { 0 [label=X]; 1 [label=<<b>Y</b>>]; 0 -> 1 [dir=both, arrowtail=none] }", "X -> Y"),
        ('digraph { t [label="The treatment"]; t -> y }', "t -> y"),
        ('graph[directed 1 node[id "Z" label "Z"] node[id "X"] edge[source "Z" target "X"]]', "Z -> X"),
        (
            'graph [ node [ id 1 label "a" graphics [ x -1.5 ] ] node [ id 2 name "b" ] edge [ source 1 target 2 ] ]',
            "a -- b",
        ),
    ],
)
def test_edges_are_read_as_their_tool_means_them(text, expected):
    assert edges(read(text)) == set(expected.split(", "))


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("dag { u [latent] u -> a }", []),
        ("dag { u [u] u -> a }", []),
        ('digraph { u [observed="no"]; a [style=dashed, latent=false]; u -> a }', []),
        ("digraph { a; node [style=dashed]; u -> a }", ["assumed-latent"]),
        ('digraph { u [label="Unobserved Confounders"]; u -> a }', ["assumed-latent"]),
    ],
)
def test_latents(text, warnings):
    log = Log()
    assert (read(text, log).latent, [each.code for each in log]) == ({"u"}, warnings)


@pytest.mark.parametrize(
    ("text", "message", "marked"),
    [
        ("dag { a -> b -> c\n c -> a }", "cycle: a -> b -> c -> a", "c -> a"),
        ("digraph { a -> a }", "edge to itself", "a -> a"),
        ("pag { a @-> b }", "PAG", "pag "),
        ("mag { a -> b }", "hide a common cause", "mag "),
        ("dag { a @-> b }", "circle", "a @-> b"),
        ("digraph { a -> b [dir=both, arrowtail=odot] }", "circle", "a -> b"),
        ("pdag { a -> b a -- b }", "also an edge", "a -- b"),
        ("pdag { u [latent] u -- b }", "need a direction", "u -- b"),
        ("dag { a [exposure,outcome] }", "both", "a"),
        ("dag { blood-pressure -> y }", "`-` cannot stand here in a dagitty file", "-"),
        ("digraph { a -> }", "`}` cannot stand here in a DOT file", "}"),
        ("dag { a -> b", "ends too soon", ""),
        ('dag { "a`b" }', "backtick", '"a`b"'),
        ('dag { "a b" "a  b" }', "two nodes are called a b", '"a  b"'),
        ("dag { }", "no node", ""),
        ("graph [ directed 1 node [ id 1 ] edge [ source 1 target 2 ] ]", 'no node has "2"', "[ source 1 target 2 ]"),
        ("graph [ node [ id 1 ] node [ id 1 ] ]", "id of its own", "[ id 1 ]"),
    ],
)
def test_a_bad_graph_is_an_error_at_its_place(text, message, marked):
    with pytest.raises(DcglError, match=message) as caught:
        read(text)
    assert caught.value.diagnostics[0].span.text == marked


@pytest.mark.parametrize(
    "text",
    ["{" * 5000 + "}" * 5000, " -> ".join("{" + " ".join(f"{x}{n}" for n in range(400)) + "}" for x in "ab")],
    ids=["deep", "dense"],
)
def test_limits(text):
    with pytest.raises(DcglError) as caught:
        read(text)
    assert caught.value.diagnostics[0].code == "limit"


def imported(cli, text, *options):
    Path("g.dagitty").write_text(text)
    result = cli("import", "g.dagitty", "-o", "m.dcg", *options)
    assert result.exit_code == 0, result.stderr
    return result.stderr, cli("check", "m.dcg", "--json").json["queries"]


def test_an_adjusted_mediator_gets_a_warning(cli):
    warnings, (query,) = imported(cli, "dag { t [exposure] y [outcome] m [adjusted] t -> m -> y }")
    assert "m is marked as adjusted, but it is a mediator" in warnings
    assert (query["verdict"], query["reason"]) == ("identified", "no adjustment needed")


def test_an_adjusted_confounder_gets_none(cli):
    warnings, (query,) = imported(cli, "dag { t [exposure] y [outcome] z [adjusted] t <- z -> y <- t }")
    assert (warnings, query["reason"]) == ("", "adjust for z")


@pytest.mark.parametrize(("hidden", "verdict"), [("t <-> u <-> y", "identified"), ("t <-> u -> y", "refused")])
def test_a_latent_may_end_a_two_headed_edge(cli, hidden, verdict):
    assert imported(cli, f"dag {{ t [e] y [o] u [latent] t -> y {hidden} }}")[1][0]["verdict"] == verdict


def test_selection_on_the_outcome_is_not_lost(cli):
    Path("d.csv").write_text("t,y,s\n" + "".join(f"{n % 2},{n * n % 17 / 3},1\n" for n in range(40)))
    warnings, (query,) = imported(cli, "dag { t [e] y [o] s [selected] t -> y -> s }", "--data", "d.csv")
    assert ("marked as selected" in warnings, query["verdict"]) == (True, "refused")


def test_the_table_shapes_the_query(cli):
    Path("d.csv").write_text("t,y\n" + "new,well\nold,ill\nnew,ill\nold,well\n" * 5)
    assert imported(cli, "dag { t [e] y [o] t -> y }", "--data", "d.csv")[1][0]["verdict"] == "identified"
    assert 'ate(t, y == "well", treated = "old", control = "new")' in Path("m.dcg").read_text()


def test_several_exposures_are_set_together(cli):
    (query,) = imported(cli, "dag { a [e] b [e] y [o] a -> b -> y <- a }")[1]
    assert (query["verdict"], "do(a = a_set, b = b_set)" in Path("m.dcg").read_text()) == ("identified", True)
