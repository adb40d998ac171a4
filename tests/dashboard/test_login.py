import re

import pytest
from django.test import Client, RequestFactory

from dashboard import throttle
from dashboard.urls import urlpatterns
from heartbeat.models import LoginTry
from tests.dashboard.conftest import job, text_of

PATHS = [re.sub("<.*?>", "1", f"/{route.pattern}") for route in urlpatterns]
GUARDED = [path for path in PATHS if path not in ("/login", "/logout", "/language")]


def log_in(password="correct horse", username="ada", path="/login", **extra):
    return Client().post(path, {"username": username, "password": password}, **extra)


def test_no_page_shows_or_changes_anything_without_a_login(db):
    job()
    for path in GUARDED:
        answers = [Client().get(path), Client().post(path)]
        assert all(answer.status_code == 405 or answer["Location"].startswith("/login") for answer in answers), path


def test_a_page_that_refreshes_itself_is_told_that_its_login_has_gone(db):
    assert Client().get("/", headers={"HX-Request": "true"}).status_code == 401
    assert Client().get("/status", headers={"Accept": "application/json"}).status_code == 401


def test_every_change_needs_the_csrf_token(admin):
    strict = Client(enforce_csrf_checks=True)
    strict.cookies = admin.cookies
    for path in PATHS:
        assert "The form has expired" in text_of(strict.post(path), 403), path


@pytest.mark.parametrize(
    ("wanted", "reached"),
    [("/runs/7%3Fstep%3D3", "/runs/7?step=3"), ("//example.invalid", "/"), ("https://example.invalid", "/")],
)
def test_a_login_leads_to_the_page_that_was_asked_for_if_it_is_ours(person, wanted, reached):
    person()
    assert log_in(path=f"/login?next={wanted}")["Location"] == reached


def test_five_wrong_passwords_lock_that_address_out_but_not_the_owner_elsewhere(person):
    person()
    for spelling in ("ada", " ada", "ａda", "ada ", "ada"):
        assert "is wrong" in text_of(log_in("guess", spelling))
    refused = log_in()
    assert "Too many failed logins" in text_of(refused, 429)
    assert 0 < int(refused["Retry-After"]) <= throttle.WINDOW_SECONDS
    assert log_in(REMOTE_ADDR="192.0.2.9").status_code == 302


def test_a_success_forgives_earlier_slips(person):
    person()
    for _ in range(3):
        for _ in range(4):
            log_in("slip")
        assert log_in().status_code == 302


def test_a_lock_ends_with_its_window_however_often_it_is_tried(db):
    waits = [throttle.begin("ada", "192.0.2.1", now) for now in range(0, 700, 100)]
    assert waits == [0, 0, 0, 0, 0, 100, 0]
    assert LoginTry.objects.count() == 5


def test_one_address_cannot_try_many_names_nor_many_addresses_one_name(db):
    assert [bool(throttle.begin(f"user{n}", "192.0.2.1", 0)) for n in range(31)] == [False] * 30 + [True]
    assert [bool(throttle.begin("ada", f"198.51.100.{n}", 0)) for n in range(101)] == [False] * 100 + [True]


@pytest.mark.parametrize(
    ("proxies", "forwarded", "address"),
    [
        (0, "192.0.2.1", "127.0.0.1"),
        (1, "198.51.100.6, 192.0.2.1", "192.0.2.1"),
        (2, "198.51.100.6, 192.0.2.1, 192.0.2.2", "192.0.2.1"),
        (1, "", "127.0.0.1"),
        (3, "192.0.2.1", "127.0.0.1"),
        (1, "nonsense", "127.0.0.1"),
        (1, "2001:db8::1:2", "2001:db8::/64"),
    ],
)
def test_only_trusted_proxies_are_believed_about_the_address(settings, proxies, forwarded, address):
    settings.TRUSTED_PROXIES = proxies
    assert throttle.address_of(RequestFactory().get("/", headers={"X-Forwarded-For": forwarded})) == address


def test_a_name_with_nul_is_just_wrong(db):
    assert "is wrong" in text_of(log_in(username="a\0b"))


def test_forms_work_behind_a_tls_proxy_that_rewrites_the_host(person, settings):
    person()
    settings.CSRF_TRUSTED_ORIGINS = ["https://beat.example"]
    settings.SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
    headers = {"Host": "web:8000", "X-Forwarded-Proto": "https", "Origin": "https://beat.example"}
    client = Client(enforce_csrf_checks=True, headers=headers)
    assert client.get("/alerts")["Location"] == "/login?next=/alerts"
    token = client.get("/login").cookies["csrftoken"].value
    form = {"username": "ada", "password": "correct horse", "csrfmiddlewaretoken": token}
    assert client.post("/login?next=/alerts", form)["Location"] == "/alerts"
