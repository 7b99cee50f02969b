"""What names mean. All patterns are searched for, not matched whole."""

from traceql.vocabulary.frameworks import FRAMEWORKS, GENERIC, Framework
from traceql.vocabulary.kernels import COLLECTIVE_KERNEL, COLLECTIVE_KINDS, KERNEL_CLASSES

__all__ = ["COLLECTIVE_KERNEL", "COLLECTIVE_KINDS", "FRAMEWORKS", "GENERIC", "KERNEL_CLASSES", "Framework"]
