"""Places to send a `ProfilingContext`'s durations. Any `callable(name, seconds, step)` is one too."""

import json
import logging
import os
import re
from pathlib import Path

from traceql.capture.context import enclosing_name
from traceql.capture.runtime import logger as capture_logger
from traceql.model.version import JSON_LINES_VERSION


def _record(name: str, seconds: float, step: int | None) -> str:
    fields = {"version": JSON_LINES_VERSION, "name": name, "seconds": seconds, "step": step, "within": enclosing_name()}
    return json.dumps(fields, default=int)


class JsonLinesSink:
    """Appends a line for each block. `traceql inspect` and `compare` read the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()

    def __call__(self, name: str, seconds: float, step: int | None) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:  # one write, so that threads' lines stay whole
            file.write(f"{_record(name, seconds, step)}\n".encode())


class LoggingSink:
    """Logs each block."""

    def __init__(self, logger: logging.Logger | None = None, level: int = logging.INFO) -> None:
        self._logger = logger or capture_logger
        self._level = level

    def __call__(self, name: str, seconds: float, step: int | None) -> None:
        self._logger.log(self._level, "%s took %.6f s%s", name, seconds, "" if step is None else f" in step {step}")


class WandbSink:
    """Logs to the active run under TRL's key, `profiling/Time taken: NAME`."""

    def __call__(self, name: str, seconds: float, step: int | None) -> None:
        import wandb

        # The step goes in as a value: wandb drops a row whose own step is behind that of the trainer's logging.
        wandb.log({f"profiling/Time taken: {name}": seconds} | ({} if step is None else {"train/global_step": step}))


class MlflowSink:
    """Logs `profiling/NAME` to the given run, or else to the active one."""

    def __init__(self, run_id: str | None = None) -> None:
        self._run_id = run_id

    def __call__(self, name: str, seconds: float, step: int | None) -> None:
        import mlflow

        active = mlflow.active_run()
        if self._run_id is None and active is None:
            raise RuntimeError("no MLflow run is active on this thread; start one, or pass run_id")
        key = "profiling/" + re.sub(r"[^\w.\- ]", "_", name)
        mlflow.log_metric(key, seconds, step=step, run_id=self._run_id or active.info.run_id)
