"""The manual's code and the examples stay true."""

import re

import pytest
from conftest import ROOT

import dcgl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, text)
        for page in PAGES
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    return [pytest.param(text, id=f"{page.stem}-{index}") for index, (page, text) in enumerate(found)]


@pytest.mark.parametrize("text", blocks("dcg"))
def test_a_model_in_the_manual_has_no_error_and_no_refusal(text, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert [name for name, answer in dcgl.parse(text).check().items() if answer.verdict == "refused"] == []


@pytest.mark.parametrize("text", blocks("python"))
def test_python_in_the_manual_runs(text, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(text, {})
    assert capsys.readouterr().out.startswith("identified 0.05")


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.dcg")), ids=lambda path: path.stem)
def test_an_example_runs_from_a_clone_or_names_its_table(example, cli):
    shipped = "--data" not in example.read_text("utf-8")
    result = cli("run" if shipped else "check", example, "--json")
    assert result.exit_code == 0
    assert all(query["results"] for query in result.json["queries"]) == shipped
