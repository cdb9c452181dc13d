"""Migrates a checkpoint's position in the data."""

import copy
from typing import Any

from maxmoe.data.dataset import Dataset
from maxmoe.data.order.positions import Position
from maxmoe.migrations import format_2
from maxmoe.migrations.format_1 import position as format_1


def migrate_position(record: dict[str, Any], dataset: Dataset, is_same_run: bool) -> Position:
    """Returns the position of a checkpoint's record in the present format, for a run that goes on with `dataset`.

    Whatever is wrong with the data is left for `Dataset.can_resume` or `Dataset.next_stage` to find. All hosts call
    this together, since it may index files.
    """
    position = copy.deepcopy(record["data_position"])
    if "streams" in position:
        return format_1.from_streams(dataset, position, record["config"], is_same_run)
    format_1.reopen_unread(dataset, position)
    if record["format_version"] == 2:
        format_2.follow_new_ids(dataset, position, record["config"], is_same_run)
    return position
