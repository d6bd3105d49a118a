"""The Pygments lexer, the TextMate grammar and the Vim syntax file colour a model as the parser reads it."""

import json
import re
import shutil
import subprocess
import zipfile

import pytest
from conftest import ROOT
from dcgl.grammar.generate import editor_grammars
from pygments.lexers import get_lexer_for_filename

from dcgl.data.delimited import OPENERS
from dcgl.data.reading import PACKAGES, PARQUET, WORKBOOKS
from dcgl.diagnostics import Log, Source
from dcgl.families import FAMILIES
from dcgl.syntax.grammar import built, grammar, origin, shipped_tables
from dcgl.syntax.parser import parse_file, tokens_of
from dcgl.syntax.statements import KEYWORDS, blank_comments
from dcgl.syntax.words import BUILT_INS, SPELLINGS

VSCODE = ROOT / "grammar" / "vscode"
UNRESERVED = [word for word in [*SPELLINGS.values(), *BUILT_INS] if word not in ("if", "not", "true", "false")]

EVERYTHING = f"""
data "a#b.csv" where weight >= 1.5e-3 and not x in [1..3] weight weight survey s cluster `the id`  # it's "so"
    panel id time when regime r missing [-99, 'n/a'] sheet "One" encoding "cp1252"
import "parts.dcg"
node `Temp (°C) #1`, größe, 温度, x1..x25
node (lat, lon) from log(node) censored died = 0 ~ Normal(scale = .5) <- data with conditioner = linear
node y = if true or false then -a^2 else (b * c / d + 1)
latent u
group all = {", ".join(UNRESERVED)}
confounder a <-> b
edge a -- b
forbid a -> b
tiers a, b then c
param slope
policy rule = best(a, b, control = 0) <- c with share = 0.3
set seed = 1
assume monotone(a -> b)
def mine(t, by = 1) = E(y[t = t + by] | r.age != 3, do(z ~ Normal(0, 1)))
query for = mine(in) + sum(v for v in [1, 2])
    for r in rows()
    assuming model
node late = weekday(day) > 5 and month(day) > year(day) - 2020
query then = E(y@6 | do(t@(m - 1) = lag(x, 2)))
assert -group < 1
"""
EVERYTHING += "".join(f"node y ~ {family}\ndef D = {family}({family})\n" for family in FAMILIES)
EVERYTHING += "".join(f"query q = {word}({word})\n" for word in BUILT_INS if word != "do")
TEXT = EVERYTHING + "".join(
    path.read_text(encoding="utf-8") for path in sorted([*ROOT.glob("examples/*.dcg"), *ROOT.glob("stdlib/*.dcg")])
)

# What Pygments, TextMate and Vim call each kind of word.
KINDS = {
    "statement": ("Token.Keyword.Declaration", "storage.type.dcg", "dcgStatement"),
    "keyword": ("Token.Keyword", "keyword.control.dcg", "dcgKeyword"),
    "constant": ("Token.Keyword.Constant", "constant.language.dcg", "dcgConstant"),
    "comment": ("Token.Comment.Single", "comment.line.number-sign.dcg", "dcgComment"),
    "string": ("Token.Literal.String", "string.quoted.dcg", "dcgString"),
    "number": ("Token.Literal.Number", "constant.numeric.dcg", "dcgNumber"),
    "built in": ("Token.Name.Builtin", "support.function.dcg", "dcgBuiltIn"),
    "family": ("Token.Name.Class", "support.class.dcg", "dcgFamily"),
    "call": ("Token.Name.Function", "entity.name.function.dcg", "dcgCall"),
    "name": ("Token.Name", "variable.other.dcg", "dcgName"),
    "operator": ("Token.Operator", "keyword.operator.dcg", "dcgOperator"),
    "punctuation": ("Token.Punctuation", "punctuation.dcg", "dcgDelimiter"),
}
TERMINALS = {"TRUE": "constant", "FALSE": "constant", "STRING": "string", "NUMBER": "number", "QUOTED": "name"}
TERMINALS |= dict.fromkeys(["MEASURE", "FUNCTION", "_DO"], "built in")


def tokens(text):
    log = Log()
    statements = list(parse_file(Source("m.dcg", text), log))
    log.stop_if_failed()
    return [(each.span.start + token.start_pos, token) for each in statements for token in tokens_of(each.span)]


