"""The language server's requests and notifications."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Protocol

from lsprotocol import types
from pygls.exceptions import JsonRpcException

from dcgl.diagnostics import DcglError, Source, Span
from dcgl.lsp import renaming
from dcgl.lsp.completion import complete
from dcgl.lsp.documents import Documents
from dcgl.lsp.hover import hover, verdict
from dcgl.lsp.symbols import Symbol, Symbols, statements_in
from dcgl.model.scope import path_beside
from dcgl.syntax.formatter import format_source


class _Placed(Protocol):
    text_document: types.TextDocumentIdentifier
    position: types.Position


server = Documents(version("dcgl"))

_Item, _Outline = types.CompletionItemKind, types.SymbolKind
_ITEMS = {
    "node": _Item.Variable, "group": _Item.Struct, "parameter": _Item.Constant, "query": _Item.Value,
    "definition": _Item.Function, "function": _Item.Function, "variable": _Item.Variable, "family": _Item.Class,
    "column": _Item.Field, "level": _Item.EnumMember, "keyword": _Item.Keyword, "option": _Item.Property,
    "file": _Item.File,
}  # fmt: skip
_OUTLINE = {"node": _Outline.Variable, "group": _Outline.Array, "parameter": _Outline.Constant, "query": _Outline.Event}


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
async def opened(params: types.DidOpenTextDocumentParams) -> None:
    await server.analysis(params.text_document.uri, again=True)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
async def changed(params: types.DidChangeTextDocumentParams) -> None:
    await server.show_quick_errors(params.text_document.uri)
    await server.analysis(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
async def saved(params: types.DidSaveTextDocumentParams) -> None:
    await _check_again()


@server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
async def changed_on_disk(params: types.DidChangeWatchedFilesParams) -> None:
    await _check_again()


async def _check_again() -> None:
    """Any open model may import the file that changed, or read it as its table."""
    for document in list(server.workspace.text_documents.values()):
        await server.analysis(document.uri, again=True)
    workspace = server.client_capabilities.workspace
    if workspace and workspace.inlay_hint and workspace.inlay_hint.refresh_support:
        server.workspace_inlay_hint_refresh(None)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: types.DidCloseTextDocumentParams) -> None:
    server.forget(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_HOVER)
async def hovered(params: types.HoverParams) -> types.Hover | None:
    symbols, offset = _at(params)
    statement = symbols.statement_at(offset)
    needs_verdict = statement and statement.kind in ("query", "assert")
    analysis = await (server.analysis if needs_verdict else server.recent_analysis)(params.text_document.uri)
    text = hover(symbols, analysis, offset)
    return types.Hover(_markdown(text)) if text else None


@server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
async def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
    analysis, hints = await server.analysis(params.text_document.uri), []
    for statement in statements_in(analysis.source):
        if statement.kind == "query" and (judgement := analysis.verdicts.get(statement.children[0].text)):
            end, tooltip = server.range(statement.span).end, _markdown(verdict(judgement))
            hints.append(types.InlayHint(end, judgement.verdict, tooltip=tooltip, padding_left=True))
    return [hint for hint in hints if params.range.start.line <= hint.position.line <= params.range.end.line]


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=[*"\"'`~([ "]))
async def completion(params: types.CompletionParams) -> types.CompletionList:
    symbols, offset = _at(params)
    is_space = params.context is not None and params.context.trigger_character == " "
    if is_space and not symbols.sources[0].text.endswith(("~ ", "<- "), 0, offset):
        return types.CompletionList(False, [])  # a space opens the menu only where a family or a parent must follow
    span, offers = complete(symbols, (await server.recent_analysis(params.text_document.uri)).joined, offset)
    replaced, items = server.range(span), []
    for index, offer in enumerate(offers):
        # The editor matches what is typed, backtick and all, with the filter text.
        match = f"`{offer.text.strip('`')}" if span.text.startswith("`") else offer.text.strip("`")
        item = types.CompletionItem(offer.text, kind=_ITEMS[offer.kind], detail=offer.detail or offer.kind)
        item.sort_text, item.filter_text, item.text_edit = f"{index:06}", match, types.TextEdit(replaced, offer.text)
        items.append(item)
    return types.CompletionList(False, items)


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def definition(params: types.DefinitionParams) -> types.Location | None:
    symbols, offset = _at(params)
    statement, mention = symbols.statement_at(offset), symbols.at(offset)
    if statement and statement.kind == "import" and offset <= statement.span.end:
        return server.location(Span(Source(str(path_beside(statement.children[0])), "")))
    return server.location(mention[1].home) if mention and mention[1].home else None


@server.feature(types.TEXT_DOCUMENT_REFERENCES)
def references(params: types.ReferenceParams) -> list[types.Location]:
    symbols, offset = _at(params)
    if not (mention := symbols.at(offset)):
        return []
    symbol = mention[1]
    spans = (span for model in _sharing(symbol, symbols) for span, named in model.mentions if named == symbol)
    wanted = [span for span in dict.fromkeys(spans) if params.context.include_declaration or span != symbol.home]
    return [server.location(span) for span in wanted]


@server.feature(types.TEXT_DOCUMENT_PREPARE_RENAME)
def prepare_rename(params: types.PrepareRenameParams) -> types.Range | None:
    symbols, offset = _at(params)
    if not (mention := symbols.at(offset)):
        return None
    with _refusing():
        renaming.check_renamable(mention[1], symbols)
    return server.range(mention[0])


@server.feature(types.TEXT_DOCUMENT_RENAME)
async def rename(params: types.RenameParams) -> types.WorkspaceEdit | None:
    symbols, offset = _at(params)
    if not (mention := symbols.at(offset)):
        return None
    joined = (await server.analysis(params.text_document.uri)).joined
    edits: renaming.Edits = {}
    with _refusing():
        for model in _sharing(mention[1], symbols):
            edits |= renaming.rename(mention[1], params.new_name, model, joined)
    changes = defaultdict(list)
    for span, text in edits.items():
        changes[server.uri(span.source)].append(types.TextEdit(server.range(span), text))
    return types.WorkspaceEdit(dict(changes))


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    source = server.source(params.text_document.uri)
    try:
        text = format_source(source)
    except DcglError:
        return None
    line_end = "\r\n" if "\r\n" in server.workspace.get_text_document(params.text_document.uri).source else "\n"
    return [types.TextEdit(server.range(source.span), text.replace("\n", line_end))] if text != source.text else []


@server.feature(types.TEXT_DOCUMENT_DOCUMENT_SYMBOL)
def outline(params: types.DocumentSymbolParams) -> list[types.DocumentSymbol]:
    symbols = Symbols([server.source(params.text_document.uri)])
    entries = [
        (_OUTLINE[declared.kind], declared.name, declared.statement)
        for declared in symbols.declared.values()
        if declared.kind in _OUTLINE
    ]
    entries += [
        (_Outline.Function, statement.children[0], statement)
        for statement in symbols.statements
        if statement.kind == "def"
    ]
    return [
        types.DocumentSymbol(name.text, kind, server.range(statement.span), server.range(name.span))
        for kind, name, statement in entries
    ]


def _at(params: _Placed) -> tuple[Symbols, int]:
    symbols = server.symbols(params.text_document.uri)
    return symbols, server.offset(symbols.sources[0], params.position)


def _sharing(symbol: Symbol, symbols: Symbols) -> list[Symbols]:
    """This model, and the others that import the symbol's file."""
    others = server.models_with(symbol.home.source) if symbol.home else ()
    return [symbols, *(other for other in others if other.sources[0] != symbols.sources[0])]


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except renaming.Refusal as refusal:
        raise JsonRpcException(str(refusal), types.LSPErrorCodes.RequestFailed) from None
