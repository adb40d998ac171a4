import pytest
from django.contrib.auth.models import User
from django.test import Client

from alerts import links
from alerts.models import Alert, Silence
from tests.alerts.delivery.conftest import timeline


@pytest.fixture
def phone():
    return Client(enforce_csrf_checks=True)


def buttons(world, bot, *runs):
    for run in runs:
        world.alert(run)
    world.deliver()
    return bot.messages[-1].buttons


def test_a_get_changes_nothing_and_shows_a_name_as_text(world, bot, phone):
    card = buttons(world, bot, "<script>")
    for label in ("Acknowledge", "Silence"):
        page = phone.get(card[label], {"for": "1h"})
        assert page.status_code == 200 and "&lt;script&gt;" in page.text and "<script" not in page.text
    assert timeline(Alert.objects.get()) == ["opened", "sent"] and not Silence.objects.exists()


def test_acknowledging_needs_no_login_and_covers_the_whole_card_and_no_more(world, bot, phone):
    url = buttons(world, bot, "a", "b")["Acknowledge"]
    buttons(world, bot, world.run("c", "h800"))
    assert "Acknowledged" in phone.post(url, {"name": "Li\0 Wei"}).text
    phone.post(url, {"name": "second"})
    who = "Li Wei (by a link sent to default)"
    assert list(Alert.objects.order_by("id").values_list("acknowledged_by", flat=True)) == [who, who, ""]
    assert list(Alert.objects.first().events.exclude(actor="").values_list("kind", "actor")) == [("acknowledged", who)]
    assert "<form" not in phone.get(url).text


def test_someone_who_is_logged_in_goes_by_their_own_name(world, bot, phone):
    phone.force_login(User.objects.create(username="olga"))
    phone.post(buttons(world, bot, "a")["Acknowledge"], {"name": "not me"})
    assert Alert.objects.get().acknowledged_by == "olga"


def test_silencing_covers_that_rule_on_that_run(world, bot, phone):
    url = buttons(world, bot, "llama")["Silence"]
    assert phone.post(url, {"for": "100y"}).status_code == 400
    assert "Silenced for 4 h" in phone.post(url, {"for": "4h"}).text
    assert timeline(Alert.objects.get())[-1] == "silenced"
    world.wait(4 * 3600 - 60)
    world.alert(type="nan")
    world.wait(60)
    assert bot.titles == ["llama went silent", "llama hit NaN", "Still firing: llama went silent"]


def test_a_link_that_is_altered_or_old_does_nothing(world, bot, phone):
    url = buttons(world, bot, "a")["Acknowledge"]
    base, token = url.rsplit("/", 1)
    for altered in (url[:-2], f"{base}/9{token}", f"{base}/%00é", url.replace("acknowledge", "silence")):
        assert phone.post(altered, {"for": "1h"}).status_code == 404
    world.now += links.LIFETIME + 1
    page = phone.post(url)
    assert page.status_code == 410 and "expired" in page.text
    assert timeline(Alert.objects.get()) == ["opened", "sent"]


def test_the_page_is_in_the_channels_language(world, bot, phone, settings):
    settings.FEISHU_LANGUAGE = "zh"
    assert "你的名字" in phone.get(buttons(world, bot, "a")["确认"]).text
