"""Writing a row for each of many ranks or devices in one statement.

Postgres gets the rows as one JSON parameter, which costs a small part of what the ORM or a parameter a value would.
Floats must be finite.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from django.db import connection, models

from heartbeat import database, prepared

Rows = Sequence[Mapping[str, Any]]  # values by column, with the same columns in each


def insert(model: type[models.Model], rows: Rows, key: Sequence[str] = (), replace: bool = True) -> None:
    """A stored row that has the same `key` is replaced, or else kept."""
    if not rows:
        return
    table, names = model._meta.db_table, _listed('"{0}"', rows[0])
    changes = _listed('"{0}" = excluded."{0}"', [column for column in rows[0] if column not in key])
    action = f"UPDATE SET {changes}" if replace else "NOTHING"
    conflict = f" ON CONFLICT ({', '.join(key)}) DO {action}" if key else ""
    if database.is_postgres():
        source = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s::json)"
        prepared.execute(f"INSERT INTO {table} ({names}) {source}{conflict}", [_as_json(rows)])
    else:
        _each(f"INSERT INTO {table} ({names}) VALUES ({_listed(':{0}', rows[0])}){conflict}", rows)


def update(model: type[models.Model], rows: Rows) -> None:
    """Each row has its `id`."""
    if not rows:
        return
    table, columns = model._meta.db_table, [column for column in rows[0] if column != "id"]
    if database.is_postgres():
        changes = _listed('"{0}" = v."{0}"', columns)
        # The list of ids keeps Postgres to the index, and so does a plan that is made afresh.
        sql = f"""UPDATE {table} t SET {changes} FROM json_populate_recordset(NULL::{table}, %s::json) v
            WHERE t.id = v.id AND t.id = ANY(%s::bigint[])"""
        prepared.execute(sql, [_as_json(rows), prepared.integer_array(row["id"] for row in rows)], prepare=False)
    else:
        changes = _listed('"{0}" = :{0}', columns)
        _each(f"UPDATE {table} SET {changes} WHERE id = :id", rows)


def _listed(pattern: str, columns: Sequence[str] | Mapping[str, Any]) -> str:
    return ", ".join(map(pattern.format, columns))


def _as_json(rows: Rows) -> str:
    binary = [column for column, value in rows[0].items() if isinstance(value, bytes | memoryview)]
    if binary:
        rows = [{**row, **{column: f"\\x{row[column].hex()}" for column in binary}} for row in rows]
    return msgspec.json.encode(rows).decode()


def _each(sql: str, rows: Rows) -> None:
    def plain(value: Any) -> Any:
        return msgspec.json.encode(value).decode() if type(value) in (dict, list) else value

    connection.ensure_connection()
    with connection.wrap_database_errors:
        connection.connection.executemany(sql, [{key: plain(value) for key, value in row.items()} for row in rows])
