"""What a file's name says about the process that wrote it."""

import re
from pathlib import Path

_RANK = r"(?i)(?<![a-z])(?<!local_)(?:global_?)?rank[-_=]?(\d{1,7})(?!\d)"
_TENSOR_PARALLEL_ONLY = r"-TP-(\d{1,7})(?!\d|.*-[DP]P-)"
_ROLES = {
    "frontend": r"async_llm|frontend|api_server",
    "trainer": r"trainer|train_(overall|actor|log_probs)|actor",
    "rollout": r"rollout",
    "context": r"ctx|context|prefill",
    "generation": r"gen|generation|decode",
}
_FRAMEWORKS = {
    "vLLM": r"\.async_llm\.|^dp\d+_pp\d+_tp\d+",
    "SGLang": r"-TP-\d+.*\.trace\.json",
    "slime/vime": r"^train_(overall|actor|log_probs)_rank_\d",
    "Ray": r"^worker_process_\d+",
}


def frameworks_in(path: Path) -> list[str]:
    return [name for name, pattern in _FRAMEWORKS.items() if re.search(pattern, path.name)]


def rank_in(path: Path) -> int | None:
    for text, pattern in ((path.name, _RANK), (path.name, _TENSOR_PARALLEL_ONLY), (path.parent.name, f"{_RANK}$")):
        if found := re.search(pattern, text):
            return int(found[1])
    return None


def role_in(path: Path) -> str | None:
    """From a word of the file's name, or a directory named for the role alone."""
    for role, words in _ROLES.items():
        if re.search(rf"(?i)(?<![a-z])({words})(?![a-z])", path.name):
            return role
    directory = path.absolute().parent.name
    return next((role for role, words in _ROLES.items() if re.fullmatch(rf"(?i)({words})([-_]?\d+)?", directory)), None)
