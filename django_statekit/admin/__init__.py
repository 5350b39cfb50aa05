"""State pages for Django's admin. Importing this registers jobs on the default site."""

from django.contrib.admin import site

from django_statekit.tables import Job

from .jobs import JobAdmin
from .mixin import StateMachineAdminMixin

__all__ = ["JobAdmin", "StateMachineAdminMixin"]

site.register(Job, JobAdmin)
