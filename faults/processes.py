"""Child processes that can be killed, frozen and started again."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


def wait_until(condition, what, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Process:
    """A command in a process group of its own, so that signals reach its children too."""

    def __init__(self, command, log, env=None, **options):
        self.command = [str(part) for part in command]
        self.log = Path(log)
        # These would override the broker that the caller has chosen.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CELERY_")}
        self.options = {"cwd": ROOT, "env": inherited | (env or {}), **options}
        self.child = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        with self.log.open("ab") as log:
            self.log_start = log.tell()
            self.child = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self.options,
            )
        return self

    def output(self):
        """What it has printed since it was last started."""
        return self.log.read_bytes()[self.log_start :].decode(errors="replace")

    def is_running(self):
        return self.child is not None and self.child.poll() is None

    def wait_for(self, condition, what):
        def check():
            if not self.is_running():
                raise RuntimeError(f"{' '.join(self.command)} ended:\n{self.output()[-3000:]}")
            return condition()

        wait_until(check, what)
        return self

    def run(self):
        """Run it to its end."""
        with self:
            if self.child.wait(timeout=120):
                raise RuntimeError(f"{' '.join(self.command)} failed:\n{self.output()[-3000:]}")
        return self.output()

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def kill(self):
        if self.child is not None:
            self.signal(signal.SIGKILL)
            self.child.wait()
            self.child = None


class Worker(Process):
    """A Celery worker."""

    def __init__(self, app, name, log, env, *arguments, pool="prefork"):
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        command = [*celery(app), "worker", "-P", pool, "-n", name, "-l", "info", *quiet]
        super().__init__([*command, *arguments], log, env | {"WORKER_NAME": name})

    def ready(self):
        return self.wait_for(lambda: " ready." in self.output(), "a worker to start")


def celery(app):
    return [sys.executable, "-m", "celery", "-A", app]
