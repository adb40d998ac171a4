"""Real Trainbeat processes."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import psycopg
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support import migrated
from tests.support.forker import Forker
from tests.support.services import free_port, kill_tree, wait_for

# Variables that a server does not inherit. The caller's may name a real database or chat, or slow every start.
NOT_INHERITED = ("TRAINBEAT_", "DATABASE_URL", "REDIS_URL", "PYTHONDONTWRITEBYTECODE")
COMMAND = (sys.executable, "-P", "-m", "server")
DATABASE_FILE = Path("data", "trainbeat.sqlite3")


def _run_setup(**env):
    folder = tempfile.mkdtemp(prefix="trainbeat-template-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    server = Server(folder, **env)
    if "DATABASE_URL" not in env:
        (server.folder / DATABASE_FILE).parent.mkdir()
        migrated.make_sqlite(server.folder / DATABASE_FILE)
    result = server.run("setup")
    assert result.returncode == 0, result.stderr
    return server.folder


@cache
def _sqlite_template():
    """A database that has been set up, once for this process."""
    return _run_setup() / DATABASE_FILE


def _copy_postgres_template(url):
    cluster, _, name = url.rpartition("/")
    with psycopg.connect(url) as connection:
        if connection.execute("SELECT to_regclass('django_migrations')").fetchone()[0]:
            return
    with psycopg.connect(f"{cluster}/postgres", autocommit=True) as connection:
        if not connection.execute("SELECT 1 FROM pg_database WHERE datname = 'template'").fetchone():
            migrated.make_postgres(cluster, "template")
            _run_setup(DATABASE_URL=f"{cluster}/template")
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
        connection.execute(f"CREATE DATABASE {name} TEMPLATE template")


class Server:
    """`start()` and `up()` run every part, and `web()` only that one. `spawn("worker")` and the like run any one."""

    token = "admin-token-for-tests"
    password = "admin-password-for-tests"

    def __init__(self, folder, command=COMMAND, **env):
        self.folder, self.command = Path(folder), list(command)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)},
            "TRAINBEAT_DATA_DIR": str(self.folder / "data"),
            "TRAINBEAT_PUBLIC_URL": self.url,
            "TRAINBEAT_ADMIN_TOKEN": self.token,
            "TRAINBEAT_ADMIN_PASSWORD": self.password,
            **env,
        }
        self.processes, self.forker, self.forked_web = [], None, None
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {self.token}"

    def spawn(self, *arguments):
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                [*self.command, *arguments], env=self.env, cwd=self.folder, stdout=log, stderr=log
            )
        self.processes.append(process)
        return process

    def fork(self, *arguments):
        """Like `spawn`, but the commands share one import. Returns a psutil.Process, which has no exit status."""
        if self.forker is None or self.forker.process.poll() is not None:
            self.forker = Forker(self)
        return self.forker.spawn(arguments)

    def run(self, *arguments):
        command = [*self.command, *arguments]
        return subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=240)

    def set_up(self):
        """Leave a new database as the `setup` command would, by copying a template. A used one is left alone."""
        if url := self.env.get("DATABASE_URL"):
            _copy_postgres_template(url)
        elif not (path := self.folder / DATABASE_FILE).exists():
            path.parent.mkdir(exist_ok=True)
            shutil.copy(_sqlite_template(), path)
        return self

    def start(self):
        """Run the processes that `up` would, for a third of the CPU. Nothing restarts one that dies."""
        self.set_up()
        self.forked_web = self.fork("web", "--port", str(self.port))
        parts = [self.forked_web, self.fork("beat")]
        parts += [self.fork("worker", "--queue", queue) for queue in ("main", "diagnosis")]
        self.process = self.forker.process
        return self._wait_until_it_answers("readyz", lambda: all(part.is_running() for part in parts))

    def up(self, *arguments, from_template=True):
        """Run the `up` command itself."""
        if from_template:
            self.set_up()
        return self._start("readyz", "up", *arguments)

    def web(self):
        return self.set_up()._start("healthz", "web")

    def _start(self, route, *arguments):
        self.process = self.spawn(*arguments, "--port", str(self.port))
        return self._wait_until_it_answers(route, lambda: self.process.poll() is None)

    def _wait_until_it_answers(self, route, is_alive):
        wait_for(lambda: not is_alive() or self.answers(route), 240, "the server to be ready")
        assert is_alive(), self.log
        return self

    def answers(self, route="healthz"):
        with suppress(requests.RequestException):
            return requests.get(f"{self.url}/{route}", timeout=5).ok

    @property
    def log(self):
        path = self.folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def client_env(self):
        """What a job needs in order to post here."""
        spool = str(self.folder / "spool")
        return {"TRAINBEAT_URL": self.url, "TRAINBEAT_TOKEN": self.token, "TRAINBEAT_SPOOL_DIR": spool}

    def get(self, route, **query):
        reply = self.session.get(f"{self.url}/api/v1/{route}", params=query, timeout=60)
        assert reply.ok, reply.text
        return reply.json()

    def post(self, route, body=None):
        reply = self.session.post(f"{self.url}/api/v1/{route}", json=body, timeout=60)
        assert reply.ok, reply.text
        return reply.json()

    def log_in(self, password=password):
        browser = requests.Session()
        browser.get(f"{self.url}/login")
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": browser.cookies["csrftoken"]}
        browser.post(f"{self.url}/login", data=form)
        return browser

    def web_workers(self):
        if self.forked_web and self.forked_web.is_running():
            return self.forked_web.children()
        first = psutil.Process(self.process.pid)
        web = next(process for process in (first, *first.children()) if "web" in process.cmdline())
        return web.children()

    def figures(self):
        """Those of /metrics that have no labels."""
        families = text_string_to_metric_families(self.session.get(f"{self.url}/metrics", timeout=60).text)
        samples = [sample for family in families for sample in family.samples if not sample.labels]
        return {sample.name.removeprefix("trainbeat_"): sample.value for sample in samples}

    def find_run(self, name):
        return next(iter(self.get("runs", name=name)["results"]), None)

    def series(self, run_id, name, **query):
        return self.get(f"runs/{run_id}/series", name=name, **query)["series"]

    def alerts(self, run_id, **query):
        return self.get("alerts", run=run_id, **query)["results"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            if process.poll() is None:
                kill_tree(process)
