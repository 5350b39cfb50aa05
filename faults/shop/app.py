"""The Celery app, with the faults that live inside a process. Every process imports this."""

import os
import random
import time
from datetime import timedelta

import django
from celery import Celery
from kombu import Producer

from faults import ledger, sabotage

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
django.setup()


def shorten_waits():
    """After a crash these take a minute, which would be most of a run."""
    from django_statekit.jobs import claims, messages
    from django_statekit.lifecycle import rules
    from django_statekit.rows import job_changes

    job_changes.RECHECK = messages._LEASE = timedelta(seconds=3)
    claims.LEASE = rules.STEP_LEASE = timedelta(seconds=3)


def publish_some_twice():
    publish, dice = Producer.publish, random.Random(os.environ["FAULTS_SEED"])

    def publish_again(*args, **kwargs):
        if dice.random() < 0.2:
            publish(*args, **kwargs)
            ledger.write("duplicate")
        return publish(*args, **kwargs)

    Producer.publish = publish_again


def skew_clock(seconds):
    import time_machine

    time_machine.travel(time.time() + seconds).start()


shorten_waits()
publish_some_twice()
if skew := os.environ.get("FAULTS_SKEW"):
    skew_clock(float(skew))
if part := os.environ.get("FAULTS_WITHOUT"):
    sabotage.REMOVE[part]()
