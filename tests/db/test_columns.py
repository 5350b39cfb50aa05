from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from django.core.files.base import ContentFile

from django_statekit import Machine, State, To
from django_statekit.rows.baseline import changed_fields, note_stored

from .models import Mixed

pytestmark = pytest.mark.django_db

VALUES = {
    "amount": [Decimal("123456789.1234"), 3, "0.5"],
    "span": [timedelta(days=400, microseconds=1), timedelta(0), -timedelta(hours=25)],
    "blob": [b"\0\xff%s", b"", bytearray(b"\\x")],
    "file": ["a b.txt", "", "c.txt"],
    "document": [{"due": date(2030, 1, 2), "price": Decimal("1.10")}, "null", [None], False, ""],
    "text": ["NULL", "", '{"a", \\ %s}', "it's é"],
    "ratio": [0.1, 1e300, 2],
    "flag": [True, False],
    "day": [date(1900, 1, 1), "2030-01-02"],
    "hour": [time(0, 0), time(23, 59, 59, 999999)],
    "moment": [datetime(2030, 1, 2, 3, 4, 5, 6, UTC), "2030-01-02T03:04:05+05:30"],
    "token": [UUID(int=0), str(UUID(int=7))],
    "address": ["10.0.0.1", "10.0.0.2"],
    "big": [0, -(2**63), 2**63 - 1],
}


def on_go(action):
    return Machine(
        "m", initial="a", states={"a": State(on={"go": To("b", do=action)}), "b": State()}
    )


def bulk_and_saved(mount, name, values):
    """What a bulk send stores in a column, and what save() does."""
    rows = [
        Mixed.objects.create(**{name: values[0] if value is None else None}) for value in values
    ]
    wanted = {row.pk: value for row, value in zip(rows, values, strict=True)}
    steps = []

    def assign(step):
        steps.append(step.instance.pk)
        setattr(step.instance, name, wanted[step.instance.pk])

    mount(on_go(assign), Mixed)
    assert Mixed.objects.all().send("go").applied == len(rows)
    assert steps == list(wanted), "the chunk failed, and was redone row by row"
    for value in values:
        Mixed.objects.create(**{name: value})
    stored = Mixed.objects.order_by("pk").values_list(name, flat=True)
    return [list(stored.filter(state=state)) for state in "ba"]


@pytest.mark.parametrize("name", VALUES)
def test_a_batch_stores_what_save_would(mount, name):
    bulk, saved = bulk_and_saved(mount, name, [*VALUES[name], None])
    assert bulk == saved


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ratio", [0.1 + 0.2, 1e300, 1e-300, 2.0]),
        ("token", [UUID(int=0), UUID(int=2**128 - 1)]),
        ("text", ["null", "\\u0000", "a\nb\t\x1f", "\U0001f600\u2028", "'); SELECT 1; --"]),
    ],
)
def test_values_all_of_one_type_are_stored_as_save_would(mount, name, values):
    bulk, saved = bulk_and_saved(mount, name, [*values, None])
    assert bulk == saved == [*values, None]


def test_a_batch_sets_and_clears_foreign_keys(mount):
    def adopt(step):
        step.instance.parent = None if step.instance.parent_id else first

    mount(on_go(adopt), Mixed)
    first = Mixed.objects.create()
    Mixed.objects.create(parent=first)
    assert Mixed.objects.all().send("go").applied == 2
    assert list(Mixed.objects.order_by("pk").values_list("parent", flat=True)) == [first.pk, None]


@pytest.mark.usefixtures("write_path")
def test_a_file_that_an_action_assigns_is_stored(mount, settings, tmp_path):
    def attach(step):
        step.instance.file = ContentFile(b"invoice", name="invoice.txt")

    settings.MEDIA_ROOT = tmp_path
    row = mount(on_go(attach), Mixed).objects.create()
    row.send("go")
    assert row.file.name == Mixed.objects.get().file.name == "invoice.txt"
    assert (tmp_path / "invoice.txt").read_bytes() == b"invoice"


def test_an_edit_to_a_value_that_is_also_a_buffer_is_noticed():
    class Typed(bytes):
        kind = "text"

        def __repr__(self):
            return f"Typed({self.kind})"

    row = Mixed(blob=Typed(b"x"))
    note_stored(row, None, is_whole=False)
    row.blob.kind = "image"
    assert [field.name for field in changed_fields(row)] == ["blob"]


@dataclass
class Card:
    token: str = field(repr=False)


@pytest.mark.parametrize("holder", [lambda card: card, lambda card: {"cards": [card]}])
def test_an_edit_that_a_values_repr_hides_is_noticed(holder):
    card = Card("old")
    row = Mixed(document=holder(card))
    note_stored(row, None, is_whole=False)
    assert changed_fields(row) == []
    card.token = "new"
    assert [changed.name for changed in changed_fields(row)] == ["document"]


def test_reading_a_file_field_does_not_make_it_a_change():
    row = Mixed(file="a.txt")
    assert row.file.name == "a.txt"
    note_stored(row, None, is_whole=False)
    row.text = "new"
    assert [changed.name for changed in changed_fields(row)] == ["text"]
