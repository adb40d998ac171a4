"""Plain SQL for the few queries that every heartbeat or curve needs. The ORM builds them more slowly than they run.

They work on both databases, and take part in Django's transactions and errors like any other query.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
import psycopg
from django.db import DEFAULT_DB_ALIAS, connections, models
from django.db.models.base import ModelState

M = TypeVar("M", bound=models.Model)
Write = tuple[str, list[Any]]  # a statement and its parameters
LOCK = " FOR NO KEY UPDATE "
KEPT_CURSORS = 16  # for each connection; each holds its last parameters and rows


def execute(sql: str, parameters: Sequence[Any], prepare: bool = True) -> list[tuple[Any, ...]]:
    """Parameters are written `%s`. A final locking clause is left out on SQLite, which locks the whole file."""
    return _run(sql, parameters, prepare)  # Postgres plans a prepared statement only once


def first_rows(sql: str, each: Sequence[Sequence[Any]]) -> list[list[Any] | None]:
    """The first row that a query gives for each of these lists of parameters. On Postgres it is one statement."""
    if connections[DEFAULT_DB_ALIAS].vendor != "postgresql" or len(each) == 1:
        return [next(map(list, execute(sql, parameters)), None) for parameters in each]
    rows = execute(_for_each_sql(sql, tuple(map(type, each[0]))), [msgspec.json.encode(each).decode()])
    found = {number: row for number, *row in reversed(rows)}
    return [found.get(number) for number in range(1, len(each) + 1)]


@cache
def _for_each_sql(sql: str, types: tuple[type, ...]) -> str:
    """The query as run for each list in a JSON parameter. Its rows begin with that list's number, from 1."""
    names = {str: "text", int: "bigint", bool: "boolean"}
    inner = sql % tuple(f"(wanted.value ->> {place})::{names[kind]}" for place, kind in enumerate(types))
    lists = "json_array_elements(%s::json) WITH ORDINALITY wanted"
    return f"SELECT wanted.ordinality, found.* FROM {lists}, LATERAL ({inner}) found"


def select(
    model: type[models.Model],
    columns: str,
    tests: Mapping[str, Any] | None = None,
    limit: int | None = None,
    **equal: Any,
) -> list[Any]:
    """Rows in the order of their ids. Each of `tests` is SQL with one parameter; a list in `equal` means any of it."""
    where, parameters = _where(tests or {}, equal)
    sql = f"SELECT {columns} FROM {model._meta.db_table} WHERE {where} ORDER BY id{f' LIMIT {limit}' if limit else ''}"
    # Not prepared, since a plan made while the inbox was empty would go on scanning all of it.
    # Binary, since Postgres would otherwise send bytes as hex.
    return _run(sql, parameters, prepare=False, binary=True)


def by_key(model: type[models.Model], columns: str, keys: Collection[int]) -> list[Any]:
    """The rows that have these primary keys, in any order."""
    where, parameters = _where({}, {model._meta.pk.attname: list(keys)})
    sql = f"SELECT {columns} FROM {model._meta.db_table} WHERE {where}"
    return _run(sql, parameters, prepare=False, binary=True) if keys else []


def newest(model: type[models.Model], column: str, **equal: Any) -> Any:
    """The column's value in the matching row that has the highest id, or None."""
    where, parameters = _where({}, equal)
    rows = _run(
        f"SELECT {column} FROM {model._meta.db_table} WHERE {where} ORDER BY id DESC LIMIT 1", parameters, False
    )
    return rows[0][0] if rows else None


def totals(model: type[models.Model], by: str, sums: str, tests: Mapping[str, Any], **equal: Any) -> list[Any]:
    """A row for each value of the column `by`, with the aggregates in `sums`. The conditions are as for `select`."""
    where, parameters = _where(tests, equal)
    return _run(
        f'SELECT "{by}", {sums} FROM {model._meta.db_table} WHERE {where} GROUP BY 1', parameters, prepare=False
    )


def update(model: type[models.Model], ids: list[int], **values: Any) -> None:
    where, parameters = _where({}, {"id": ids})
    assignments = ", ".join(f'"{column}" = %s' for column in values)
    _run(f"UPDATE {model._meta.db_table} SET {assignments} WHERE {where}", [*values.values(), *parameters], False)


def delete(model: type[models.Model], ids: list[int]) -> None:
    where, parameters = _where({}, {"id": ids})
    _run(f"DELETE FROM {model._meta.db_table} WHERE {where}", parameters, prepare=False)


def _where(tests: Mapping[str, Any], equal: Mapping[str, Any]) -> tuple[str, list[Any]]:
    conditions, parameters = list(tests), list(tests.values())
    for column, value in equal.items():
        if not isinstance(value, list):
            conditions.append(f'"{column}" = %s')
            parameters.append(value)
        elif connections[DEFAULT_DB_ALIAS].vendor != "postgresql":
            conditions.append(f'"{column}" IN ({", ".join(["%s"] * len(value))})')
            parameters += value
        elif set(map(type, value)) == {int}:
            conditions.append(f'"{column}" = ANY(%s::bigint[])')
            parameters.append(integer_array(value))
        else:
            conditions.append(f'"{column}" = ANY(%s)')
            parameters.append(value)
    return " AND ".join(conditions), parameters


