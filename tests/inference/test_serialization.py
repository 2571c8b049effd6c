"""The JSON form of a model's settings, in formats 1 and 2."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from keras_sed.inference import saving
from keras_sed.inference.event_scores import ScoreModel

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1"


@pytest.mark.parametrize("name", ["adamd", "live-edge", "ensemble"])
def test_format_1_model_is_written_as_it_was_read(name):
    expected = (FORMAT_1 / name / saving.CONFIG_FILE).read_text()
    assert saving.serialize_config(*saving.read_model(FORMAT_1 / name)) == expected


def test_model_with_a_later_field_has_format_2_and_round_trips():
    config, files = saving.read_model(FORMAT_1 / "edge")
    decoding = replace(config.decoding, score_models=(ScoreModel(bias=-1),) * 3)
    config = replace(config, decoding=decoding)
    text = saving.serialize_config(config, files)
    assert json.loads(text)["format"] == 2
    assert saving.parse_config(text.encode(), "model")[0] == config
