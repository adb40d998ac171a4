"""Snapshots, and connections that Postgres has closed."""

from contextlib import closing

import pytest
from django.db import OperationalError, connection, transaction

from heartbeat import database
from heartbeat.models import Cluster

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.on_postgres]


@pytest.fixture(autouse=True)
def needs_postgres():
    if not database.is_postgres():
        pytest.skip("SQLite has no server")


def modes():
    with connection.cursor() as cursor:
        return [cursor.execute(f"SHOW transaction_{name}").fetchone()[0] for name in ("isolation", "read_only")]


def close_from_the_servers_side():
    with closing(connection.copy()) as other, other.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(%s, 60000)", [connection.connection.info.backend_pid])


def test_a_snapshot_leaves_later_transactions_as_they_were():
    with pytest.raises(KeyError), database.snapshot():
        assert modes() == ["repeatable read", "on"]
        raise KeyError
    with transaction.atomic():
        assert modes() == ["read committed", "off"]


def test_a_connection_that_breaks_in_a_snapshot_is_an_outage_and_is_replaced():
    with pytest.raises(OperationalError), database.snapshot():
        modes()
        close_from_the_servers_side()
        modes()
    database.close_if_broken()
    Cluster.objects.create(name="a100")


def test_only_a_connection_that_was_closed_is_replaced():
    modes()
    session = connection.connection
    database.close_if_broken()
    assert connection.connection is session
    close_from_the_servers_side()
    database.close_if_broken()
    assert modes() and connection.connection is not session
