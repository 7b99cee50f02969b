"""The few top-level keys of a Chrome trace that are safe and useful to keep."""

from typing import Any

from traceql.readers.chrome.events import as_integer
from traceql.readers.chrome.layout import Document
from traceql.model.recording import Metadata
from traceql.vocabulary.messages import about_gpu_tracing
from traceql.model.wording import valid_unicode

_LOGS = ("ERROR", "WARNING", "INFO")


def read_metadata(document: Document) -> tuple[Metadata, int | None]:
    """The metadata, and the Unix time that `ts` counts from if the file says."""
    keys = document.top_level("distributedInfo", "deviceProperties", "baseTimeNanoseconds", "schemaVersion", *_LOGS)
    distributed = keys["distributedInfo"] if isinstance(keys.get("distributedInfo"), dict) else {}
    devices = [device for device in _as_list(keys.get("deviceProperties")) if isinstance(device, dict)]
    rank = as_integer(distributed.get("rank"))
    meta = Metadata(
        format="chrome",
        rank=rank if rank is not None and rank >= 0 else None,
        world_size=as_integer(distributed.get("world_size")),
        gpus=sorted({valid_unicode(str(device["name"])) for device in devices if device.get("name")}),
        gpu_visible=bool(devices) if devices or "schemaVersion" in keys else None,
        messages=about_gpu_tracing(valid_unicode(str(line)) for log in _LOGS for line in _as_list(keys.get(log))),
        damage=document.damage(),
        lost_events=document.lost_events,
        lost_bytes=document.lost_bytes,
    )
    return meta, as_integer(keys.get("baseTimeNanoseconds"))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
