"""What the admin's pages share: links and rendering."""

from typing import Any

import django
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import quote
from django.db.models import Model
from django.forms import Media
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.loader import select_template
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.encoding import escape_uri_path

STYLES = Media(css={"all": ["statekit/admin.css"]})


def admin_url(site: AdminSite, model: type[Model], view: str, *args: Any) -> str:
    name = f"admin:{model._meta.app_label}_{model._meta.model_name}_{view}"
    return reverse(name, args=[quote(str(arg)) for arg in args], current_app=site.name)


def back_to_row(admin: "ModelAdmin[Any]", request: HttpRequest, row: Model) -> HttpResponse:
    """After a POST to its page. A row that has left what this admin shows leads to the list."""
    if not admin.get_queryset(request).filter(pk=row.pk).exists():
        return admin.response_post_save_change(request, row)
    filters: Any = {"preserved_filters": admin.get_preserved_filters(request), "opts": admin.opts}
    return HttpResponseRedirect(add_preserved_filters(filters, escape_uri_path(request.path)))


def page(
    admin: "ModelAdmin[Any]", request: HttpRequest, template: str, **context: Any
) -> TemplateResponse:
    request.current_app = admin.admin_site.name
    frame = {"opts": admin.opts, "styles": STYLES, "crumbs_are_a_list": django.VERSION >= (6, 1)}
    context = admin.admin_site.each_context(request) | frame | context
    return TemplateResponse(request, f"statekit/admin/{template}.html", context)


def extend(response: HttpResponse, template: str, **context: Any) -> None:
    """Add to whichever template the project chose, rather than replacing it."""
    if isinstance(response, TemplateResponse) and response.context_data is not None:
        chosen: Any = response.template_name
        base = select_template([chosen] if isinstance(chosen, str) else chosen)
        response.context_data.update(context, **{f"statekit_base_{template}": base})
        response.template_name = f"statekit/admin/{template}.html"
