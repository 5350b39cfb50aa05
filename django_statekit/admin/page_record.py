"""The record that a page carries of what its forms showed, and the rows that it posts back.

The record holds keyed hashes and no values, so it reveals nothing. It is only ever compared with
the fields that a user may edit now, so it grants nothing.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django import forms
from django.contrib.admin.widgets import RelatedFieldWidgetWrapper
from django.core import signing
from django.core.exceptions import BadRequest
from django.http import HttpRequest
from django.utils.crypto import get_random_string, salted_hmac

RECORD = "_statekit_shown"
NEW = ""  # the key of a row that is not stored yet
_SALT = "django_statekit.admin.page_record"
_MOST_FORMS = 10_000

# The texts of one field's inputs, by what each adds to the field's name: "", or "_0" and "_1".
Inputs = dict[str, list[str]]


class ShownField(NamedTuple):
    label: str
    suffixes: list[str]
    text_hash: str
    value_hash: str  # of the stored value; empty if the field has none
    is_secret: bool
    was_read_only: bool  # on the row's own page, which `list_editable` overrides


class ShownForms(NamedTuple):
    """A formset, or under the prefix "" the change form."""

    title: str
    key_name: str
    rows: dict[str, dict[str, ShownField]]


@dataclass
class PageRecord:
    # Differs on each page, so that a guess at a secret cannot be tested by comparing two pages.
    nonce: str = field(default_factory=lambda: get_random_string(16))
    forms: dict[str, ShownForms] = field(default_factory=dict)

    def hash(self, *parts: Any) -> str:
        text = json.dumps([self.nonce, *parts], sort_keys=True, default=str)
        return salted_hmac(_SALT, text, algorithm="sha256").hexdigest()[:16]

    def hash_text(self, key: str, name: str, inputs: Inputs) -> str:
        """Ignores surrounding spaces and the order of choices, which browsers may change."""
        texts = [(suffix, text.strip()) for suffix in inputs for text in inputs[suffix]]
        return self.hash(key, name, sorted(pair for pair in texts if pair[1]))

    def signed(self) -> str:
        return signing.Signer(salt=_SALT).sign_object([self.nonce, self.forms], compress=True)


def posted_record(request: HttpRequest) -> PageRecord | None:
    if not (signed := request.POST.get(RECORD)):
        return None
    try:
        nonce, formsets = signing.Signer(salt=_SALT).unsign_object(signed)
    except signing.BadSignature:
        message = f'Nothing was saved: the "{RECORD}" of this page is damaged. Reload the page.'
        raise BadRequest(message) from None
    record = PageRecord(nonce)
    for prefix, (title, key_name, rows) in formsets.items():
        for fields in rows.values():
            fields.update({name: ShownField(*parts) for name, parts in fields.items()})
        record.forms[prefix] = ShownForms(title, key_name, rows)
    return record


def inner_widget(widget: Any) -> Any:
    return widget.widget if isinstance(widget, RelatedFieldWidgetWrapper) else widget


def inputs_showing(widget: Any, value: Any) -> Inputs:
    """What a browser posts for a widget that was rendered with this value and left alone."""
    widget = inner_widget(widget)
    if isinstance(widget, forms.MultiWidget):
        return _inputs_of_parts(widget, value)
    if isinstance(widget, forms.FileInput):
        return {"": [], "-clear": []}
    if isinstance(widget, forms.CheckboxInput):
        return {"": ["on"] if widget.check_test(value) else []}
    if isinstance(widget, forms.PasswordInput) and not widget.render_value:
        return {"": [""]}
    formatted = widget.format_value(value)
    if isinstance(formatted, dict):  # the year, month and day of a SelectDateWidget
        return {f"_{part}": [str(number or "")] for part, number in formatted.items()}
    if isinstance(formatted, list):
        return {"": [_newlines(str(text)) for text in formatted]}
    # An <input> cannot hold a line break.
    is_one_line = isinstance(widget, forms.widgets.Input) and not widget.is_hidden
    return {"": [_newlines("" if formatted is None else str(formatted), is_one_line)]}


def _inputs_of_parts(widget: Any, value: Any) -> Inputs:
    parts = iter(value if isinstance(value, list | tuple) else widget.decompress(value))
    inputs: Inputs = {}
    for name, inner in zip(widget.widgets_names, widget.widgets, strict=False):
        inner.is_localized |= widget.is_localized
        for suffix, texts in inputs_showing(inner, next(parts, None)).items():
            inputs[name + suffix] = texts
    return inputs


def _newlines(text: str, drop: bool = False) -> str:
    return re.sub(r"\r\n?|\n", "" if drop else "\n", text)


@dataclass
class PostedRow:
    key: str = NEW
    index: int | None = None
    data: dict[str, list[str]] = field(default_factory=dict)  # an upload stands as its name

    def inputs(self, name: str, suffixes: list[str]) -> Inputs:
        return {end: [*map(_newlines, self.data.get(name + end, ()))] for end in suffixes}


def input_pattern(prefix: str) -> re.Pattern[str]:
    """Matches the name of an input in a formset."""
    return re.compile(rf"(?P<start>(initial-)?{re.escape(prefix)})-(?P<index>\d+)-(?P<name>.+)")


def posted_rows(request: HttpRequest, prefix: str, shown: ShownForms) -> list[PostedRow]:
    data: dict[str, Any] = dict(request.POST.lists())
    data |= {name: [upload.name for upload in files] for name, files in request.FILES.lists()}
    if not prefix:
        return [PostedRow(key, None, data) for key in shown.rows]
    pattern = input_pattern(prefix)
    by_index: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, values in data.items():
        if (match := pattern.fullmatch(name)) and match["start"] == prefix:
            by_index[match["index"]][match["name"]] = values
    counts: Any = forms.formsets.ManagementForm(request.POST, prefix=prefix)
    if not counts.is_valid():
        return []
    rows = []
    for index in range(min(counts.cleaned_data["TOTAL_FORMS"], _MOST_FORMS)):
        own = by_index[str(index)]
        is_stored = index < counts.cleaned_data["INITIAL_FORMS"]
        rows.append(PostedRow(own.get(shown.key_name, [NEW])[-1] if is_stored else NEW, index, own))
    return rows
