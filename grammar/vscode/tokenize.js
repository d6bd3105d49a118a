// Prints, as JSON, the innermost scope that VS Code's tokenizer gives each character of standard input.
const fs = require("node:fs");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");

async function main() {
  await oniguruma.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));
  const registry = new textmate.Registry({
    onigLib: Promise.resolve(oniguruma),
    loadGrammar: async () => require("./dcg.tmLanguage.json"),
  });
  const grammar = await registry.loadGrammar(require("./package.json").contributes.grammars[0].scopeName);
  let stack = textmate.INITIAL;
  const scopes = fs.readFileSync(0, "utf8").split("\n").flatMap((line) => {
    const { tokens, ruleStack } = grammar.tokenizeLine(line, stack);
    stack = ruleStack;
    const each = tokens.flatMap((it) => Array.from(line.slice(it.startIndex, it.endIndex), () => it.scopes.at(-1)));
    return [...each, ""];
  });
  console.log(JSON.stringify(scopes));
}

main();
