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
OPTIONAL = {"diagrams": "pygraphviz", "retry": "httpx"}
PAGES = [
    page.stem
    for page in sorted(DOCS.glob("*.md"))
    if "```python" in page.read_text() and page.stem != "tutorial"
]


@pytest.fixture
def run_page(db, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "shop.models", models)
    monkeypatch.setattr("django_statekit.metrics.report._collector", None)
    monkeypatch.chdir(tmp_path)

    def run(page):
        module = ModuleType(f"docs_{page}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        text = (DOCS / f"{page}.md").read_text()
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, vars(module))
        return module

    return run


def test_the_webhook_example_applies_a_repeated_notice_once(run_page, rf):
    view = run_page("webhooks").bank_webhook
    order = models.Order.objects.create(state="awaiting_payment")
    notice = {"id": "evt_1", "order": order.pk}
    for _ in range(2):
        assert view(rf.post("/", notice, content_type="application/json")).status_code == 204
    assert order.state_machine.history().filter(event="bank_confirmed").count() == 1


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(run_page, page):
    if page in OPTIONAL:
        pytest.importorskip(OPTIONAL[page])
    module = run_page(page)
    for case in vars(module).values():
        if isinstance(case, type) and issubclass(case, SimpleTestCase):
            for name in filter(lambda name: name.startswith("test"), vars(case)):
                getattr(case(), name)()


@pytest.mark.parametrize("module", ["", ".models", ".testing", ".recipes"])
def test_the_reference_has_every_public_name(module):
    reference = (DOCS / "reference.md").read_text()
    names = importlib.import_module(f"django_statekit{module}").__all__
    assert [name for name in names if f"`{name}`" not in reference] == []
