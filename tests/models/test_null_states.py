"""An adopted column may hold NULL, which stands for the initial state."""

import pickle

import pytest
from django.db.models import Q

from django_statekit.models import lookups

from .models import Legacy

pytestmark = pytest.mark.django_db


@pytest.fixture(params=["listed", "searched"])
def rows(request, monkeypatch):
    if request.param == "searched":
        monkeypatch.setattr(lookups, "stored_values", lambda machine, path: None)
    parents = [Legacy.objects.create(status=status) for status in ("new", "new", "open")]
    Legacy.objects.filter(pk=parents[0].pk).update(status=None, status_data=None)
    return parents, [Legacy.objects.create(status="open", parent=parent) for parent in parents]


@pytest.mark.parametrize("state", ["new", "open"])
@pytest.mark.parametrize("through", ["", "parent__", "legacy__"])
def test_exclude_gives_exactly_what_filter_leaves(rows, through, state):
    condition = Q(**{f"{through}status__matches": state})
    everything = set(Legacy.objects.all())
    matching = set(Legacy.objects.filter(condition))
    assert set(Legacy.objects.exclude(condition)) == everything - matching
    assert set(Legacy.objects.exclude(~condition)) == matching


def test_null_rows_are_excluded_with_the_initial_state(rows):
    parents, children = rows
    others = Legacy.objects.exclude(status__matches="new")
    others.query = pickle.loads(pickle.dumps(others.query))
    assert set(others) == {parents[2], *children}
    assert set(Legacy.objects.exclude(parent__status__matches="new")) == {*parents, children[2]}
