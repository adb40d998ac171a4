"""Restarting and cancelling from a run's page and from its card."""

import pytest

from alerts.models import Alert
from tests.dashboard.conftest import HOSTILE, person, text_of  # noqa: F401
from tests.recovery.conftest import STALL_AFTER

pytestmark = pytest.mark.once


@pytest.fixture
def ada(person):  # noqa: F811
    return person()


def test_the_buttons_are_for_those_who_may_stop_the_run_and_only_where_a_watcher_acts(cluster, ada, person):  # noqa: F811
    path = f"/runs/{cluster.job(recover=False).train(4).run.pk}"
    assert all(f"{path}/{kind}" in text_of(ada.get(path)) for kind in ("restart", "cancel"))
    assert f"{path}/restart" not in text_of(person("bob").get(path))
    cluster.poll(recover=False)
    assert f"{path}/restart" not in text_of(ada.get(path))
    assert "was started without --recover" in text_of(ada.get(f"{path}/restart"))


@pytest.mark.twice
def test_a_dry_runs_card_leads_to_the_restart_that_it_proposed(cluster, bot, ada):
    job = cluster.job(recover={"dry_run": True}).train().hang()
    cluster.wait(STALL_AFTER + 10)
    [card], path = bot.messages, f"/runs/{job.run.pk}"
    assert (card.buttons["Restart job"], card.buttons["Cancel job"]) == (
        f"{job.run.url}/restart",
        f"{job.run.url}/cancel",
    )
    assert 'name="exclude" value="n2"' in text_of(ada.get(f"{path}/restart")) and job.states == ["proposed"]

    page = text_of(ada.post(f"{path}/restart", {"attempt": 1, "exclude": "n2", "reason": HOSTILE}, follow=True))
    assert "by ada" in page and "by the rule recover" in page and HOSTILE not in page
    cluster.wait(10)
    job.start(step=30).train()
    assert bot.titles == ["llama hung", "llama came back"]
    assert "As ada asked, restarted without n2 from step 40" in text_of(ada.get(f"{path}/actions"))
    assert "Brought back" in text_of(ada.get(f"/alerts/{Alert.objects.get().pk}"))
    assert "restarted meanwhile" in text_of(ada.post(f"{path}/restart", {"attempt": 1}, follow=True))


@pytest.mark.parametrize(
    ("typed", "hosts"),
    [
        ("", []),
        (" n5, n7,n8  gpu-01.example ", ["gpu-01.example", "n5", "n7", "n8"]),
        ("n5，n6,", ["n5", "n6"]),
        ("n[1-4]", None),
        ("@group", None),
    ],
)
def test_hosts_are_typed_as_people_do(cluster, ada, typed, hosts):
    job = cluster.job().train(2)
    reply = ada.post(f"/runs/{job.run.pk}/restart", {"exclude": typed})
    assert [action["exclude"] for action in job.actions()] == ([] if hosts is None else [hosts])
    assert hosts is not None or "host names" in text_of(reply)


def test_a_job_is_cancelled_from_its_page(cluster, bot, ada):
    job = cluster.job().train()
    ada.post(f"/runs/{job.run.pk}/cancel")
    assert "ada has asked to cancel it." in text_of(ada.get(f"/runs/{job.run.pk}"))
    cluster.wait(40)
    assert (job.record["state"], job.states, bot.messages) == ("ended", ["done"], [])
