"""The little that differs between Postgres and SQLite."""

import fcntl
import logging
import os
import select
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import InterfaceError, OperationalError, connection, models, transaction
from django.db.migrations.executor import MigrationExecutor

logger = logging.getLogger(__name__)

# The Postgres advisory lock behind each `process_lock`. A run's id is its compaction lock, so these are negative.
LOCK_IDS = {"setup": -1, "demo": -2, "outage": -3}
# What a query raises when the database is down, full, read-only or too busy.
OUTAGE = (OperationalError, InterfaceError)
DOWN, FULL, READ_ONLY = "database_down", "database_full", "database_read_only"
# By Postgres's SQLSTATE or SQLite's name for the error. SQLite reports a spent quota as a failed write.
CAUSES = {
    "53100": FULL,
    "SQLITE_FULL": FULL,
    "SQLITE_IOERR_WRITE": FULL,
    "SQLITE_IOERR_SHMSIZE": FULL,
    "25006": READ_ONLY,
    "SQLITE_READONLY": READ_ONLY,
}

# Set when this process meets a full disk, until `heartbeat.pulse` has told the others.
found_full = threading.Event()


def is_postgres() -> bool:
    return connection.vendor == "postgresql"


def cause_of(error: Exception) -> str:
    """Why a query raised one of OUTAGE."""
    original = error.__cause__
    return CAUSES.get(getattr(original, "sqlstate", None) or getattr(original, "sqlite_errorname", ""), DOWN)


def log_failure(work: str, error: Exception) -> None:
    """Call this wherever one of OUTAGE is caught."""
    logger.error("The database failed %s: %s", work, str(error).partition("\n")[0])
    if cause_of(error) == FULL:
        found_full.set()


def is_read_only() -> bool:
    if not is_postgres():
        return False
    with connection.cursor() as cursor:
        return cursor.execute("SHOW transaction_read_only").fetchone()[0] == "on"


def close_if_broken() -> None:
    """Drop this thread's connection if Postgres has closed it, so that the next query opens another."""
    if is_postgres() and connection.connection and _has_news(connection.connection) and not connection.is_usable():
        connection.close()


def _has_news(session: psycopg.Connection) -> bool:
    """An idle connection has nothing to read, until its server closes it or its keepalives go unanswered."""
    if session.closed:
        return True
    poll = select.poll()
    poll.register(session.fileno(), select.POLLIN)
    return bool(poll.poll(0))


@contextmanager
def snapshot() -> Iterator[None]:
    """A read-only transaction whose queries all see one moment, and which blocks no writer."""
    if connection.in_atomic_block:
        yield
    elif is_postgres():
        connection.ensure_connection()
        session = connection.connection
        modes = session.isolation_level, session.read_only
        if not session.closed:  # psycopg adds these to its BEGIN, which spares a round trip
            session.isolation_level, session.read_only = psycopg.IsolationLevel.REPEATABLE_READ, True
        try:
            with transaction.atomic():
                yield
        finally:
            if not session.closed:
                session.isolation_level, session.read_only = modes
    else:
        connection.ensure_connection()  # connecting sets the mode
        usual = connection.transaction_mode  # type: ignore[attr-defined]
        connection.transaction_mode = "DEFERRED"  # type: ignore[attr-defined]
        try:
            with transaction.atomic():
                yield
        finally:
            connection.transaction_mode = usual  # type: ignore[attr-defined]


def claim_chunks(run_id: int, wait: bool = False) -> bool:
    """Lock a run's chunks until this transaction ends. SQLite needs no lock, as it has one writer at a time."""
    if not is_postgres():
        return True
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_{'' if wait else 'try_'}advisory_xact_lock(%s::bigint)", [run_id])
        return cursor.fetchone()[0] is not False


@contextmanager
def process_lock(name: str) -> Iterator[None]:
    """Let one process at a time do this work on this database."""
    if is_postgres():
        # A pooler would hand a session's lock on to other clients, so a transaction on a second connection holds it.
        with closing(connection.copy()) as holder, holder.cursor() as cursor:
            cursor.execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0")
            cursor.execute("SELECT pg_advisory_xact_lock(%s::bigint)", [LOCK_IDS[name]])
            yield
    else:
        with open(os.open(settings.DATA_DIR / f"{name}.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def migrate() -> None:
    """Bring the schema up to date, so that any command can be the first one run."""
    with process_lock("setup"):
        executor = MigrationExecutor(connection)
        if executor.migration_plan(executor.loader.graph.leaf_nodes()):
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def vacuum(model: type[models.Model]) -> None:
    """Vacuum a table that serves as a queue, which autovacuum does too seldom. SQLite needs none."""
    if is_postgres() and not connection.in_atomic_block:
        with connection.cursor() as cursor:
            cursor.execute(f"VACUUM (SKIP_LOCKED) {connection.ops.quote_name(model._meta.db_table)}")


@contextmanager
def schema_transaction() -> Iterator[None]:
    """A transaction in which tables may be dropped, made and filled. Foreign keys are checked before it commits."""
    # SQLite can switch its foreign keys off, as its schema changes need, only outside a transaction.
    with connection.constraint_checks_disabled(), transaction.atomic():
        yield
        connection.check_constraints()


def drop_tables() -> None:
    ours = ("django_", *(f"{app.label}_" for app in apps.get_app_configs()))
    with connection.schema_editor() as editor:
        for table in connection.introspection.table_names():
            if table.startswith(ours):
                editor.execute(editor.sql_delete_table % {"table": editor.quote_name(table)})
