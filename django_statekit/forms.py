"""The form that sends an event, in any page. A payload's fields come from its type."""

from functools import lru_cache, partial
from typing import Any

from django import forms
from django.http import HttpRequest
from django.utils.html import escape
from django.utils.translation import gettext_lazy as _

from .charts.errors import EventRefused
from .charts.names import humanize
from .columns import digest
from .facade import REASON_LENGTH
from .machine import Machine
from .presentation import payload_schema

Schema = dict[str, Any]

_PAYLOAD = "payload"
BLANK = ("", "---------")
_FIELDS: dict[str, Any] = {
    "string": forms.CharField,
    "integer": forms.IntegerField,
    "number": forms.FloatField,
    "decimal": forms.DecimalField,
    "uuid": forms.UUIDField,
    "password": partial(forms.CharField, strip=False, widget=forms.PasswordInput),
    "date": partial(forms.DateField, widget=forms.DateInput({"type": "date"}, "%Y-%m-%d")),
    "time": partial(forms.TimeField, widget=forms.TimeInput({"type": "time"})),
    "date-time": partial(
        forms.DateTimeField, widget=forms.DateTimeInput({"type": "datetime-local"})
    ),
    "duration": forms.DurationField,
}
_JSON = partial(forms.JSONField, widget=forms.Textarea({"rows": 3, "placeholder": "JSON"}))


class ReasonForm(forms.Form):
    reason = forms.CharField(label=_("Reason"), required=False, max_length=REASON_LENGTH)

    required_css_class = "required"
    # A form that is not being sent must not hold up the change form around it.
    use_required_attribute = False


def click_key(request: HttpRequest) -> str:
    """The same for both requests of a double click, and for no other."""
    uploads = (f"{upload.name} {upload.size}" for upload in request.FILES.values())  # type: ignore[union-attr]
    return digest(request.path, str(request.user.pk), request.POST.urlencode(), *uploads)


class EventForm(ReasonForm):
    """The fields only gather values. The machine validates them, as it does for any caller.

    `initial` and `payload_fields` go by the names that the payload's type gives its fields.
    """

    def __init__(self, machine: Machine, event: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.machine, self.event = machine, event
        self.parts = _parts(machine, event)
        self.payload: Any = None
        fields = {_field_name(name): _field(part) for name, part in self.parts.items()}
        self.fields = fields | self.fields
        self.initial = {
            _field_name(name) if name in self.parts else name: value
            for name, value in self.initial.items()
        }

    @property
    def payload_fields(self) -> dict[str, forms.BoundField]:
        return {name or _PAYLOAD: self[_field_name(name)] for name in self.parts}

    @property
    def secret_fields(self) -> set[str]:
        """The names of the fields whose values are secrets, or may hold some."""
        root = payload_schema(self.machine, self.event)
        return {_field_name(name) for name, part in self.parts.items() if _has_secret(part, root)}

    def clean(self) -> None:
        if self.errors or not self.parts:
            return
        values = {}
        for name, part in self.parts.items():
            value = self.cleaned_data[_field_name(name)]
            if value is not None and value != "":
                values[name] = value
            elif part["nullable"] and (part["required"] or part.get("default") is not None):
                values[name] = None
            elif value == "" and part.get("default") and part.get("format") != "password":
                # Left out, a field that was emptied would get its default back.
                values[name] = ""
        self.payload = values.get(None) if None in self.parts else values
        try:
            self.machine.parse(self.event, self.payload)
        except EventRefused as refusal:
            for path, problems in refusal.errors.items():
                name, _dot, inner = path.partition(".")
                field = _field_name(name) if name in self.parts else None
                where = inner if field else path
                self.add_error(field, [f"{where}: {p}" if where else p for p in problems])


def _field_name(name: str | None) -> str:
    return _PAYLOAD if name is None else f"{_PAYLOAD}-{name}"


@lru_cache(maxsize=1024)
def _parts(machine: Machine, event: str) -> dict[str | None, Schema]:
    """The schema of each field of a payload, or under None that of a payload with no fields."""
    if machine.events[event].payload is None:
        return {}
    schema = payload_schema(machine, event)
    whole = _flatten(schema, schema)
    if not whole.get("properties") or whole["nullable"]:
        return {None: whole | {"title": _("Payload"), "required": True}}
    parts: dict[str | None, Schema] = {}
    for name, part in whole["properties"].items():
        # pydantic makes up a title in Title Case, which is not how the admin labels fields.
        made_up = part.get("title", "").lower() in ("", name.replace("_", " ").lower())
        title = humanize(name) if made_up else part["title"]
        required = name in whole.get("required", ())
        parts[name] = _flatten(part, schema) | {"title": title, "required": required}
    return parts


def _flatten(part: Schema, root: Schema) -> Schema:
    """Looks through a reference and through "or null"."""
    options = [option for option in part.get("anyOf", [part]) if option.get("type") != "null"]
    nullable = len(options) < len(part.get("anyOf", ()))
    inner = options[0] if len(options) == 1 else {}
    if [option.get("type") for option in options] == ["number", "string"]:
        inner = {"type": "decimal"}
    if "$ref" in inner:
        inner = root["$defs"][inner["$ref"].rpartition("/")[2]] | {"description": ""}
    return inner | part | {"nullable": nullable}


def _has_secret(part: Any, root: Schema, followed: tuple[str, ...] = ()) -> bool:
    if isinstance(part, list):
        return any(_has_secret(inner, root, followed) for inner in part)
    if not isinstance(part, dict):
        return False
    if part.get("writeOnly") is True or part.get("format") == "password":
        return True
    inner = list(part.values())
    if isinstance(reference := part.get("$ref"), str) and reference not in followed:
        inner.append(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        followed += (reference,)
    return _has_secret(inner, root, followed)


def _field(part: Schema) -> forms.Field:
    options: dict[str, Any] = {
        "label": part["title"],
        "help_text": escape(part.get("description", "")),  # Django takes it for HTML.
        "initial": part.get("default"),
        "required": part["required"] and not part["nullable"],
    }
    if values := part.get("enum") or ([part["const"]] if "const" in part else None):
        by_text = {str(value): value for value in values if value is not None}
        choices = [BLANK, *((text, text) for text in by_text)]
        return forms.TypedChoiceField(
            choices=choices, coerce=lambda text: by_text.get(str(text)), empty_value=None, **options
        )
    if part.get("type") == "boolean":
        options["required"] = False
        return (forms.NullBooleanField if part["nullable"] else forms.BooleanField)(**options)
    make = _FIELDS.get(part.get("format", "")) or _FIELDS.get(part.get("type", ""))
    if make is None:
        # Django would take an empty list for no value, so the machine says what is missing.
        options["required"] = False
    elif options["initial"] is not None:
        options["initial"] = make().to_python(options["initial"])
    field: forms.Field = (make or _JSON)(**options)
    return field
