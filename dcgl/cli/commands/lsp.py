"""`dcgl lsp`."""

import click


@click.command()
@click.option("--stdio", is_flag=True, expose_value=False, help="The only transport. Some editors insist on saying so.")
def lsp() -> None:
    """Run the language server on standard input and output."""
    from dcgl.lsp.server import server

    server.start_io()
