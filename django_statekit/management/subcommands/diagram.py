"""Print a model's chart as a diagram."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from django_statekit.charts.errors import ChartError
from django_statekit.machine import Machine

from . import Console
from .arguments import add_database, add_field, find_machine, find_model, find_row

_FORMATS: dict[str, Any] = {
    "mermaid": Machine.to_mermaid,
    "dot": Machine.to_dot,
    "svg": Machine.to_svg,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="app.Model")
    parser.add_argument("--format", choices=_FORMATS, default="mermaid", help="Default: mermaid.")
    parser.add_argument("--row", metavar="KEY", help="Highlight the active states of this row.")
    add_field(parser)
    add_database(parser, "the one that the model is written to")


def handle(console: Console, **options: Any) -> None:
    model = find_model(options["model"])
    bound, active = find_machine(model, options["field"]), None
    if options["row"] is not None:
        row = find_row(model, options["row"], options["database"])
        found = bound.machine.configurations.parse(getattr(row, bound.name) or "")
        active = found and found.value
    try:
        console.stdout.write(_FORMATS[options["format"]](bound.machine, active))
    except (ImportError, ChartError) as error:
        raise CommandError(error) from None
