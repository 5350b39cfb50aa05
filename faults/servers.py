"""Throwaway servers on loopback. Each keeps everything in the folder that it is given."""

import os
import shutil
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from .processes import Process, free_port

# Where Debian keeps programs that are not on an ordinary PATH.
_HIDDEN = ["/usr/lib/rabbitmq/bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]]


def program(name):
    path = os.pathsep.join(map(str, [*_HIDDEN, os.environ["PATH"], "/usr/sbin"]))
    if found := shutil.which(name, path=path):
        return found
    raise FileNotFoundError(f"{name} is not installed, or not on the PATH.")


class Server(Process):
    def start(self):
        super().start()
        return self.wait_for(self.answers, f"{type(self).__name__} to start")

    def answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True


class Database(Server):
    """Neither waits for the disk: only the server is killed, never the machine."""

    def __init__(self, folder):
        self.port, self.home = free_port(), folder / "database"
        self.data = self.home / "data"
        self.home.mkdir()
        options = {"cwd": self.home}
        if os.geteuid() == 0:
            # Neither server will run as root.
            folder.chmod(0o711)
            shutil.chown(self.home, "nobody")
            options["user"] = "nobody"
        install, serve = self.commands()
        Process(install, folder / "database.log", **options).run()
        super().__init__(serve, folder / "database.log", **options)

    def answers(self):
        with suppress(self.driver().OperationalError):
            self.connect().close()
            return True

    def query(self, sql):
        connection = self.connect()
        try:
            cursor = connection.cursor()
            cursor.execute(sql)
            names = [column[0] for column in cursor.description or ()]
            return [dict(zip(names, row, strict=True)) for row in cursor] if names else []
        finally:
            connection.close()


class PostgreSQL(Database):
    now = "CLOCK_TIMESTAMP()"
    timestamp = "timestamptz"

    def commands(self):
        self.url = f"postgres://shop@127.0.0.1:{self.port}/postgres"
        install = [program("initdb"), "-D", self.data, "-U", "shop", "-A", "trust", "--no-sync"]
        serve = [program("postgres"), "-D", self.data, "-p", self.port, "-h", "127.0.0.1"]
        return [*install, "-E", "UTF8", "--no-locale"], [*serve, "-k", "", "-F"]

    def driver(self):
        import psycopg

        return psycopg

    def connect(self):
        return self.driver().connect(self.url, autocommit=True)

    def kill(self):
        if self.is_running():
            # Its children leave the process group. This ends them too, with no checkpoint.
            self.signal(signal.SIGQUIT)
            self.child.wait()
        super().kill()


class MariaDB(Database):
    now = "(UTC_TIMESTAMP(6))"
    timestamp = "datetime(6)"

    def commands(self):
        self.url = f"mysql://root@127.0.0.1:{self.port}/test"
        own = ["--no-defaults", f"--datadir={self.data}", "--innodb-flush-log-at-trx-commit=2"]
        install = [program("mariadb-install-db"), *own, "--auth-root-authentication-method=normal"]
        listen = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.home}/socket"]
        return install, [program("mariadbd"), *own, *listen, "--character-set-server=utf8mb4"]

    def driver(self):
        import MySQLdb

        return MySQLdb

    def connect(self):
        address = {"host": "127.0.0.1", "port": self.port, "user": "root", "database": "test"}
        return self.driver().connect(**address, autocommit=True)


class Redis(Server):
    """It saves nothing, so it always starts empty."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        command = [program("redis-server"), "--port", self.port, "--bind", "127.0.0.1"]
        super().__init__([*command, "--save", ""], folder / "redis.log", cwd=folder)


class RabbitMQ(Server):
    """It always starts empty, and has a port mapper of its own."""

    def __init__(self, folder):
        self.port, mapper_port, self.home = free_port(), free_port(), folder / "rabbitmq"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        self.home.mkdir()
        (self.home / "rabbitmq.conf").write_text(f"listeners.tcp.only = 127.0.0.1:{self.port}\n")
        (self.home / "plugins").write_text("[].\n")
        (self.home / "env.conf").touch()
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        env = {
            "HOME": self.home,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": mapper_port,
            "ERL_FLAGS": f"-start_epmd false {loopback}",
            "RABBITMQ_NODENAME": f"faults{self.port}@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.home / "env.conf",
            "RABBITMQ_CONFIG_FILE": self.home / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.home / "plugins",
            "RABBITMQ_MNESIA_BASE": self.home / "data",
            "RABBITMQ_LOG_BASE": self.home / "logs",
        }
        env, log = {name: str(value) for name, value in env.items()}, folder / "rabbitmq.log"
        self.mapper = Process([program("epmd")], log, env, cwd=self.home)
        super().__init__([program("rabbitmq-server")], log, env, cwd=self.home)

    def start(self):
        shutil.rmtree(self.home / "data", ignore_errors=True)
        self.mapper.start()
        return super().start()

    def kill(self):
        super().kill()
        self.mapper.kill()


class BrokerNode(Server):
    """Another way in to a broker, which can die while the broker lives."""

    def __init__(self, broker, folder):
        self.port = free_port()
        self.url = broker.url.replace(f":{broker.port}/", f":{self.port}/")
        command = [sys.executable, "-m", "faults.relay", self.port, broker.port]
        super().__init__(command, folder / "relay.log")


DATABASES = {"postgresql": PostgreSQL, "mariadb": MariaDB}
BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
