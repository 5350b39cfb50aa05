import re
import sys
from pathlib import Path

import pytest

from tests.app import models

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["models", "queries", "testing"])
def test_the_examples_run_on_the_order_model(db, monkeypatch, page):
    monkeypatch.setitem(sys.modules, "shop.models", models)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    namespace = {"__name__": page}
    for block in blocks:
        exec(block, namespace)
    if case := namespace.get("OrderTests"):
        case().test_an_unpaid_order_expires()
