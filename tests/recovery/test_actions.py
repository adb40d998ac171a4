"""An action's life: asked for, leased, done once, and followed until the job trains or a person is paged."""

import pytest

from alerts import holds
from alerts.models import Alert
from heartbeat import housekeeping
from recovery import actions, leases, outcomes, policy
from recovery.models import Action
from server import restored, stored_times
from tests.recovery.conftest import STALL_AFTER

pytestmark = pytest.mark.once


@pytest.fixture
def hung(cluster):
    """A job whose restart the rule has asked for. No watcher has had a reply since."""
    job = cluster.job().train().hang()
    cluster.obeys = False
    cluster.wait_until(job.actions)
    assert not cluster.handed
    return job


def test_the_watcher_is_told_which_start_of_which_job_and_what_the_attempt_claims(cluster, hung):
    [action] = cluster.poll(sent=cluster.now + 100)
    assert action | {"id": 0} == {
        "id": 0,
        "kind": "restart",
        "automatic": True,
        "job": hung.id,
        "namespace": "",
        "restarts": 0,
        "started": hung.record["started"],
        "incarnation": "",
        "exclude": ["n2"],
        "exclude_optional": True,
        "attempt": {"user": "ada", "nodes": ["n1", "n2"], "pods": [], "started": hung.record["started"] + 100},
    }


@pytest.mark.parametrize("killed", ["before it acts", "before it answers", "before its answer's reply"])
def test_a_watcher_that_is_killed_gets_the_action_again_and_the_job_restarts_once(cluster, hung, bot, killed):
    [action] = cluster.poll()
    if killed != "before it acts":
        result = cluster.obey(action)
    if killed == "before its answer's reply":
        cluster.poll([result])
    cluster.is_watched = False
    cluster.wait(30)
    assert cluster.poll() == ([] if killed == "before its answer's reply" else [action])
    cluster.is_watched = cluster.obeys = True
    cluster.wait(4)
    cluster.poll([cluster.obey(action)])
    hung.start(step=30).train()
    assert (cluster.requeues, hung.states, bot.titles) == ([hung.id], ["done"], ["llama came back"])


def test_a_restart_whose_result_is_lost_is_known_by_the_jobs_return(cluster, hung, bot):
    cluster.obey(*cluster.poll())
    cluster.wait(4)
    hung.start(step=30).train()
    assert (hung.states, bot.titles) == (["done"], ["llama came back"])


@pytest.mark.twice
def test_an_action_that_was_given_up_is_still_sent_to_finish_what_the_watcher_began(cluster, hung, bot):
    [action] = cluster.poll()
    hung.end("requeued", "queued", started=None, held=True)
    cluster.is_watched = False
    cluster.skip(outcomes.RESULT_SECONDS)
    assert hung.states == ["failed"] and bot.titles == ["llama was not brought back"]
    assert cluster.poll() == [action]
    hung.record["held"], cluster.is_watched, cluster.obeys = False, True, True
    cluster.wait(4)
    hung.start(step=30).train()
    assert hung.states == ["done"] and not cluster.handed and not Alert.objects.filter(state="firing")


def test_an_action_that_was_given_up_is_not_begun_late(cluster, hung):
    cluster.poll()
    cluster.is_watched = False
    cluster.skip(outcomes.RESULT_SECONDS)
    assert hung.states == ["failed"] and not cluster.poll()


@pytest.mark.twice
def test_only_one_watcher_has_an_action_until_it_falls_silent(cluster, hung):
    [action] = cluster.poll()
    assert not cluster.poll(watcher="root@other")
    cluster.poll([{"id": action["id"], "state": "failed"}], watcher="root@other")
    cluster.is_watched = False
    cluster.wait(62)
    assert cluster.poll(watcher="root@other") == [action] and hung.states == ["pending"]


def test_a_token_that_cannot_speak_for_the_run_gets_no_action(cluster, hung, api_with):
    assert not cluster.poll(api=api_with("ingest"))


@pytest.mark.parametrize("module", [actions, holds, outcomes])
def test_a_worker_that_dies_amid_a_step_repeats_it_whole(cluster, bot, monkeypatch, module):
    name = {actions: "_save", holds: "note", outcomes: "_store"}[module]
    real, deaths = getattr(module, name), [1]

    def die_once(*arguments):
        result = real(*arguments)
        if deaths and deaths.pop():
            raise RuntimeError("killed")
        return result

    monkeypatch.setattr(module, name, die_once)
    job = cluster.job().train()
    cluster.restart(job, job.hang)
    job.start(step=30).train()
    assert not deaths and (cluster.requeues, job.states, bot.titles) == ([job.id], ["done"], ["llama came back"])


