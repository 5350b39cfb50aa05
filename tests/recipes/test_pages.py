import re
from pathlib import Path

import pytest

from django_statekit import recipes

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
STEPS = {"saga": [("step", print, print)], "wizard": ["step", "last"]}
NAMED_AFTER_STEPS = {"step", "last", "compensating_step"}


@pytest.mark.parametrize("recipe", [name for name in recipes.__all__ if name.islower()])
def test_the_manual_names_each_state_and_event_of_a_recipe(recipe):
    options = {"steps": STEPS[recipe]} if recipe in STEPS else {}
    machine = getattr(recipes, recipe)(**options)
    [section] = [part for part in PAGE.read_text().split("\n## ") if f"\n`{recipe}(" in part]
    states = machine.to_xstate()["states"]
    events = {event for state in states.values() for event in state.get("on", ())}
    named = set(re.findall(r"`(\w+)`", section))
    assert (states.keys() | events) - NAMED_AFTER_STEPS - named == set()
    assert machine.lint() == []
