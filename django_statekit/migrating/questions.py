"""Asking what `makemigrations` cannot know. With nobody to ask, `migrate` asks for it later."""

from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from typing import Any

from django.core.management.commands import makemigrations
from django.db.migrations.questioner import InteractiveMigrationQuestioner

from django_statekit.charts.errors import suggestion
from django_statekit.running_command import running_options

_MOST_GUESSES = 3


class Questions:
    def __init__(self, questioner: Any, label: str) -> None:
        self.questioner, self.label = questioner, label
        is_check = (running_options(makemigrations.Command) or {}).get("check_changes")
        self.can_ask = isinstance(questioner, InteractiveMigrationQuestioner) and not is_check

    def confirm(self, question: str) -> bool:
        text = f"{self.label}: {question} [y/N]"
        return self.can_ask and bool(self.questioner._boolean_input(text, False))

    def renamed_to(self, what: str, old: str, added: Iterable[str], of: str = "") -> str | None:
        def likeness(new: str) -> tuple[bool, float]:
            is_moved = new.rpartition(".")[2] == old.rpartition(".")[2]
            return is_moved, SequenceMatcher(None, old, new).ratio()

        for new in sorted(added, key=likeness, reverse=True)[:_MOST_GUESSES]:
            if self.confirm(f'Was the {what} "{old}"{of} renamed to "{new}"?'):
                return new
        return None

    def destination(self, state: str, states: Collection[str]) -> str | None:
        prompt = (
            f'{self.label}: The state "{state}" is gone. Which state do its rows move to? Leave '
            "it empty if there are none:"
        )
        while self.can_ask:
            self.questioner.prompt_output.write(f"{prompt} ", ending="")
            if not (answer := input().strip().removeprefix("#")) or answer in states:
                return answer or None
            if answer.lower() in ("n", "no"):
                break
            prompt = f'There is no state "{answer}".{suggestion(answer, states)} Which state?'
        return None
