"""Join `B` events to their `E` events."""

import polars as pl

_OPENS = pl.col("phase") == "B"


def close_pairs(rows: pl.DataFrame) -> pl.DataFrame:
    """The `B` rows with their `end_ns`; null where one was never closed."""
    all_named = rows.filter(~_OPENS)["name"].ne("").all()
    tracks = [["pid", "tid", "name"], ["pid", "tid"]] if all_named else [["pid", "tid"]]
    # Writers may put each pair together, sort by time, or do neither. Take the reading that closes the most.
    orders = (rows, rows.sort("start_ns", _OPENS, maintain_order=True), rows.sort("start_ns", maintain_order=True))
    readings = []
    for track in tracks:
        for ordered in orders:
            readings.append(_paired(ordered, track))
            if not _faults(readings[-1]):
                return readings[-1]
    return min(readings, key=_faults)


def _faults(opened: pl.DataFrame) -> int:
    return opened.height - int((opened["end_ns"] >= opened["start_ns"]).sum())


def _paired(rows: pl.DataFrame, track: list[str]) -> pl.DataFrame:
    depth = pl.when(_OPENS).then(1).otherwise(-1).cum_sum()
    # An `E` without a `B` lowers the floor instead of closing anything.
    level = (depth - depth.cum_min().clip(upper_bound=0) + (~_OPENS).cast(pl.Int32)).over(track)
    end = pl.when(~_OPENS.shift(-1)).then(pl.col("start_ns").shift(-1)).over(*track, "level")
    return rows.with_columns(level=level).with_columns(end_ns=end).filter(_OPENS).drop("level")
