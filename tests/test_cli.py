"""The commands: their options, output and exit status."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CAUSED, KIDNEY

COINS = """
node t ~ Bernoulli(0.5)
node y ~ Bernoulli(0.2 + 0.5 * t)
query effect = ate(t, y)
"""
BOW = "node t\nnode y <- t\nconfounder t <-> y\nquery effect = ate(t, y)\nquery seen = E(y | t = 1)"


def model(text, name="m.dcg"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def process(*arguments, environment=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (environment or {}), stderr=subprocess.PIPE, check=False, **options)


def test_the_keys_of_json(cli):
    result = cli("run", KIDNEY, "--json")
    document = result.json
    assert (result.exit_code, document["format"], document["seed"], document["rows"]) == (0, 1, 0, 700)
    assert [node["name"] for node in document["nodes"]] == ["size", "treatment", "recovered"]
    assert document["nodes"][2].keys() >= {"family", "conditioner", "heldout_loglik"}
    _, caused, effect = document["queries"]
    assert (caused["verdict"], caused["reason"], caused["assumptions"]) == ("identified", "adjust for size", [])
    assert caused["method"] == "enumeration"
    assert {result["at"]["t"]: result["value"] for result in caused["results"]} == pytest.approx(CAUSED, abs=0.002)
    (point,) = effect["results"]
    assert (point["at"], point["bounds"], point["mc_error"], point["flags"]) == ({}, None, 0, [])
    assert point["interval"][0] < CAUSED["A"] - CAUSED["B"] < point["interval"][1]


def test_answers_go_to_standard_output(cli):
    result = cli("run", model(COINS + "assert effect > 0.4"))
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.split()[:2] == ["effect", "specified:"]
    assert "0.5" in result.stdout.split()
    assert "1 assertion holds" in result.stdout


def test_errors_go_to_standard_error_and_into_json(cli):
    name = model("node size\nnode y <- sise")
    result = cli("run", name)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "m.dcg:2:11" in result.stderr
    assert cli("run", name, "--json").json["diagnostics"] == [
        {
            "severity": "error",
            "code": "unknown-node",
            "message": "sise is not declared",
            "file": "m.dcg",
            "line": 2,
            "column": 11,
            "hint": "did you mean size?",
        }
    ]


def test_data_replaces_the_table_and_its_errors_point_at_both(cli):
    Path("other.csv").write_text(KIDNEY.with_suffix(".csv").read_text().replace("192", "many"))
    (found,) = cli("check", KIDNEY, "--data", "other.csv", "--json").json["diagnostics"]
    assert (found["file"], found["data"]) == (str(KIDNEY), {"file": "other.csv", "row": 4, "column": "patients"})


def test_asked_queries_replace_those_of_the_file(cli):
    result = cli("run", model(COINS + "assert effect < 0"), "-q", "P(y)", "-q", "2 * effect", "--json")
    assert result.exit_code == 0
    values = {query["name"]: query["results"][0]["value"] for query in result.json["queries"]}
    assert values == pytest.approx({"q1": 0.45, "q2": 1})


def test_the_last_for_runs_fastest(cli):
    (query,) = cli("run", model(COINS), "-q", "a * P(y[t = b]) for a in 1..2 for b in levels(t)", "--json").json[
        "queries"
    ]
    assert [result["at"] for result in query["results"]] == [{"a": a, "b": b} for a in (1, 2) for b in (0, 1)]
    assert [result["value"] for result in query["results"]] == pytest.approx([0.2, 0.7, 0.4, 1.4])


def test_rows_are_counted_from_zero(cli):
    Path("new.csv").write_text("t\n1\n0\n")
    (query,) = cli("run", model(COINS), "-q", "P(y | r) for r in rows('new.csv')", "--json").json["queries"]
    assert {result["at"]["r"]: result["value"] for result in query["results"]} == pytest.approx({0: 0.7, 1: 0.2})


def test_samples_are_keyed_as_written(cli):
    arguments = "run", model(COINS), "-q", "sample(y, t[t=1] + 1) with draws = 7"
    samples = cli(*arguments, "--json").json["queries"][0]["results"][0]["samples"]
    assert (list(samples), samples["t[t=1] + 1"]) == (["y", "t[t=1] + 1"], [2] * 7)
    assert "t[t=1] + 1" in cli(*arguments).stdout


def test_a_number_that_is_not_finite_is_null(cli):
    assert (
        cli("run", model(COINS), "-q", "1 / P(y = 1, y = 0)", "--json").json["queries"][0]["results"][0]["value"]
        is None
    )


def test_set_replaces_the_options_of_the_file(cli):
    assert cli("check", model(COINS + "set seed = 1"), "--set", "seed=5", "--json").json["seed"] == 5


@pytest.mark.parametrize(("condition", "status"), [("curve > 0.1", 0), ("curve > 0.5", 3), ("P(t) = 0.6", 3)])
def test_an_assertion_must_hold_at_every_point(cli, condition, status):
    result = cli("run", model(f"{COINS}query curve = P(y[t = v]) for v in [0, 1]\nassert {condition}"), "--json")
    assert result.exit_code == status
    assert all(query["results"] for query in result.json["queries"])


def test_check_gives_verdicts_without_data_and_no_results(cli):
    result = cli("check", model(BOW), "--json")
    assert result.exit_code == 3
    assert [(query["verdict"], query["results"]) for query in result.json["queries"]] == [
        ("refused", []),
        ("identified", []),
    ]


def test_check_goes_through_every_model(cli):
    result = cli("check", model("node a <- b", "bad.dcg"), model(COINS, "good.dcg"))
    assert result.exit_code == 1
    assert "good.dcg: no errors" in result.stdout
    assert "bad.dcg:1:11" in result.stderr


def test_a_learned_model_cannot_run_without_data(cli):
    result = cli("run", model("node t\nnode y <- t\nquery q = E(y)"), "--json")
    assert (result.exit_code, [diagnostic["code"] for diagnostic in result.json["diagnostics"]]) == (1, ["no-data"])


def test_explain_shows_the_routine(cli):
    result = cli("explain", KIDNEY)
    assert result.exit_code == 0
    assert "adjust for size" in result.stdout
    assert "enumeration" in result.stdout


@pytest.mark.parametrize("command", ["check", "explain"])
def test_torch_is_not_imported(command):
    result = process("-X", "importtime", "-m", "dcgl", command, KIDNEY, stdout=subprocess.PIPE)
    modules = {line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()}
    assert (result.returncode, "dcgl.checked" in modules, "torch" in modules) == (0, True, False)


def test_a_check_without_data_loads_no_heavy_library():
    result = process("-X", "importtime", "-m", "dcgl", "check", KIDNEY.with_name("bike.dcg"), stdout=subprocess.PIPE)
    modules = {line.split("|")[-1].strip() for line in result.stderr.decode().splitlines()}
    assert (result.returncode, "dcgl.checked" in modules) == (0, True)
    assert not {"numpy", "rich", "dcgl.data.reading"} & modules


def test_a_table_in_the_place_of_a_model_is_one_error(cli):
    (found,) = cli("run", KIDNEY.with_suffix(".csv"), "--json").json["diagnostics"]
    assert (found["code"], "dcgl init" in found["hint"]) == ("file", True)


def test_simulate_draws_under_an_intervention_and_leaves_latents_out(cli):
    name = model(COINS + "latent u\nnode z = u > 0")
    assert cli("simulate", name, "-n", 4000, "-o", "out.csv", "--do", "t = 1").exit_code == 0
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert (len(rows), list(rows[0]), {row["t"] for row in rows}) == (4000, ["t", "y", "z"], {"1"})
    assert sum(int(row["y"]) for row in rows) / 4000 == pytest.approx(0.7, abs=0.03)
    assert sorted(os.listdir()) == ["m.dcg", "out.csv"]


def test_simulate_needs_a_node(cli):
    result = cli("simulate", model("latent u"))
    assert (result.exit_code, "no node to draw" in result.stderr) == (1, True)


def test_simulate_follows_the_seed(cli):
    first, again, other = (cli("simulate", model(COINS), "--set", f"seed={seed}").stdout for seed in (1, 1, 2))
    assert first == again != other


def test_simulated_text_is_no_formula_and_reads_back(cli):
    name = model('node c ~ Categorical(["=1+1", "a, b"], [0.5, 0.5])')
    cli("simulate", name, "-n", 50, "-o", "out.csv")
    assert set(Path("out.csv").read_text().splitlines()) == {"c", " =1+1", '"a, b"'}
    assert cli("check", name, "--data", "out.csv", "--json").json["rows"] == 50


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("run", 2, "MODEL"),
        ("run m.dcg --set sed=1", 2, "did you mean seed?"),
        ("run m.dcg --set seed", 2, "--set"),
        ("simulate m.dcg -n 0", 2, "range"),
        ("simulate m.dcg -o m.dcg", 2, "overwritten"),
        ("simulate m.dcg -o absent/out.csv", 1, "cannot write"),
        ("simulate m.dcg -o .", 1, "cannot write"),
        ("simulate m.dcg --do t=2", 1, "no level 2"),
        ("simulate m.dcg --do t", 1, "expected `=`"),
        ("run absent.dcg", 1, "cannot read"),
        ("run .", 1, "cannot read"),
        ("check m.dcg --data .", 1, "cannot read"),
        ("check m.dcg -q E[y]", 1, "E(...)"),
    ],
)
def test_a_wrong_call(cli, arguments, status, words):
    model(COINS)
    result = cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


def test_names_are_printed_as_text(cli):
    result = cli("check", model(COINS + "query `[bold]a\x1b[2J` = P(y)"))
    assert "[bold]a\ufffd[2J" in result.stdout


def test_output_that_is_not_utf8(tmp_path):
    name = model(COINS + "query 体重 = P(y)", tmp_path / "m.dcg")
    result = process("-m", "dcgl", "check", name, environment={"PYTHONIOENCODING": "ascii"}, stdout=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")
    assert rb"\u4f53\u91cd" in result.stdout


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_quietly(options):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert process("-m", "dcgl", "check", KIDNEY, *options, stdout=pipe).stderr == b""


@pytest.mark.parametrize("command", ["fit", "simulate", "graph"])
def test_an_output_whose_name_is_too_long_is_a_plain_error(cli, command):
    result = cli(command, model(COINS), "-o", "x" * 300 + ".dot")
    assert (result.exit_code, "cannot write" in result.stderr) == (1, True)