def kind_of(token, following):
    if token.type in TERMINALS:
        return TERMINALS[token.type]
    if token.type in SPELLINGS:
        return "keyword" if token.start_pos else "statement"
    if token.type in ("NAME", "LABEL"):
        return "family" if token in (*FAMILIES, "Event") else "call" if following == "(" else "name"
    return "punctuation" if token in tuple("()[],.") else "operator"


def by_pygments(tmp_path):
    found = get_lexer_for_filename("model.dcg").get_tokens_unprocessed(TEXT)
    return [str(kind) for _, kind, word in found for _ in word]


def node_packages():
    if not (shutil.which("node") and (VSCODE / "node_modules").exists()):
        pytest.skip("needs Node.js, and: npm --prefix grammar/vscode ci --ignore-scripts")


def by_textmate(tmp_path):
    node_packages()
    return json.loads(subprocess.check_output(["node", VSCODE / "tokenize.js"], input=TEXT.encode()))


def by_vim(tmp_path):
    if not shutil.which("vim"):
        pytest.skip("needs Vim")
    (tmp_path / "m.dcg").write_text(TEXT, encoding="utf-8")
    script = f"""
        set nocompatible encoding=utf-8 runtimepath^={ROOT / "grammar" / "vim"}
        filetype plugin on
        syntax on
        edit m.dcg
        let groups = []
        for row in range(1, line("$"))
          for index in range(strchars(getline(row)) + 1)
            call add(groups, synIDattr(synID(row, byteidx(getline(row), index) + 1, 0), "name"))
          endfor
        endfor
        call writefile([json_encode(groups)], "groups.json")
        quit"""
    (tmp_path / "script.vim").write_text(script, encoding="utf-8")
    command = ["vim", "-u", "NONE", "-i", "NONE", "-n", "-es", "-S", "script.vim"]
    subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    return json.loads((tmp_path / "groups.json").read_text())


@pytest.mark.parametrize(("column", "colour"), list(enumerate([by_pygments, by_textmate, by_vim])))
def test_each_word_is_coloured_as_what_the_parser_takes_it_for(column, colour, tmp_path):
    found, wrong = colour(tmp_path), []
    for start, token in tokens(TEXT):
        end = start + len(token)
        if set(found[start:end]) != {KINDS[kind_of(token, TEXT[end])][column]}:
            wrong.append((TEXT[start - 15 : end], found[start]))
    assert wrong == []
    in_comments = [kind for kind, a, b in zip(found, TEXT, blank_comments(TEXT), strict=False) if a != b]
    assert set(in_comments) == {KINDS["comment"][column]}


def test_the_sample_has_every_terminal_and_every_statement():
    used = [token for _, token in tokens(EVERYTHING)]
    assert {each.type for each in used} == {each.name for each in grammar().terminals} - set(built().ignore_tokens)
    first = grammar().parse_interactive("", "statement").accepts()
    assert {SPELLINGS[name] for name in first} == set(KEYWORDS)


def test_the_generated_files_are_up_to_date():
    stale = [path.name for path, text in editor_grammars().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run: ./dev python -m dcgl.grammar.generate"
    assert shipped_tables()["made_from"]["grammar"] == origin()["grammar"], "run: ./dev python -m dcgl.grammar.generate"


def test_the_shipped_tables_parse_as_the_grammar_does():
    fresh = built()
    for statement in parse_file(Source("m.dcg", TEXT), Log()):
        text = blank_comments(statement.span.text)
        assert grammar().parse(text, start="statement") == fresh.parse(text, start="statement")


def test_the_extension_watches_every_kind_of_table():
    (watched,) = re.findall(r"\*\.\{(.*)\}", (VSCODE / "extension.js").read_text())
    assert {f".{suffix}" for suffix in watched.split(",")} >= {
        ".dcg",
        ".csv",
        *WORKBOOKS,
        *PARQUET,
        *PACKAGES,
        *OPENERS,
    }


def test_the_extension_packs_all_that_its_manifest_names(tmp_path):
    node_packages()
    packed = tmp_path / "dcgl.vsix"
    subprocess.run(["npm", "run", "--silent", "vsix", "--", "--out", packed], cwd=VSCODE, check=True)
    with zipfile.ZipFile(packed) as archive:
        manifest = json.loads(archive.read("extension/package.json"))
        parts = manifest["contributes"]
        named = [manifest["main"], parts["languages"][0]["configuration"], parts["grammars"][0]["path"]]
        bundle, *_ = (archive.read(name.replace("./", "extension/")) for name in named)
    assert b"textDocument/inlayHint" in bundle
