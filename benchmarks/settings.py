"""Every library shares one database, one connection and one set of durability settings."""

import os
from pathlib import Path
from tempfile import gettempdir

import dj_database_url

RUN = os.environ.setdefault("BENCH_RUN", f"statekit_bench_{os.getpid()}")
VENDOR = os.environ.get("BENCH_DATABASE", "postgresql")
URLS = {
    "postgresql": os.environ.get("BENCH_POSTGRESQL_URL", "postgres://postgres@127.0.0.1/postgres"),
    "mariadb": os.environ.get("BENCH_MARIADB_URL", "mysql://root@127.0.0.1/mysql"),
    "sqlite": "sqlite://:memory:",
}

database = dj_database_url.parse(URLS[VENDOR])
database["TEST"] = {"NAME": RUN}
if VENDOR == "sqlite":
    database["TEST"] = {"NAME": str(Path(gettempdir(), f"{RUN}.sqlite3"))}
    pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "init_command": pragmas}
if os.environ.get("BENCH_IS_WORKER"):
    database["NAME"] = database["TEST"]["NAME"]
DATABASES = {"default": database}

CELERY_BROKER_URL = os.environ.get("BENCH_REDIS_URL", "redis://127.0.0.1:6379/0")
CELERY_BROKER_TRANSPORT_OPTIONS = {"global_keyprefix": f"{RUN}:"}
CELERY_DB_REUSE_MAX = 1000
CELERY_TASK_IGNORE_RESULT = True

STATEKIT = {"CONCURRENCY": int(os.environ.get("BENCH_CONCURRENCY", 1))}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "django_fsm_log",
    "xstate_statemachine.contrib.django",
    "django_statekit",
    "benchmarks.app",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
CONTEXT_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": CONTEXT_PROCESSORS},
    }
]
ALLOWED_HOSTS = ["testserver"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "benchmarks.app.urls"
SECRET_KEY = "for benchmarks only"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
