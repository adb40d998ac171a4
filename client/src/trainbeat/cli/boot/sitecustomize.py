"""Every Python under `trainbeat run --inject` imports this as it starts, since its folder leads PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _load(name: str, paths: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, paths)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    _load("sitecustomize", sys.path)  # the one that this file hides, if there is one
    if sys.version_info >= (3, 9):  # noqa: UP036
        if "trainbeat" not in sys.modules:  # by path, since the job's environment need not have it
            _load("trainbeat", [os.path.abspath(os.path.join(here, "..", "..", ".."))])
        importlib.import_module("trainbeat._inject").start()


_boot()
