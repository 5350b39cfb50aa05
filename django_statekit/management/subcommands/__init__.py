"""One module for each subcommand, with `add_arguments` and `handle`."""

import time

from django.core.management.base import BaseCommand

_PROGRESS_SECONDS = 2


class Console:
    """Results go to stdout, and progress to stderr."""

    def __init__(self, command: BaseCommand, verbosity: int) -> None:
        self.stdout, self.stderr = command.stdout, command.stderr
        self.verbosity = verbosity
        self.shown_at = time.monotonic()

    def say(self, text: str) -> None:
        if self.verbosity:
            self.stdout.write(text)

    def progress(self, text: str) -> None:
        """Quick commands stay quiet."""
        if self.verbosity and time.monotonic() - self.shown_at >= _PROGRESS_SECONDS:
            self.shown_at = time.monotonic()
            self.stderr.write(text, style_func=str)