def integer_array(numbers: Iterable[int]) -> str:
    """A parameter for `%s::bigint[]`. psycopg would take 5 µs over each item of a list."""
    return f"{{{','.join(map(str, numbers))}}}"


def _run(sql: str, parameters: Sequence[Any], prepare: bool, binary: bool = False) -> list[tuple[Any, ...]]:
    connection = connections[DEFAULT_DB_ALIAS]
    connection.ensure_connection()
    with connection.wrap_database_errors:
        if connection.vendor != "postgresql":
            return connection.connection.execute(sql.partition(LOCK)[0].replace("%s", "?"), parameters).fetchall()
        # Unlike Django's cursor, this one binds on the server.
        sql, cursor = (
            _kept_cursor(connection.connection, sql) if prepare else (sql, psycopg.Cursor(connection.connection))
        )
        cursor.execute(sql, parameters, prepare=prepare, binary=binary)
        return cursor.fetchall() if sql.startswith("SELECT") else []


def _kept_cursor(session: psycopg.Connection, sql: str) -> tuple[str, psycopg.Cursor]:
    """A cursor keeps its adapters for as long as it is given the very same string, so both are used again."""
    kept = vars(session).setdefault("kept_cursors", {})
    if sql not in kept:
        if len(kept) >= KEPT_CURSORS:
            kept.clear()
        kept[sql] = sql, psycopg.Cursor(session)
    return kept[sql]


def insert_many(model: type[models.Model], rows: Sequence[Mapping[str, Any]]) -> None:
    """Rows with the same keys. Unlike `bulk_create`, this sends bytes as they are rather than quoted in the SQL."""
    connection = connections[DEFAULT_DB_ALIAS]
    table, columns, values = model._meta.db_table, tuple(rows[0]), [tuple(row.values()) for row in rows]
    with connection.wrap_database_errors:
        if connection.vendor != "postgresql":
            connection.connection.executemany(_insert_sql(table, columns).replace("%s", "?"), values)
            return
        types = {field.attname: str(field.db_type(connection)) for field in model._meta.concrete_fields}
        names = ", ".join(f'"{column}"' for column in columns)
        with psycopg.Cursor(connection.connection).copy(f"COPY {table} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types([types[column].partition("(")[0] for column in columns])
            for row in values:
                copy.write_row(row)


class Columns(Generic[M]):
    """A model's columns in a SELECT, and the instance that a row of them makes."""

    def __init__(self, model: type[M], alias: str, deferred: Sequence[str] = ()) -> None:
        fields = [field for field in model._meta.concrete_fields if field.name not in deferred]
        self.model, self.names = model, [field.attname for field in fields]
        self.sql = ", ".join(f'{alias}."{field.column}"' for field in fields)
        self._json = [place for place, field in enumerate(fields) if isinstance(field, models.JSONField)]

    def take(self, row: list[Any]) -> M:
        """Consumes its columns from the front of the row."""
        values, row[: len(self.names)] = row[: len(self.names)], []
        for place in self._json:
            values[place] = msgspec.json.decode(values[place])
        # As unpickling does. `from_db` would set each field in turn, which is a fifth of a heartbeat's cost.
        instance, state = self.model.__new__(self.model), ModelState()
        state.adding, state.db = False, DEFAULT_DB_ALIAS
        vars(instance).update(zip(self.names, values, strict=True), _state=state)
        return instance


def insertion(model: type[models.Model], **values: Any) -> Write:
    return _insert_sql(model._meta.db_table, tuple(values)), list(values.values())


def changed_fields(row: models.Model, before: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that differ from `before`, an earlier copy of `vars(row)`."""
    return {name: value for name, value in vars(row).items() if name in before and before[name] != value}


def changes(row: models.Model, before: Mapping[str, Any]) -> list[Write]:
    """An update of the changed fields, if there are any."""
    changed = changed_fields(row, before)
    values = [
        msgspec.json.encode(value).decode() if type(value) in (dict, list) else value for value in changed.values()
    ]
    return [(_update_sql(row._meta.db_table, tuple(changed)), [*values, row.pk])] if changed else []


def write(*writes: Write) -> None:
    """On Postgres they make one statement, so none may depend on another."""
    if connections[DEFAULT_DB_ALIAS].vendor == "postgresql" and len(writes) > 1:
        first = ", ".join(f"write_{number} AS ({sql})" for number, (sql, _) in enumerate(writes[:-1]))
        writes = ((f"WITH {first} {writes[-1][0]}", [value for _, values in writes for value in values]),)
    for sql, values in writes:
        execute(sql, values)


@cache
def _insert_sql(table: str, columns: tuple[str, ...]) -> str:
    names = ", ".join(f'"{column}"' for column in columns)
    return f"INSERT INTO {table} ({names}) VALUES ({', '.join(['%s'] * len(columns))})"


@cache
def _update_sql(table: str, columns: tuple[str, ...]) -> str:
    assignments = ", ".join(f'"{column}" = %s' for column in columns)
    return f"UPDATE {table} SET {assignments} WHERE id = %s"
