"""The shop's processes, and the faults that befall them."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

from . import ledger, sabotage
from .plan import CLOSER, SENDERS
from .processes import Process, Worker, celery
from .servers import BrokerNode

APP = "faults.shop.app"
_SKEWS = (0, 0, 20)
_FREEZE = 5  # longer than a lease
_QUIET = 20  # with no progress for this long, whatever is left is stuck
# A truck that is stuck goes on ticking, so its entries are no progress.
_PROGRESS = """
    SELECT COUNT(*) AS live,
        (SELECT COUNT(*) FROM django_statekit_entry WHERE machine <> 'shop.truck.state') AS entries
    FROM django_statekit_job WHERE status NOT IN ('applied', 'abandoned', 'failed')
"""


class Run:
    def __init__(self, stack, folder, database, broker, *, seed, orders, without):
        self.stack, self.folder, self.database, self.broker = stack, folder, database, broker
        self.first_node = stack.enter_context(BrokerNode(broker, folder))
        self.orders, self.without = orders, without
        self.dice = random.Random(seed)
        self.faults = Counter()
        self.ledger = folder / "ledger.jsonl"
        self.ledger.touch()
        self.env = {
            "DJANGO_SETTINGS_MODULE": "faults.shop.settings",
            "FAULTS_DATABASE": database.url,
            "FAULTS_BROKER": f"{self.first_node.url} {broker.url}",
            "FAULTS_LEDGER": str(self.ledger),
            "FAULTS_SEED": str(seed),
            "FAULTS_WITHOUT": without or "",
        }
        # A safety net only: a run takes a fraction of this.
        self.deadline = time.monotonic() + 240 + orders / 3

    def go(self):
        self.create_tables()
        self.start()
        faults = [
            self.kill_sender,
            self.kill_worker,
            self.kill_beat,
            self.freeze_worker,
            self.empty_broker,
            self.crash_database,
            self.stop_worker,
            self.fail_over,
        ]
        self.inflict(self.poison_timer)
        while len(self.faults) <= len(faults) or self.is_sending():
            for fault in self.dice.sample(faults, len(faults)):
                time.sleep(self.dice.uniform(1, 3))
                self.inflict(fault)
                if len(self.faults) > len(faults) and not self.is_sending():
                    break
        self.inflict(self.black_out)
        self.settle()

    def inflict(self, fault):
        name = fault.__name__.replace("_", " ")
        print(f"{time.time() - self.began:6.1f} s  {name}", flush=True)
        self.faults[name] += 1
        fault()
        self.supervise()

    def supervise(self):
        """Celery itself sometimes exits when it loses its broker."""
        for process in (*self.workers, self.beat):
            if not process.is_running():
                self.restart(process)

    def create_tables(self):
        seed = "from faults.shop.models import Depot; Depot.objects.create(pk=1)"
        migrate = "django.core.management.call_command('migrate', run_syncdb=True)"
        script = f"import django.core.management; django.setup(); {migrate}; {seed}"
        Process([sys.executable, "-c", script], self.folder / "setup.log", self.env).run()
        witness = f"stored_at {self.database.timestamp} DEFAULT {self.database.now}"
        self.database.query(f"ALTER TABLE django_statekit_entry ADD {witness}")
        if sql := sabotage.SQL.get(self.without):
            self.database.query(sql)

    def start(self):
        keep = self.stack.enter_context
        self.workers = []
        for n, skew in enumerate(_SKEWS):
            env, log = self.env | {"FAULTS_SKEW": str(skew or "")}, self.folder / f"worker{n}.log"
            self.workers.append(keep(Worker(APP, f"worker{n}", log, env, "-c", 2)))
        # The scheduler that keeps no file, which a kill could leave half written.
        beat = [*celery(APP), "beat", "-S", "celery.beat:Scheduler"]
        self.beat = keep(Process(beat, self.folder / "beat.log", self.env))
        for worker in self.workers:
            worker.ready()
        self.began = time.time()
        self.senders = [keep(self.sender(n)) for n in range(SENDERS)]

    def sender(self, n):
        command = [sys.executable, "-m", "faults.shop.sender", n, self.orders, self.began + 2]
        return Process(command, self.folder / f"sender{n}.log", self.env)

    def is_sending(self):
        self.check_time()
        for sender in self.senders:
            if sender.child.poll():
                raise RuntimeError(f"A sender failed:\n{sender.output()[-3000:]}")
        return any(sender.is_running() for sender in self.senders)

    def check_time(self):
        if time.monotonic() > self.deadline:
            raise TimeoutError("The run did not end within its time limit.")

    def restart(self, process, after=0.0):
        process.kill()
        time.sleep(after)
        process.start()

    def kill_sender(self):
        self.restart(self.dice.choice(self.senders))

    def kill_worker(self):
        self.restart(self.dice.choice(self.workers))

    def stop_worker(self):
        """As a deploy does. Its processes must start no call once they have had time to hear."""
        worker = self.dice.choice(self.workers)
        if " ready." in worker.output():
            worker.child.send_signal(signal.SIGTERM)
            ledger.write("stop", at=time.monotonic(), group=worker.child.pid, file=self.ledger)
            with suppress(subprocess.TimeoutExpired):
                worker.child.wait(_FREEZE * 2)
        self.restart(worker)

    def poison_timer(self):
        fuses = "Fuse.objects.bulk_create(Fuse(is_poisoned=n == 10) for n in range(20))"
        self.python(f"from faults.shop.models import Fuse; {fuses}")

    def fail_over(self):
        """The first URL in the list dies, and stays dead until this fault comes round again."""
        if self.first_node.is_running():
            self.first_node.kill()
        else:
            self.first_node.start()

    def python(self, script):
        command = [sys.executable, "-c", f"import {APP}; {script}"]
        Process(command, self.folder / "scripts.log", self.env).run()

    def kill_beat(self):
        self.restart(self.beat, after=1)

    def freeze_worker(self):
        worker = self.dice.choice(self.workers)
        worker.signal(signal.SIGSTOP)
        time.sleep(_FREEZE)
        worker.signal(signal.SIGCONT)

    def empty_broker(self):
        self.restart(self.broker, after=1)

    def crash_database(self):
        self.restart(self.database, after=1)

    def black_out(self):
        """Lose the last wake-ups. No later send will come to make up for them."""
        self.first_node.kill()
        for worker in self.workers:
            worker.kill()
        self.sender(CLOSER).run()
        self.restart(self.broker)
        for worker in self.workers:
            worker.start()
        for worker in self.workers:
            worker.ready()

    def settle(self):
        last, changed = None, time.monotonic()
        while time.monotonic() - changed < _QUIET:
            self.check_time()
            (progress,) = self.database.query(_PROGRESS)
            if not progress["live"]:
                return
            if progress != last:
                last, changed = progress, time.monotonic()
            time.sleep(0.5)
