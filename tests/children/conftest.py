import pytest

from django_statekit.models.children import link_children
from django_statekit.rows.bound_machine import machines_of
from tests.children.models import Parcel, Trailer, Truck, truck_chart


@pytest.fixture
def deploy(mount, monkeypatch):
    """Gives the truck another join, or other options for the state that has it."""

    def deploy(*args, **options):
        for bound in (*machines_of(Parcel), *machines_of(Trailer)):
            monkeypatch.setattr(bound, "parents", ())
        mount(truck_chart(*args, **options), Truck)
        link_children()

    return deploy


@pytest.fixture
def shipping(clock):
    """A truck that has looked at its parcels and waits for them."""

    def shipping(count, model=Truck):
        truck = model.objects.create()
        parcels = Parcel.objects.bulk_create([Parcel(truck=truck) for _ in range(count)])
        truck.send("ship")
        clock.advance(0)
        return truck, *parcels

    return shipping
