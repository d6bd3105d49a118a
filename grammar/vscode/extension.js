// Starts `dcgl lsp` for .dcg files. Highlighting needs no server.
const path = require("node:path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function command() {
  const given = vscode.workspace.getConfiguration("dcgl").get("command");
  const folder = vscode.workspace.workspaceFolders?.[0]?.uri.fsPath;
  return folder && path.basename(given) !== given ? path.resolve(folder, given) : given;
}

async function start() {
  const server = { command: command(), args: ["lsp"] };
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.{dcg,csv,tsv,txt,xlsx,parquet,dta}");
  client = new LanguageClient("dcgl", "dcgl", server, {
    documentSelector: ["file", "untitled"].map((scheme) => ({ scheme, language: "dcg" })),
    synchronize: { fileEvents },
  });
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(`Cannot run "${server.command} lsp". Set dcgl.command to the path of dcgl.`);
  }
}

async function stop() {
  if (client?.isRunning()) await client.stop();
}

async function restart() {
  await stop();
  await start();
}

exports.activate = (context) => {
  context.subscriptions.push(
    vscode.commands.registerCommand("dcgl.restart", restart),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration("dcgl") && restart()),
  );
  return start();
};

exports.deactivate = stop;
