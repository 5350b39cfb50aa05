import os

import dj_database_url

DATABASES = {"default": dj_database_url.parse(os.environ["FAULTS_DATABASE"])}
INSTALLED_APPS = ["django_statekit", "faults.shop"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = "for the fault run only"
TIME_ZONE = "UTC"

CELERY_BROKER_URL = os.environ["FAULTS_BROKER"].split()
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
STATEKIT = {"SWEEP_INTERVAL": 1, "CONCURRENCY": 4, "LOG_TRACEBACKS": True}
