from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import BaseCommand
from django.db import transaction
from django.utils import timezone

from approvals.models import Purchase
from billing.models import Subscription
from django_statekit import SYSTEM
from microwave.models import Microwave
from shop.models import Checkout, Order, Product
from tasks.models import Task


class Command(BaseCommand):
    help = "Makes the demo's login, and adds a fresh set of rows to try."

    @transaction.atomic
    def handle(self, **options: Any) -> None:
        if not User.objects.filter(username="demo").exists():
            User.objects.create_superuser("demo", password="demo")

        packing = Order.objects.create(customer="Has paid", items=2)
        packing.send("checkout", actor=SYSTEM)
        packing.send("bank_confirmed", {"amount": packing.total}, actor="bank")
        for contents in ["Teapot", "Cups"]:
            packing.send("pack", {"contents": contents}, actor=SYSTEM)
        Order.objects.create(customer="Never pays").send("checkout", actor=SYSTEM)
        Order.objects.create(customer="Has an empty cart", items=0)
        Order.objects.create(customer="Is over the card's limit", items=100)
        Order.objects.create(customer="Is ready to pay", items=3)
        Order.objects.create(customer="Is ready to pay")

        teapot, _ = Product.objects.update_or_create(
            name="Teapot", defaults={"price": 20, "in_stock": 5}
        )
        Checkout.objects.create(product=teapot)
        Checkout.objects.create(product=teapot, quantity=6)
        Checkout.objects.create(product=teapot, country="Atlantis")

        for customer in ["Pays each month", "Has a declined card"]:
            Subscription.objects.create(customer=customer, trial_ends_at=timezone.now())

        Task.objects.get_or_create(id="nightly-backup")
        Microwave.objects.get_or_create(name="Kitchen")

        for name in {"ann", "bob"}.difference(User.objects.values_list("username", flat=True)):
            User.objects.create_user(name, password="demo", is_staff=True)
        ann, bob, demo = (User.objects.get(username=name) for name in ("ann", "bob", "demo"))
        purchase = Purchase.objects.create(title="Standing desk", amount=450, author=ann)
        purchase.approvers.set([bob, demo])
        purchase.send("approve", actor=bob)
