"""System checks for set-ups that would go wrong quietly. None of them contacts the broker."""

from django.core.checks import Tags, register

from .charts import check_charts
from .models import check_models
from .services import check_celery, check_databases, check_server_isolation
from .stored import check_stored

TAG = "statekit"


def register_checks() -> None:
    register(check_models, Tags.models, TAG)
    register(check_charts, TAG)
    register(check_celery, TAG)
    register(check_databases, TAG)
    register(check_server_isolation, Tags.database)
    register(check_stored, Tags.database)
