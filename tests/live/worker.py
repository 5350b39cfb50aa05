from celery import Celery

app = Celery()
app.config_from_object("django.conf:settings", namespace="CELERY")
