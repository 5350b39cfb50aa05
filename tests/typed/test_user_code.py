"""What the type checkers accept also runs."""

from typing import Any

from asgiref.sync import async_to_sync

from django_statekit import Call, Step
from django_statekit.models import Handle

from . import models


def test_the_correct_code_runs(db):
    models.correct_queries()
    models.correct_sends()
    assert async_to_sync(models.correct_async)(models.Order.objects.create()) == "charging"


def test_the_correct_tests_run(db):
    models.correct_tests()
    assert models.Order.objects.get().state == "paid"


def test_arguments_that_are_left_out_take_their_defaults():
    assert Step[models.Order] == Step[models.Order, Any, Any]
    assert Call[models.Order, int] == Call[models.Order, int, Any]
    assert Handle[models.Review] == Handle[models.Review, str]
