"""Starts a server's commands from one process. Importing takes seconds of CPU, and a fork takes none."""

import json
import subprocess
import sys
import threading

import psutil

# Forks a command for each line of its input.
FORKER = """
import json, os, signal, sys
from server import tuning

tuning.reduce_garbage_collection()
os.environ["DJANGO_SETTINGS_MODULE"] = "server.settings"
import django
django.setup()
import celery.apps.beat, celery.apps.worker, celery.bin.celery, kombu.transport.redis
import server.cli, server.outage.watch, server.tasks, server.web.processes

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if pid := os.fork():
        print(pid, flush=True)
        continue
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(2, 1)
    sys.argv[1:] = json.loads(line)
    sys.exit(server.cli.main())
"""


class Forker:
    """It ends with its server, and so does all that it started."""

    def __init__(self, server):
        self.server, self.lock = server, threading.Lock()
        (server.folder / "data").mkdir(exist_ok=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with open(server.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", FORKER], env=server.env, cwd=server.folder, stderr=log, **pipes
            )
        server.processes.append(self.process)

    def spawn(self, arguments):
        with self.lock:
            print(json.dumps(arguments), file=self.process.stdin, flush=True)
            return psutil.Process(int(self.process.stdout.readline()))
