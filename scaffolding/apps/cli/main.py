"""The `scaffolding` command: picks a subcommand, and turns its outcome into an exit status."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import NoReturn, TextIO

from scaffolding.apps.cli import ask, bench, join, process, serve
from scaffolding.apps.cli import eval as evaluate
from scaffolding.apps.terminal import OutputClosed, logs_said, say
from scaffolding.errors import ConfigError, PromptError, ScaffoldingError

# A command is a module with SUMMARY, add_arguments(parser) and run(args, out). Importing it must not import torch.
COMMANDS = {"ask": ask, "eval": evaluate, "serve": serve, "bench": bench, "join": join}

FAILED = 1
MISTAKE = 2
PIPE_CLOSED = 141  # as shells report SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv` it is the program, and owns Ctrl-C and stdout."""
    if argv is not None:
        return _run(_parser().parse_args(argv), sys.stdout)
    process.exit_on_interrupt()
    args = _parser().parse_args()
    status = _run(args, process.reserve_stdout())
    if status:
        process.abandon_threads(status)
    return status


def _run(args: argparse.Namespace, out: TextIO) -> int:
    try:
        with logs_said(), redirect_stdout(sys.stderr):  # `out` is for the report alone, whatever a user's code prints
            COMMANDS[args.command].run(args, out)
    except OutputClosed:
        return PIPE_CLOSED
    except ScaffoldingError as error:
        say(f"scaffolding {args.command}: error: {error}")
        return MISTAKE if isinstance(error, ConfigError | PromptError) else FAILED
    except Exception:
        say(traceback.format_exc().rstrip())
        return FAILED
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message}\nSee `{self.prog} --help`.")
        sys.exit(MISTAKE)


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break as soon as a similar flag was added.
    parser = _Parser(
        prog="scaffolding", description="Vote, score and search with a language model.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('llm-scaffolding')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        module.add_arguments(command)
    return parser
