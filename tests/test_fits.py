"""Saved fits, with their data and without."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from conftest import ROOT
from safetensors import safe_open
from scipy.stats import norm

import dcgl
from dcgl.nn.losses import LOSSES, SquaredLoss
from dcgl.planner.plan import FactorKey
from dcgl.store.archive import FORMAT, pack, unpack

ROWS = 300
MODEL = """
data "d.csv"
set conditioner = linear
set draws = 64
node kind, x
node t <- x, kind
node y <- t, x
query effect = ate(t, y)
query curve = E(y | do(x = v)) for v in grid(x, 3)
query far = E(y | do(x = 9))
query given = E(x | kind = "b")
query draws = sample(kind, y) with draws = 5
"""


def table(seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    kind = rng.random(rows) < 0.4
    x = rng.normal(kind, 1)
    t = (rng.random(rows) < 0.3 + 0.3 * kind).astype(int)
    return pd.DataFrame({"kind": np.where(kind, "b", "a"), "x": x, "t": t, "y": 2 * t + x + rng.normal(size=rows)})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a model, its table and its fit, and the answers of the fit that was saved."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "m.dcg").write_text(MODEL)
    table().to_csv(folder / "d.csv", index=False)
    fit = dcgl.load(folder / "m.dcg").fit()
    fit.save(folder / "m.fit")
    return folder, fit, fit.run()


@pytest.fixture
def here(made, cli):
    shutil.copytree(made[0], ".", dirs_exist_ok=True)


def saved_and_detached(text, frame, folder):
    model = dcgl.parse(text)
    fit = model.fit(frame)
    fit.save(folder / "m.fit")
    assert [each.results for each in model.load_fit(folder / "m.fit", frame).run().values()] == [
        each.results for each in fit.run().values()
    ]
    return fit, model.load_fit(folder / "m.fit")


def test_with_its_data_a_fit_answers_as_a_fresh_run_does(here, cli, trainings):
    assert cli("fit", "m.dcg", "-o", "new.fit", "--json").json["rows"] == ROWS
    assert Path("new.fit").read_bytes() == Path("m.fit").read_bytes()
    fresh = cli("run", "m.dcg", "--json", "--no-cache").stdout
    trainings.clear()
    assert (cli("run", "m.dcg", "--json", "--fit", "new.fit").stdout, trainings) == (fresh, [])


def test_a_query_that_was_not_saved_is_answered_as_by_a_fresh_run(made):
    folder, fit, _ = made
    query = "P(kind = 'b' | x = 0.5)"
    assert dcgl.load(folder / "m.dcg").load_fit(folder / "m.fit").query(query).results == fit.query(query).results


def test_without_its_data_a_fit_says_so_and_keeps_verdicts_flags_and_intervals(made, here, cli):
    Path("d.csv").unlink()
    result = cli("run", "m.dcg", "--fit", "m.fit", "--json")
    assert (result.exit_code, result.json["rows"]) == (0, ROWS)
    assert "fit-without-data" in [each["code"] for each in result.json["diagnostics"]]
    for query in result.json["queries"][:4]:
        fresh = made[2][query["name"]]
        assert (query["verdict"], "fitted joint density" in query["assumptions"][-1]) == (fresh.verdict, True)
        for found, expected in zip(query["results"], fresh.results, strict=True):
            width = np.ptp(expected.interval)
            assert (found["at"], tuple(found["flags"])) == (expected.at, expected.flags)
            assert found["value"] == pytest.approx(expected.value, abs=width / 10)
            assert np.ptp(found["interval"]) == pytest.approx(width, rel=0.2)
    assert "extrapolation" in result.json["queries"][2]["results"][0]["flags"]


def test_simulating_needs_no_data(made, here, cli, trainings):
    Path("d.csv").unlink()
    assert (cli("simulate", "m.dcg", "--fit", "m.fit", "-n", 50, "-o", "s.csv").exit_code, trainings) == (0, [])
    pd.testing.assert_frame_equal(pd.read_csv("s.csv"), made[1].sample(50), check_dtype=False)


@pytest.mark.parametrize("query", ["E(y | r) for r in rows(x)", "E(y) with conditioner = network"])
def test_what_needs_the_rows_is_an_error_without_them(here, cli, query):
    Path("d.csv").unlink()
    result = cli("run", "m.dcg", "--fit", "m.fit", "-q", query, "-q", "E(y)", "--json")
    errors = [(each["code"], each["file"]) for each in result.json["diagnostics"] if each["severity"] == "error"]
    assert (result.exit_code, errors, len(result.json["queries"][1]["results"])) == (1, [("no-data", "<q1>")], 1)


def test_a_table_that_is_named_and_absent_is_an_error(here, cli):
    assert cli("run", "m.dcg", "--fit", "m.fit", "--data", "absent.csv").exit_code == 1


def test_the_file_is_safetensors_and_holds_no_row(made):
    with safe_open(made[0] / "m.fit", "numpy") as file:
        metadata, arrays = file.metadata(), [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118
    assert json.loads(metadata["dcgl"])["format"] == FORMAT
    assert not [array.shape for array in arrays if ROWS in array.shape]
    numbers = np.concatenate([array.ravel() for array in arrays])
    cells = table()[["x", "y"]].to_numpy()
    found = np.isin(cells, numbers) | np.vectorize(lambda cell: repr(float(cell))[:12] in metadata["dcgl"])(cells)
    assert (found.sum(), found.all(1).sum()) == (4, 0), "only the two ends of each column's grid"


def test_the_file_of_a_model_with_params_holds_nothing_for_each_row(tmp_path):
    rows, model = table(), dcgl.parse("param slope\nnode x\nnode y ~ Normal(slope * x, 1)")
    model.fit(rows).save(tmp_path / "m.fit")
    assert not [array.shape for array in unpack((tmp_path / "m.fit").read_bytes())[1].values() if ROWS in array.shape]

    # Held out, the slope fits a little worse than it does in the rows that it came from.
    fitted = norm.logpdf(rows.y, rows.x * (rows.x @ rows.y) / (rows.x @ rows.x)).mean()
    (summary,) = (node for node in model.load_fit(tmp_path / "m.fit", rows).nodes if node.name == "y")
    assert fitted - 0.05 < summary.heldout_loglik < fitted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("y <- t, x", "y <- t"), "declares y otherwise"),
        (("node y ", "node y ~ Normal "), "declares y otherwise"),
        (("node y ", "node z = x + 1\nnode y "), "lacks z"),
        (("node y ", "confounder t <-> y\nnode y "), "the confounders"),
        (("set draws", "set seed = 1\nset draws"), "seed = 0, not 1"),
        (('"d.csv"', '"d.csv" where x > 0'), "`where`"),
    ],
)
def test_a_fit_of_another_model_is_an_error(here, cli, change, words):
    Path("m.dcg").write_text(MODEL.replace(*change))
    result = cli("run", "m.dcg", "--fit", "m.fit")
    assert (result.exit_code, "a different model" in result.stderr, words in result.stderr) == (1, True, True)


def test_the_order_of_statements_parents_and_rows_does_not_matter(made, here):
    text = "\n".join(MODEL.replace("t, x\n", "x, t # swapped\n").splitlines()[::-1])
    fit = dcgl.parse(text, level=0.5).load_fit("m.fit", pd.read_csv("d.csv")[::-1])
    assert fit.query("ate(t, y)").value == pytest.approx(made[2]["effect"].value)


@pytest.mark.parametrize("change", [lambda rows: rows[1:], lambda rows: rows.assign(y=np.roll(rows.y, 1))])
def test_a_fit_of_other_data_is_an_error(here, change):
    with pytest.raises(dcgl.DcglError, match="different data"):
        dcgl.load("m.dcg").load_fit("m.fit", change(table()))


def test_a_damaged_file_is_an_error(here):
    model, content, rng = dcgl.load("m.dcg"), Path("m.fit").read_bytes(), np.random.default_rng(0)
    header = int.from_bytes(content[:8], "little")
    places = [0, 9, len(content) - 1, *rng.integers(header, size=20), *rng.integers(len(content), size=10)]
    flipped = [content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :] for place in places]
    foreign = safetensors.numpy.save({"a": np.zeros(2)})
    for damaged in [b"", content[:5], content[:100], content[:-1], content + b"0", MODEL.encode(), foreign, *flipped]:
        Path("m.fit").write_bytes(damaged)
        with pytest.raises(dcgl.DcglError, match=r"damaged|not a saved fit"):
            model.load_fit("m.fit")


def test_a_later_format_is_named(here, cli):
    content = Path("m.fit").read_bytes()
    Path("m.fit").write_bytes(content.replace(rf"\"format\":{FORMAT}".encode(), rb"\"format\":9"))
    assert "has format 9" in cli("run", "m.dcg", "--fit", "m.fit").stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda link: link.update(type="pathlib:Path"), "holds a `pathlib:Path`, which this version"),
        (lambda link: link.update(colour=1), "gives a `link` the field `colour`, which this version"),
        (lambda link: link.pop("scale"), "a `link` lacks its `scale`"),
        (lambda link: link.update(scale="wide"), "the `scale` of a `link` is of the wrong kind"),
        (lambda link: link.update(loss={"ref": 0}), "the `loss` of a `link` is of the wrong kind"),
        (lambda link: link.update(loss={"ref": 10**6}), "is damaged"),
    ],
)
def test_an_object_that_does_not_suit_the_schema_is_named(here, change, words):
    envelope, arrays = unpack(Path("m.fit").read_bytes())
    change(next(record for record in envelope["fit"]["objects"] if record["type"] == "link"))
    Path("m.fit").write_bytes(pack(envelope["fit"], arrays))
    with pytest.raises(dcgl.DcglError, match=words):
        dcgl.load("m.dcg").load_fit("m.fit")


@pytest.mark.parametrize("output", ["m.dcg", "d.csv"])
def test_a_fit_never_replaces_its_inputs(here, cli, output):
    before = Path(output).read_bytes()
    assert (cli("fit", "m.dcg", "-o", output).exit_code, Path(output).read_bytes()) == (2, before)


def test_an_interrupted_save_leaves_the_earlier_file(here, cli, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(Path, "write_bytes", interrupted)
    assert cli("fit", "m.dcg", "-o", "m.fit").exit_code == 130
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_missing_cells_still_lower_the_verdict(tmp_path):
    frame = table().assign(x=lambda rows: rows.x.mask(rows.index % 5 == 0))
    text = "set conditioner = linear\nnode x, t\nnode y ~ Normal <- x, t\nquery mean = E(y | do(t = 1))"
    fresh, found = (fit.run()["mean"] for fit in saved_and_detached(text, frame, tmp_path))
    assert (found.verdict, found.assumptions[:-1]) == ("assumed", fresh.assumptions)
    assert found.interval == pytest.approx(fresh.interval, abs=np.ptp(fresh.interval) / 5)


def test_an_outcome_that_is_never_recorded_for_some_is_still_flagged(tmp_path):
    frame = table().assign(y=lambda rows: rows.y.mask((rows.t == 1) & (rows.x > 0)))
    text = "set conditioner = linear\nnode x ~ Normal\nnode t\nnode y ~ Normal <- x, t"
    fresh, found = (fit.query("ate(t, y)") for fit in saved_and_detached(text, frame, tmp_path))
    assert found.flags == fresh.flags != ()


def test_clusters_still_widen_the_interval(tmp_path):
    frame = pd.DataFrame({"id": np.arange(40), "x": np.random.default_rng(0).normal(size=40)})
    _, detached = saved_and_detached('data "no.csv" cluster id\nnode x ~ Normal', pd.concat([frame] * 10), tmp_path)
    assert np.ptp(detached.query("E(x)").interval) == pytest.approx(2 * 2.02 * frame.x.sem(), rel=0.15)


def test_experiments_slopes_and_exact_columns_are_saved(tmp_path):
    rng = np.random.default_rng(0)
    hidden, z, trial = rng.normal(size=600), rng.normal(size=600), np.arange(600) % 3 == 0
    t = np.where(trial, rng.random(600) < 0.5, hidden + z > 0).astype(int)
    frame = pd.DataFrame({"z": z, "w": 2 * z, "t": t, "y": t + hidden, "set": np.where(trial, "t", "")})
    text = "set conditioner = linear\nnode z\nnode w, t <- z\nnode y ~ Normal <- t\nconfounder t <-> y"
    text += "\nquery q = ate(t, y)"
    for variant in (f'data "no.csv" regime set\n{text}', f"{text} assuming linear(t -> y)"):
        fresh, found = (fit.run()["q"] for fit in saved_and_detached(variant, frame, tmp_path))
        assert (found.verdict, found.interval) == (fresh.verdict, pytest.approx(fresh.interval, abs=0.02))


def test_each_further_factor_is_fitted_once_whatever_else_is_asked(trainings):
    """Networks that share a trunk would change one another, were they fitted together."""
    model = dcgl.parse("set conditioner = shared\nset width = 2\nset depth = 1\nset folds = 2\nnode x, y, t")
    first, second = FactorKey("y", ("x",), rough=True), FactorKey("t", ("x", "y"), rough=True)
    alone, together = (model.fit(table(rows=60)).store for _ in range(2))
    trainings.clear()
    factor = together.factors_for([first, second])[first]
    assert together.get(first) is together.factors_for([first])[first] is together.cross_fit(first).whole is factor
    assert sorted(key for keys in trainings for key in keys) == [second, first]
    assert all(map(torch.equal, alone.get(first).parameters(), factor.parameters()))


def test_a_fit_that_holds_a_class_outside_the_schema_is_neither_saved_nor_cached(here, cli, cache, monkeypatch):
    class Mine(SquaredLoss):
        pass

    monkeypatch.setitem(LOSSES, "squared", Mine())
    result = cli("fit", "m.dcg", "-o", "new.fit")
    assert (result.exit_code, "it holds a Mine" in result.stderr, Path("new.fit").exists()) == (1, True, False)
    assert (cli("run", "m.dcg", "-q", "E(y)").exit_code, list(cache.glob("*.fit"))) == (0, [])


@pytest.mark.parametrize(("example", "table"), [("counties", "counties.csv"), ("scholarship", "scholarship.csv")])
def test_without_its_data_a_design_assumes_only_what_it_did_with_them(cli, example, table):
    for name in (f"{example}.dcg", table):
        shutil.copy(ROOT / "examples" / name, name)
    fresh = cli("run", f"{example}.dcg", "--json").json["queries"]
    cli("fit", f"{example}.dcg", "-o", "m.fit")
    Path(table).unlink()
    saved = cli("run", f"{example}.dcg", "--fit", "m.fit", "--json").json["queries"]
    assert [query["assumptions"] for query in saved] == [query["assumptions"] for query in fresh]
