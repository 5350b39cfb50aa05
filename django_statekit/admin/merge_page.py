"""Merges all the forms of one page with their rows, and collects the conflicts."""

from collections.abc import Collection, Iterable
from copy import copy
from typing import Any, NamedTuple

from django.contrib.admin.utils import display_for_field
from django.db.models import QuerySet
from django.forms.formsets import DELETION_FIELD_NAME
from django.forms.models import InlineForeignKeyField
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_statekit.facade import all_rows

from .merge_field import FieldMerge, as_text
from .page_record import (
    NEW,
    PageRecord,
    PostedRow,
    ShownForms,
    input_pattern,
    posted_record,
    posted_rows,
)


class Conflict(NamedTuple):
    where: str
    stored: str
    typed: str
    why: str


class Posted:
    """What a request says that its page showed, and what was typed there."""

    def __init__(self, request: HttpRequest) -> None:
        # "Save as new" copies the page, so there is no row to merge it with.
        self.record = None if "_saveasnew" in request.POST else posted_record(request)
        self.forms = self.record.forms if self.record else {}
        self.rows = {
            prefix: posted_rows(request, prefix, shown) for prefix, shown in self.forms.items()
        }
        self.names = request.POST.keys()
        self.added_back: set[tuple[str, str]] = set()  # by prefix and key
        self.by_key = {(p, row.key): row for p, rows in self.rows.items() for row in rows}

    def stored_keys(self, prefix: str) -> list[str]:
        return [key for key in self.forms[prefix].rows if key] if prefix in self.forms else []

    def edited(self, prefix: str, row: PostedRow) -> list[str]:
        """The fields whose inputs differ from what was shown, going by the record alone."""
        assert self.record
        return [
            name
            for name, shown in self.forms[prefix].rows.get(row.key, {}).items()
            if shown.text_hash
            != self.record.hash_text(row.key, name, row.inputs(name, shown.suffixes))
        ]

    def describes(self, prefix: str) -> bool:
        """Whether the record tells what the page showed of these forms, which may be nothing."""
        is_posted = not prefix or f"{prefix}-TOTAL_FORMS" in self.names
        return self.record is not None and is_posted == (prefix in self.forms)

    def has_edits(self) -> bool:
        return any(self.edited(prefix, row) for prefix, rows in self.rows.items() for row in rows)

    def realigned(
        self,
        request: HttpRequest,
        prefix: str,
        found: QuerySet[Any],
        *,
        is_inline: bool = False,
        can_add: bool = False,
    ) -> HttpRequest:
        """The request, with a formset's forms renumbered to match the rows that are `found` now.

        With `can_add`, an edited row that has been deleted becomes a new one, to keep the edit.
        """
        rows = self.rows.get(prefix, [])
        posted_keys = [row.key for row in rows if row.key]
        if not self.describes(prefix) or not set(posted_keys) <= set(self.stored_keys(prefix)):
            return request
        keys, key_name = [str(row.pk) for row in found], found.model._meta.pk.name
        if not is_inline:
            keys = [key for key in posted_keys if key in keys]  # A list keeps its page's order.
        if prefix in self.forms and posted_keys == keys:
            return request
        order = [self.by_key.get((prefix, key), PostedRow(key)) for key in keys]
        order += [row for row in rows if not row.key]
        for row in rows:
            if can_add and row.key and row.key not in keys and self._adds_back(prefix, row, found):
                self.added_back.add((prefix, row.key))
                order.append(row)
        numbers = {str(row.index): number for number, row in enumerate(order)}
        data, files = (_renumbered(each, prefix, numbers) for each in (request.POST, request.FILES))
        for number, row in enumerate(order):
            if number < len(keys):
                data[f"{prefix}-{number}-{key_name}"] = row.key
            elif row.key and key_name not in self.forms[prefix].rows[row.key]:
                data[f"{prefix}-{number}-{key_name}"] = ""
        data[f"{prefix}-INITIAL_FORMS"] = str(len(keys))
        data[f"{prefix}-TOTAL_FORMS"] = str(len(order))
        request = copy(request)
        request.POST, request._files = data, files  # type: ignore[attr-defined]
        return request

    def _adds_back(self, prefix: str, row: PostedRow, found: QuerySet[Any]) -> bool:
        if DELETION_FIELD_NAME in row.data or not self.edited(prefix, row):
            return False
        # A row that has only left the inline's queryset must not be copied.
        return not all_rows(found.model, found.db).filter(pk=row.key).exists()


def _renumbered(data: Any, prefix: str, numbers: dict[str, int]) -> Any:
    pattern, result = input_pattern(prefix), copy(data)
    matches = [match for name in data if (match := pattern.fullmatch(name))]
    for match in matches:
        del result[match.string]
    for match in matches:
        if match["index"] in numbers:
            name = f"{match['start']}-{numbers[match['index']]}-{match['name']}"
            result.setlist(name, data.getlist(match.string))
    return result


