"""Keeps django-auditlog from copying contexts and payloads, which may hold secrets."""

from typing import Any

from auditlog.registry import auditlog
from auditlog.signals import pre_log
from django.db.models import Model

from django_statekit.rows.bound_machine import machines_of
from django_statekit.tables import Job


def connect() -> None:
    # Not once at start-up, since a model may be registered at any time.
    pre_log.connect(_before_log)


def _before_log(sender: type[Model], **kwargs: Any) -> bool:
    """False stops the entry. `AUDITLOG_INCLUDE_ALL_MODELS` registers the library's tables too."""
    if auditlog.contains(sender):
        for bound in machines_of(sender):
            _leave_out(sender, bound.data_field.name)
    return sender._meta.app_label != Job._meta.app_label


def _leave_out(model: type[Model], name: str) -> None:
    """Unless the project has asked for the column by name."""
    options = auditlog._registry[model]
    if name in options["include_fields"] or name in options["exclude_fields"]:
        return
    # New containers, since the project may have given the same ones to other models.
    if not options["serialize_auditlog_fields_only"]:
        data_names = {bound.data_field.name for bound in machines_of(model)}
        fields = (*model._meta.fields, *model._meta.many_to_many)
        others = [field.name for field in fields if field.name not in data_names]
        options["serialize_kwargs"] = {"fields": others} | options["serialize_kwargs"]
    options["exclude_fields"] = [*options["exclude_fields"], name]
