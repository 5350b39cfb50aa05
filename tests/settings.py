"""SQLite by default. STATEKIT_DATABASE_URL names a server for the tests to make databases on."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import dj_database_url

TESTS = Path(__file__).parent


def database(alias):
    # Unique to this run, so that runs can share a server.
    name = f"test_statekit_{alias}_{os.getpid()}"
    if url := os.environ.get("STATEKIT_DATABASE_URL"):
        config = dj_database_url.parse(url)
        if os.environ.get("STATEKIT_SERVER_SIDE_BINDING"):
            config.setdefault("OPTIONS", {})["server_side_binding"] = True
    else:
        # A file, so that other processes can open it.
        name = str(Path(tempfile.gettempdir(), f"{name}.sqlite3"))
        pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF"
        config = {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": ":memory:",
            "OPTIONS": {"timeout": 60, "init_command": pragmas},
        }
    # A child process works in the databases of the test that started it.
    if inherited := os.environ.get(f"STATEKIT_INHERITED_{alias.upper()}"):
        config["NAME"] = inherited
    return {**config, "TEST": {"NAME": name}}


DATABASES = {alias: database(alias) for alias in ("default", "other")}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_statekit",
    *(extra for extra in ("rest_framework", "drf_spectacular") if find_spec(extra)),
    # Each folder of tests keeps its own models.
    *sorted(f"tests.{models.parent.name}" for models in TESTS.glob("*/models.py")),
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
SECRET_KEY = "for tests only"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
USE_TZ = True
