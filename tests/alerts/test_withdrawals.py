"""A newcomer that turns out not to be the run's restart costs the run no page."""

import pytest

from alerts.judge.layers import save_rules
from alerts.models import Alert, Channel, Delivery
from heartbeat import lifecycle
from tests.support.jobs import START, fetch_run
from tests.support.launches import Launch, alerts_at

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def firing_at(at):
    return sorted((run, rule) for run, rule, state in alerts_at(at) if state == "firing")


def evaluate_slowly(at, name="e", keyed=True):
    """An evaluator that loads for so long that the worker takes it for a restart."""
    evaluator = Launch(name, keyed)
    for seconds in range(0, 60, 10):
        evaluator.ping(at + seconds)
        alerts_at(at + seconds)
    evaluator.post(at + 60, {"step": 60, "eval_acc": 1})
    evaluator.end(at + 61)


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.twice
def test_a_crash_that_a_slow_evaluator_seemed_to_end_pages_again_until_the_real_restart(keyed):
    Channel.objects.create(name="hook", kind="webhook", url="http://127.0.0.1:9/")
    Launch("a", keyed).train(0, 0, 99).end(1, "failed", "KeyError: 'labels'")
    alerts_at(1)
    evaluate_slowly(100, keyed=keyed)
    assert alerts_at(200) == alerts_at(10**5) == [("llama", "crash", "restarted"), ("llama", "crash", "firing")]
    first, again = Alert.objects.order_by("id").values_list("summary", "detail", "hosts", "since", "attempt")
    assert first == again
    assert Delivery.objects.filter(kind="alert", alert__state="firing").count() == 1
    Launch("b", keyed).train(10**5, 90)
    assert firing_at(10**5) == []


def test_an_alert_whose_rule_was_turned_off_meanwhile_stays_resolved():
    Launch("a").train(0, 0, 99).end(1, "failed")
    evaluator = Launch("e").ping(100)
    alerts_at(140)
    save_rules({"crash": False})
    evaluator.post(141, {"step": 60, "eval_acc": 1}, {"msg_type": "end", "status": "finished"})
    assert alerts_at(141) == [("llama", "crash", "restarted")]


def test_a_job_that_gets_its_run_back_has_its_alerts_and_its_rules_state_again():
    first = Launch("a", rules={"plateau": {"metric": "val_loss", "mode": "min"}}).train(0, 0, 9)
    first.post(1, *[{"step": step, "loss": "NaN", "val_loss": step} for step in (10, 11, 12)])
    assert firing_at(1) == [("llama", "nan")]
    Launch("b").train(5, 0, 4)
    assert firing_at(20) == []
    first.post(21, {"step": 13, "val_loss": 13})
    assert firing_at(21) == [("llama", "nan"), ("llama", "plateau")]


def test_evaluators_between_the_attempts_of_a_crash_loop_do_not_hide_it():
    for number in range(4):
        Launch(f"a{number}").train(200 * number, 0, 99).end(200 * number + 1, "failed")
        alerts_at(200 * number + 1)
        evaluate_slowly(200 * number + 10, f"e{number}")
    assert firing_at(800) == [("llama", "crash"), ("llama", "restart_loop")]


@pytest.mark.twice
def test_an_evaluator_is_not_the_start_that_was_announced():
    Launch("a").train(0, 0, 99).end(1, "terminated")
    lifecycle.expect("a100", "llama", 5000, START + 2)
    alerts_at(2)
    evaluate_slowly(100)
    assert (fetch_run().state, firing_at(5001), firing_at(5002)) == ("expected", [], [("llama", "absent")])


@pytest.mark.parametrize("keyed", [True, False])
def test_a_job_that_is_killed_and_started_again_every_few_seconds_pages(keyed):
    for at in range(0, 45, 5):
        Launch(f"a{at}", keyed).train(at, 0, 3)
        alerts_at(at + 1)
    assert firing_at(42) == [("llama", "restart_loop")]


def submit(job_id, at, first, last, status="failed"):
    job = Launch(str(job_id), run=f"train-{job_id}", job_id=str(job_id), job_name="train", config={"lr": 1})
    job.ping(at)
    alerts_at(at)
    job.train(at + 1, first, last)
    return job.end(at + 2, status) if status else job


def test_a_crash_loop_is_counted_across_resubmissions():
    submit(1, 0, 0, 800)
    for job_id in (2, 3, 4):
        assert firing_at(100 * job_id - 1) == [(f"train-{job_id - 1}", "crash")]
        submit(job_id, 100 * job_id, 500, 560)
    assert firing_at(410) == [("train-4", "crash"), ("train-4", "restart_loop")]
    submit(5, 500, 500, 801, status="")
    assert firing_at(502) == []


def test_resubmissions_that_get_further_are_no_loop():
    for job_id in range(6):
        submit(job_id, 100 * job_id, 50 * job_id, 50 * job_id + 60)
        assert firing_at(100 * job_id + 3) == [(f"train-{job_id}", "crash")]


@pytest.mark.twice
def test_a_fork_of_a_job_that_is_still_running_does_not_continue_it():
    submit(1, 0, 0, 800, status="").ping(100, step=800)
    assert submit(2, 101, 500, 510, status="").run.continues is None
