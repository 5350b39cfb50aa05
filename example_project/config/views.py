import shlex
import sys

from django.conf import settings
from django.contrib.admin.views.decorators import staff_member_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from shop.models import Order


@staff_member_required
def home(request: HttpRequest) -> HttpResponse:
    context = {
        "title": "Things to try",
        "site_header": "django-statekit demo",
        "site_title": "django-statekit demo",
        "orders": Order.objects.order_by("-pk")[:10],
        "payment_seconds": int(settings.PAYMENT_WINDOW.total_seconds()),
        "python": shlex.quote(sys.executable),
    }
    return render(request, "home.html", context)
