"""For workers and beat. They get the test's databases and options through the environment."""

import json
import os

from tests.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY, TIME_ZONE  # noqa: F401

INSTALLED_APPS = ["django_statekit", "tests.processes"]
globals().update(json.loads(os.environ["STATEKIT_TEST_SETTINGS"]))
if os.environ.get("STATEKIT_TEST_POOL"):
    DATABASES["default"].setdefault("OPTIONS", {})["pool"] = {"min_size": 1, "max_size": 4}
