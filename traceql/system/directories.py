"""Where traceql keeps files of its own."""

import os
from pathlib import Path


def cache_directory() -> Path:
    if chosen := os.environ.get("TRACEQL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("traceql")
