"""What pages and what resolves around rewinds, reruns, evaluators, time limits and resubmitted jobs."""

import math

import pytest

from alerts.judge.layers import save_rules
from alerts.models import Alert, Channel, Delivery, Route
from tests.alerts.test_engine import alerts_at, end, loss, ping, post, summary
from tests.support.jobs import fetch_run

pytestmark = [pytest.mark.django_db, pytest.mark.once]


def curve(steps, **more):
    return [loss(step, 0.3 + 2 * math.exp(-step / 60), **more) for step in steps]


def beginnings():
    return list(fetch_run().attempts.order_by("number").values_list("began", flat=True))


def launch(number, *heartbeats, **envelope):
    """One start of a job, 100 s after the last."""
    post(100 * number, *heartbeats, process=f"p{number}-", launch=f"job#{number}", **envelope)
    return [state for rule, _, state in alerts_at(100 * number) if rule == "restart_loop"]


@pytest.mark.parametrize("size", [70, 900])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.twice
def test_folds_page_nobody(ranks, size):
    logs = curve(range(300)) * 6
    for at, start in enumerate(range(0, len(logs), size)):
        for rank in range(ranks):
            post(at, *logs[start : start + size], rank=rank, world_size=ranks)
        assert alerts_at(at) == []
    assert beginnings() == ["first", *["rewind"] * 5]


@pytest.mark.parametrize("again", [range(100), range(280, 380)], ids=["fold", "rollback"])
@pytest.mark.parametrize(("values", "rule"), [([50] * 9, "divergence"), (["NaN"], "nan")])
def test_a_real_fault_after_a_rewind_pages(again, values, rule):
    post(0, *curve(range(300)), *curve(again))
    assert alerts_at(0) == [] and beginnings() == ["first", "rewind"]
    post(1, *(loss(step, value) for step, value in enumerate(values, again.stop)))
    assert (rule, rule, "firing") in alerts_at(1)


@pytest.mark.parametrize(("then", "began"), [(range(20, 60), ["first", "rewind"]), ([20, *range(300, 340)], ["first"])])
def test_neither_a_rollback_nor_a_late_value_pages_when_values_come_one_at_a_time(then, began):
    post(0, *curve(range(300)))
    for at, heartbeat in enumerate(curve(then), 1):
        post(at, heartbeat)
    assert (alerts_at(at), beginnings()) == ([], began)


def test_a_curriculums_stages_page_nobody_and_all_their_steps_count(api):
    for stage in range(3):
        post(stage, *(one | {"step": 300 * stage + one["step"]} for one in curve(range(300), stage=stage)))
        assert alerts_at(stage) == []
    history = api.get(f"/api/v1/runs/{fetch_run().pk}").json()["history"]
    assert [(one["step"], one["discarded_from"]) for one in history] == [(299, 300), (599, 600), (899, None)]


def test_a_nan_ends_with_its_trial_and_the_next_trials_own_pages():
    post(0, *curve(range(50)), loss(50, "NaN"))
    alerts_at(0)
    post(1, *curve(range(5)), loss(5, "NaN"))
    assert alerts_at(1) == [("nan", "nan", "ended"), ("nan", "nan", "firing")]


def test_a_job_that_hangs_right_after_a_rewind_gets_no_time_to_start_up():
    post(0, *curve(range(300)), ping(299))
    post(1, *curve([0]), ping(0))
    for at in range(20, 1201, 20):
        post(at, ping(0))
    assert alerts_at(1200) == []
    assert alerts_at(1201) == [("stall", "hung", "firing")]
    assert summary().startswith("Hung at step 0")


def test_alerts_about_the_machine_and_the_clock_last_through_a_rewind():
    save_rules({"hot": {"type": "threshold", "metric": "heat", "above": 85}, "max_duration": {"after": 30}})
    for at in (0, 10, 20):
        post(at, *curve(range(100), heat=90))
        assert alerts_at(at) == [("hot", "threshold", "firing")]
    assert alerts_at(30)[1:] == [("max_duration", "max_duration", "firing")]


@pytest.mark.twice
def test_a_job_of_folds_sends_one_started_card_and_one_finished_card():
    channel = Channel.objects.create(name="team", kind="webhook", url="http://127.0.0.1:9/hook")
    Route.objects.create(name="all", notices=["started", "finished"]).channels.add(channel)
    for at in range(3):
        post(at, *curve(range(100)))
        alerts_at(at)
    post(3, end("finished"))
    alerts_at(3)
    post(4, {"step": 50, "eval_acc": 0.7}, end("finished"), process="eval", evaluator=True)
    alerts_at(4)
    assert list(Delivery.objects.order_by("id").values_list("kind", flat=True)) == ["started", "finished"]


@pytest.mark.parametrize("status", ["finished", "stopped", "failed"])
def test_a_new_job_under_an_old_name_that_resumes_with_progress_is_no_restart_loop(status):
    launch(0, *curve([0, 5000]), end(status))
    for number in range(1, 7):
        assert launch(number, *curve([number * 100 - 100, number * 100]), end("terminated")) == []


def test_reruns_of_a_finished_job_are_no_restart_loop():
    assert [launch(number, *curve([0, 99]), end("finished")) for number in range(5)] == [[]] * 5


