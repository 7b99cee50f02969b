"""`traceql record` puts this directory on PYTHONPATH, so every Python that the command starts runs this first.

That Python may belong to an environment without traceql, and most such processes never import torch.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _load(name: str, search_path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


class _AfterOptimizerImport:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch.optim.optimizer", "deepspeed.runtime.engine"):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: Any) -> None:
            execute(module)
            try:
                if "traceql" not in sys.modules:
                    _load("traceql", [str(_HERE.parents[2])])
                importlib.import_module("traceql.capture.optimizer_hook").install(module)
            except Exception as error:  # the job matters more than its trace
                print(f"traceql: This Python cannot record, so the job runs on without: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_hook
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterOptimizerImport())
    _load("sitecustomize", [entry for entry in sys.path if Path(entry) != _HERE])  # the one that this file shadows
