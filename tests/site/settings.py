"""A site with the libraries that production sites have. STATEKIT_QUERY_CACHE names its cache."""

import os

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

QUERY_CACHE = os.environ.get("STATEKIT_QUERY_CACHE", "cacheops")

INSTALLED_APPS = [*INSTALLED_APPS, "auditlog", "simple_history", QUERY_CACHE, "tests.site.shop"]

CACHALOT_INVALIDATE_RAW = False
CACHEOPS = {"migrations.*": None, "*.*": {"ops": "all", "timeout": 60, "db_agnostic": False}}
CACHEOPS_REDIS = os.environ.get("STATEKIT_REDIS_URL")
CACHEOPS_PREFIX = "tests.site.plugin.cache_prefix"
