"""A broker, workers on it, and this process set up to publish to it."""

import json
import os
import time
from contextlib import ExitStack, contextmanager

import pytest
from celery import Celery, _state
from django.db import connection
from django.test import override_settings

from django_statekit.jobs import wakeups
from faults.processes import Process, Worker, celery, wait_until
from faults.servers import Redis

from .models import OTHER_QUEUE, QUEUE

APP = "tests.processes.app"
BROKERS = ["redis", "rabbitmq"]

# Other processes see only what is committed. Naming the apps keeps the clean-up quick.
committed = pytest.mark.django_db(
    transaction=True, available_apps=["django_statekit", "tests.processes"]
)


@contextmanager
def celery_app(**conf):
    """Make a new app this process's own, with no connection or cool-off left from another."""
    with pytest.MonkeyPatch.context() as patch, Celery(set_as_current=False, fixups=[]) as app:
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            patch.delenv(name)
        app.conf.update(conf)
        patch.setattr(_state._tls, "current_app", app)
        patch.setattr(_state, "default_app", app)
        patch.setattr(wakeups, "_waker", waker := wakeups._Waker())
        try:
            yield app
        finally:
            waker.broker.close()


def losing_messages():
    """Inside this, sends publish nothing."""
    return celery_app()


def take_messages(app, queue):
    """Empty a queue."""
    with app.connection_for_read() as broker:
        bound = app.amqp.queues[queue](broker.default_channel)
        bound.declare()
        return list(iter(lambda: bound.get(no_ack=True), None))


class Cluster(ExitStack):
    def __init__(self, kind, folder, statekit=None, **conf):
        super().__init__()
        self.kind, self.folder, self.workers = kind, folder, {}
        self.statekit = {"DATABASES": ["default"], "SWEEP_INTERVAL": 1, **(statekit or {})}
        self.conf = {"task_default_queue": QUEUE, "worker_enable_remote_control": False, **conf}
        self.swept = 0

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            self.conf |= getattr(self, f"open_{self.kind}")()
            self.app = self.enter_context(celery_app(**self.conf))
            self.enter_context(override_settings(STATEKIT=self.statekit))
            if self.kind == "rabbitmq":
                self.callback(self.delete_queues)
            undo.pop_all()
        return self

    def open_redis(self):
        if not os.environ.get("STATEKIT_REDIS_URL"):
            pytest.skip("STATEKIT_REDIS_URL is not set")
        # Not the shared server, since tests empty and kill it.
        self.server = self.enter_context(Redis(self.folder))
        return {"broker_url": self.server.url}

    def open_rabbitmq(self):
        return {
            "broker_url": os.environ.get("STATEKIT_AMQP_URL")
            or pytest.skip("STATEKIT_AMQP_URL is not set")
        }

    def open_filesystem(self):
        names = ("data_folder_in", "data_folder_out", "control_folder")
        (folder := self.folder / "broker").mkdir()
        options = dict.fromkeys(names, str(folder)) | {"polling_interval": 0.05}
        return {
            "broker_url": "filesystem://",
            "broker_transport": "tests.processes.file_broker:Transport",
            "broker_transport_options": options,
        }

    def delete_queues(self):
        with self.app.connection_for_write() as broker:
            for name in {QUEUE, OTHER_QUEUE, self.conf["task_default_queue"]}:
                broker.default_channel.queue_delete(name)
                broker.default_channel.exchange_delete(name)

    def env(self, **settings):
        conf = {f"CELERY_{name.upper()}": value for name, value in self.conf.items()}
        return {
            "DJANGO_SETTINGS_MODULE": "tests.processes.settings",
            "STATEKIT_INHERITED_DEFAULT": connection.settings_dict["NAME"],
            "STATEKIT_TEST_QUEUE": QUEUE,
            "STATEKIT_TEST_SETTINGS": json.dumps({"STATEKIT": self.statekit, **conf, **settings}),
        }

    def start_workers(self, processes=2, **queues):
        """Have a worker of each name running on its queue."""
        for name, queue in queues.items():
            if name not in self.workers:
                log, arguments = self.folder / f"{name}.log", ("-c", processes, "-Q", queue)
                worker = Worker(APP, f"{name}@test", log, self.env(), *arguments)
                self.workers[name] = self.enter_context(worker)
        for worker in self.workers.values():
            worker.ready()

    def kill_worker(self, name):
        if worker := self.workers.pop(name, None):
            worker.kill()

    def beat(self, *arguments, app=APP, **settings):
        command = [*celery(app), "beat", "-s", self.folder / "schedule", *arguments]
        return Process(command, self.folder / "beat.log", self.env(**settings))

    def take_messages(self, queue=QUEUE):
        return take_messages(self.app, queue)

    def is_idle(self):
        """Whether each task that a worker has received has ended."""
        logs = [worker.output() for worker in self.workers.values()]
        ends = ("] succeeded in", "Task handler raised error", "Discarding revoked task")
        return all(log.count("] received") <= sum(map(log.count, ends)) for log in logs)

    def sweep_until(self, condition, what):
        """Stand in for beat, so that the tests which do not call this prove they need no sweep."""

        def check():
            if time.monotonic() > self.swept + 0.5:
                self.swept = time.monotonic()
                with self.app.connection_for_write() as broker:
                    self.app.send_task("statekit.sweep", connection=broker, expires=5)
            return condition()

        return wait_until(check, what)
