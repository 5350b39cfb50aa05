from argparse import SUPPRESS
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from ..subcommands import Console, diagram, doctor, pause, prune, resume, run, send
from ..subcommands.arguments import require_text

SUBCOMMANDS = {
    "run": run,
    "pause": pause,
    "resume": resume,
    "doctor": doctor,
    "prune": prune,
    "send": send,
    "diagram": diagram,
}


class Command(BaseCommand):
    help = "Run, inspect and look after state machines."

    def add_arguments(self, parser: CommandParser) -> None:
        # Django's own options, accepted after the subcommand too without undoing those before it.
        usual = BaseCommand().create_parser("", "", add_help=False)
        for action in usual._actions:
            action.default = SUPPRESS
        subparsers = parser.add_subparsers(dest="subcommand", required=True)
        for name, module in SUBCOMMANDS.items():
            subparser = subparsers.add_parser(
                name,
                help=module.__doc__,
                description=module.__doc__,
                parents=[usual],
                formatter_class=parser.formatter_class,
            )
            module.add_arguments(subparser)

    def handle(self, *args: Any, subcommand: str, verbosity: int, **options: Any) -> None:
        require_text(options)
        SUBCOMMANDS[subcommand].handle(Console(self, verbosity), **options)
