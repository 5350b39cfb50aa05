from importlib.util import find_spec

from django.apps import AppConfig, apps
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import import_string
from django.utils.translation import gettext_lazy as _


class StatekitConfig(AppConfig):
    name = "django_statekit"
    verbose_name = _("State machines")

    def ready(self) -> None:
        from . import metrics, tasks
        from .checks import register_checks
        from .conf import options
        from .jobs.sweeps import sweeping
        from .jobs.wakeups import wake
        from .maintenance.fitting import fit_moved_rows
        from .maintenance.secrets import remove_secrets_after_migrate
        from .migrating.autodetector import patch_autodetector
        from .migrating.receivers import after_migrate, before_migrate
        from .models.children import link_children
        from .models.managers import add_state_methods
        from .rows.bound_machine import machines_of
        from .rows.pending_writes import jobs_scheduled

        register_checks()
        jobs_scheduled.connect(wake)
        sweeping.connect(fit_moved_rows)
        patch_autodetector()
        pre_migrate.connect(before_migrate, sender=self)
        post_migrate.connect(after_migrate, sender=self)
        post_migrate.connect(remove_secrets_after_migrate, sender=self)
        for model in filter(machines_of, apps.get_models()):
            add_state_methods(model)  # again, for managers that were added to a finished class
        link_children()
        tasks.schedule_sweep_everywhere()
        tasks.follow_celery_worker()
        if collector := options().METRICS:
            metrics.set_collector(import_string(collector)())
        if apps.is_installed("django.contrib.admin"):
            from .admin.plain_admins import patch_sites

            patch_sites()
        if apps.is_installed("auditlog"):
            from .models import auditlog

            auditlog.connect()
        if find_spec("rest_framework"):
            from .rest.patches import patch_on_first_use

            patch_on_first_use()
