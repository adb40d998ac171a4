"""The schema of a collection's routes, which differ only in their nouns."""

from collections.abc import Callable
from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.serializers import Serializer

from heartbeat.api.errors import errors


def collection(noun: str, serializer: type[Serializer], filters: type[Serializer] | None = None) -> Callable[..., Any]:
    listed = {200: serializer, **errors(400, 404)}
    return extend_schema_view(
        get=extend_schema(summary=f"List {noun}s", parameters=[filters] if filters else [], responses=listed),
        post=extend_schema(summary=f"Create a {noun}", responses={201: serializer, **errors(400, 404, 409)}),
    )


def member(noun: str, serializer: type[Serializer], deletion: str = "Delete") -> Callable[..., Any]:
    changed = {200: serializer, **errors(400, 404, 409)}
    return extend_schema_view(
        get=extend_schema(summary=f"Read a {noun}", responses={200: serializer, **errors(404)}),
        put=extend_schema(summary=f"Change a {noun}", responses=changed),
        patch=extend_schema(summary=f"Change part of a {noun}", responses=changed),
        delete=extend_schema(summary=f"{deletion} a {noun}", responses={204: None, **errors(404, 409)}),
    )
