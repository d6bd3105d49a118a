"""Fits of each format keep answering, and docs/fit-format.md is true. It says how to change a stored class."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from conftest import ROOT
from fits.reference import predict
from fits.studies import STUDIES, gumbel_registered

import dcgl
from dcgl.model.arithmetic import encode
from dcgl.model.graph import Node
from dcgl.nn.members import Members
from dcgl.store import origin
from dcgl.store.archive import pack
from dcgl.store.objects import Reader, Writer
from dcgl.store.saving import read_fit
from dcgl.store.schema import SCHEMA, SavedFit

FOLDER = ROOT / "tests" / "fits"
FITS = sorted(FOLDER.glob("format_*/*.fit"))
PAGE = (ROOT / "docs" / "fit-format.md").read_text("utf-8")
CPU = torch.device("cpu")


@pytest.mark.parametrize("data", ["with data", "without data"])
@pytest.mark.parametrize("path", FITS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_fit_gives_the_truth_and_what_it_gave_when_written(path, data):
    """A later estimator may move an answer by half the width of its interval, and change that width twofold.

    Format 1's corrections of bias are not kept. Without the data to make them again, the interval allows for the bias.
    """
    widest = 3 if (path.parent.name, data) == ("format_1", "without data") else 2
    table, truths = STUDIES[path.stem]()
    with gumbel_registered():
        fit = dcgl.load(FOLDER / f"{path.stem}.dcg").load_fit(path, table if data == "with data" else None)
        answers = {answer.name: answer for answer in fit.report().answers if answer.results}
    recorded = json.loads(path.with_suffix(".json").read_text())[data]
    assert answers.keys() == recorded.keys()
    for name, (verdict, value, low, high) in recorded.items():
        answer, width = answers[name], high - low
        assert answer.verdict == verdict, name
        assert answer.value == pytest.approx(truths[name], abs=width), name
        assert answer.value == pytest.approx(value, abs=width / 2), name
        assert width / 2 < answer.interval[1] - answer.interval[0] < widest * width, name


@pytest.mark.parametrize("name", STUDIES)
def test_every_stored_class_comes_back_as_it_was_written(name):
    with gumbel_registered():
        graph = dcgl.load(FOLDER / f"{name}.dcg")._program.graph
    saved, contents = read_fit(FOLDER / "format_1" / f"{name}.fit", graph, CPU), []
    for _ in range(2):
        writer = Writer(SCHEMA)
        root = writer.write(saved)
        contents.append(pack(writer.objects, writer.arrays))
        objects = json.loads(json.dumps(writer.objects, allow_nan=False))
        saved = Reader(SCHEMA, writer.arrays, graph.source.span, CPU).read(objects, root, SavedFit)
    assert contents[0] == contents[1]


def test_format_1_trains_its_fold_models_on_demand_and_format_2_keeps_them(tmp_path, trainings):
    model, (table, _) = dcgl.load(FOLDER / "conditioners.dcg"), STUDIES["conditioners"]()
    fit = model.load_fit(FOLDER / "format_1" / "conditioners.fit", table)
    (key,) = (key for key in fit.store.own_factors() if key.target == "bent")
    whole = fit.store.get(key)
    assert trainings == []
    assert (fit.store.cross_fit(key).whole is whole, trainings) == (True, [[key]])
    fit.save(tmp_path / "again.fit")
    trainings.clear()
    restored = model.load_fit(tmp_path / "again.fit", table).store.cross_fit(key)
    assert (len(restored.folds), trainings) == (2, [])


def test_a_new_field_of_a_node_changes_its_digest_only_where_it_is_used(monkeypatch):
    @dataclass(frozen=True)
    class Renamed(Node):
        lag: int = 0

    monkeypatch.setitem(origin._DECLARATIONS, Renamed, origin._DECLARATIONS[Node])
    graph = dcgl.parse("node x")._program.graph
    plain, lagged = (replace(graph, nodes={"x": Renamed("x", graph.source.span, lag=lag)}) for lag in (0, 1))
    assert origin.Origin.of(graph) == origin.Origin.of(plain) != origin.Origin.of(lagged)


def test_the_page_lists_every_tag_with_its_fields():
    section = PAGE.partition("## The objects")[2].partition("`further` holds")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", section, re.M)
    listed = {tag: set(re.findall(r"`(\w+)`", fields)) for tag, fields in rows}
    assert listed == {record.tag: set(record.arguments) for record in SCHEMA}


def test_every_argument_of_a_stored_class_has_a_field():
    never_saved = {"span", "level", "draws", "default_of", "unsaved"}
    lacking = {record.tag: record.parameters.keys() - record.arguments.values() - never_saved for record in SCHEMA}
    assert {tag: names for tag, names in lacking.items() if names} == {}


@pytest.fixture(scope="module")
def example():
    """What the page's program defines."""
    names = {}
    exec(re.search(r"```py\n(.*?)```", PAGE, re.S)[1].replace("tests/fits", FOLDER.as_posix()), names)
    return names


def test_the_pages_program_gives_the_true_mean(example):
    assert example["mean"] == pytest.approx(1 + 0.5 + 0.1 * 2.0, abs=0.15)


def test_the_pages_formulas_give_dcgls_predictions(example):
    table, _ = STUDIES["conditioners"]()
    store = dcgl.load(FOLDER / "conditioners.dcg").load_fit(FOLDER / "format_2" / "conditioners.fit", table).store
    rows = table[:20].assign(group=table.group.map(encode), x=2 * table.x).astype(float)
    members, kinds = Members(2, 1), set()
    for key, stored in example["estimates"]["factors"]:
        factor = store.get(store.own_keys[key["target"]])
        columns = [torch.tensor(rows[name].to_numpy()).view(1, 1, -1) for name in key["given"]]
        for role, predictor in stored["predictors"]:
            kinds |= {term["basis"]["type"] for term in predictor["terms"]}
            expected = [
                [predict(predictor, row, member, members.folds) for row in rows[key["given"]].to_numpy()]
                for member in range(members.size)
            ]
            means = factor.predictors[role](columns, members).detach().reshape(members.size, -1, np.shape(expected)[2])
            np.testing.assert_allclose(means.expand(-1, len(rows), -1), expected, atol=1e-3, rtol=1e-3)
    assert kinds >= {"splines", "network", "ridge_functions"}
