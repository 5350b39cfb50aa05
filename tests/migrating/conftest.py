import pytest

from django_statekit.db import querysets

from .project import new_project
from .shop import Shop


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that a few rows are enough to cross every boundary."""
    monkeypatch.setattr(querysets, "PAGE", 3)
    monkeypatch.setattr(querysets, "CHUNK", 2)


@pytest.fixture
def project(tmp_path, django_db_blocker):
    with django_db_blocker.unblock(), new_project(tmp_path) as project:
        yield project


@pytest.fixture
def shop(project):
    return Shop(project)
