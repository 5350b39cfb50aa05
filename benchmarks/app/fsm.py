"""The baseline: django-fsm-2 and django-fsm-log, made safe by hand, with its Celery tasks."""

from celery import Celery
from django.db import transaction

app = Celery("benchmarks")
app.config_from_object("django.conf:settings", namespace="CELERY")


def send(pk, event, key=None, then=None, **details):
    from .models import FsmKey, FsmOrder

    with transaction.atomic():
        order = FsmOrder.objects.select_for_update().get(pk=pk)
        if key:
            if FsmKey.objects.filter(pk=key).exists():
                return
            FsmKey.objects.create(pk=key)
        getattr(order, event)(**details)
        order.save(update_fields=["state", "updated_at", *details.keys() & {"total"}])
        if then:
            transaction.on_commit(then)


@app.task(name="expire")
def expire(pk):
    send(pk, "expire")


@app.task(name="work")
def work(pk):
    send(pk, "finish")
