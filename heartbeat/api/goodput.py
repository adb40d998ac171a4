"""Where the time of a run, or of a cluster, went."""

import time
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from heartbeat.api.auth import actor_of
from heartbeat.api.errors import errors
from heartbeat.api.formats import TimeField, query_of
from heartbeat.api.runs import visible_run
from heartbeat.goodput.report import PARTS, for_run, for_runs

DEFAULT_PERIOD = 7 * 86_400


class GoodputPartsSerializer(serializers.Serializer):
    def get_fields(self) -> dict[str, serializers.Field]:
        return {part: serializers.FloatField() for part in PARTS}


class SplitSerializer(serializers.Serializer):
    wall_s = serializers.FloatField(help_text="The sum of `seconds`")
    seconds = GoodputPartsSerializer()
    productive_share = serializers.FloatField(allow_null=True, help_text="Training's share of the whole, from 0 to 1")
    gpu_hours = GoodputPartsSerializer(allow_null=True)
    gpu_hours_lost = serializers.FloatField(allow_null=True, help_text="All but training and unknown")


class RunGoodputSerializer(SplitSerializer):
    run_id = serializers.IntegerField()
    name = serializers.CharField()
    cluster = serializers.CharField()
    gpus = serializers.IntegerField(allow_null=True)
    gpus_from = serializers.CharField(allow_null=True, help_text="label, devices, log or ranks")


class PeriodSerializer(serializers.Serializer):
    def get_fields(self) -> dict[str, serializers.Field]:
        return {
            "from": TimeField(source="since", required=False, help_text="By default a week before `to`"),
            "to": TimeField(source="until", required=False, help_text="By default now"),
            **super().get_fields(),
        }


class ClusterGoodputSerializer(PeriodSerializer, SplitSerializer):
    run_count = serializers.IntegerField()
    runs_without_gpus = serializers.IntegerField(help_text="These are in `seconds`, but not in `gpu_hours`")
    runs = RunGoodputSerializer(many=True, help_text="The 100 that lost most")


class GoodputQuery(PeriodSerializer):
    cluster = serializers.CharField(source="cluster__name", required=False, trim_whitespace=False)
    experiment = serializers.CharField(required=False, trim_whitespace=False)
    owner = serializers.CharField(required=False, trim_whitespace=False)

    def validate(self, asked: dict[str, Any]) -> dict[str, Any]:
        until = asked.setdefault("until", time.time())
        if asked.setdefault("since", max(0, until - DEFAULT_PERIOD)) > until:
            raise serializers.ValidationError({"from": "must not be after `to`"})
        return asked


class OfRun(APIView):
    @extend_schema(summary="Read a run's goodput", responses={200: RunGoodputSerializer, **errors(404)})
    def get(self, request: Request, run_id: int) -> Response:
        return Response(RunGoodputSerializer(for_run(visible_run(request, run_id), time.time())).data)


class OfCluster(APIView):
    @extend_schema(
        summary="Read the goodput of a cluster, or of all, over a period",
        parameters=[GoodputQuery],
        responses={200: ClusterGoodputSerializer, **errors(400)},
    )
    def get(self, request: Request) -> Response:
        asked = query_of(GoodputQuery, request)
        since, until = asked.pop("since"), asked.pop("until")
        summary = for_runs(actor_of(request).runs().filter(**asked), since, until, time.time())
        return Response(ClusterGoodputSerializer(summary).data)
