"""Says before the first step how far the data will go, and how many passes each part will get."""

import logging
import math
from typing import NamedTuple

from maxmoe.config.groups.data import DataSettings
from maxmoe.data.order.rows import Order

logger = logging.getLogger(__name__)

_REHEARSED_ROWS = 512
_ENDLESS_TOKENS = 2**52
_PACKED_FILL = 0.9  # Rows that are emptier than this get a warning.
_UNPACKED_FILL = 0.5


class Outlook(NamedTuple):
    """An estimate of how many rows the data has left, and of how full they are."""

    rows: float  # The data has this many rows left, which is infinite for data that never runs out.
    is_exact: bool
    fill: float  # This share of a row is tokens, and the rest is padding.


def look_ahead(order: Order) -> Outlook:
    """Estimates the rows that are left, in constant time. Rows that are not simply full are judged by the next few."""
    tokens_left = sum(order.tokens_left())
    length = order.length
    if order.has_full_rows:
        return Outlook(order.rows_left() if tokens_left < _ENDLESS_TOKENS else math.inf, True, 1.0)
    rehearsal = order.copy()
    sizes = [sum(count for *_, count in rehearsal.next_row()) for _ in range(_REHEARSED_ROWS)]
    rows = sum(map(bool, sizes))
    # The last row of the data is as empty as it happens to be.
    usual = sizes if rows == _REHEARSED_ROWS else sizes[: max(rows - 1, 0)]
    fill = sum(usual) / (len(usual) * length) if usual else 1.0
    return Outlook(rows, True, fill) if rows < _REHEARSED_ROWS else Outlook(tokens_left / (fill * length), False, fill)


def describe_passes(order: Order, outlook: Outlook, rows_wanted: float) -> list[str]:
    """Returns a line for each part, with the passes that it will have had when the run ends."""
    parts = order.parts
    first = order.first_to_end()
    total_weight = sum(part.weight for part in parts)
    # A part gives this many tokens to a row, for each unit of weight.
    rate = outlook.fill * order.length / order.uses / total_weight
    lines = []
    for number, (part, place, left) in enumerate(zip(parts, order.places(), order.tokens_left(), strict=True)):
        taken = left if outlook.rows <= rows_wanted else rows_wanted * rate * part.weight
        passes = (place.tokens + taken) / part.tokens
        line = f"{passes:,.2f} passes" if passes >= 0.1 else f"{passes:.2g} passes"
        if len(parts) > 1:
            ends = "ends the run" if outlook.rows <= rows_wanted else "would run out first"
            share = f"{part.weight / total_weight:.1%} of the {'tokens' if order.uses == 1 else 'prompts'}"
            line = f"{part.name}: {share}, {line}{f', and it {ends}' if number == first else ''}"
        lines.append(line if len(parts) > 1 else f"{line} over the data")
    return lines


def warn_of_padding(settings: DataSettings, outlook: Outlook, rows_in_a_batch: int) -> None:
    """Warns if much of each row, or of the only batch, will be padding."""
    if outlook.fill < (_PACKED_FILL if settings.data.packing else _UNPACKED_FILL):
        advice = "Longer rows hold whole records better" if settings.data.packing else "packing=true would fill them"
        logger.warning("Rows are only %.0f%% full, and the rest is padding. %s.", 100 * outlook.fill, advice)
    if 0 < outlook.rows < rows_in_a_batch:
        logger.warning(
            "The data is only %d rows for a batch of %d, so much of it is padding. Use a smaller batch, or raise "
            "num_epoch.",
            *(outlook.rows, rows_in_a_batch),
        )
