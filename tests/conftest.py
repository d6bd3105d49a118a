import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dcgl
from dcgl.cli import main
from dcgl.data.study import join
from dcgl.diagnostics import Log, Source
from dcgl.model.build import build

ROOT = Path(__file__).parent.parent
KIDNEY = ROOT / "examples" / "kidney.dcg"
CAUSED = {"A": (357 * 81 / 87 + 343 * 192 / 263) / 700, "B": (357 * 234 / 270 + 343 * 55 / 80) / 700}
"""The chance of recovery under each treatment of the kidney stones, adjusted for their size."""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def shared():
    """A file of the public tables and exact cases, which are kept beside the checkout and not in it."""

    def path(name):
        found = ROOT.parent / "shared" / name
        if not found.exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the project")
        return found

    return path


@pytest.fixture(scope="session", autouse=True)
def _cache_of_the_session(tmp_path_factory):
    """Keeps wider fixtures, too, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DCGL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder of this test's cache entries, which starts out absent."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DCGL_CACHE_DIR", str(folder))
    return folder / "entries"


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    """Makes an empty folder the working one."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(in_a_folder):
    """Runs the command in an empty folder. With --json, the result also has `json`."""

    def invoke(*arguments):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        if "--json" in arguments and result.exit_code != 2:
            result.json = json.loads(result.stdout)
        return result

    return invoke


@pytest.fixture
def trainings(monkeypatch):
    """A list that gains an entry each time that some factors are trained."""
    from dcgl.estimation.factors import FactorFitter

    calls, finish = [], FactorFitter.cross_fits
    monkeypatch.setattr(
        FactorFitter, "cross_fits", lambda learner: calls.append(list(learner.options)) or finish(learner)
    )
    return calls


def half_width(answer):
    low, high = answer.interval
    return (high - low) / 2


def assert_near(answer, truth, widest):
    """The truth is within the interval's width of the value, about four standard errors, and that width is small."""
    low, high = answer.interval
    assert abs(answer.value - truth) <= high - low <= widest, answer


def assert_covers(answer, truth, widest):
    """As `assert_near`, but within three standard errors."""
    low, high = answer.interval
    assert abs(answer.value - truth) <= 0.75 * (high - low) < 0.75 * widest, answer


def checked(model, query, table=None):
    """What `check` says of one query to the model of this text: a verdict and its reason, with no numbers."""
    return dcgl.parse(f"{model}\nquery asked = {query}").check(table)["asked"]


def node_of(fitted, name):
    return next(node for node in fitted.nodes if node.name == name)


def errors_of(model, table=None):
    """The diagnostics with which the model of this text fails its check."""
    with pytest.raises(dcgl.DcglError) as caught:
        dcgl.parse(model).check(table)
    return caught.value.diagnostics


def program_of(model, path="m.dcg"):
    log = Log()
    program = build(Source(path, model), log)
    log.stop_if_failed()
    return program


def study_of(model, table=None):
    """The model of this text joined with the table, or with none with its own data; and the warnings."""
    log = Log()
    study = join(build(Source("m.dcg", model), log).graph, table, log)
    log.stop_if_failed()
    return study, list(log)


def fit(model, **columns):
    """The model of this text, fitted to a table of these columns, or with none to its own data."""
    return dcgl.parse(model).fit(pd.DataFrame(columns) if columns else None)
