"""Joins the merge to Django's change form, inlines and `list_editable`."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.options import TO_FIELD_VAR
from django.contrib.admin.utils import flatten_fieldsets, unquote
from django.core.exceptions import NON_FIELD_ERRORS
from django.db import IntegrityError, router, transaction
from django.db.models import Model
from django.forms.formsets import DELETION_FIELD_NAME
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.facade import check_deferred_constraints, lock_keys
from django_statekit.logs import log_error
from django_statekit.rejections import BROKEN_RULE, explain, messages_by_field

from . import pages
from .merge_page import Conflict, PageMerge, Posted

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = object

View = Callable[[HttpRequest], HttpResponse]


class Editing:
    """One request to a page with forms. Django's view may run again, to show what went wrong."""

    def __init__(
        self, model_admin: "admin.ModelAdmin[Any]", request: HttpRequest, view: View, is_list: bool
    ) -> None:
        self.admin, self.request, self.view, self.is_list = model_admin, request, view, is_list
        self.posted = Posted(request)
        self.had_uploads = bool(request.FILES)
        self._has_warned = False
        self.may_save = True
        self.before_event = False
        self.error: Exception | None = None  # what saving raised
        self.saving: str | None = None  # the key of the row whose own save is under way
        self._start()
        request.statekit_editing = self  # type: ignore[attr-defined]

    def _start(self) -> None:
        self.merge = PageMerge(self.posted)
        self.form: Any = None
        self._is_saving = False
        self.conflicts: list[Conflict] = []

    def show(self) -> HttpResponse:
        """The page as it is now, with any edits listed as not saved."""
        request = copy(self.request)
        request.method = "GET"
        self._start()
        return self.view(request)

    def save(self, *, before_event: bool = False) -> HttpResponse:
        """Call it under the rows' locks. What cannot be saved comes back as a form with errors."""
        self.before_event = before_event
        db = router.db_for_write(self.admin.model)
        said = getattr(messages.get_messages(self.request), "_queued_messages", [])
        said_before = len(said)
        # The outer block keeps out errors of `on_commit` callbacks, when the row is stored.
        with transaction.atomic(using=db):
            try:
                with transaction.atomic(using=db):
                    response = self.view(self.request)
                    if not before_event:
                        self.saving = None
                        check_deferred_constraints(db)
                    return response
            except BROKEN_RULE as error:
                if isinstance(error, IntegrityError):
                    log_error(f"The database refused to save {self.admin.opts.label}", error)
                self.error = error
        del said[said_before:]  # Django may have announced the save already.
        return self.show_unsaved()

    def show_unsaved(self) -> HttpResponse:
        """The page with what was typed. Nothing is stored."""
        self.may_save = False
        self.request.FILES.clear()  # An undone save may have moved them.
        self._start()
        return self.view(self.request)

    def edited_labels(self, context: dict[str, Any]) -> list[str]:
        """The fields and inlines that the user has edited, given the change form's context."""
        form = context["adminform"].form
        if not form.is_bound:
            return []
        inlines = (each for each in context["inline_admin_formsets"] if each.formset.has_changed())
        labels = [form[name].label for name in form.changed_data]
        labels += [inline.opts.verbose_name_plural for inline in inlines]
        return [str(capfirst(label)) for label in labels]

    def find_problems(self, forms: list[Any]) -> list[str]:
        """Call it once every form is merged. Returns the errors that belong to no single form."""
        self._is_saving = True
        self.conflicts = self.merge.conflicts(is_saving=True)
        problems = []
        if self.conflicts:
            problems.append(_("Nothing was saved, since your edits conflict with later changes."))
        if self.error:
            failed = [form for form in forms if _key_of(form) == self.saving]
            if failed:
                _add_errors(failed[0], messages_by_field(self.error))
            else:
                problems.append(explain(self.error))
        return problems

    def page_context(self, request: HttpRequest) -> dict[str, Any]:
        if self.had_uploads and not self._has_warned:
            self._has_warned = True
            text = _("Your uploads were not saved. Choose the files again.")
            self.admin.message_user(request, text, messages.WARNING)
        conflicts = self.merge.conflicts(is_saving=self._is_saving)
        return {"statekit_record": self.merge.record, "statekit_conflicts": conflicts}


