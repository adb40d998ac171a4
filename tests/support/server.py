"""Real Trainbeat processes."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import free_port, kill_tree, wait_for

SETTINGS = ("TRAINBEAT_", "DATABASE_URL", "REDIS_URL")  # the caller's may name a real database or chat


class Server:
    """`up()` runs all three processes; `spawn("worker")` and the like run one."""

    token = "admin-token-for-tests"
    password = "admin-password-for-tests"

    def __init__(self, folder, command=(sys.executable, "-P", "-m", "server"), **env):
        self.folder, self.command = Path(folder), list(command)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)},
            "TRAINBEAT_DATA_DIR": str(self.folder / "data"),
            "TRAINBEAT_PUBLIC_URL": self.url,
            "TRAINBEAT_ADMIN_TOKEN": self.token,
            "TRAINBEAT_ADMIN_PASSWORD": self.password,
            **env,
        }
        self.processes = []
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {self.token}"

    def spawn(self, *arguments):
        with open(self.folder / "log", "ab") as log:
            process = subprocess.Popen(
                [*self.command, *arguments], env=self.env, cwd=self.folder, stdout=log, stderr=log
            )
        self.processes.append(process)
        return process

    def run(self, *arguments):
        command = [*self.command, *arguments]
        return subprocess.run(command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=240)

    def up(self, *arguments):
        self.process = self.spawn("up", "--port", str(self.port), *arguments)
        wait_for(lambda: self.process.poll() is not None or self.answers("readyz"), 120, "the server to be ready")
        assert self.process.poll() is None, self.log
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
        (web,) = [child for child in psutil.Process(self.process.pid).children() if "web" in child.cmdline()]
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
