"""Reading and deleting a run's console lines."""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import remove_query_param, replace_query_param
from rest_framework.views import APIView

from heartbeat import limits, values
from heartbeat.api.errors import errors
from heartbeat.api.formats import NewestFirst, TimeField, json_response, query_of
from heartbeat.api.runs import controlled_run, visible_run
from heartbeat.console import download, reading, upkeep
from heartbeat.console.reading import Cursor, Filter, Line, Order, Source

iso_time = TimeField().to_representation


@extend_schema_field(OpenApiTypes.STR)
class CursorField(serializers.Field):
    def to_representation(self, value: Cursor) -> str:
        return ".".join("" if part is None else str(part) for part in value)

    def to_internal_value(self, data: str) -> Cursor:
        try:
            order, ms, number, until = data.split(".")
            optional = [values.integer(part) if part else None for part in (ms, until)]
            return Cursor(Order(order), optional[0], values.integer(number), optional[1])
        except ValueError:
            raise serializers.ValidationError("is not one that this server gave") from None


class LogFilter(serializers.Serializer):
    attempt = serializers.IntegerField(required=False, min_value=1, max_value=limits.RANK, help_text="By default all")
    rank = serializers.IntegerField(required=False, min_value=0, max_value=limits.RANK)
    source = serializers.ChoiceField([one.value for one in Source], required=False)  # type: ignore[assignment]
    q = serializers.CharField(
        required=False,
        allow_blank=True,
        trim_whitespace=False,
        max_length=limits.SEARCH_CHARACTERS,
        help_text="Only lines that hold this text, in upper or lower case",
    )


class LogQuery(LogFilter):
    limit = serializers.IntegerField(
        default=NewestFirst.page_size, min_value=1, help_text=f"Lines a page; at most {NewestFirst.max_page_size:,}"
    )
    tail = serializers.BooleanField(default=False, help_text="Begin with the last page")
    since = TimeField(required=False, help_text="Begin with the first line at or after this time")
    number = serializers.IntegerField(
        default=1, min_value=1, max_value=limits.STEP, help_text="Of the lines at exactly `since`, begin with this one"
    )
    cursor = CursorField(required=False, help_text="Comes with `next`, `previous` and `follow`")


class LogLineSerializer(serializers.Serializer):
    time = TimeField(help_text="On its sender's clock")
    attempt = serializers.IntegerField()
    rank = serializers.IntegerField()
    host = serializers.CharField(allow_blank=True)
    text = serializers.CharField(allow_blank=True)
    source = serializers.ChoiceField(  # type: ignore[assignment]
        [one.value for one in Source], help_text="A wrapper's lines are those that it could not give to one rank"
    )
    number = serializers.IntegerField(help_text="Rises in the order in which the run's lines arrived")


class LogPageSerializer(serializers.Serializer):
    results = LogLineSerializer(many=True, help_text="Oldest first")
    next = serializers.URLField(allow_null=True)
    previous = serializers.URLField(allow_null=True)
    follow = serializers.URLField(help_text="The lines that arrive after those that `next` and `previous` lead to")
    trimmed = serializers.IntegerField(help_text="How many old lines were deleted to keep the run within its limits")


class Logs(APIView):
    @extend_schema(
        summary="Read a run's console lines",
        parameters=[LogQuery],
        responses={200: LogPageSerializer, **errors(400, 404)},
    )
    def get(self, request: Request, run_id: int) -> HttpResponse:
        run, asked = visible_run(request, run_id), query_of(LogQuery, request)
        tail, since = asked.pop("tail"), asked.pop("since", None)
        if tail and since is not None:
            raise serializers.ValidationError({"tail": "cannot be used with `since`"})
        first = Cursor(
            Order.EARLIER if tail else Order.LATER,
            None if since is None else round(since * 1000),
            asked.pop("number") - 1,
        )
        cursor, limit = asked.pop("cursor", first), min(asked.pop("limit"), NewestFirst.max_page_size)
        page = reading.read_page(run.pk, Filter(**asked), cursor, limit)
        address = reduce(remove_query_param, ("tail", "since", "number"), request.build_absolute_uri())
        links = {
            name: to and replace_query_param(address, "cursor", CursorField().to_representation(to))
            for name, to in {"next": page.later, "previous": page.earlier, "follow": page.follow}.items()
        }
        return json_response({"results": list(map(_as_json, page.lines)), **links, "trimmed": page.trimmed})

    @extend_schema(summary="Delete all of a run's console lines for good", responses={204: None, **errors(404)})
    def delete(self, request: Request, run_id: int) -> Response:
        upkeep.delete(controlled_run(request, run_id).pk)
        return Response(status=204)


def _as_json(line: Line) -> dict[str, Any]:
    fields = line._asdict()
    return {"time": iso_time(fields.pop("ms") / 1000), **fields}


class Download(APIView):
    @extend_schema(
        summary="Download a run's console lines",
        parameters=[LogFilter],
        responses={(200, "text/plain"): OpenApiTypes.STR, **errors(400, 404)},
    )
    def get(self, request: Request, run_id: int) -> StreamingHttpResponse:
        run, wanted = visible_run(request, run_id), Filter(**query_of(LogFilter, request))
        pages = ("".join(_as_text(lines)) for lines in download.every_line(run.pk, wanted))
        headers = {"Content-Disposition": f'attachment; filename="run-{run.pk}.log"'}
        return StreamingHttpResponse(pages, content_type="text/plain; charset=utf-8", headers=headers)


def _as_text(lines: list[Line]) -> Iterator[str]:
    # Writing a time takes longer than the rest of its line, so that is done once for each second.
    second = cache(lambda number: iso_time(number).removesuffix("000Z"))
    for line in lines:
        start = f"{second(line.ms // 1000)}{line.ms % 1000:03}Z #{line.attempt} [{line.source}{line.rank}]: "
        for part in line.text.splitlines() or [""]:
            yield f"{start}{part}\n"
