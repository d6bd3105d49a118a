"""How long the language server takes to reply on a model of 200 nodes, and `dcgl check` to start. Usage: editors.py"""

import asyncio
import compileall
import random
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from statistics import median

from harness import DCGL, timed
from lsprotocol import types
from paths import ROOT
from pygls.lsp.client import LanguageClient

NODES, QUERIES, ROWS, REPEATS = 200, 10, 1000, 7


def model(folder, with_data):
    rng = random.Random(0)
    names = [f"x{index}" for index in range(NODES)]
    lines = ['data "table.csv"'] * with_data + ["node x0, x1, x2"]
    for index in range(3, NODES):
        lines.append(f"node x{index} <- {', '.join(rng.sample(names[max(0, index - 20) : index], 3))}")
    lines += [f"query q{index} = shift(x{10 + 10 * index}, x{NODES - 1 - index})" for index in range(QUERIES)]
    rows = [names, *([f"{rng.gauss(0, 1):.3f}" for _ in names] for _ in range(ROWS))]
    (folder / "table.csv").write_text("\n".join(map(",".join, rows)))
    return "\n".join(lines) + "\n"


async def replies(folder, with_data):
    text, uri, published = model(folder, with_data), (folder / "model.dcg").as_uri(), asyncio.Queue()
    client, document = LanguageClient("benchmark", "1"), types.TextDocumentIdentifier(uri)
    client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: published.put_nowait(params))
    versions = count(1)
    await client.start_io(*DCGL, "lsp")
    await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))

    async def opening(turn):
        client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "dcg", 0, text)))
        assert not (await published.get()).diagnostics

    def typing(line, wait=False):
        async def change(turn):
            whole = types.TextDocumentContentChangeWholeDocument(f"{text}{line.format(turn)}\n")
            version = types.VersionedTextDocumentIdentifier(next(versions), uri)
            client.text_document_did_change(types.DidChangeTextDocumentParams(version, [whole]))
            while (await published.get()).version != version.version:
                pass
            if wait:
                await hints(turn)

        return change

    def asking(request, params, **more):
        async def ask(turn):
            assert await getattr(client, f"text_document_{request}_async")(params(text_document=document, **more))

        return ask

    at = types.Position(text.count("\n") - 1, len("query q9 = shift(x"))
    whole = types.Range(types.Position(0, 0), types.Position(at.line + 1, 0))
    hints = asking("inlay_hint", types.InlayHintParams, range=whole)
    steps = {
        "errors, on opening": opening,
        "errors, after a node is edited": typing("node extra = x1 + {}"),
        "all verdicts, after a node is edited": typing("node extra = x2 + {}", wait=True),
        "all verdicts, after a query is edited": typing("query  extra = shift(x5, x150, by = {})", wait=True),
        "hover": asking("hover", types.HoverParams, position=at),
        "inlay hints": hints,
        "completion": asking("completion", types.CompletionParams, position=at),
        "definition": asking("definition", types.DefinitionParams, position=at),
        "rename": asking("rename", types.RenameParams, position=at, new_name="renamed"),
        "formatting": asking("formatting", types.DocumentFormattingParams, options=types.FormattingOptions(4, True)),
    }
    print(f"{NODES} nodes and {QUERIES} queries, " + (f"with {ROWS:,} rows" if with_data else "without data"))
    for label, step in steps.items():
        seconds = []
        if step is not opening:
            await hints(0)  # lets the last step's work end
        for turn in range(1 if step is opening else REPEATS):
            start = time.perf_counter()
            await step(turn + 1)
            seconds.append(time.perf_counter() - start)
        print(f"  {label:56}{1000 * median(seconds):7.0f} ms, at worst {1000 * max(seconds):.0f}", flush=True)
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()


if __name__ == "__main__":
    compileall.compile_dir(ROOT / "dcgl", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        for with_data in (False, True):
            asyncio.run(replies(Path(scratch), with_data))
    torch = timed("import torch", [sys.executable, "-c", "import torch"])
    check = timed("check the bike model, without data", [*DCGL, "check", ROOT / "examples" / "bike.dcg"])
    print(f"{'the second over the first':58}{check / torch:7.2f}")
