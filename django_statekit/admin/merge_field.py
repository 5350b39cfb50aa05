"""One field of a form, between what was shown, what was typed and what is stored now."""

from copy import copy, deepcopy
from functools import cached_property
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from django_statekit.facade import field_pairs

from .page_record import Inputs, PageRecord, PostedRow, ShownField, inner_widget, inputs_showing


class _LeftBlank(str):
    """Tells an input that was left blank from one that the form's own `clean()` has emptied."""


class FieldMerge:
    """Make it before the form is validated, which changes the form's instance."""

    def __init__(self, form: Any, name: str, key: str) -> None:
        self.form, self.name, self.key = form, name, key
        self.bound = form[name]
        self.widget = inner_widget(self.bound.field.widget)
        self.widget.is_localized |= self.bound.field.localize
        self.is_password = isinstance(self.widget, forms.PasswordInput)
        self.is_secret = self.is_password or self.widget.is_hidden
        meta = form.instance._meta
        fields = (*meta.concrete_fields, *meta.many_to_many)
        self.model_field = next((field for field in fields if field.name == name), None)
        self.prepared = self.bound.field.prepare_value(self.bound.initial)
        self.current = inputs_showing(self.widget, self.prepared)

    @cached_property
    def _initial(self) -> Any:
        return self.form.initial.get(self.name, self.bound.field.initial)

    def _value_hash(self, record: PageRecord) -> str:
        if self.model_field and not self.model_field.many_to_many:
            row = self.form.instance
            pairs = (pair for pair in field_pairs(row._meta.model) if self.model_field in pair)
            value: Any = [field.value_to_string(row) for field in next(pairs, [self.model_field])]
        elif callable(self._initial) or (self.widget.is_hidden and not self.model_field):
            return ""  # A time or a token that the form makes for itself is no stored value.
        elif isinstance(self.prepared, list):
            value = sorted(map(str, self.prepared))
        else:
            value = self.prepared
        return record.hash(self.key, self.name, "value", value)

    def as_shown(self, record: PageRecord, is_read_only: bool) -> ShownField:
        return ShownField(
            str(self.bound.label),
            list(self.current),
            record.hash_text(self.key, self.name, self.current),
            self._value_hash(record) if self.key else "",
            self.is_secret,
            is_read_only,
        )

    def has_moved(self, record: PageRecord, shown: ShownField) -> bool:
        """Whether the stored value has changed since it was shown."""
        return shown.value_hash != self._value_hash(record)

    def merge(self, record: PageRecord, shown: ShownField, row: PostedRow) -> bool:
        """Follow the row unless the user has edited the field. False if both have changed it."""
        if not shown.value_hash:
            return True
        field, typed = self.bound.field, self._typed(row)
        has_moved = self.has_moved(record, shown)
        is_edited = shown.text_hash != record.hash_text(self.key, self.name, typed)
        if isinstance(field, forms.CharField) and not has_moved:
            is_edited = typed != self.current  # This also sees an edit to the spaces around it.
        if self._is_omitted(row):
            self.follow_row(replace_input=True)
            return True
        if not is_edited:
            self.follow_row(replace_input=has_moved or (typed != self.current and self._is_plain()))
            return True
        # Compare with the row, not with Django's own hidden copy of a callable default.
        field.show_hidden_initial = False
        if has_moved and not self.is_secret and self._matches_row(typed):
            self.follow_row(replace_input=True)
            return True
        return not has_moved

    def _typed(self, row: PostedRow) -> Inputs:
        if self.is_password or isinstance(self.widget, forms.FileInput):
            return row.inputs(self.name, list(self.current))  # These never render what was posted.
        return inputs_showing(self.widget, self.bound.value())

    def _is_omitted(self, row: PostedRow) -> bool:
        if isinstance(self.widget, forms.Select):
            return False  # One that a script has emptied posts nothing, which is an edit.
        data, files, name = self.form.data, self.form.files, self.bound.html_name
        return self.name not in row.data and self.widget.value_omitted_from_data(data, files, name)

    def _matches_row(self, typed: Inputs) -> bool:
        if isinstance(self.widget, forms.FileInput):
            return not typed[""] and not self.bound.initial
        field = self.bound.field
        return typed == self.current or not field.has_changed(self.bound.initial, self.bound.data)

    def _is_plain(self) -> bool:
        """Whether the form shows a column's own value, not a suggestion or a conversion."""
        field = self.model_field
        if field is None or field.many_to_many:
            return False
        return bool(self._initial == field.value_from_object(self.form.instance))

    def follow_row(self, *, replace_input: bool) -> None:
        """Make the form behave as if it had been loaded just now, and this field left alone."""
        field = self.form.fields[self.name] = self.bound.field = copy(self.bound.field)
        field.show_hidden_initial = False
        field.has_changed = lambda initial, data: False
        if replace_input and not isinstance(self.widget, forms.FileInput):
            data = self._current_data()
            field.widget = deepcopy(field.widget)
            field.widget.value_from_datadict = lambda *args: data
            field.widget.value_omitted_from_data = lambda *args: False
        if self._is_plain() and not self.model_field.is_relation:  # type: ignore[union-attr]
            self._keep_exact_value(field)

    def _current_data(self) -> Any:
        data, files = QueryDict(mutable=True), MultiValueDict[str, Any]()
        for suffix, texts in self.current.items():
            if texts:
                data.setlist(self.name + suffix, texts)
        if self.widget.value_omitted_from_data(data, files, self.name):
            return self.prepared  # The widget names its inputs in a way of its own.
        return self.widget.value_from_datadict(data, files, self.name)

    def _keep_exact_value(self, field: Any) -> None:
        """An input cannot hold microseconds, surrounding spaces, a password, or None beside ""."""
        stored, clean, blank = self._initial, field.clean, _LeftBlank()
        form, post_clean = self.form, self.form._post_clean

        def clean_to_stored(*args: Any) -> Any:
            try:
                value = clean(*args)
            except ValidationError as error:
                if getattr(error, "code", None) == "ambiguous_timezone":
                    return stored
                raise
            if type(value) is type(stored) and not self.is_password:
                return stored
            return blank if value in (None, "") and value != stored else value

        def post_clean_without_blank() -> None:
            # A stored password is not put in `cleaned_data`, where it would be taken as typed.
            is_blank = form.cleaned_data.get(self.name) is blank
            if is_blank:
                del form.cleaned_data[self.name]
            post_clean()
            if is_blank:
                form.cleaned_data[self.name] = ""

        field.clean, form._post_clean = clean_to_stored, post_clean_without_blank

    def describe(self, row: PostedRow) -> tuple[str, str]:
        """The stored value and the typed one, as the user would read them."""
        if self.is_secret:
            return _("(hidden)"), _("(hidden)")
        if isinstance(self.widget, forms.FileInput):
            return str(self.bound.initial or ""), ", ".join(self._typed(row)[""])
        stored = self._readable(self._current_data(), self.current)
        return stored, self._readable(self.bound.data, self._typed(row))

    def _readable(self, data: Any, inputs: Inputs) -> str:
        field = self.bound.field
        if isinstance(field, forms.ModelChoiceField):
            try:
                chosen = field.clean(data)
            except ValidationError:
                return as_text(inputs)
            rows = [chosen] if isinstance(chosen, Model) else chosen
            is_any = isinstance(rows, list | QuerySet)
            return ", ".join(str(field.label_from_instance(row)) for row in rows) if is_any else ""
        if isinstance(field, forms.BooleanField):
            return {True: _("Yes"), False: _("No"), None: _("Unknown")}[field.to_python(data)]
        if isinstance(field, forms.ChoiceField):
            labels = {str(value): str(label) for value, label in field.choices}  # type: ignore[misc,union-attr]
            return ", ".join(labels.get(text, text) for text in inputs.get("", ()))
        return as_text(inputs)


def as_text(inputs: Inputs) -> str:
    return " ".join(filter(None, (", ".join(texts) for texts in inputs.values())))
