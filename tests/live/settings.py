"""For the server and the worker that a test starts."""

import os

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "django_statekit.live"]
CELERY_BROKER_URL = os.environ["STATEKIT_REDIS_URL"]
CELERY_BROKER_TRANSPORT_OPTIONS = {"global_keyprefix": os.environ["STATEKIT_LIVE_PREFIX"]}
CHANNEL_LAYERS = {
    "default": {
        "BACKEND": "channels_redis.core.RedisChannelLayer",
        "CONFIG": {"hosts": [CELERY_BROKER_URL], "prefix": os.environ["STATEKIT_LIVE_PREFIX"]},
    }
}
