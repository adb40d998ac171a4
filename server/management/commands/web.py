import os
from argparse import ArgumentParser
from functools import partial
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand
from granian import Granian
from granian.constants import HTTPModes, Interfaces
from granian.log import LogLevels

from server import listening, nudge, pulse, stalled_bodies, tuning
from server.wsgi import application


class Command(BaseCommand):
    help = "Serve the API and the dashboard."

    def add_arguments(self, parser: ArgumentParser) -> None:
        listening.add_arguments(parser)

    def handle(self, *args: Any, host: str, port: int, **options: Any) -> None:
        address = listening.claim(host, port)
        tuning.allow_many_connections()
        os.chdir("/")  # granian puts the current directory on the import path
        server = Granian(
            "server.wsgi:application",
            address=address.ip,
            port=port,
            interface=Interfaces.WSGI,
            http=HTTPModes.http1,
            websockets=False,
            workers=settings.WEB_WORKERS,
            # More threads only fight over the interpreter, and on SQLite end in "database is locked".
            blocking_threads=4,
            backlog=4096,
            backpressure=4096,
            respawn_failed_workers=True,
            workers_kill_timeout=3,
            log_level=LogLevels.error,
        )
        server.serve(target_loader=partial(_start_worker, address), wrap_loader=False)


def _start_worker(address: listening.Address) -> Any:
    nudge.start()
    pulse.start(address.local_url)
    stalled_bodies.start(address.port)
    tuning.collect_garbage_less()
    return application
