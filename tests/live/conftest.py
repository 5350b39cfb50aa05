from importlib.util import find_spec

import pytest
from django.contrib.auth.models import Permission, User

from tests.live.models import Parcel

collect_ignore_glob = [] if find_spec("channels") and find_spec("daphne") else ["test_*.py"]


@pytest.fixture
def parcel(transactional_db):
    return Parcel.objects.create(pk=1)


@pytest.fixture
def viewer(transactional_db):
    user = User.objects.create(username="ann")
    user.user_permissions.add(
        Permission.objects.get_by_natural_key("view_parcel", "live", "parcel")
    )
    return user


@pytest.fixture
def cookie(viewer, client):
    client.force_login(viewer)
    return f"sessionid={client.session.session_key}"
