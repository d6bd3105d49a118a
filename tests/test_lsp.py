"""The language server, as a process that a real client talks to. In a test's text, ‸ marks the cursor."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest
import pytest_lsp
from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.uris import to_fs_path

import dcgl

pytestmark = pytest.mark.asyncio(loop_scope="module")

# In this server, to import torch is an error.
SERVE = "import sys; sys.modules['torch'] = None; from dcgl.cli import main; main(['lsp'])"
PATIENCE = 60
AWKWARD = "mon étude #1, 50%25"
"""A folder whose name a URI must encode."""
TABLE = "size,treatment,recovered,Ward name\n" + "".join(
    f"{size},{treatment},{recovered},{ward}\n"
    for size in ("small", "large")
    for treatment in "AB"
    for recovered in (0, 1)
    for ward in ("east", "west")
)
MODEL = 'data "t.csv"\nnode size  # of the stone\nnode treatment <- size\nnode recovered <- size, treatment\n'
EFFECT = 'query effect = ate(treatment, recovered, treated = "A", control = "B")\n'


@pytest_lsp.fixture(
    scope="module", loop_scope="module", config=pytest_lsp.ClientServerConfig([sys.executable, "-c", SERVE])
)
async def client(lsp_client: pytest_lsp.LanguageClient):
    lsp_client.feature(types.WORKSPACE_INLAY_HINT_REFRESH)(lambda params: None)
    await lsp_client.initialize_session(types.InitializeParams(pytest_lsp.client_capabilities("visual-studio-code")))
    yield
    await lsp_client.shutdown_session()


class Editor:
    def __init__(self, client, path):
        self.client, self.path, self.version = client, path, 0
        self.id = types.TextDocumentIdentifier(path.as_uri())

    async def type(self, marked):
        """Sets the text, and gives its diagnostics."""
        before = marked.partition("‸")[0]
        self.cursor = types.Position(before.count("\n"), len(before.rpartition("\n")[2].encode("utf-16-le")) // 2)
        self.text, self.version, uri = marked.replace("‸", ""), self.version + 1, self.id.uri
        if self.version == 1:
            item = types.TextDocumentItem(uri, "dcg", 1, self.text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            change = types.TextDocumentContentChangeWholeDocument(self.text)
            identifier = types.VersionedTextDocumentIdentifier(self.version, uri)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(identifier, [change]))
        return await self.diagnostics()

    async def diagnostics(self):
        async with asyncio.timeout(PATIENCE):
            while self.id.uri not in self.client.diagnostics:
                await asyncio.sleep(0.005)
        return list(self.client.diagnostics.pop(self.id.uri))

    async def ask(self, request, params, **more):
        async with asyncio.timeout(PATIENCE):
            return await getattr(self.client, f"text_document_{request}_async")(params(text_document=self.id, **more))

    async def hover(self, marked):
        await self.type(marked)
        return (await self.ask("hover", types.HoverParams, position=self.cursor)).contents.value

    async def hints(self):
        whole = types.Range(types.Position(0, 0), types.Position(99, 0))
        return {
            hint.position.line: hint.label for hint in await self.ask("inlay_hint", types.InlayHintParams, range=whole)
        }

    async def offers(self, marked):
        await self.type(marked)
        found = await self.ask("completion", types.CompletionParams, position=self.cursor)
        return {item.label: item for item in found.items}

    async def renamed(self, marked, name):
        """Each edited file's text, by its name."""
        await self.type(marked)
        found = await self.ask("rename", types.RenameParams, position=self.cursor, new_name=name)
        paths = {Path(to_fs_path(uri)): edits for uri, edits in found.changes.items()}
        return {p.name: edited(self.text if p == self.path else p.read_text(), edits) for p, edits in paths.items()}


