"""Work on names once for each distinct name, however many rows carry it."""

import re
from collections.abc import Callable
from functools import cached_property

import polars as pl

from traceql.vocabulary import COLLECTIVE_KINDS, KERNEL_CLASSES


class Named:
    """A frame whose categorical `name` column is searched many times."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    @cached_property
    def _codes(self) -> pl.Series:
        return self.frame["name"].unique().drop_nulls()

    @cached_property
    def names(self) -> pl.Series:
        return self._codes.cast(pl.String)

    def matching(self, pattern: str, *, unless: str | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        rows = self.frame.select(columns) if columns else self.frame
        hits = search(self.names, pattern)
        if unless and hits.any():
            hits &= ~search(self.names, unless)
        if not hits.any():
            return rows.clear()
        if hits.all():
            return rows
        return rows.filter(self.frame["name"].to_physical().is_in(self._codes.filter(hits).to_physical().implode()))


def search(names: pl.Series, pattern: str) -> pl.Series:
    if names.is_empty() or not pattern:
        return pl.repeat(False, len(names), eager=True)
    try:
        return names.str.contains(pattern)
    except pl.exceptions.PolarsError:  # a user's pattern may need look-around, which only Python has
        return pl.Series([bool(re.search(pattern, name)) for name in names])


def per_name(names: pl.Series, derive: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`derive` of a categorical series. Equal results share their bytes."""
    distinct = names.unique().drop_nulls()
    values = derive(distinct.cast(pl.String))
    if distinct.is_empty():
        return values.clear(len(names))
    codes = distinct.to_physical()
    slots = pl.zeros(max(codes) + 1, pl.UInt32, eager=True).scatter(codes, pl.int_range(len(codes), eager=True))
    return values.gather(slots.gather(names.to_physical()))


def each(function: Callable[[str], str | None]) -> Callable[[pl.Series], pl.Series]:
    return lambda names: pl.Series([function(name) for name in names], dtype=pl.String)


def qualified_name(kernel: str) -> str:
    """`at::native::reduce_kernel` for `void at::native::reduce_kernel<512, ...>(...)`."""
    if kernel.startswith("_Z"):
        return _unmangled(kernel)
    name = kernel[:4096].replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    removed = 1
    while removed:
        name, removed = re.subn(r"<[^<>]*>", "", name)
    name, parameters, _ = name.partition("<")[0].partition("(")
    words = name.split()
    has_return_type = len(words) > 1 and (parameters or words[0] == "void")
    return (words[-1] if has_return_type else name.strip()) or kernel


def _unmangled(symbol: str) -> str:
    """The leading length-prefixed identifiers of an Itanium symbol."""
    parts, rest = [], symbol.removeprefix("_Z").lstrip("NL")
    while length := re.match(r"\d{1,4}", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts) or symbol


def _identifiers(symbol: str) -> list[str]:
    """The capitalised length-prefixed identifiers anywhere in a symbol."""
    lengths = re.finditer(r"(\d{1,3})(?=[A-Z][a-z])", symbol[:4096])
    return [symbol[length.end() : length.end() + int(length[1])] for length in lengths]


def short_name(kernel: str) -> str:
    return qualified_name(kernel).rpartition("::")[2] or kernel


_WRAPPER = re.compile(r"elementwise_kernel|^(Kernel2?|kernel|device_kernel|reduce_kernel|multi_tensor_apply_kernel)$")
_PAYLOAD = re.compile(
    r"\b(cutlass_(?!cudnn\b)\w+|\w+_kernel_(?:cuda|impl)|\w*Functor\w*|\w+Ops?|\w+_kernel|\w*(?:Gemm|Attn)\w*)\b"
)
_PLUMBING = re.compile(
    r"gpu_kernel|elementwise|^operator$|Calculator|Metadata$|^[AB]?(Unary|Binary)(OpList\w*)?Functor$|^ReduceOp$"
)


def readable_name(kernel: str) -> str:
    """The short name, with what it computes where the function is only a generic wrapper."""
    short = short_name(kernel)
    if _WRAPPER.search(short):
        is_mangled = kernel.startswith("_Z")  # Kineto leaves the longest names so
        arguments = " ".join(_identifiers(kernel)) if is_mangled else kernel[:4096].partition("<")[2]
        for payload in (*_PAYLOAD.findall(arguments), *re.findall(r"::(\w{8,})[<(]", arguments.partition(">(")[0])):
            if not _PLUMBING.search(payload):
                return str(payload) if payload.startswith("cutlass") else f"{short}<{payload}>"
    return short


def _first_match(table: dict[str, str], text: str, default: str) -> str:
    return next((label for label, pattern in table.items() if re.search(pattern, text, re.IGNORECASE)), default)


def collective_kind(name: str) -> str:
    return _first_match(COLLECTIVE_KINDS, name, "other")


def kernel_class(kernel: str) -> str:
    return _first_match(KERNEL_CLASSES, f"{qualified_name(kernel)} {readable_name(kernel)}", "other")
