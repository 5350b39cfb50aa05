"""The gateway says how a charge ended: early, late, and sometimes twice."""

import json

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.csrf import csrf_exempt

from django_statekit import EventRefused

from .gateway import is_signed
from .models import Subscription


@csrf_exempt
def gateway_webhook(request: HttpRequest) -> HttpResponse:
    if not is_signed(request):
        return HttpResponse(status=403)
    notice = json.loads(request.body)
    subscription = get_object_or_404(Subscription, pk=notice["subscription"])
    try:
        subscription.send(notice["status"], notice["charge"], actor="gateway", key=notice["charge"])
    except EventRefused as refused:
        return HttpResponse(str(refused), "text/plain", status=409)
    return HttpResponse(status=204)
