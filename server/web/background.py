"""What each web worker does beside answering requests."""

import logging
import os
import threading
import time
from contextlib import suppress

import requests
from django.conf import settings
from django.db import connection

from heartbeat import database, pulse, signals, waiting_pings
from server import health
from server.celery import app
from server.web.ingest import dispatcher, serving_routine

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_WAKEUPS, SECONDS_BETWEEN_QUEUE_CHECKS = 1, 3


def start(local_url: str) -> None:
    threading.Thread(target=_wake_workers, name="wakeups", daemon=True).start()
    threading.Thread(target=_report_full_disk, name="disk", daemon=True).start()
    threading.Thread(target=_report_waiting_pings, name="queue", daemon=True).start()
    threading.Thread(target=_send_pulses, args=(local_url,), name="pulse", daemon=True).start()


def _wake_workers() -> None:
    """Have a Celery worker evaluate new heartbeats at once, rather than at its next scheduled pass."""
    arrived = threading.Event()

    def note_arrival(**_: object) -> None:
        if not serving_routine.get():  # a pass costs much, however little it has to judge
            arrived.set()

    signals.received.connect(note_arrival, weak=False)  # a request never waits on the broker
    while arrived.wait():
        arrived.clear()
        try:
            app.send_task("evaluate", expires=5)
        except Exception as error:  # the scheduled pass does the same work, and /readyz shows a dead broker
            logger.info("Could not wake a worker: %s", error)
        time.sleep(SECONDS_BETWEEN_WAKEUPS)


def _report_full_disk() -> None:
    """Recording a pulse does so too, but every pulse may go to another worker, as they share the port."""
    while database.found_full.wait():
        with suppress(*database.OUTAGE):
            pulse.report_full_disk(time.time())
        connection.close()
        time.sleep(1)


def _report_waiting_pings() -> None:
    while True:
        for token, run_names in dispatcher.runs_kept_waiting(pulse.OUTAGE_SECONDS).items():
            with suppress(*database.OUTAGE):
                waiting_pings.record(token, run_names, time.time())
        connection.close()
        time.sleep(SECONDS_BETWEEN_QUEUE_CHECKS)


def _send_pulses(local_url: str) -> None:
    """Post to ourselves every second, over the same port, threads and database as a job would."""
    url, headers = f"{settings.PULSE_URL or local_url}/pulse", {health.PULSE_HEADER: health.pulse_secret()}
    session, failures = requests.Session(), 0
    session.trust_env = False  # a proxy for the outside world does not lead back here
    session.verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or True
    while True:
        try:
            session.post(url, headers=headers, timeout=10).raise_for_status()
            failures = 0
        except OSError as error:  # a failed request, or a CA bundle that cannot be read
            failures += 1
            if failures == pulse.OUTAGE_SECONDS:
                logger.error("Ingest does not answer our own pulse, so stalls are not being judged: %s", error)
        time.sleep(1)
