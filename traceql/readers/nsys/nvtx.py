"""NVTX events as ranges, marks and, where PyTorch's `emit_nvtx` wrote them, operators."""

import polars as pl

from traceql.model.names import matches
from traceql.readers.nsys.strings import Strings

RANGES, MARKS, DOMAIN = (59, 60, 70, 71), (34, 69), 75  # push/pop and start/end, live or imported from NVTXT
_OPERATOR_SUFFIX = r"(?s), (seq|op_id|sizes|input_op_ids) = .*$"
_OPERATOR = r"^([a-z_][a-z0-9_]*::\w+(\.\w+)?$|autograd::|torch::|record_param_comms|[a-z]+_$)|Backward\d*$"


def nvtx_frames(rows: pl.DataFrame, strings: Strings) -> dict[str, pl.DataFrame]:
    registered = strings.of(rows["name_id"]).cast(pl.String)
    rows = rows.with_columns(text=pl.coalesce(pl.col("text") if "text" in rows else None, registered, pl.lit("")))
    text, kind, keys = pl.col("text"), pl.col("type").fill_null(RANGES[0]), ["pid", "domain_id"]
    domains = rows.filter(kind == DOMAIN).select(*keys, domain=text.cast(pl.Categorical)).unique(keys)
    if domains.height:
        rows = rows.join(domains, on=keys, how="left", maintain_order="left")
    ranges = rows.filter(kind.is_in(RANGES)).with_columns(
        name=text.str.replace(_OPERATOR_SUFFIX, "").cast(pl.Categorical),
        from_torch=text.str.contains(_OPERATOR_SUFFIX),
        sequence=text.str.extract(r", seq = (\d+)").cast(pl.Int64, strict=False),
    )
    # `emit_nvtx` writes operators and `record_function` alike as ranges with an `op_id`.
    is_operator = matches(ranges["name"], "^aten::") | ranges["sequence"].is_not_null()
    is_operator |= ranges["from_torch"] & matches(ranges["name"], _OPERATOR)
    shapes = text.str.extract(r", sizes = (\[[\[\]\d, ]*\])")
    return {
        "ranges": ranges.filter(~is_operator),
        "ops": ranges.filter(is_operator).with_columns(kind=pl.lit("operator"), input_dims=shapes),
        "marks": rows.filter(kind.is_in(MARKS)).with_columns(name=text, time_ns="start_ns"),
    }
