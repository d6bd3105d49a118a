"""The manual's code and the examples stay true."""

import re

import pytest
from conftest import ROOT

import dcgl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TORCH, LEARNERS = ROOT / "docs/torch.md", ROOT / "docs/learners.md"


def blocks(language, pages=PAGES):
    found = [
        (page, text)
        for page in pages
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    return [pytest.param(text, id=f"{page.stem}-{index}") for index, (page, text) in enumerate(found)]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_each_link_in_the_manual_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_source_file_that_the_development_page_names_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.dcg|\.lark))`", prose(ROOT / "docs/development.md"))
    assert len(paths) > 40
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "dcgl" / path).exists())] == []


@pytest.mark.parametrize("text", blocks("dcg"))
def test_a_model_in_the_manual_has_no_error_and_no_refusal(text, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert [name for name, answer in dcgl.parse(text).check().items() if answer.verdict == "refused"] == []


@pytest.mark.parametrize("text", blocks("python", [page for page in PAGES if page not in (TORCH, LEARNERS)]))
def test_python_in_the_manual_runs(text, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(text, {})
    assert capsys.readouterr().out.startswith("identified 0.05")


def test_the_torch_page_finds_the_best_price_and_learns_the_growth(monkeypatch):
    """The table's own model sells 200 exp(-price / 5) in summer, so the best price is 5."""
    monkeypatch.chdir(ROOT)
    names = {}
    for block in blocks("python", [TORCH]):
        exec(block.values[0], names)
    assert names["price"].item() == pytest.approx(5, abs=0.3)
    tuned = names["module"].sample(1000, do={"season": "summer", "price": 5})["units"].mean()
    assert [names["drawn"]["units"].mean().item(), tuned.item()] == pytest.approx([73.6, 1.2 * 73.6], rel=0.04)


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.dcg")), ids=lambda path: path.stem)
def test_an_example_runs_from_a_clone_or_names_its_table(example, cli):
    shipped = "--data" not in example.read_text("utf-8")
    result = cli("run" if shipped else "check", example, "--json")
    assert result.exit_code == 0
    assert all(query["results"] for query in result.json["queries"]) == shipped
