"""Graphs to and from dagitty, DOT and GML."""

import random
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import pygraphviz
import pytest
from conftest import program_of

from dcgl.diagnostics import DcglError, Log, Source
from dcgl.formats.diagram import Diagram
from dcgl.formats.export import WRITERS, to_dot, to_mermaid
from dcgl.formats.reading import read_graph

ODD = ["Temp (°C)", 'a "b"', "back\\slash\\", "if", "node", "Graph", "edge", "x′", "1st", "a -> b", "<b>&amp;", "# no"]
ODD += ["effect", "ate", "年齢", "it's", "E", "dag", "\\N", "%5", "a;b", "subgraph", "unmeasured area", "-1"]


def read(text, log=None):
    return read_graph(Source("g", text), log or Log()).diagram()


def edges(diagram):
    return {f"{a} {kind} {b}" if kind == "->" or a < b else f"{b} {kind} {a}" for a, kind, b in diagram.edges}


def essence(diagram):
    return {name: diagram.roles(name) for name in diagram.nodes}, edges(diagram)


def of_model(text):
    program = program_of(text)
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


NAMED_AND_LABELLED = """graph [ directed 1
  node [ id 0 name "a" label "A" ] node [ id 1 name "b" label "B" ] edge [ source 0 target 1 ] ]"""


def drawn_in_yed(graphics):
    return f"graph [ directed 1 node [ id a ] node [ id b ] edge [ source a target b graphics [ {graphics} ] ] ]"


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
        ("graph [bb=1] a -> b", "a -> b"),
        ("graph[directed 1node[id 1label a]node[id 2e0x -1.E-9y +INF]edge[source 1target 2e0]]", "a -> 2e0"),
        ('digraph { 0 [ name=smoke ]; 1 [ name="lung cancer" label="Cancer?" ]; 0 -> 1; }', "smoke -> lung cancer"),
        ("digraph { t [name=treatment]; t -> y }", "t -> y"),
        (f'Creator "igraph version 1.0.0" Version 1 {NAMED_AND_LABELLED}', "a -> b"),
        (f"# by NetworkX\n{NAMED_AND_LABELLED}", "A -> B"),
        (drawn_in_yed('targetArrow "standard"'), "a -> b"),
        (drawn_in_yed('sourceArrow "standard"'), "b -> a"),
        (drawn_in_yed('sourceArrow "standard" targetArrow "standard"'), "a <-> b"),
        ("a 1\nb 1\nc\n\na b c\nb\nc b", "a -> b, a -> c, c -> b"),
        ("\n a E @-1.5,2 \nb O @0,-1e-3\nc 1 @1,1\n \n\na b @0.4,-0.6 c\n", "a -> b, a -> c"),
        ("a E\nb O\nc 1\n\na b c\nc a", "a -> b, a <-> c"),
        (
            "gr%C3%B6%C3%9Fe 1\nold%20age 1\nIL-6 1\n\nold%20age gr%C3%B6%C3%9Fe IL-6",
            "old age -> größe, old age -> IL-6",
        ),
        ("old age 1\nblood pressure O\n2 1\n\nold age blood pressure 2", "old age -> blood pressure, old age -> 2"),
        ("a E\nb O\nc 1\n\n0 1 0\n0 0 0\n1 1 0", "a -> b, c -> a, c -> b"),
    ],
)
def test_edges_are_read_as_their_tool_means_them(text, expected):
    assert edges(read(text)) == set(expected.split(", "))


@pytest.mark.parametrize(
    "text",
    [
        "digraph { -1 -> 2 -> -.5; 3.->-4.25 [weight=-1] }",
        "digraph { °C -> €_per_m² -> ↑BP -> 🙂; children’s -> हिन्दी }",
        "digraph °C { subgraph -1 { a:é:n -> b } subgraph <s> { b -> c } }",
        'digraph "a \\"b\\"" // of the study\n/* 2 */ { subgraph s /* 3 */ { a -> b } }',
        "digraph { <a> -> <b c> [label=<-0.5>]; a -> d }",
    ],
)
def test_dot_has_the_names_and_edges_that_graphviz_finds(text):
    diagram, reference = read(text), pygraphviz.AGraph(string=text)
    assert set(diagram.nodes) == set(reference.nodes())
    assert set(diagram.arrows) == set(reference.edges())


def test_dagittys_older_format_has_the_roles_of_its_newer():
    older = read_graph(Source("g", "t E\ny O\nu U\nz A\n\nt y\nu t y\nz t"), Log())
    assert older.roles == {"t": {"exposure"}, "y": {"outcome"}, "u": {"latent"}, "z": {"adjusted"}}


def test_a_graph_with_no_edge_gets_a_warning():
    log = Log()
    assert (read("a\nb", log).nodes, [diagnostic.code for diagnostic in log]) == (("a", "b"), ["no-edges"])


@pytest.mark.parametrize(
    ("text", "warnings"),
    [
        ("dag { u [latent] u -> a }", []),
        ("dag { u [u] u -> a }", []),
        ('digraph { u [observed="no"]; a [style=dashed, latent=false]; u -> a }', []),
        ("digraph { a; node [style=dashed]; u -> a }", ["assumed-latent"]),
        ('digraph { u [label="Unobserved Confounders"]; u -> a }', ["assumed-latent"]),
        ('digraph { u [label="Genes (unmeasured)"]; u -> a }', ["assumed-latent"]),
        ("digraph { 0 [name=u latent=1]; 1 [name=unobserved_share latent=0]; 0 -> 1 }", []),
        ('graph [ node [ id 0 label "u" graphics [ outlineStyle "dashed" ] ] ]', ["assumed-latent"]),
    ],
)
def test_each_way_to_mark_a_latent_is_read(text, warnings):
    log = Log()
    assert (read(text, log).latent, [diagnostic.code for diagnostic in log]) == ({"u"}, warnings)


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
        ("digraph { IL-6 -> y }", "`-` cannot stand here", "-"),
        ("digraph { a→b }", "`→` cannot stand here", "→"),
        ("digraph { “old age” -> b }", "`“` cannot stand here", "“"),
        ("a -> <- b -> c", "`<` cannot stand here", "<"),
        ("smoke cancer\ntar cancer", "role is 1, E, O, A or U", "cancer"),
        ("smoke E\ncancer O\n\nsmoke cancr", "no node called cancr", "cancr"),
        ("a E\nb O\n\n0 1 0", "needs 4 entries", "0"),
        ("a E\nb O\n\na a", "edge to itself", "a"),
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
def test_a_graph_beyond_a_limit_is_an_error(text):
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


@pytest.mark.parametrize(
    "text",
    [
        'graph[directed 1node[id "t" exposure 1]node[id "y" outcome 1]node[id "U" label "Unobserved Confounders"]'
        'edge[source "U" target "t"]edge[source "U" target "y"]edge[source "t" target "y"]]',
        'digraph { t [exposure=1]; y [outcome=1]; "Unobserved Confounders" -> {t y}; t -> y }',
    ],
    ids=["gml", "dot"],
)
def test_dowhys_unobserved_confounder_is_not_adjusted_for(cli, text):
    warnings, (query,) = imported(cli, text)
    assert ("taken for a latent" in warnings, query["verdict"]) == (True, "refused")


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
