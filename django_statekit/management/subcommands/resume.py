"""Let the calls under a paused limit run again."""

from typing import Any

from django_statekit.jobs import limits

from . import Console
from .arguments import on_databases
from .pause import add_arguments, require_declared

__all__ = ["add_arguments", "handle"]


def handle(console: Console, name: str, database: str | None, **options: Any) -> None:
    was_paused: dict[str, bool] = {}

    def resume(db: str) -> None:
        was_paused[db] = name in limits.paused_names(db)
        limits.resume(db, name)
        if was_paused[db]:
            console.say(f'Resumed "{name}" on "{db}".')

    on_databases(database, resume)
    # A limit that has since left the code can still be resumed.
    if not any(was_paused.values()):
        require_declared(name)
        console.say(f'"{name}" was not paused.')
