"""Gives `MergeEditsMixin` to each admin whose forms could otherwise undo a step."""

from functools import cache, wraps
from typing import Any

from django.contrib.admin import AdminSite, ModelAdmin

from django_statekit.facade import all_machines, machines_of

from .editing import MergeEditsMixin


def patch_sites() -> None:
    """A site lists its URLs once its admins are registered, and before it uses their views."""
    original = AdminSite.get_urls

    @wraps(original)
    def get_urls(site: AdminSite) -> Any:
        for model_admin in site._registry.values():
            if not isinstance(model_admin, MergeEditsMixin) and _may_edit_machines(model_admin):
                model_admin.__class__ = _merging_class(type(model_admin))
                model_admin._wrap_form_classes()  # type: ignore[attr-defined]
        return original(site)

    AdminSite.get_urls = get_urls  # type: ignore[method-assign,assignment]


def _may_edit_machines(model_admin: Any) -> bool:
    models = [model_admin.model, *(inline.model for inline in model_admin.inlines)]
    choosers = ("get_inlines", "get_inline_instances")
    if any(getattr(type(model_admin), name) is not getattr(ModelAdmin, name) for name in choosers):
        # Its inlines depend on the request, so count every model that could refer to this one.
        related = model_admin.opts.get_fields(include_hidden=True)
        models += [
            field.related_model for field in related if field.one_to_many or field.one_to_one
        ]
        models += [bound.model for bound in all_machines() if bound.model._meta.private_fields]
    return any(map(machines_of, models))


@cache
def _merging_class(base: Any) -> Any:
    return type(base)(base.__name__, (MergeEditsMixin, base), {"__module__": base.__module__})
