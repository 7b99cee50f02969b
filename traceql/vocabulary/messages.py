"""What profilers say about themselves. Only messages that match these are kept from a file."""

import re
from collections.abc import Iterable

# Healthy captures carry errors about these, too.
_UNRELATED = r"(?i)unified memory|\bHES\b|hardware trac|CPU (IP|sampl|kernel)|OpenGL|Vulkan|FTrace|cuptiFinalize"

CUPTI_FAILURE = r"(?i)CUPTI_ERROR_|CUPTI (initiali[sz]ation failed|unavailable)|CUDA injection (initialization )?failed"
UNSUPPORTED_DRIVER = r"(?i)driver version.* (not|no longer) supported|(incompatible CUDA|unsupported) driver version"
RECORDS_LOST = (
    r"(?i)stopped early\? = ([1-9]|true)|stopped early(?!\?)|exceeded max GPU buffer|couldn't allocate CUPTI buff"
    r"|CUPTI (events |records )?dropped:? [1-9]|dropped [1-9]\d* (CUPTI |GPU |CUDA )?(activity )?records"
    r"|[1-9]\d* (CUPTI|GPU|CUDA|activity) (records|events) (were )?(dropped|lost)"
)
UNFINISHED_RECORDS = r"incomplete CUPTI events dropped: (\d{1,18})"
NO_GPU = r"torch\.cuda is not available|(?i:no CUDA[- ]capable)"


def about_gpu_tracing(messages: Iterable[str]) -> list[str]:
    kinds = (CUPTI_FAILURE, UNSUPPORTED_DRIVER, RECORDS_LOST, NO_GPU)
    relevant = (
        " ".join(message.split())[:400]
        for message in messages
        if any(re.search(kind, message) for kind in kinds) and not re.search(_UNRELATED, message)
    )
    return list(dict.fromkeys(relevant))[:20]


def first_message(messages: Iterable[str], kind: str) -> str | None:
    return next((message for message in messages if re.search(kind, message)), None)
