import os
from urllib.parse import urlsplit

import pytest
from django.conf import settings
from django.db import connection

from config import celery_app
from django_statekit.testing import virtual_time

# Keeps the tests' wake-ups away from a demo that is running.
celery_app.conf.update(CELERY_BROKER_URL="memory://", CELERY_BROKER_TRANSPORT="memory")


@pytest.fixture(scope="session")
def django_db_modify_db_settings(tmp_path_factory):
    """A test database that other processes can open, and that no other run shares."""
    name = f"test_example_{os.getpid()}"
    if connection.vendor == "sqlite":
        name = str(tmp_path_factory.mktemp("db") / name)
    settings.DATABASES["default"].setdefault("TEST", {})["NAME"] = name


@pytest.fixture
def shared_database(transactional_db, monkeypatch):
    """Points child processes at the test database."""
    name = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        url = f"sqlite:///{name}"
    else:
        url = urlsplit(os.environ["DATABASE_URL"])._replace(path=name).geturl()
    monkeypatch.setenv("DATABASE_URL", url)


@pytest.fixture(autouse=True)
def _quick_passwords(settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


@pytest.fixture
def clock(db):
    with virtual_time(strict=True, expected=[ConnectionError, TimeoutError]) as clock:
        yield clock
