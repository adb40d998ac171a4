"""A run's metric names, curves and CSV export."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_field, extend_schema_view
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.views import APIView

from heartbeat import beats, limits, storage
from heartbeat.api.errors import errors
from heartbeat.api.formats import json_response, json_values, query_of
from heartbeat.api.runs import visible_run
from heartbeat.models import Metric

MOST_NAMES = 100


class SeriesQuery(serializers.Serializer):
    name = serializers.ListField(
        child=serializers.CharField(trim_whitespace=False, allow_blank=True),
        required=False,
        max_length=MOST_NAMES,
        help_text=f"May be repeated. Without it, every name of the type, if there are at most {MOST_NAMES}",
    )
    msg_type = serializers.ChoiceField(beats.MSG_TYPES, default=beats.TRAIN_METRICS)
    max_points = serializers.IntegerField(min_value=1, max_value=limits.SERIES_POINTS, default=2000)
    from_step = serializers.IntegerField(min_value=0, max_value=limits.STEP, default=0)
    to_step = serializers.IntegerField(min_value=0, max_value=limits.STEP, required=False)
    attempt = serializers.IntegerField(min_value=1, max_value=limits.RANK, required=False)
    rank = serializers.IntegerField(min_value=0, max_value=limits.RANK, required=False)
    host = serializers.CharField(required=False, trim_whitespace=False)
    device = serializers.CharField(required=False, trim_whitespace=False)


@extend_schema_field({"oneOf": [{"type": "number"}, {"type": "string", "enum": ["NaN", "Infinity", "-Infinity"]}]})
class ValueField(serializers.Field):
    pass


class SeriesSerializer(serializers.Serializer):
    name = serializers.CharField()
    msg_type = serializers.CharField()
    attempt = serializers.IntegerField()
    rank = serializers.IntegerField()
    host = serializers.CharField(allow_blank=True)
    device = serializers.CharField(allow_blank=True)
    count = serializers.IntegerField(help_text="Logged points in the range; above max_points, the curve is thinned")
    step = serializers.ListField(child=serializers.IntegerField())
    time = serializers.ListField(child=serializers.FloatField())
    value = serializers.ListField(child=ValueField())


class CurvesSerializer(serializers.Serializer):
    series = SeriesSerializer(many=True)


def series_json(series: storage.Series) -> dict[str, Any]:
    columns = {"step": series.step.tolist(), "time": series.time.tolist(), "value": json_values(series.value)}
    return vars(series) | columns


class Curves(APIView):
    @extend_schema(
        summary="Read curves", parameters=[SeriesQuery], responses={200: CurvesSerializer, **errors(400, 404)}
    )
    def get(self, request: Request, run_id: int) -> HttpResponse:
        run = visible_run(request, run_id, whole=False)
        asked = query_of(SeriesQuery, request)
        names = [name for name in asked.pop("name", []) if name]
        if not names:
            names = list(run.metrics.filter(msg_type=asked["msg_type"]).values_list("name", flat=True))
            if len(names) > MOST_NAMES:
                raise serializers.ValidationError({"name": f"is required, as the run has {len(names):,} of this type"})
        source = storage.Source(*(asked.pop(key, None) for key in storage.Source._fields))
        found = storage.read_series(run.pk, names, source=source, **asked)
        return json_response({"series": [series_json(series) for series in found]})


class MetricSerializer(serializers.ModelSerializer):
    class Meta:
        model = Metric
        fields = ["name", "msg_type"]


@extend_schema_view(
    get=extend_schema(summary="List a run's metric names", responses={200: MetricSerializer, **errors(400, 404)})
)
class Metrics(generics.ListAPIView):
    serializer_class = MetricSerializer
    queryset = Metric.objects.none()

    def get_queryset(self) -> QuerySet[Metric]:
        return visible_run(self.request, self.kwargs["run_id"]).metrics.all()


class Export(APIView):
    @extend_schema(summary="Download every point", responses={(200, "text/csv"): OpenApiTypes.STR, **errors(404)})
    def get(self, request: Request, run_id: int) -> StreamingHttpResponse:
        run = visible_run(request, run_id)
        disposition = {"Content-Disposition": f'attachment; filename="run-{run.pk}.csv"'}
        return StreamingHttpResponse(_csv(run.pk), content_type="text/csv; charset=utf-8", headers=disposition)


def _csv(run_id: int) -> Iterator[str]:
    yield "msg_type,name,attempt,rank,host,device,step,time,value\r\n"
    for key, attempt, points in storage.every_point(run_id):
        cells = io.StringIO()
        csv.writer(cells).writerow([key.msg_type, _inert(key.name), attempt, key.rank, *map(_inert, key[-2:])])
        start = cells.getvalue().removesuffix("\r\n")
        rows = zip(points["step"].tolist(), points["ms"].tolist(), json_values(points["value"]), strict=True)
        yield "".join(f"{start},{step},{ms // 1000}.{ms % 1000:03},{value}\r\n" for step, ms, value in rows)


def _inert(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{text}" if text.startswith(("\t", "\r", "'")) or text.lstrip().startswith(("=", "+", "-", "@")) else text
