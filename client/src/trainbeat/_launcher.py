"""Which rank this is and which job it belongs to, from what launchers and schedulers put in the environment."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

Env = Mapping[str, str]
KUBEFLOW_POD = re.compile(r"(.+)-(?:master-\d+|worker-\d+|launcher(?:-\w+)?|node-\d+-\d+(?:-\w+)?)")


class Place(NamedTuple):
    rank: int
    world_size: int | None
    local_rank: int | None  # None: the launcher does not say


class Job(NamedTuple):
    id: str
    run: str  # the default run name, which is the same on every rank and after a requeue


def process_group() -> Any:
    """`torch.distributed` if the job has set it up. It is never imported here."""
    dist = sys.modules.get("torch.distributed")
    return dist if getattr(dist, "is_initialized", None) and dist and dist.is_initialized() else None


def find_place(env: Env) -> Place:
    place = _from_environment(env)
    if dist := process_group():
        rank = dist.get_rank()
        # If the environment names another rank, it describes a parent that spawned this process.
        local_rank = place.local_rank if place.rank == rank else _number(env, "LOCAL_RANK")
        return Place(rank, dist.get_world_size(), local_rank)
    return place


def node_rank(env: Env) -> int:
    """The rank of a wrapper, of which there is one a node (or one a task, where the scheduler starts it so)."""
    names = ("OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "GROUP_RANK", "NODE_RANK", "PET_NODE_RANK", "SLURM_NODEID", "RANK")
    return _number(env, *names) or 0


def find_job(env: Env, host: str, script: str) -> Job | None:
    if job_id := env.get("SLURM_JOB_ID") or env.get("SLURM_JOBID"):
        if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
        return Job(job_id, f"{env.get('SLURM_JOB_NAME') or script}-{job_id}")
    if job_id := env.get("AZUREML_RUN_ID"):
        return Job(job_id, job_id)
    if env.get("AZ_BATCH_JOB_ID"):
        job_id = "-".join(filter(None, (env["AZ_BATCH_JOB_ID"], env.get("AZ_BATCH_TASK_ID"))))
        return Job(job_id, job_id)
    in_pod = any(name in env for name in ("KUBERNETES_SERVICE_HOST", "KUBERNETES_POD_NAME", "PET_NODE_RANK"))
    if in_pod and (pod := KUBEFLOW_POD.fullmatch(env.get("KUBERNETES_POD_NAME") or env.get("HOSTNAME") or host)):
        return Job(pod[1], pod[1])
    if job_id := env.get("MLP_TASK_ID"):
        return Job(job_id, job_id)
    # Unless it is given an id, torchrun calls every job "none".
    if (job_id := env.get("TORCHELASTIC_RUN_ID", "")) not in ("", "none"):
        return Job(job_id, f"{script}-{job_id}")
    return None


def _from_environment(env: Env) -> Place:
    rank, local_rank, world_size = (_number(env, name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    if rank is not None:
        # Kubeflow v1 numbers pods in RANK. torchrun, which sets GROUP_RANK, has replaced that with the process's.
        per_pod = _number(env, "PET_NPROC_PER_NODE")
        if per_pod and local_rank is not None and "GROUP_RANK" not in env and rank == _number(env, "PET_NODE_RANK"):
            rank = rank * per_pod + local_rank
        return Place(rank, world_size, local_rank)
    if local_rank is not None and (node := _number(env, "NODE_RANK", "GROUP_RANK")) is not None:
        # Lightning's launcher sets no RANK. Any MPI or Slurm rank here is the node's.
        return Place(node * _per_node(env, world_size, node) + local_rank, world_size, local_rank)
    if (rank := _number(env, "XRT_SHARD_ORDINAL")) is not None:
        return Place(rank, _number(env, "XRT_SHARD_WORLD_SIZE"), _number(env, "XRT_SHARD_LOCAL_ORDINAL"))
    if (rank := _number(env, "CLOUD_TPU_TASK_ID", "TPU_WORKER_ID")) is not None:
        peers = _count(env, "TPU_PROCESS_ADDRESSES") or _count(env, "TPU_WORKER_HOSTNAMES")
        return Place(rank, peers or None, _number(env, "PJRT_LOCAL_PROCESS_RANK"))
    if (rank := _number(env, "OMPI_COMM_WORLD_RANK")) is not None:
        return Place(rank, _number(env, "OMPI_COMM_WORLD_SIZE"), _number(env, "OMPI_COMM_WORLD_LOCAL_RANK"))
    if (rank := _number(env, "SLURM_PROCID")) is not None:
        return Place(rank, _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), _number(env, "SLURM_LOCALID"))
    return Place(local_rank or 0, world_size, local_rank)


def _per_node(env: Env, world_size: int | None, node: int) -> int:
    if count := _number(env, "LOCAL_WORLD_SIZE", "PET_NPROC_PER_NODE"):
        return count
    nodes = _number(env, "PET_NNODES", "SLURM_NNODES", "OMPI_COMM_WORLD_SIZE")
    if nodes and world_size:
        return world_size // nodes
    return _count(env, "CUDA_VISIBLE_DEVICES") or (world_size or 1) // (node + 1) or 1


def _number(env: Env, *names: str) -> int | None:
    """The first of these variables that holds a number from 0 up."""
    values = (env.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def _count(env: Env, name: str) -> int:
    return len([item for item in env.get(name, "").split(",") if item.strip()])
