"""The bank says that a transfer has arrived, and may say so more than once."""

import hmac
from decimal import Decimal

from django.conf import settings
from django.http import HttpRequest, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from pydantic import BaseModel, Field, ValidationError

from django_statekit import EventRefused

from .models import Order


class Notice(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,100}$")
    order: int
    amount: Decimal


def sign(body: bytes) -> str:
    return hmac.new(settings.BANK_WEBHOOK_SECRET.encode(), body, "sha256").hexdigest()


@csrf_exempt
@require_POST
def bank_webhook(request: HttpRequest) -> JsonResponse:
    if not constant_time_compare(request.headers.get("X-Signature", ""), sign(request.body)):
        return JsonResponse({"detail": "X-Signature does not match the body."}, status=403)
    try:
        notice = Notice.model_validate_json(request.body)
        order = Order.objects.get(pk=notice.order)
        # The key makes a repeat harmless, even one that arrives at the same moment.
        entry = order.send("bank_confirmed", {"amount": notice.amount}, actor="bank", key=notice.id)
    except ValidationError as error:
        return JsonResponse({"detail": str(error)}, status=400)
    except Order.DoesNotExist:
        return JsonResponse({"detail": f"There is no order {notice.order}."}, status=404)
    except EventRefused as refused:
        return JsonResponse({"code": refused.code, "detail": str(refused)}, status=409)
    return JsonResponse({"state": order.state, "replayed": entry.replayed})