def test_a_job_of_folds_that_is_preempted_again_and_again_is_no_restart_loop():
    for number in range(5):
        assert launch(number, *curve(range(50)), *curve(range(20)), end("terminated")) == []


@pytest.mark.parametrize("work", [[ping(0)], curve([0, 40]), curve(range(50)) + curve(range(20))])
@pytest.mark.twice
def test_a_crash_loop_under_a_finished_runs_name_pages(work):
    launch(0, *curve([0, 5000]), end("finished"))
    assert [launch(number, *work, end("failed")) for number in range(1, 5)][-1] == ["firing"]


def test_a_loop_from_one_checkpoint_pages_and_ends_when_a_later_one_is_reached():
    launch(0, *curve([0, 800]), end("failed"))
    loops = [launch(number, *curve([500, step]), end("failed")) for number, step in enumerate((560, 620, 640), 1)]
    assert loops == [[], [], ["firing"]]
    assert launch(4, *curve([600])) == ["recovered"]


def test_a_validations_own_steps_are_not_the_step_that_a_restart_must_pass():
    for number in range(5):
        validation = [{"step": step, "metrics": {"val_loss": 1.0}, "own_steps": True} for step in range(300)]
        assert launch(number, *curve([0, 10 + number]), *validation, end("failed")) == []
    assert "at step 14" in summary()


@pytest.mark.twice
def test_an_evaluator_hides_no_stall_and_raises_no_alert_about_the_loss():
    post(0, loss(7), ping(7), rules={"stall": {"after": 30}})
    for at in (10, 20, 29):
        post(at, ping(7))
        post(at, loss(at, "NaN"), process="eval", evaluator=True)
    assert alerts_at(30) == [("stall", "hung", "firing")]
    post(31, loss(99), end("failed"), process="eval", evaluator=True)
    assert alerts_at(31) == [("stall", "hung", "firing")]
    assert Alert.objects.get().step == 7


def test_a_rule_that_names_an_evaluators_metric_sees_it():
    post(0, loss(7), rules={"target": {"metric": "eval_acc", "mode": "max", "value": 0.9}})
    post(1, {"step": 5, "eval_acc": 0.95}, process="eval", evaluator=True)
    assert alerts_at(1) == [("target", "target", "firing")]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("last", [{}, {"phase": "checkpoint"}])
@pytest.mark.parametrize("rules", [{}, {"stall": {"after": 5}}])
def test_a_job_that_works_on_after_sigterm_and_is_then_killed_is_terminated(ranks, last, rules):
    for at, heartbeats in enumerate([[loss(1), ping(1)], [end("terminated")], [loss(2), ping(2, **last)]]):
        for rank in range(ranks):
            post(at, *heartbeats, rank=rank, world_size=ranks, rules=rules)
        assert alerts_at(at) == []
    for at in range(3, 70):
        assert alerts_at(at) == []
    assert fetch_run().state == "terminated"


def test_a_job_that_hangs_after_sigterm_still_pages():
    post(0, loss(1), end("terminated"), rules={"stall": {"after": 25}})
    post(1, loss(2), ping(2))
    for at in (11, 21, 31):
        post(at, ping(2))
    assert alerts_at(31) == [("stall", "hung", "firing")]


def test_a_job_that_is_killed_long_after_a_sigterm_is_silent():
    post(0, loss(1), end("terminated"))
    post(1, loss(2), ping(2))
    post(1000, loss(3), ping(3))
    assert alerts_at(1060) == [("stall", "silent", "firing")]


@pytest.mark.parametrize(
    ("ending", "alert"),
    [
        (end("failed"), ("crash", "failed")),
        (end("terminated"), ("absent", "not_back")),
        (ping(800), ("stall", "silent")),
    ],
)
def test_an_alert_ends_when_a_resubmitted_job_continues_the_run(ending, alert):
    job = {"job_name": "llama", "owner": "ada", "config": {"lr": 0.1}}
    post(0, *curve([0, 800]), ending, run="llama-71", job_id="71", launch="71", **job)
    assert alerts_at(1900) == [(*alert, "firing")]
    post(2000, *curve([500, 510]), run="llama-72", job_id="72", launch="72", process="q", **job)
    assert alerts_at(2000) == alerts_at(2030) == [(*alert, "restarted")]


@pytest.mark.twice
def test_a_job_that_was_taken_for_dead_is_watched_again_and_the_newcomers_alert_is_its_own():
    post(0, *curve(range(9)), ping(8), launch="a")
    alerts_at(0)
    post(20, *curve(range(5)), loss(5, "NaN"), ping(5), process="q", launch="b")
    assert alerts_at(40) == [("nan", "nan", "firing")]
    post(45, *curve([9]), ping(9), launch="a")
    for at in (75, 105, 135, 150):  # its limit has grown with the 45 s for which it went unheard
        post(at, ping(5), process="q", launch="b")
        alerts_at(at)
    firing = Alert.objects.filter(state="firing").order_by("id")
    assert [(alert.run.name, alert.cause) for alert in firing] == [("llama~2", "nan"), ("llama", "silent")]
