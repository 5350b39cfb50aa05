import re
from pathlib import Path

import pytest

from django_statekit import recipes

PAGES = Path(__file__).parents[2] / "docs" / "recipes"


@pytest.mark.parametrize("recipe", [name for name in recipes.__all__ if name.islower()])
def test_a_page_draws_the_machine_of_its_example(recipe):
    text = (PAGES / f"{recipe}.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL))
    example = {"__name__": __name__}
    exec(blocks["python"], example)
    assert blocks["mermaid"] == example["machine"].to_mermaid()
    assert example["machine"].lint() == []
    assert f"({recipe}.md)" in (PAGES / "index.md").read_text()
