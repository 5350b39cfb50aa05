"""Checkout as a saga. Any of these functions may run twice, so each goes by `call.key`."""

from django_statekit import Call
from django_statekit.middleware import Logging
from django_statekit.recipes import saga
from django_statekit.retry import Permanent, Retry

from . import gateway, stock

COURIER_COUNTRIES = {"France", "Germany", "Spain"}


def take_payment(call: Call) -> int:
    amount = call.instance.product.price * call.instance.quantity
    return gateway.charge(call.key, amount, str(call.instance))


def refund_payment(call: Call) -> None:
    gateway.refund(call.key)


def reserve_stock(call: Call) -> None:
    stock.reserve(call.key, call.instance.product_id, call.instance.quantity)


def release_stock(call: Call) -> None:
    stock.release(call.key)


def book_courier(call: Call) -> str:
    if call.instance.country not in COURIER_COUNTRIES:
        raise Permanent(f"No courier goes to {call.instance.country}.")
    return f"1Z{call.key[:8].upper()}"


checkout_machine = saga(
    [
        ("payment", take_payment, refund_payment),
        ("stock", reserve_stock, release_stock),
        ("shipping", book_courier),
    ],
    name="checkout",
    retry=Retry(attempts=5),
    timeout=30,
    middleware=[Logging()],
)