def _add_errors(form: Any, errors: dict[str, list[str]]) -> None:
    """An error of a field that is not on the form is shown above it."""
    for name, texts in errors.items():
        if name == NON_FIELD_ERRORS or name in form.fields:
            form.add_error(name, texts)
        else:
            form.add_error(None, [f"{name}: {text}" for text in texts])


def _key_of(form: Any) -> str:
    return "" if form.instance._state.adding else str(form.instance.pk)


def editing_of(model_admin: Any, request: HttpRequest) -> Editing | None:
    editing: Editing | None = getattr(request, "statekit_editing", None)
    return editing if editing and editing.admin is model_admin else None


class MergeEditsMixin(_ModelAdmin):
    """Its forms store only what their user changed. `plain_admins` adds it where needed."""

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        self._wrap_form_classes()

    def _wrap_form_classes(self) -> None:
        # Set on the instance, since a project's own methods need not call super().
        vars(self).update(get_form=self._merging_form, get_changelist_formset=self._merging_list)

    @property
    def media(self) -> Any:
        return super().media + pages.STYLES

    def changeform_view(
        self,
        request: HttpRequest,
        object_id: str | None = None,
        form_url: str = "",
        extra_context: dict[str, Any] | None = None,
    ) -> HttpResponse:
        django_view = super().changeform_view

        def view(request: HttpRequest) -> HttpResponse:
            return django_view(request, object_id, form_url, extra_context)

        editing = Editing(self, request, view, is_list=False)
        if request.method != "POST":
            return view(request)
        if object_id is None or "_saveasnew" in request.POST:
            return editing.save()
        return self._post_row(editing, unquote(object_id))

    def _post_row(self, editing: Editing, object_id: str) -> HttpResponse:
        request = editing.request
        to_field = request.POST.get(TO_FIELD_VAR, request.GET.get(TO_FIELD_VAR))
        if not editing.posted.record or (to_field and not self.to_field_allowed(request, to_field)):
            return editing.save()
        find = partial(self.get_object, request, object_id, to_field)
        db, row = router.db_for_write(self.model), find()
        with transaction.atomic(using=db):
            if row is not None:
                lock_keys(db, self.model, [row.pk])
                row = find()
            if row is None or self.has_change_permission(request, row):
                return editing.save()
        response = editing.show()
        text = _("Nothing was saved: you can no longer change this %s.") % self.opts.verbose_name
        self.message_user(request, text, messages.ERROR)
        return response

    def _merging_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        base: Any = type(self).get_form(self, request, *args, **kwargs)
        editing = editing_of(self, request)
        return _form_class(base, editing) if editing and not editing.is_list else base

    def get_formset_kwargs(
        self, request: HttpRequest, obj: Model, inline: Any, prefix: str
    ) -> dict[str, Any]:
        editing = editing_of(self, request)
        if editing and request.method == "POST" and (keys := editing.posted.stored_keys(prefix)):
            lock_keys(router.db_for_write(inline.model), inline.model, keys)
        return super().get_formset_kwargs(request, obj, inline, prefix)

    def _create_formsets(self, request: HttpRequest, obj: Model, change: bool) -> Any:
        """Django calls this after it has made the change form and before it validates that."""
        create = super()._create_formsets  # type: ignore[misc]
        formsets, inlines = create(request, obj, change)
        editing = editing_of(self, request)
        if editing is None or editing.form is None:
            return formsets, inlines
        form, merge = editing.form, editing.merge
        if change:
            aligned = request
            for formset, inline in zip(formsets, inlines, strict=True) if form.is_bound else ():
                can_add = inline.has_add_permission(request, obj)
                aligned = editing.posted.realigned(
                    aligned, formset.prefix, formset.get_queryset(), is_inline=True, can_add=can_add
                )
            if aligned is not request:
                formsets, inlines = create(aligned, obj, change)
            visible = flatten_fieldsets(self.get_fieldsets(request, obj))
            merge.add_formset("", self.model)
            merge.add_form("", form, visible=visible)
            for formset, inline in zip(formsets, inlines, strict=True):
                _merge_inline(merge, request, obj, formset, inline)
        if editing.before_event and not any(each.has_changed() for each in (form, *formsets)):
            editing.may_save = False  # The event's step saves the row.
        if form.is_bound and (problems := editing.find_problems([form])):
            _add_errors(form, {NON_FIELD_ERRORS: problems})
        return formsets, inlines

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        if editing := editing_of(self, request):
            editing.saving = _key_of(form)
        return super().save_form(request, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        if formsets and (editing := editing_of(self, request)):
            editing.saving = None
        super().save_related(request, form, formsets, change)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        response = super().render_change_form(request, context, *args, **kwargs)
        if editing := editing_of(self, request):
            added = editing.page_context(request)
            row = context.get("original")
            if row is None or not self.has_change_permission(request, row):
                del added["statekit_record"]
            pages.extend(response, "edit_form", **added)
        return response

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        view = partial(super().changelist_view, extra_context=extra_context)
        editing = Editing(self, request, view, is_list=True)
        if request.method != "POST" or "_save" not in request.POST:
            response = view(request)
        elif editing.posted.record and not self.has_change_permission(request):
            response = editing.show()
        else:
            db = router.db_for_write(self.model)
            with transaction.atomic(using=db):
                for prefix in editing.posted.forms:
                    lock_keys(db, self.model, editing.posted.stored_keys(prefix))
                response = editing.save()
        changelist = (getattr(response, "context_data", None) or {}).get("cl")
        if changelist and (changelist.formset is not None or editing.posted.record):
            if changelist.formset is not None and changelist.formset.is_bound:
                # Django pairs the forms with the list's rows, which may be others by now.
                listed = {row.pk: row for row in changelist.result_list}
                rows = (form.instance for form in changelist.formset)
                changelist.result_list = [listed.get(row.pk, row) for row in rows]
            pages.extend(response, "edit_list", **editing.page_context(request))
        return response

    def _merging_list(self, request: HttpRequest, **kwargs: Any) -> Any:
        base = type(self).get_changelist_formset(self, request, **kwargs)
        editing = editing_of(self, request)
        return _list_class(base, editing, request) if editing else base


def _form_class(base: Any, editing: Editing) -> Any:
    class Form(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            editing.form = editing.form or self

        def is_valid(self) -> bool:
            return bool(super().is_valid() and editing.may_save)

    # The metaclass has made them anew, without any changes that get_form() made to them.
    Form.base_fields = base.base_fields
    return Form


def _list_class(base: Any, editing: Editing, request: HttpRequest) -> Any:
    class FormSet(base):  # type: ignore[misc]
        def __init__(self, data: Any = None, files: Any = None, **kwargs: Any) -> None:
            prefix = kwargs.get("prefix") or self.get_default_prefix()
            if data is not None:
                aligned = editing.posted.realigned(request, prefix, kwargs["queryset"])
                if aligned is not request:
                    data, files = aligned.POST, aligned.FILES
            super().__init__(data, files, **kwargs)
            editing.merge.add_formset(prefix, self.model)
            for form in self.initial_forms:
                _merge_list_row(editing, request, prefix, form)
            if self.is_bound:
                problems = editing.find_problems(self.forms)
                self.non_form_errors().extend(problems)

    return FormSet


def _merge_list_row(editing: Editing, request: HttpRequest, prefix: str, form: Any) -> None:
    model_admin, row = editing.admin, form.instance
    if row._state.adding:
        return  # The request names a row that the list does not have, which Django reports.
    if not model_admin.has_change_permission(request, row):
        for name in model_admin.list_editable:
            form.fields.pop(name, None)
    read_only = model_admin.get_readonly_fields(request, row)
    editing.merge.add_form(prefix, form, visible=model_admin.list_editable, read_only=read_only)


def _merge_inline(
    merge: PageMerge, request: HttpRequest, parent: Model, formset: Any, inline: Any
) -> None:
    visible = flatten_fieldsets(inline.get_fieldsets(request, parent))
    only = None if inline.has_change_permission(request, parent) else [DELETION_FIELD_NAME]
    merge.add_formset(formset.prefix, formset.model)
    for form in formset.initial_forms:
        if not form.instance._state.adding:
            merge.add_form(formset.prefix, form, visible=visible, only=only)
    if inline.has_add_permission(request, parent):
        merge.add_form(formset.prefix, formset.empty_form, visible=visible)
