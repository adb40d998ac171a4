"""Steps of the server's clock, with ingest, rules and outbox in one process on a clock that the tests move."""

import time

import pytest

from alerts.models import Alert, Channel, Delivery, Silence
from alerts.notify import notifier, silences
from alerts.pipeline import evaluate_due
from heartbeat import lifecycle, pulse
from heartbeat.access import Actor
from server import clock, health
from tests.support.feishu import Feishu
from tests.support.jobs import START, fetch_run, send

pytestmark = pytest.mark.once
HOUR = 3600
OPERATOR = Actor("olga", "operator", username="olga")


class Machine:
    """A server of two processes, and one job whose own clock is right."""

    def __init__(self):
        self.elapsed, self.error, self.step = 0, 0, 0
        self.rules = {"stall": {"after": 20}, "max_duration": {"after": 1800}}
        self.restart()

    def wall(self):
        return START + self.elapsed + self.error

    def restart(self):
        self.web, self.worker = (clock.StepDetector(self.wall, lambda: self.elapsed) for _ in range(2))

    def run(self, seconds, job="working"):
        for _ in range(seconds):
            self.elapsed += 1
            pulse.record(pulse.INGEST, self.web.now())
            if job:
                self.step += job == "working"
                ping = {"msg_type": "ping", "step": self.step, "time": START + self.elapsed}
                send(ping, now=self.wall(), process="p", rules=self.rules)
            evaluate_due(self.worker.now())
            for channel_id in notifier.due_channels(self.wall()):
                notifier.serve(channel_id, self.wall)

    def seconds_to_card(self, job="hung"):
        began, before = self.elapsed, len(self.bot.messages)
        while len(self.bot.messages) == before and self.elapsed < began + 100:
            self.run(1, job)
        return self.elapsed - began


@pytest.fixture
def machine(db, settings):
    machine = Machine()
    with Feishu(machine.wall) as feishu:
        machine.bot = feishu.bot()
        settings.FEISHU_WEBHOOK, settings.FEISHU_SECRET = machine.bot.url, machine.bot.secret
        machine.run(5)
        yield machine


@pytest.mark.parametrize("step", [-60, -HOUR, 60, HOUR])
def test_a_hang_that_spans_a_step_is_paged_at_its_limit(machine, step):
    machine.run(12, "hung")
    machine.error += step
    assert machine.seconds_to_card() == 8
    assert [(alert.rule, alert.cause, alert.opened - alert.since) for alert in Alert.objects.all()] == [
        ("stall", "hung", 20)
    ]


@pytest.mark.parametrize("restart_ahead", [False, True])
@pytest.mark.parametrize("restart_back", [False, True])
def test_after_an_hour_ahead_and_back_a_healthy_run_is_left_alone_and_a_hang_is_found(
    machine, restart_ahead, restart_back
):
    if restart_ahead:
        machine.rules = {"max_duration": {"after": 2 * HOUR}}  # the hour cannot be told from an outage
        machine.run(1)
    for error, restart in [(HOUR, restart_ahead), (0, restart_back)]:
        machine.error = error
        if restart:
            machine.restart()
        machine.run(4)
    assert not Alert.objects.exists()
    assert fetch_run().attempt.started == pytest.approx(START, abs=3)
    assert machine.seconds_to_card() == 20


def test_a_heartbeat_stored_before_the_step_is_noticed_is_not_made_old(machine):
    machine.error -= 600
    send({"step": 1, "loss": 1}, now=machine.wall(), run="new", rules={"stall": {"after": 20}})
    machine.run(15)
    assert not Alert.objects.exists()


def test_a_heartbeat_that_read_the_old_clock_and_is_stored_late_holds_no_stall_up_for_long(machine):
    old = machine.wall()
    machine.error -= HOUR
    machine.run(1)
    send({"msg_type": "ping", "step": machine.step + 1}, now=old, process="p")
    assert 20 <= machine.seconds_to_card() <= 20 + clock.SETTLE_SECONDS


@pytest.mark.parametrize("step", [-HOUR, HOUR])
@pytest.mark.twice
def test_reminders_retries_leases_and_announcements_keep_their_waits(machine, step):
    machine.seconds_to_card()
    lifecycle.expect("default", "later", 600, machine.wall())
    Channel.objects.update(retry_at=machine.wall() + 30, leased_until=machine.wall() + 20)

    def waits():
        channel, reminder = Channel.objects.get(), Delivery.objects.get(kind="reminder")
        times = channel.retry_at, channel.leased_until, reminder.due, fetch_run("later").expected_by
        return [time - machine.wall() for time in times]

    before = waits()
    machine.error += step
    machine.run(1, "hung")
    assert waits() == [wait - 1 for wait in before]


@pytest.mark.twice
def test_a_silence_keeps_its_length_an_ended_one_stays_ended_and_a_booked_one_keeps_its_time(machine):
    def silence(starts, ends):
        now = machine.wall()
        return silences.create_silence(OPERATOR, now, starts=now + starts, ends=now + ends, run=fetch_run())

    active, ended, booked = silence(0, 600), silence(0, 600), silence(1200, 1800)
    machine.run(5)
    silences.end_silence(ended, machine.wall())
    for machine.error in (HOUR, 0, -HOUR):
        machine.run(5)
        assert silences.active(machine.wall()) == [active]
        assert Silence.objects.get(pk=active.pk).ends == active.ends + machine.error
        assert Silence.objects.get(pk=booked.pk).starts == booked.starts


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.twice
def test_old_data_is_not_deleted_just_after_the_clock_has_jumped(machine, restart):
    machine.error = 365 * 24 * HOUR
    if restart:
        machine.restart()
    machine.run(2, job=None)
    machine.elapsed += 60  # a short outage does not end the distrust
    machine.run(2, job=None)
    assert clock.trusted_time(machine.wall()) == pytest.approx(START + machine.elapsed, abs=2)
    assert clock.trusted_time(machine.wall() + HOUR) == machine.wall() + HOUR


def test_a_machine_whose_clock_lags_for_good_pages_no_healthy_run(machine):
    machine.worker = clock.StepDetector(lambda: machine.wall() - 8, lambda: machine.elapsed)
    machine.run(60)
    assert not Alert.objects.exists()
    assert fetch_run().attempt.started > START - 10


@pytest.mark.twice
def test_readyz_fails_while_the_health_records_lie_in_the_future(db, client):
    for name in health.COMPONENTS:
        pulse.record(name, time.time() + HOUR)
    reply = client.get("/readyz")
    assert (reply.status_code, "in the future" in reply.json()["detail"]) == (503, True)
    clock.StepDetector().now()
    assert client.get("/readyz").status_code == 200


@pytest.mark.parametrize("step", [-HOUR, HOUR])
def test_a_step_while_a_newcomer_has_the_run_neither_hastens_nor_delays_the_old_jobs_page(machine, step):
    machine.run(1, job=None)
    send({"step": 0, "loss": 1}, now=machine.wall(), process="q", launch="q", rules={"stall": False})
    machine.run(13, job=None)
    machine.error += step
    machine.run(1, job=None)
    assert machine.seconds_to_card() == 5
    assert [(alert.run.name, alert.cause) for alert in Alert.objects.all()] == [("llama", "hung")]
