"""GPU readings from NVML, else from nvidia-smi. What a GPU does not support is absent, never 0."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import subprocess
import sys
from typing import Any, Callable, NamedTuple

SMI_COLUMNS = {
    "utilization.gpu": ("gpu_percent", 1),
    "memory.used": ("gpu_memory_used_bytes", 2**20),
    "memory.total": ("gpu_memory_total_bytes", 2**20),
    "temperature.gpu": ("gpu_temperature_celsius", 1),
    "power.draw": ("gpu_power_watts", 1),
}


class Gpu(NamedTuple):
    number: int  # NVML's index, which nvidia-smi shows too
    uuid: str
    metrics: dict[str, float]


class Gpus:
    def __init__(self) -> None:
        self._nvml: Any = None
        self._started = False
        self._smi: str | None = None
        with contextlib.suppress(ImportError):
            import pynvml

            self._nvml = pynvml

    def read(self) -> list[Gpu]:
        """The job's GPUs. This can hang with the driver."""
        if not self._started:
            self._start()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and visible.strip() in ("", "-1"):
            return []
        gpus = self._from_nvml() if self._nvml else self._from_smi()
        if visible is None:
            return gpus
        chosen = []
        for entry in _cuda_uuids() or [entry.strip() for entry in visible.split(",")]:
            entry = self._mig_parent(entry) if entry.startswith("MIG-") else entry
            found = [g for g in gpus if entry == str(g.number) or (entry[:4] == "GPU-" and g.uuid.startswith(entry))]
            if not found and not (entry.isdecimal() or entry[:4] in ("GPU-", "MIG-")):
                break  # CUDA too ignores everything from the first bad entry on
            chosen += [gpu for gpu in found[:1] if gpu not in chosen]
        return chosen

    def _start(self) -> None:
        self._started = True
        if self._nvml and self._try(lambda: self._nvml.nvmlInit() or True) is None:
            self._nvml = None
        self._smi = None if self._nvml else shutil.which("nvidia-smi")

    def _try(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except self._nvml.NVMLError:
            return None

    def _from_nvml(self) -> list[Gpu]:
        nvml, gpus = self._nvml, []
        for index in range(self._try(nvml.nvmlDeviceGetCount) or 0):
            if (handle := self._try(nvml.nvmlDeviceGetHandleByIndex, index)) is None:
                continue
            rates = self._try(nvml.nvmlDeviceGetUtilizationRates, handle)
            memory = self._try(nvml.nvmlDeviceGetMemoryInfo, handle)
            milliwatts = self._try(nvml.nvmlDeviceGetPowerUsage, handle)
            metrics = {
                "gpu_percent": None if rates is None else rates.gpu,
                "gpu_memory_used_bytes": None if memory is None else memory.used,
                "gpu_memory_total_bytes": None if memory is None else memory.total,
                "gpu_power_watts": None if milliwatts is None else milliwatts / 1000,
                "gpu_temperature_celsius": self._temperature(handle),
            }
            gpus.append(Gpu(index, self._uuid(handle), {name: v for name, v in metrics.items() if v is not None}))
        return gpus

    def _temperature(self, handle: Any) -> float | None:
        # The first is missing from old drivers, and the second is deprecated.
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            if hasattr(self._nvml, name) and (value := self._try(getattr(self._nvml, name), handle, 0)) is not None:
                return float(value)
        return None

    def _uuid(self, handle: Any) -> str:
        return os.fsdecode(self._try(self._nvml.nvmlDeviceGetUUID, handle) or "")  # bytes in old versions

    def _mig_parent(self, entry: str) -> str:
        if entry.startswith("MIG-GPU-"):  # the older form: MIG-GPU-<uuid>/<instance>/<compute instance>
            return entry[4:].partition("/")[0]
        if self._nvml and (handle := self._try(self._nvml.nvmlDeviceGetHandleByUUID, entry.encode())) is not None:
            parent = self._try(self._nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
            return entry if parent is None else self._uuid(parent)
        return entry

    def _from_smi(self) -> list[Gpu]:
        if not self._smi:
            return []
        command = [self._smi, f"--query-gpu=index,uuid,{','.join(SMI_COLUMNS)}", "--format=csv,noheader,nounits"]
        try:
            output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return []
        gpus = []
        for line in output.decode(errors="replace").splitlines():
            cells = [cell.strip() for cell in line.split(",")]
            if len(cells) != 2 + len(SMI_COLUMNS) or not cells[0].isdecimal():
                continue
            metrics = {}
            for (name, unit), cell in zip(SMI_COLUMNS.values(), cells[2:]):
                with contextlib.suppress(ValueError):  # [N/A], [Not Supported] and the like
                    if math.isfinite(float(cell)):
                        metrics[name] = float(cell) * unit
            gpus.append(Gpu(int(cells[0]), cells[1], metrics))
        return gpus


def _cuda_uuids() -> list[str]:
    """CUDA may number GPUs unlike NVML. Once the job has started CUDA, torch knows which ones it really has."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    try:
        if cuda and cuda.is_initialized() and "MIG-" not in os.environ["CUDA_VISIBLE_DEVICES"]:
            return [f"GPU-{cuda.get_device_properties(index).uuid}" for index in range(cuda.device_count())]
    except (AttributeError, RuntimeError, AssertionError):  # torch before 2.5 has no `uuid`
        pass
    return []
