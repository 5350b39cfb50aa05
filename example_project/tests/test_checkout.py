import pytest

from shop import stock
from shop.models import Charge, Checkout, Product


@pytest.fixture
def teapot(db):
    return Product.objects.create(name="Teapot", price=20, in_stock=5)


@pytest.mark.parametrize(
    ("quantity", "country", "ending", "undone", "charge", "left"),
    [
        (2, "France", "completed", [], "PAID", 3),
        (51, "France", "failed", ["payment"], "DECLINED", 5),
        (6, "France", "failed", ["payment"], "REFUNDED", 5),
        (2, "Atlantis", "failed", ["stock", "payment"], "REFUNDED", 5),
    ],
)
def test_the_saga_does_all_or_nothing(
    clock, teapot, quantity, country, ending, undone, charge, left
):
    checkout = Checkout.objects.create(product=teapot, quantity=quantity, country=country)
    checkout.send("start")
    clock.advance(60)
    checkout = Checkout.objects.get()
    assert (checkout.state, checkout.state_machine.snapshot.context.compensated) == (ending, undone)
    assert list(Charge.objects.values_list("amount", "status")) == [(20 * quantity, charge)]
    assert checkout.product.in_stock == left


def test_stock_moves_once_for_a_key(teapot):
    stock.reserve("key", teapot.pk, 2)
    stock.reserve("key", teapot.pk, 2)
    assert Product.objects.get().in_stock == 3
    stock.release("key")
    stock.release("key")
    assert Product.objects.get().in_stock == 5
