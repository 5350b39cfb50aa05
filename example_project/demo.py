"""Migrates, seeds, and runs the web server, a Celery worker and beat until Ctrl-C."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

HOST = "127.0.0.1"
CELERY = ["-m", "celery", "--quiet", "--app", "config"]
ENVIRONMENT = {
    **os.environ,
    "DJANGO_SETTINGS_MODULE": "config.settings",
    "PYTHONWARNINGS": "ignore:You're running the worker with superuser privileges",
}
BANNER = """
django-statekit demo: http://{host}:{port}/
Login: demo   Password: demo

Check out an order that is ready to pay, then watch it expire on the first page, which lists more.
Ctrl-C stops everything.
"""


def choose_port() -> int:
    wanted = os.environ.get("PORT")
    for port in [wanted] if wanted else [8000, 0]:
        unusable = suppress(OSError, OverflowError, ValueError)
        with unusable, socket.create_server((HOST, int(port))) as probe:
            return probe.getsockname()[1]
    sys.exit(f"Cannot listen on PORT={wanted}. Choose a free port number, or unset PORT.")


def answers(port: int) -> bool:
    with closing(HTTPConnection(HOST, port, timeout=5)) as server:
        try:
            server.request("GET", "/admin/login/")
            return server.getresponse().status == 200
        except (OSError, HTTPException):
            return False


class Demo:
    def __init__(self) -> None:
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self.stopping = False

    def ask_to_stop(self, *_: object) -> None:
        self.stopping = True

    def pause(self) -> None:
        time.sleep(0.1)
        if self.stopping:
            sys.exit(0)

    def start(self, name: str, *arguments: str) -> None:
        self.children[name] = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=Path(__file__).parent,
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # Their banners. Logs and errors go to stderr.
        )

    def manage(self, command: str) -> None:
        print(f"Running {command}...", flush=True)
        self.start(command, "manage.py", command)
        while self.children[command].poll() is None:
            self.pause()
        if self.children.pop(command).returncode:
            sys.exit(f"manage.py {command} failed. Its error is above.")

    def watch(self) -> None:
        self.pause()
        for name, child in self.children.items():
            if child.poll() is not None:
                sys.exit(f"The {name} ended with status {child.returncode}, so the demo stops.")

    def run(self) -> None:
        port = choose_port()
        self.manage("migrate")
        self.manage("seed")
        self.start("web server", "manage.py", "runserver", "--noreload", f"{HOST}:{port}")
        # Threads, because Celery's default pool is unreliable on macOS.
        self.start("worker", *CELERY, "worker", "--pool=threads", "--concurrency=4")
        self.start("beat", *CELERY, "beat", "--scheduler=celery.beat:Scheduler")
        while not answers(port):
            self.watch()
        print(BANNER.format(host=HOST, port=port), flush=True)
        while True:
            self.watch()

    def stop(self) -> None:
        for child in self.children.values():
            child.terminate()
        for child in self.children.values():
            try:
                child.wait(5)
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()


if __name__ == "__main__":
    demo = Demo()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, demo.ask_to_stop)
    try:
        demo.run()
    finally:
        demo.stop()