class PageMerge:
    """One run of a view. Give it each form before that is validated.

    A page that comes back shows the row's present values wherever the user typed nothing, and
    reports every conflict. So its record is of the row as it is now, and posting it again wins.
    """

    def __init__(self, posted: Posted) -> None:
        self.posted = posted
        self.record = PageRecord()
        self._conflicts: list[Conflict] = []
        self._editable: dict[tuple[str, str], Collection[str]] = {}
        self._visible: dict[tuple[str, str], tuple[Any, Collection[str]]] = {}

    def add_formset(self, prefix: str, model: Any) -> None:
        meta = model._meta
        self.record.forms[prefix] = ShownForms(str(capfirst(meta.verbose_name)), meta.pk.name, {})

    def add_form(
        self,
        prefix: str,
        form: Any,
        *,
        visible: Collection[str],
        only: Collection[str] | None = None,
        read_only: Collection[str] = (),
    ) -> None:
        """The user may see the `visible` fields of the row, and edit `only` those if it is given.

        `read_only` are those that the form offers although the row's own page does not.
        """
        row = form.instance
        key = NEW if row._state.adding else str(row.pk)
        names = [name for name in _input_names(form) if only is None or name in only]
        if not key:
            # A callable default differs in each new form, so no one record could describe it.
            names = [name for name in names if not callable(form.fields[name].initial)]
        fields = [FieldMerge(form, name, key) for name in names]
        self.record.forms[prefix].rows[key] = {
            field.name: field.as_shown(self.record, field.name in read_only) for field in fields
        }
        self._visible[prefix, key] = (row, visible)
        self._editable[prefix, key] = names
        if form.is_bound and key:
            self._merge(prefix, key, form, fields, read_only)

    def _merge(
        self, prefix: str, key: str, form: Any, fields: list[FieldMerge], read_only: Collection[str]
    ) -> None:
        record, row = self.posted.record, self.posted.by_key.get((prefix, key))
        if record is None or not self.posted.describes(prefix):
            return
        if not prefix and row is None:
            return  # The record is of another row's page.
        before = record.forms[prefix].rows.get(key, {}) if row else {}
        editable, moved = [], []
        for field in fields:
            shown = before.get(field.name)
            if not (row and shown) or (field.name in read_only and not shown.was_read_only):
                field.follow_row(replace_input=True)  # The page had no input for it, or has none.
                continue
            editable.append(field.name)
            if field.model_field and field.has_moved(record, shown):
                moved.append(field)
            if not field.merge(record, shown, row):
                self._add_conflict(prefix, key, field, row)
        self._editable[prefix, key] = editable
        vars(form).pop("changed_data", None)
        if row and moved and DELETION_FIELD_NAME in editable and form[DELETION_FIELD_NAME].data:
            why = _("It has changed since the page was loaded. Submit again to delete it.")
            self._conflicts += [
                Conflict(
                    self._where(prefix, key, f.bound.label), f.describe(row)[0], _("Delete"), why
                )
                for f in moved
            ]

    def _add_conflict(self, prefix: str, key: str, field: FieldMerge, row: PostedRow) -> None:
        why = _("It has changed since the page was loaded. Submit again to store yours.")
        stored, typed = field.describe(row)
        self._conflicts.append(
            Conflict(self._where(prefix, key, field.bound.label), stored, typed, why)
        )
        if not field.model_field:
            # Its initial value may differ on every request, and the second try must win.
            fields = self.record.forms[prefix].rows[key]
            fields[field.name] = fields[field.name]._replace(value_hash="")

    def conflicts(self, *, is_saving: bool) -> list[Conflict]:
        """Those found in the forms, and then each edit that no form will take any more."""
        conflicts = list(self._conflicts)
        for prefix, rows in self.posted.rows.items():
            for row in rows:
                editable = self._editable.get((prefix, row.key), ()) if is_saving else ()
                lost = [name for name in self.posted.edited(prefix, row) if name not in editable]
                conflicts += self._lost_edits(prefix, row, lost)
        return conflicts

    def _lost_edits(self, prefix: str, row: PostedRow, names: list[str]) -> Iterable[Conflict]:
        instance, visible = self._visible.get((prefix, row.key), (None, ()))
        why = _("It can no longer be edited.")
        if row.key and instance is None and prefix in self.record.forms:
            if DELETION_FIELD_NAME in row.data:
                return
            why = _("The row has been deleted, or is no longer listed here.")
            if (prefix, row.key) in self.posted.added_back:
                why = _("The row has been deleted. Submit again to add it back.")
        for name in names:
            shown = self.posted.forms[prefix].rows[row.key][name]
            typed, stored = as_text(row.inputs(name, shown.suffixes)), ""
            if shown.is_secret:
                typed = stored = _("(hidden)")
            elif row.key and instance is not None:
                stored = _stored_text(instance, name) if name in visible else _("(hidden)")
            yield Conflict(self._where(prefix, row.key, shown.label), stored, typed, why)

    def _where(self, prefix: str, key: str, label: str) -> str:
        if not prefix:
            return label
        return f"{self.posted.forms[prefix].title} {key or _('(new)')}: {label}"


def _input_names(form: Any) -> list[str]:
    """Without the hidden keys by which a formset knows its rows."""
    return [
        name
        for name, field in form.fields.items()
        if not (field.disabled or isinstance(field, InlineForeignKeyField))
        and not (name == form.instance._meta.pk.name and field.widget.is_hidden)
    ]


def _stored_text(row: Any, name: str) -> str:
    if any(field.name == name for field in row._meta.many_to_many):
        return ", ".join(map(str, getattr(row, name).all()))
    field = next((field for field in row._meta.concrete_fields if field.name == name), None)
    if field is None:
        return ""
    value = getattr(row, name)
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    return display_for_field(value, field, "")
