"""What a copy's name says: `Memcpy HtoD (Pageable -> Device)`, `CopyHostToDevice`, `DEVICE_TO_HOST`."""

import polars as pl

from traceql.model.names import per_name

_HOST, _DEVICE = "(H|Host|M)", "(D|A|Device)"
_DIRECTIONS = {"h2d": (_HOST, _DEVICE), "d2h": (_DEVICE, _HOST), "d2d": (_DEVICE, _DEVICE), "h2h": (_HOST, _HOST)}


def described(copies: pl.DataFrame, description: pl.Expr) -> pl.DataFrame:
    """With `direction`, `pinned` and `unified`."""
    descriptions = copies.select(text=description.cast(pl.String).cast(pl.Categorical)).to_series()
    return copies.with_columns(*per_name(descriptions, _facts).struct.unnest())


def _facts(descriptions: pl.Series) -> pl.Series:
    text = pl.lit(descriptions)
    direction = pl.coalesce(
        pl.when(text.str.contains(r"(\b|Memcpy)P(to|2)P\b|Peer")).then(pl.lit("p2p")),
        *(
            pl.when(text.str.contains(rf"(?i)(\b|Copy_?|Memcpy){source}(_?to_?|2){target}\b")).then(pl.lit(label))
            for label, (source, target) in _DIRECTIONS.items()
        ),
    )
    pinned = pl.when(text.str.contains("(?i)pageable")).then(False).when(text.str.contains("(?i)pinned")).then(True)
    return pl.select(direction=direction, pinned=pinned, unified=text.str.contains("(?i)unified")).to_struct()
