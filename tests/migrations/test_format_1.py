"""A position of format 1 goes on in today's order, over exactly what its run has not read."""

import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest

from maxmoe.data.dataset import Dataset
from maxmoe.io.errors import InputError
from maxmoe.migrations.positions import migrate_position
from tests.data.helpers import read, read_and_save, targets, write
from tests.migrations import format_1_cases as cases
from tests.support import FIXTURES

AFTER_FIVE = {case: x["position"] for case, x in json.loads((FIXTURES / "format_1_batches.json").read_text()).items()}
READS = json.loads((FIXTURES / "format_1_reads.json").read_text())


@pytest.fixture(autouse=True)
def with_files(in_empty_folder):
    cases.write_files()


def config_of(case, **keys):
    """Every fourth conversation has a malformed tool call, and is refused today."""
    return cases.config_of(case, skip_bad_records="use_sft" in cases.CASES[case], **keys)


def opened(case, saved, format_version=1, **keys):
    """Gives the data and the position of the resumed run, or with `keys` of a new stage."""
    source = Dataset(config_of(case, **keys), cases.ROWS, True)
    record = {"format_version": format_version, "config": cases.config_of(case).to_dict(), "data_position": saved}
    position = migrate_position(record, source, is_same_run=not keys)
    return source, json.loads(json.dumps(source.next_stage(position) if keys else position))


def the_rest(case, saved, **keys):
    """The run is saved and resumed once more on its way, with its index of what was left gone."""
    source, position = opened(case, saved, **keys)
    first, position = read_and_save(source, 2, position)
    shutil.rmtree("runs/data_index", ignore_errors=True)
    source, position = opened(case, position, format_version=3, **keys)
    return first + read(source, position=position)


def from_the_start(case, **keys):
    return read(Dataset(config_of(case, **keys), cases.ROWS, True))


def read_then(recorded):
    return Counter({int(target): count for target, count in recorded["targets"].items()})


def text_of(batches):
    return bytes(x for x in targets(batches) if x < 256).decode(errors="ignore")


@pytest.mark.parametrize("keys", [{}, {"max_target_length": 4096}], ids=["resumed", "as a stage"])
@pytest.mark.parametrize("case", ["records", "a text", "unpacked, in order", "labels", "megatron", "large files"])
def test_each_unread_token_comes_once(case, keys):
    whole = Counter(targets(from_the_start(case, max_target_length=4096)))
    keys = {"max_target_length": 4096} if case == "labels" else keys  # Shorter rows cannot hold its records.
    for recorded in READS[case]:
        assert read_then(recorded) + Counter(targets(the_rest(case, recorded["position"], **keys))) == whole


def test_each_part_of_a_mixture_goes_on_from_its_own_place():
    parts = ("a.jsonl", "b.txt", "ids.npy")
    whole = sum((Counter(targets(from_the_start("a mixture", grain_train_files=x))) for x in parts), Counter())
    for recorded in READS["a mixture"]:
        rests = [the_rest("a mixture", recorded["position"], grain_train_files=x) for x in parts]
        assert sum((Counter(targets(rest)) for rest in rests), read_then(recorded)) == whole


@pytest.mark.parametrize("case", ["conversations", "every turn"])
def test_only_a_conversation_that_was_read_in_part_comes_again(case):
    for recorded in READS[case]:
        text = recorded["text"] + text_of(the_rest(case, recorded["position"], max_target_length=256))
        counts = Counter(map(int, re.findall(r"<think>(\d+)</think>", text)))
        split = sum(offset > 0 for _, offset in recorded["position"]["streams"].values())
        again = [counts[number] - 2 for number in range(24) if number % 4]
        assert min(again) == 0 and sum(again) <= split


@pytest.mark.parametrize("case", ["a mixture", "a tokenizer", "mixed conversations"])
def test_a_resumed_mixture_is_further_on_in_every_part(case, caplog):
    source, position = opened(case, AFTER_FIVE[case])
    assert all(place.tokens > 0 for place in source.progress(position).places)
    assert 0 < len(read(source, position=position)) < len(from_the_start(case))
    assert "beginning" not in caplog.text


def test_the_rest_has_todays_masks_and_files():
    rest = the_rest("labels", AFTER_FIVE["labels"])
    assert sum(x.in_loss.sum() for x in rest) < 0.9 * len(targets(rest))
    case = "a folder with a licence and a copy"
    rest = Counter(targets(the_rest(case, AFTER_FIVE[case])))
    assert rest and rest <= Counter(targets(from_the_start(case)))


def test_what_is_left_of_a_long_text_is_joined_and_synthetic_rows_go_on():
    rest = the_rest("a text", AFTER_FIVE["a text"], max_target_length=256)
    assert max(batch.positions.max() for batch in rest) == 255
    source, position = opened("synthetic", AFTER_FIVE["synthetic"])
    np.testing.assert_equal(read(source, 2, position=position), read(source, 7)[5:])


def test_other_data_is_refused_and_a_new_stage_starts_it_afresh(caplog):
    write("a.jsonl", '{"text": "other"}')
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        opened("records", AFTER_FIVE["records"])
    assert text_of(the_rest("records", AFTER_FIVE["records"], num_epoch=1)) == "other"
    assert "starts from its beginning" in caplog.text
