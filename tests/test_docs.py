"""The code in the manual runs. A block fenced `python` runs; one fenced `py` is a fragment."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from django.test import SimpleTestCase

from tests.app import models

DOCS = Path(__file__).parents[1] / "docs"
OPTIONAL = {"diagrams": "pygraphviz", "metrics": "prometheus_client", "retry": "httpx"}
PAGES = [
    page.stem
    for page in sorted(DOCS.glob("*.md"))
    if "```python" in page.read_text() and page.stem != "tutorial"
]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(db, monkeypatch, tmp_path, page):
    if page in OPTIONAL:
        pytest.importorskip(OPTIONAL[page])
    module = ModuleType(f"docs_{page}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "shop.models", models)
    monkeypatch.setattr("django_statekit.metrics.report._collector", None)
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL):
        exec(block, vars(module))
    for case in vars(module).values():
        if isinstance(case, type) and issubclass(case, SimpleTestCase):
            for name in filter(lambda name: name.startswith("test"), vars(case)):
                getattr(case(), name)()


@pytest.mark.parametrize("module", ["", ".models", ".testing", ".recipes"])
def test_the_reference_has_every_public_name(module):
    reference = (DOCS / "reference.md").read_text()
    names = importlib.import_module(f"django_statekit{module}").__all__
    assert [name for name in names if f"`{name}`" not in reference] == []
