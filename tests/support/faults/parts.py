"""What is killed. Each part can `start`, be killed, and say whether it has worked since it last started."""

import time
from contextlib import suppress

import psycopg

from tests.support.services import kill_tree


class Vitals:
    """When the workers last finished each task."""

    def __init__(self, database_url):
        self.url, self.connection = database_url, None

    def worked_since(self, components, since):
        with suppress(psycopg.OperationalError):
            if self.connection is None or self.connection.closed:
                self.connection = psycopg.connect(self.url, autocommit=True)
            sql = "SELECT 1 FROM heartbeat_vital WHERE name = ANY(%s) AND at > %s"
            return bool(self.connection.execute(sql, [list(components), since]).fetchall())

    def close(self):
        if self.connection:
            self.connection.close()


class Command:
    """Web, worker or beat. `worked` tells whether it has done any work since a given time."""

    def __init__(self, server, arguments, worked):
        self.server, self.arguments, self.worked = server, arguments, worked

    def start(self):
        self.process, self.started = self.server.fork(*self.arguments), time.time()
        return self

    def has_worked(self):
        assert self.process.is_running(), f"{self.arguments[0]} ended by itself:\n{self.server.log[-3000:]}"
        return self.worked(self.started)

    def kill(self):
        kill_tree(self.process)


class Store:
    """Postgres or Redis."""

    def __init__(self, service, worked):
        self.service, self.worked, self.started = service, worked, time.time()

    def start(self):
        self.service.start()
        self.started = time.time()
        return self

    def has_worked(self):
        return self.worked(self.started)

    def kill(self):
        self.service.kill()


class Monitors:
    """Nothing restarts a monitor. Its job goes on without it for a while, and the next job has one of its own."""

    def __init__(self, jobs):
        self.jobs, self.victim = jobs, None

    def start(self):
        return self

    def has_worked(self):
        found = ((job, job.monitor()) for job in self.jobs.running if job.was_heard and not job.is_ending)
        self.victim = next(((job, monitor) for job, monitor in found if monitor), None)
        return self.victim is not None

    def kill(self):
        job, monitor = self.victim
        monitor.kill()
        job.end()
