import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from dcgl.cli import main

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """A file of the public tables and exact cases, which are kept beside the checkout and not in it."""

    def path(name):
        found = ROOT.parent / "shared" / name
        if not found.exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the project")
        return found

    return path


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder. With --json, the result also has `json`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
        if "--json" in arguments and result.exit_code != 2:
            result.json = json.loads(result.stdout)
        return result

    return invoke
