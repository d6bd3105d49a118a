"""The `dcgl` command."""

from dcgl.cli.commands import main

__all__ = ["main"]
