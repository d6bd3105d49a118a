"""The cache: what it saves, and that it is never stale or unsound."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT

import dcgl
from dcgl.model.options import CONDITIONERS
from dcgl.store import digests
from dcgl.store.cache import Cache
from dcgl.store.reruns import names_own_code

MODEL = (
    'data "d.csv" weight n\nimport "a.dcg"\nnode t\nnode y <- t\nquery q = twice(E(y | r)) for r in rows("r.csv", t)'
)
FILES = {
    "m.dcg": MODEL,
    "a.dcg": 'import "b.dcg"',
    "b.dcg": "def twice(x) = 2 * x",
    "d.csv": "t,y,n\n0,0,30\n0,1,10\n1,0,10\n1,1,30\n",
    "r.csv": "t\n1\n",
}


@pytest.fixture
def run(cli):
    for name, text in FILES.items():
        Path(name).write_text(text)
    return lambda *arguments: cli("run", "m.dcg", "--json", *arguments).json


def value(document):
    return document["queries"][0]["results"][0]["value"]


def edit(name, old, new):
    """With the same size and time as before, so that only the content tells."""
    path, before = Path(name), Path(name).stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_an_unchanged_rerun_prints_the_same_and_imports_nothing_heavy(run, cli, options):
    edit("m.dcg", "query q", "query far = E(y | do(t = 1)) for v in 1..40\nassert far > 0.9\nquery q")
    first = cli("run", "m.dcg", *options)
    command = [sys.executable, "-X", "importtime", "-m", "dcgl", "run", "m.dcg", *options]
    again = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    imported = {line.split("|")[-1].strip() for line in again.stderr.splitlines()}
    assert (again.returncode, again.stdout, "assertion-failed" in again.stderr) == (3, first.stdout, True)
    assert imported & {"click", "torch", "numpy", "pandas", "lark"} == {"click"}


def test_a_rerun_still_writes_its_files(run):
    run()
    run("--out", "out", "--report", "page.html")
    assert pd.read_csv("out/q.csv")["value"].tolist() == pytest.approx([1.5])
    assert "<svg" in Path("page.html").read_text("utf-8")


def test_editing_a_query_does_not_retrain(run, trainings):
    run("-q", "ate(t, y)")
    assert len(trainings) > 1, "the nodes' own factors, and the chance of t for the check of overlap"
    trainings.clear()
    assert (value(run("-q", "3 * ate(t, y)", "--set", "level = 0.9")), trainings) == (pytest.approx(1.5), [])


def test_missing_cells_are_not_filled_in_again(run, monkeypatch):
    edit("d.csv", "1,1,30", "1,1,30\n,1,8")
    fresh = run("-q", "2 * E(y | do(t = 1))", "--no-cache")
    run("-q", "E(y | do(t = 1))")
    monkeypatch.delattr("dcgl.estimation.store.imputed")
    assert run("-q", "2 * E(y | do(t = 1))") == fresh


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (("d.csv", "1,0,10", "1,0,70"), 0.6),
        (("b.dcg", "2", "4"), 3.0),
        (("r.csv", "1", "0"), 0.5),
        (("m.dcg", "y <- t", "y ~ Bernoulli(0.1)"), 0.2),
    ],
)
def test_a_change_to_any_file_is_seen(run, change, expected):
    assert value(run()) == pytest.approx(1.5)
    edit(*change)
    assert value(run()) == pytest.approx(expected)


def test_a_change_to_an_option_is_seen(run):
    first = run()
    for option in ("seed = 1", "level = 0.5", "folds = 3"):
        assert first["queries"] != run("--set", option)["queries"] == run("--set", option, "--no-cache")["queries"]


def test_a_table_that_changes_during_the_run_is_not_served_later(run, monkeypatch):
    from dcgl.api import Fit

    with monkeypatch.context() as patch:
        report = Fit.report
        patch.setattr(Fit, "report", lambda fit: (edit("d.csv", "1,0,10", "1,0,70"), report(fit))[1])
        assert value(run()) == pytest.approx(1.5)
    assert value(run()) == pytest.approx(0.6)


def test_other_code_trains_afresh(run, trainings, monkeypatch):
    run()
    trainings.clear()
    monkeypatch.setattr(digests, "of_code", lambda: "other")
    run()
    assert trainings


def test_the_digest_of_the_code_follows_its_files_and_the_installed_versions(tmp_path, monkeypatch):
    from dcgl import stdlib

    shutil.copytree(ROOT / "stdlib", tmp_path / "stdlib")
    monkeypatch.setattr(stdlib, "__path__", [str(tmp_path / "stdlib")])
    monkeypatch.syspath_prepend(tmp_path)
    seen = [digests.of_code.__wrapped__()]
    edit(tmp_path / "stdlib" / "effects.dcg", "treated = 1", "treated = 2")
    seen.append(digests.of_code.__wrapped__())
    (tmp_path / "dcgl-9.0.dist-info").mkdir()
    assert len({*seen, digests.of_code.__wrapped__()}) == 3


def test_no_cache_neither_reads_nor_writes(run, cache, trainings):
    run("--no-cache")
    assert not cache.exists()
    run()
    trainings.clear()
    run("--no-cache")
    assert trainings


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-9] + bytes(range(9))])
def test_a_damaged_entry_is_made_again(run, cache, damage):
    first, entries = run(), {path: path.read_bytes() for path in cache.iterdir()}
    for path, content in entries.items():
        path.write_bytes(damage(content))
    assert (run(), len(entries)) == (first, 2)
    assert all(path.read_bytes() != damage(content) for path, content in entries.items())


def test_a_full_disk_loses_only_the_cache(run, cache, monkeypatch):
    def full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert (value(run()), list(cache.iterdir())) == (pytest.approx(1.5), [])


def test_a_folder_that_cannot_be_made_loses_only_the_cache(run, monkeypatch):
    monkeypatch.setenv("DCGL_CACHE_DIR", "d.csv")
    assert value(run()) == pytest.approx(1.5)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_the_cache_is_the_users_alone(run, cache):
    run()
    assert {path.stat().st_mode & 0o077 for path in [cache, *cache.iterdir()]} == {0}
    cache.chmod(0o777)
    assert Cache.open() is None


def test_the_least_recently_used_entries_and_abandoned_temporary_files_go(tmp_path):
    cache, (a, b, c) = Cache(tmp_path, 250), (f"{letter * 64}.fit" for letter in "abc")
    for age, name in enumerate([a, b, f".{a}.123abc", "notes.txt"]):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    cache.read(a)
    cache.write(c, bytes(100))
    cache.write(b, bytes(251))
    assert sorted(path.name for path in tmp_path.iterdir()) == [a, c, "notes.txt"]


def test_a_reader_never_sees_part_of_an_entry(tmp_path):
    cache, name = Cache(tmp_path, 10**7), "a" * 64 + ".fit"
    contents = [bytes([number]) * 200_000 for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(lambda content: cache.write(name, content) or cache.read(name), contents * 25))
    assert (seen <= set(contents), [path.name for path in tmp_path.iterdir()]) == (True, [name])


def test_a_model_with_a_unit_of_the_users_own_is_never_cached(run, cache, monkeypatch):
    from dcgl.units import UNITS

    Path("m.dcg").write_text('data "d.csv" weight n\nnode t\nnode y ~ Bernoulli <- t\nquery q = E(y)')
    monkeypatch.setitem(UNITS, "Bernoulli", type("Mine", (UNITS["Bernoulli"],), {"__module__": __name__}))
    assert (value(run()), list(cache.iterdir())) == (pytest.approx(0.5), [])


@pytest.mark.parametrize("place", ["set", "node z <- t with", "query other = E(y) with"])
def test_a_learner_of_the_users_own_is_noticed_wherever_it_is_named(place, monkeypatch):
    monkeypatch.setattr("dcgl.model.options.CONDITIONERS", [*CONDITIONERS, "forest"])
    models = [dcgl.parse(f"node t\nnode y <- t\n{place} conditioner = {name}") for name in ("splines", "forest")]
    assert [names_own_code(model._program) for model in models] == [False, True]
