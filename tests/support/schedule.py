"""The worker's tasks in this process, no more often than beat would send them."""

from alerts.diagnoses import diagnose_due
from alerts.pipeline import evaluate_due
from diagnosis import schedule
from heartbeat import pulse
from server.celery import SCHEDULE
from server.tasks import check_hosts


def run_tasks(now, seconds_left):
    """One tick of a wait. Every task runs in the last tick, which has no `seconds_left`."""
    pulse.record(schedule.COMPONENT, now)
    for name, task in {"check_hosts": check_hosts, "evaluate": evaluate_due, "diagnose": diagnose_due}.items():
        if seconds_left % SCHEDULE[name] == 0:
            task(now)
