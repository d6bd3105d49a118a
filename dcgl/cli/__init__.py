"""The `dcgl` command. Each subcommand has a file in `commands`, and `steps` has what they share."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from pkgutil import iter_modules
from typing import Any

import click

from dcgl.cli import commands


class _Commands(click.Group):
    """Imports a command only when it is called, so that none waits for what another needs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the command. With no arguments the call is the whole process, which can then save time in two ways.

        Imports make many objects and little garbage, so the garbage collector runs seldom. And the process ends without
        the interpreter's teardown, after the exit handlers that are registered later. So close every file explicitly.
        """
        if args or kwargs:
            return self.main(*args, **kwargs)
        gc.set_threshold(20_000, 50)
        status = 1
        atexit.register(lambda: _exit(status))
        try:
            return self.main()
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
            raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _modules().get(cmd_name)
        return None if name is None else getattr(import_module(f"{commands.__name__}.{name}"), name)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)


def _exit(status: int) -> None:
    """Flushes the output and ends the process at once. If flushing fails, Python's own exit follows, and says so."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _modules() -> dict[str, str]:
    return {module.name.rstrip("_"): module.name for module in iter_modules(commands.__path__)}


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dcgl")
def main() -> None:
    """Answers causal questions from a model and a table, and says of each whether the data can determine it.

    Exit status: 0 all answered; 1 an error in the model or data; 2 a wrong call; 3 a query refused or an assert failed.
    """
