import os
from collections import Counter
from contextlib import ExitStack

import pytest
from django.conf import settings
from django.utils import translation
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from playwright.sync_api import sync_playwright
from rest_framework.test import APIClient

from heartbeat.ingest import admission, metric_names, offers
from heartbeat.tokens import create_token
from server import tuning
from tests.support import migrated
from tests.support.server import Server
from tests.support.services import Postgres, Redis, find_program

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")

PROCESS_FIXTURES = {"server", "new_server", "jobs", "browser", "postgres"}
DATABASE_FIXTURES = {"db", "transactional_db", "django_db_setup", "server", "new_server"}
# Their cases differ in what the rules are given, and not in what the database is asked. One case on Postgres is enough.
SCENARIO_TESTS = ("tests/alerts/test_", "tests/jobs/")


def pytest_configure(config):
    tuning.reduce_garbage_collection()
    config.addinivalue_line("markers", "processes: starts real processes, so `scripts/test --fast` leaves it out")
    config.addinivalue_line("markers", "slow: takes seconds of CPU in this process, so `--fast` leaves it out too")


def pytest_collection_finish():
    tuning.reduce_garbage_collection()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Set the markers that follow from a test's fixtures, and put the slowest files first."""
    functions = set()
    for item in items:
        function = item.nodeid.partition("[")[0]
        if function in functions and function.startswith(SCENARIO_TESTS) and not item.get_closest_marker("on_postgres"):
            item.add_marker("once")
        functions.add(function)
        if PROCESS_FIXTURES & set(item.fixturenames):
            item.add_marker("processes")
        if not (DATABASE_FIXTURES & set(item.fixturenames) or item.get_closest_marker("django_db")):
            item.add_marker("once")
    yield
    # A slow file that started last would keep one worker busy long after the others had finished.
    slow = Counter(item.path for item in items if {"processes", "slow"} & {mark.name for mark in item.iter_markers()})
    items.sort(key=lambda item: -slow[item.path])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def reset_ingest_state():
    """Ingest remembers runs by id, and a test's database gives the same ids to other runs."""
    metric_names._known_names.clear()
    offers._unconditional.clear()
    admission.gate.__init__()


@pytest.fixture(autouse=True)
def reset_language():
    """A request for a page leaves its language active on this thread."""
    translation.deactivate()


def program(*names):
    return next(filter(None, map(find_program, names)), None) or pytest.skip(f"{names[0]} is not installed")


@pytest.fixture(scope="session")
def postgres():
    program("initdb")
    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def django_db_modify_db_settings(request):
    database = settings.DATABASES["default"]
    if settings.STACK == "postgres":
        database["PORT"] = request.getfixturevalue("postgres").port
        migrated.make_postgres(f"postgres://postgres@127.0.0.1:{database['PORT']}", "test_postgres")
    else:
        migrated.make_sqlite(database["TEST"]["NAME"])


@pytest.fixture(scope="session")
def django_db_keepdb():
    """Django is to use the database that `django_db_modify_db_settings` has made."""
    return True


def _new_server(request, cleanup, folder, stack, env):
    redis = None
    if stack == "postgres":
        program("redis-server")
        redis = cleanup.enter_context(Redis())
        env = {"DATABASE_URL": request.getfixturevalue("postgres").new_database(), "REDIS_URL": redis.url} | env
    server = cleanup.enter_context(Server(folder, **env))
    server.redis = redis
    cleanup.callback(lambda: print(server.log))
    return server


@pytest.fixture
def new_server(request, tmp_path_factory):
    """Makes a Server, not yet started, with a database and broker of its own. Keywords are environment variables."""
    with ExitStack() as cleanup:
        yield lambda stack=settings.STACK, **env: _new_server(
            request, cleanup, tmp_path_factory.mktemp("server"), stack, env
        )


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """A running server that a module's tests share."""
    with ExitStack() as cleanup:
        yield _new_server(request, cleanup, tmp_path_factory.mktemp("server"), settings.STACK, {}).start()


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop, so a module that uses this cannot also use the ORM."""
    path = program("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def api_with(db):
    """Makes an in-process API client that holds a new token."""

    def make(scope="admin", cluster=None, user=None):
        client = APIClient()
        client.credentials(HTTP_AUTHORIZATION=f"Bearer {create_token(scope, scope, 0, cluster, user)}")
        return client

    return make


@pytest.fixture
def api(api_with):
    return api_with()
