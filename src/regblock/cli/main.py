"""The `regblock` command."""

import importlib
from typing import Any

import click

from regblock import __version__
from regblock.cli.console import printable, showing_progress
from regblock.errors import Error

# Each is a module of this package that defines `command`. Only the one asked for is imported.
COMMANDS = ("run",)
BAD_INPUT = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__package__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with showing_progress():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (Error, OSError) as error:
            click.echo("\n".join(map(printable, f"error: {error}".splitlines())), err=True)
            ctx.exit(BAD_INPUT)


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Run ONNX models on register-blocked kernels, generated for this CPU or another."""
