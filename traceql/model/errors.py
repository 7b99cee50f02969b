"""What bad input raises."""


class TraceError(Exception):
    """Bad input. The message is one sentence: the cause, and what to do."""


class UsageError(TraceError, ValueError):
    """A bad option, setting or query, as opposed to a bad file."""