@pytest.mark.parametrize("point", ["_described", "_take_result"])
def test_a_server_that_dies_before_its_reply_is_asked_again(cluster, hung, bot, monkeypatch, point):
    results = [cluster.obey(*cluster.poll())] if point == "_take_result" else []
    real = getattr(leases, point)

    def die(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(leases, point, die)
        cluster.poll(results)
    cluster.poll(results)
    cluster.obeys = True
    cluster.wait(4)
    hung.start(step=30).train()
    assert (cluster.requeues, hung.states, bot.titles) == ([hung.id], ["done"], ["llama came back"])


def test_if_recovery_itself_stops_the_page_goes_out(cluster, bot):
    cluster.recovers = False
    cluster.job().train().hang()
    cluster.wait(STALL_AFTER + int(holds.HOLD_SECONDS) + 4)
    assert bot.titles == ["llama hung"]


@pytest.mark.twice
def test_after_a_long_outage_of_the_server_no_stale_action_is_handed_out(cluster, hung, bot):
    cluster.world.now += actions.TAKE_SECONDS + 1
    assert not cluster.poll()
    cluster.wait(4)
    assert hung.states == ["failed"] and bot.titles == ["llama hung"]


@pytest.mark.parametrize("was_handed", [False, True])
@pytest.mark.twice
def test_a_job_that_recovers_before_the_watcher_acts_is_left_alone(cluster, hung, bot, was_handed):
    if was_handed:
        cluster.poll()
    cluster.obeys = True
    hung.train(40)
    assert (cluster.requeues, hung.states, bot.messages) == ([], ["refused"], [])
    cluster.restart(hung, hung.hang)


def test_a_watcher_that_finds_nothing_to_do_pages_nobody(cluster, hung, bot):
    [action] = cluster.poll()
    hung.requeue()
    cluster.wait(4)
    cluster.poll([{"id": action["id"], "state": "done", "needless": True, "message": "Already requeued."}])
    cluster.skip(1000)
    assert (hung.states, bot.messages) == (["refused"], [])


def test_an_action_that_no_watcher_takes_is_a_page(cluster, hung, bot):
    cluster.is_watched = False
    cluster.wait(int(actions.TAKE_SECONDS) - 4)
    assert not bot.messages
    cluster.wait(10)
    [card] = bot.messages
    assert card.title == "llama hung" and "The restart failed: no watcher took it within" in card.text


@pytest.mark.parametrize(("state", "words"), [("refused", "Not restarted"), ("failed", "The restart failed")])
def test_a_watchers_refusal_or_failure_is_a_page_in_its_words(cluster, hung, bot, state, words):
    [action] = cluster.poll()
    cluster.poll([{"id": action["id"], "state": state, "message": "Too few nodes are left without n2."}])
    cluster.wait(60)
    [card] = bot.messages
    assert hung.states == [state] and f"{words}: Too few nodes are left without n2." in card.text


def test_the_message_names_only_the_hosts_that_were_really_avoided(cluster, hung, bot):
    cluster.poll([cluster.obey(*cluster.poll()) | {"excluded": []}])
    hung.start(step=30).train()
    assert "Hung on n2, restarted from step 40" in bot.messages[0].text


def test_a_job_that_is_not_back_in_time_is_a_page_which_ends_when_it_is(cluster, bot):
    job = cluster.job(recover={"back_within": "5m"}).train()
    cluster.restart(job, job.hang)
    for _ in range(15):
        cluster.skip(14)
    assert not bot.messages
    cluster.skip(30)
    [card] = bot.messages
    assert (card.title, card.colour) == ("llama was not brought back", "red")
    assert "not training again after 5 min. It is still queued (Resources)." in card.text
    job.start(step=30).train()
    assert bot.titles[1:] == ["llama recovered"]


def test_a_job_that_can_never_start_without_its_host_is_a_page_at_once(cluster, bot):
    job = cluster.job(nodes=["n1", "n2"]).train()
    cluster.restart(job, job.hang)
    job.record |= {"never_starts": True, "reason": "BadConstraints", "excluded": ["n2"]}
    cluster.wait(6)
    [card] = bot.messages
    assert "can never start (BadConstraints): too few nodes may be left without n2." in card.text


@pytest.mark.twice
def test_a_job_that_fails_again_before_it_trains_is_a_page(cluster, bot):
    job = cluster.job().train()
    cluster.restart(job, job.hang)
    job.start(step=30).fail("OSError: [Errno 116] Stale file handle")
    cluster.wait(30)
    [card] = bot.messages
    assert card.title == "llama crashed" and "has not passed step 50" in card.text


def test_a_failed_poll_is_no_ending(cluster, bot):
    job = cluster.job().train().fail(ends_job=False)
    cluster.is_watched = False
    for _ in range(int(policy.PATIENCE) // 10):
        assert not cluster.poll(ok=False, error="squeue timed out", jobs=None)
        cluster.wait(8)
    assert not job.actions()


def test_a_person_restarts_a_job_with_the_rule_off(cluster, bot):
    job = cluster.job(recover=False).train()
    reply = job.ask(exclude=["n1"], reason="Slow disk")
    assert (reply.status_code, reply.json()["state"], reply.json()["run_id"]) == (201, "pending", job.run.pk)
    assert job.ask(exclude=["n1"]).json()["id"] == reply.json()["id"]
    assert job.ask(exclude=["n2"]).status_code == 409
    cluster.wait(10)
    job.start(["n2", "n3"], step=50).train()
    [action] = job.actions()
    assert (action["state"], action["by"], action["reason"]) == ("done", "token admin", "Slow disk")
    assert "restarted without n1 from step 60" in action["outcome"] and not bot.messages
    assert job.ask(attempt=1).status_code == 409


@pytest.mark.twice
def test_a_person_may_ask_before_the_watchers_first_poll_of_the_job(cluster):
    cluster.poll()
    job = cluster.job(recover=False)
    assert job.ask().json()["state"] == "pending"
    cluster.wait(2)
    assert job.states == ["done"]


def test_a_persons_restart_that_fails_is_a_page(cluster, bot):
    job, cluster.obeys = cluster.job(recover=False).train(), False
    job.ask()
    cluster.poll([{"id": cluster.poll()[0]["id"], "state": "failed", "message": "Access denied"}])
    job.is_training = False
    cluster.wait(4)
    assert bot.titles == ["llama was not brought back"] and "Access denied" in bot.messages[0].text


def test_with_no_watcher_a_person_is_told_at_once(cluster, bot):
    cluster.is_watched = False
    job = cluster.job(recover=False).train()
    action = job.ask().json()
    cluster.wait(4)
    assert (action["state"], action["result"], bot.messages) == ("refused", "no watcher has reported its job", [])


@pytest.mark.parametrize("body", [{"exclude": "n1"}, {"exclude": [""]}, {"exclude": ["n"] * 1001}, {"reason": "\0"}])
def test_a_bad_request_is_refused(cluster, body):
    job = cluster.job().train(2)
    assert job.ask(**body).status_code == 400 and not job.actions()


def test_a_persons_cancel_takes_the_place_of_the_rules_restart(cluster, hung, bot):
    assert hung.ask("cancel").json()["state"] == "pending"
    cluster.obeys = True
    cluster.wait(60)
    assert (hung.states, hung.record["state"], cluster.requeues) == (["refused", "done"], "ended", [])
    assert not bot.messages


def test_a_job_that_waits_in_the_queue_after_a_restart_can_be_cancelled(cluster, bot):
    job = cluster.job().train()
    cluster.restart(job, job.hang)
    job.ask("cancel")
    cluster.wait(4)
    cluster.skip(1000)
    assert (job.states, bot.messages) == (["done", "done"], [])


@pytest.mark.twice
def test_a_restored_backup_hands_out_no_action(cluster, hung):
    restored.settle(was_running=True, now=cluster.now)
    assert not cluster.poll() and hung.states == ["failed"]


@pytest.mark.twice
def test_a_step_of_the_clock_neither_ends_an_action_nor_its_hold(cluster, hung, bot):
    cluster.world.now += 86_400
    stored_times.move(stored_times.Step(86_400, cluster.now, cluster.now))
    cluster.world.deliver()
    outcomes.follow_due(cluster.now)
    assert (hung.states, bot.messages) == (["pending"], [])


@pytest.mark.twice
def test_actions_are_deleted_with_their_run(cluster, hung):
    [action] = cluster.poll()
    housekeeping.delete_run(hung.run)
    assert not Action.objects.exists() and not cluster.poll([{"id": action["id"], "state": "done"}])
