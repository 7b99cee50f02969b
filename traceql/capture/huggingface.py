"""A callback for Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from traceql.capture.gate import Capture

__all__ = ["CaptureCallback"]


class CaptureCallback(TrainerCallback):  # type: ignore[misc]
    """Takes `Capture`'s arguments. Iteration N is the one that starts with `global_step` N."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.capture = Capture(*args, **options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.capture.step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Not on_step_begin: the Trainer has fetched the batch by then, and that wait belongs to the step.
        if state.global_step < state.max_steps:
            self.capture.step(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.capture.close()