@pytest.fixture
def editor(client, tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    (folder / "t.csv").write_text(TABLE)
    editor = Editor(client, folder / "m.dcg")
    yield editor
    client.text_document_did_close(types.DidCloseTextDocumentParams(editor.id))


def offset(text, position):
    lines = text.split("\n")
    within = lines[position.line].encode("utf-16-le")[: 2 * position.character].decode("utf-16-le")
    return sum(len(line) + 1 for line in lines[: position.line]) + len(within)


def under(text, place):
    return text[offset(text, place.start) : offset(text, place.end)]


def edited(text, edits):
    for edit in sorted(edits, key=lambda each: (each.range.start, each.range.end), reverse=True):
        text = text[: offset(text, edit.range.start)] + edit.new_text + text[offset(text, edit.range.end) :]
    return text


async def test_errors_come_and_go_with_the_text(editor):
    (found,) = await editor.type("node size, `🙂`\r\nnode y <- `🙂`, sise\r\n")
    assert (found.code, under(editor.text, found.range)) == ("unknown-node", "sise")
    assert "did you mean size?" in found.message
    assert await editor.type("node size\nnode y <- size") == []


@pytest.mark.parametrize(
    "uri", ["file:///c%3A/study/m.dcg", "file:///C:/my%20study/m.dcg", "file:///é%c3%a9.dcg", "untitled:Untitled%201"]
)
async def test_errors_are_sent_to_the_uri_as_the_editor_spells_it(editor, uri):
    editor.id = types.TextDocumentIdentifier(uri)
    assert [each.code for each in await editor.type("node y <- x")] == ["unknown-node"]
    assert await editor.type("node x\nquery q = E(x)") == []
    assert await editor.hints() == {1: "identified"}


async def test_a_faulty_query_leaves_the_others_their_verdicts(editor):
    faulty = 'query a = E(recovered\nquery b = P(size = "tiny")\nquery c = b + 1\n'
    found = await editor.type(MODEL + EFFECT + faulty)
    assert [each.range.start.line for each in found] == [5, 6]
    assert await editor.hints() == {4: "identified"}
    await editor.type(MODEL + EFFECT + "confounder treatment <-> recovered")
    assert await editor.hints() == {4: "bounded"}
    await editor.type(MODEL + EFFECT + "node y <- nothing")
    assert await editor.hints() == {}


async def test_an_error_in_the_data_follows_its_line_and_its_file(editor):
    model = 'data "t.csv"\nnode age\n'
    assert [under(editor.text, each.range) for each in await editor.type(model)] == ["age"]
    assert [under(editor.text, each.range) for each in await editor.type("query q = E(age)\n" + model)] == ["age"]
    (editor.path.parent / "t.csv").write_text("age\n1\n2\n3\n4\n5\n6\n")
    event = types.FileEvent((editor.path.parent / "t.csv").as_uri(), types.FileChangeType.Changed)
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
    assert await editor.diagnostics() == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
async def test_a_pipe_does_not_keep_the_server_waiting(editor):
    os.mkfifo(editor.path.parent / "pipe")
    for text in ['data "pipe"\nnode x', 'import "pipe"', 'node x\nquery q = E(x | r) for r in rows("pipe")']:
        assert [each.code for each in await editor.type(text)] == ["file"]


async def test_a_large_model_gets_its_quick_errors_first_and_then_the_rest(editor):
    first = await editor.type("node x1..x60\nnode y <- x1\nquery q = E(y[x1 = y])\nquery r = E(z)\nquery s = E(y)")
    assert await editor.hints() == {4: "identified"}
    last = editor.client.diagnostics.get(editor.id.uri, first)
    assert "unknown-node" in [each.code for each in first]
    assert [each.code for each in last] == ["cycle", "unknown-node"]


async def test_an_error_in_an_imported_file_is_shown_at_the_import(editor):
    (editor.path.parent / "part.dcg").write_text("node a\nnode b <- c")
    (found,) = await editor.type('node z\nimport "part.dcg"')
    assert under(editor.text, found.range) == 'import "part.dcg"'
    assert found.message.startswith("part.dcg:2: c is not declared")


@pytest.mark.parametrize(
    ("marked", "said"),
    [
        (MODEL + EFFECT.replace("eff", "e‸ff"), ["**identified**: adjust for size"]),
        (MODEL + EFFECT.replace("ate(", "a‸te("), ["def ate(t, y, treated = 1", "The average effect", "identified"]),
        (MODEL + "node z = si‸ze", ["node size", "of the stone", '"large"', '"small"']),
        ("node t\nnode y <- t\nconfounder t <-> y\nquery ‸q = E(y | do(t = 1))", ["**refused**", "Hint:"]),
        ("node t\nnode y <- t\nquery q =‸ E(y[t = 1] | t = 0, y = 2)", ["**assumed**", "assumes kept noise"]),
        ("node y ~ Nor‸mal", ["Normal(loc, scale)", "scale must be above 0"]),
        ('node ‸y ~ Categorical(["![a](b)", "c"])', [r'Levels: "!\[a\](b)"']),
    ],
)
async def test_hover(editor, marked, said):
    text = await editor.hover(marked)
    assert [each for each in said if each not in text] == []


@pytest.mark.parametrize(
    ("line", "offered", "withheld"),
    [
        ("‸", ["node", "query"], ["size", "from"]),
        ("node ‸", ["`Ward name`"], ["size", "ate"]),
        ("node w ‸", ["from", "with"], ["size", "node"]),
        ("node w from ‸", ["`Ward name`", "size"], ["ate"]),
        ("node w ~ ‸", ["Normal", "Poisson"], ["size"]),
        ("node w ~ Normal(‸", ["scale = ", "size", "log"], []),
        ("node w <- size, tr‸", ["treatment"], ["ate", "`Ward name`", "effect", "w"]),
        ("node w <- size,\n    ‸", ["treatment"], ["node"]),
        ("node w with ‸", ["conditioner"], ["size"]),
        ("set conditioner = ‸", ["linear"], ["size"]),
        ("def mine(a) = a\nquery q = ‸", ["mine", "ate", "effect", "E", "size"], ["node"]),
        ("def mine(first, second = 1) = ‸", ["first", "second"], []),
        ("query q = E(‸) for value in [1, 2]", ["value"], []),
        ("query q = E(size) assuming ‸", ["monotone"], ["size"]),
        ("query q = P(size = ‸", ['"small"', '"large"'], ['"A"']),
        ('query q = E(recovered | do(treatment = "‸"))', ["A", "B"], ["small", "size"]),
        ("query q = P(treatment[size = 'small'] in ['A', '‸", ["B"], ["small"]),
        ('query q = ate(treatment, recovered, treated = "‸', ["A", "B"], ["small"]),
        ('query q = cate(treatment, recovered, size = "‸', ["small"], ["A"]),
        ('node w from `Ward name` = "‸', ["east", "west"], []),
        ('query q = E(size | r) for r in rows("‸', ["t.csv"], []),
        ("node w = ‸", ["year", "month", "weekday"], []),
        ("assume ‸", ["parallel", "synthetic", "continuous"], ["size"]),
        ("query q = ‸", ["event_study", "since"], []),
        ("# a note ‸", [], ["node", "size"]),
    ],
)
async def test_completion(editor, line, offered, withheld):
    found = await editor.offers(f"{MODEL}{line}\n{EFFECT}")
    assert [each for each in [*offered, *withheld] if each in found] == offered


@pytest.mark.parametrize(("line", "opens"), [("node w ~ ‸", True), ("node w <- ‸", True), ("node w ‸", False)])
async def test_a_space_opens_the_menu_only_where_a_name_must_follow(editor, line, opens):
    await editor.type(MODEL + line)
    space = types.CompletionContext(types.CompletionTriggerKind.TriggerCharacter, " ")
    menu = await editor.ask("completion", types.CompletionParams, position=editor.cursor, context=space)
    assert bool(menu.items) == opens


async def test_a_completion_replaces_what_is_typed(editor):
    found = await editor.offers(MODEL + "node `Wa‸`")
    assert edited(editor.text, [found["`Ward name`"].text_edit]) == MODEL + "node `Ward name`"


@pytest.mark.parametrize(
    ("line", "file", "declaration"),
    [
        ("node y <- a‸", "part.dcg", "node a"),
        ("node y <- x‸2", "m.dcg", "node x1..x3"),
        ("query ate = a‸te(a, x1)", "effects.dcg", "def ate"),
        ("def f(a) = 2 * ‸a", "m.dcg", "def f(a"),
        ("query q = E(x1[a = ‸v]) for v in 1..2", "m.dcg", "query q = E(x1[a = v]) for v"),
    ],
)
async def test_go_to_definition(editor, line, file, declaration):
    (editor.path.parent / "part.dcg").write_text("node a")
    await editor.type(f'import "part.dcg"\nnode x1..x3\n{line}')
    found = await editor.ask("definition", types.DefinitionParams, position=editor.cursor)
    path = Path(to_fs_path(found.uri))
    text = editor.text if path == editor.path else path.read_text("utf-8")
    assert (path.name, text.split("\n")[found.range.end.line][: found.range.end.character]) == (file, declaration)


@pytest.mark.parametrize(
    "template",
    [
        'node «‸t»  # t\nnode y from t <- «t»\ndef f(t) = E(t)\ndef g(c) = P(c)\nquery q = f(t = «t») + g(«t» = "t")',
        "node «‸t», y\nassume monotone(«t» -> y)\nquery q = E(y[«t» = r.«t»] | do(«t» ~ Normal)) for r in rows(«t»)",
        "node x\ndef f(«b‸y») = E(x) * «by»\nquery q = f(«by» = 2) + shift(x, x, by = 1)",
        "node x\ndef «f» = 2\nquery q = «‸f» + «f»()\nnode g ~ Normal(«f», 1)",
        "query a = «‸v» for «v» in 1..3\nquery b = v for v in 1..3",
        "node «‸linear» with conditioner = linear\nnode y\nassume linear(«linear» -> y)",
    ],
)
async def test_rename_changes_the_mentions_of_one_thing(editor, template):
    found = await editor.renamed(re.sub("[«»]", "", template), "new name")
    assert found == {"m.dcg": re.sub("«.*?»", "`new name`", template)}


@pytest.mark.parametrize(
    "nodes", ["node ‸size, treatment  # two", "node treatment, si‸ze", "node ‸size\nnode treatment"]
)
async def test_a_renamed_node_keeps_its_column(editor, nodes):
    model = f'data "t.csv" where size != "x"\n{nodes}\nnode recovered <- size, treatment\n{EFFECT}'
    text = (await editor.renamed(model, "stone"))["m.dcg"]
    assert "node stone from size\n" in text and "where size" in text
    editor.path.write_text(text)
    assert "stone" in dcgl.load(editor.path).check()["effect"].reason


async def test_rename_reaches_the_files_that_share_a_name(editor):
    folder = editor.path.parent
    added = types.WorkspaceFoldersChangeEvent([types.WorkspaceFolder(folder.as_uri(), "study")], [])
    editor.client.workspace_did_change_workspace_folders(types.DidChangeWorkspaceFoldersParams(added))
    (folder / "more").mkdir()
    (folder / "part.dcg").write_text("node a")
    (folder / "more" / "user.dcg").write_text('import "../part.dcg"\nnode c <- a')
    (folder / "stranger.dcg").write_text("node a")
    assert await editor.renamed('import "part.dcg"\nnode b <- ‸a', "z") == {
        "m.dcg": 'import "part.dcg"\nnode b <- z',
        "part.dcg": "node z",
        "user.dcg": 'import "../part.dcg"\nnode c <- z',
    }
    context = types.ReferenceContext(include_declaration=False)
    found = await editor.ask("references", types.ReferenceParams, position=editor.cursor, context=context)
    assert sorted(Path(each.uri).name for each in found) == ["m.dcg", "user.dcg"]


@pytest.mark.parametrize(
    ("marked", "name", "reason"),
    [
        ("node ‸a, b", "b", "taken"),
        ("node ‸a\ndef f(k) = k * a", "k", "means something else"),
        ("node t, y, ‸a\nquery q = cate(t, y, a = 1)", "treated", "means something else"),
        ("node x1..x3\nnode y <- ‸x2", "z", "x1..x3"),
        ("node a\nquery q = ‸ate(a, a)", "z", "standard library"),
        ("node ‸a\nnode b <- a,,", "z", "m.dcg:2"),
        ("node ‸a", "x`y", "backtick"),
    ],
)
async def test_a_rename_that_would_change_the_meaning_is_refused(editor, marked, name, reason):
    with pytest.raises(JsonRpcException, match=reason):
        await editor.renamed(marked, name)


async def test_formatting_and_the_outline(editor):
    options = types.FormattingOptions(4, True)
    await editor.type("node  a,b # 🙂\r\ndef f=a")
    edits = await editor.ask("formatting", types.DocumentFormattingParams, options=options)
    assert edited(editor.text, edits) == "node a, b  # 🙂\r\ndef f = a\r\n"
    assert [each.name for each in await editor.ask("document_symbol", types.DocumentSymbolParams)] == ["a", "b", "f"]
    await editor.type("node  a,,")
    assert await editor.ask("formatting", types.DocumentFormattingParams, options=options) is None


async def test_completion_knows_censoring_lags_and_events(editor):
    assert "censored" in await editor.offers('data "t.csv"\nnode months ‸')
    assert "recovered" in await editor.offers('data "t.csv"\nnode months censored ‸')
    assert "rmst" in await editor.offers(MODEL + "query gain = ‸")
    assert "Event" in await editor.offers(MODEL + "node died ~ ‸")
    assert "lag" in await editor.offers('data "t.csv" panel size time treatment\nnode recovered <- ‸')
    assert "lag" not in await editor.offers('data "t.csv"\nnode recovered <- ‸')
