from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from uuid import uuid4

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.urls import reverse

from shop.models import Order
from shop.webhooks import Notice, sign


class Command(BaseCommand):
    help = "Checks out a new order, then plays the bank and confirms its payment twice."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="The running demo's port.")

    def handle(self, *, port: int, **options: Any) -> None:
        order = Order.objects.create(customer="Pays by transfer")
        order.send("checkout")
        body = Notice(id=uuid4().hex, order=order.pk, amount=order.total).model_dump_json().encode()
        headers = {"Content-Type": "application/json", "X-Signature": sign(body)}
        for _ in range(2):
            with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as shop:
                try:
                    shop.request("POST", reverse("bank-webhook"), body, headers)
                except OSError as error:
                    raise CommandError(
                        f"Nothing answers on port {port}. Start the demo."
                    ) from error
                response = shop.getresponse()
                self.stdout.write(f"{order}: {response.status} {response.read().decode()}")
