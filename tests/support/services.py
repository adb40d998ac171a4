"""Real Postgres and Redis servers of our own, on free ports of this machine."""

import glob
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import redis

TOOLS = Path(__file__).parents[2] / ".tools"


def find_program(name):
    # Debian keeps Postgres's programs off the path.
    postgres = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    folders = [*postgres, os.environ["PATH"], "/usr/sbin", f"{TOOLS}/conda/bin", f"{TOOLS}/kubernetes/bin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def uv(*arguments, check=True):
    result = subprocess.run([sys.executable, "-m", "uv", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0 or not check, result.stderr
    return result.stdout.strip()


def free_port():
    """A port below the kernel's own range, so that no other test's outgoing connection takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, seconds=60, what=None):
    """Poll until `condition()` gives something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what or condition}")
        time.sleep(min(0.05 + waited / 10, 0.5))  # asking takes CPU from what is awaited
    return result


def kill_tree(process):
    """SIGKILL a process that we started, and everything that it started."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        parent.suspend()  # so that it starts no more
        members = [*parent.children(recursive=True), parent]
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for member in members:  # until each has let go of its port and its memory
            with suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE or member.num_threads() > 1:
                    time.sleep(0.002)
    process.wait()


class Service:
    process = None
    user = None

    def __init__(self, parent=None):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="trainbeat-service-", dir=parent))

    def start(self):
        def ready():
            if self.process is None or self.process.poll() is not None:
                with open(self.folder / "log", "ab") as log:
                    self.process = subprocess.Popen(
                        self.command(), cwd=self.folder, user=self.user, stdout=log, stderr=log
                    )
            return self.answers()

        wait_for(ready, what=f"{type(self).__name__} to start")
        return self

    def kill(self):
        if self.process and self.process.poll() is None:
            kill_tree(self.process)

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


class Postgres(Service):
    stop_signal = signal.SIGQUIT

    def __init__(self, durable=False, parent=None):
        super().__init__(parent)
        self.durable, self.numbers = durable, itertools.count(1)
        if os.geteuid() == 0:  # Postgres refuses to run as root
            self.user = "nobody"
            shutil.chown(self.folder, self.user)
        command = [find_program("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale"]
        subprocess.run([*command, "--no-sync"], cwd=self.folder, user=self.user, check=True, capture_output=True)

    def command(self):
        options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "200", *([] if self.durable else ["-F"])]
        return [find_program("postgres"), "-D", "data", *options]

    def url(self, name="postgres"):
        return f"postgres://postgres@127.0.0.1:{self.port}/{name}"

    def answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True

    def new_database(self):
        name = f"database_{next(self.numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class Redis(Service):
    stop_signal = signal.SIGTERM

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [find_program("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]

    def client(self):
        return redis.Redis.from_url(self.url)

    def answers(self):
        with suppress(OSError, redis.RedisError), socket.create_connection(("127.0.0.1", self.port), 1):
            return self.client().ping()


class PgBouncer(Service):
    stop_signal = signal.SIGQUIT

    def __init__(self, postgres, pool_mode):
        super().__init__()
        self.user = postgres.user
        self.folder.chmod(0o755)
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {pool_mode}\n"
        )

    url, answers = Postgres.url, Postgres.answers

    def command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]
