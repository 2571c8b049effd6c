import io
import threading
from itertools import count, islice

import numpy as np
import pytest

import keras_sed
from keras_sed.batch.job import compute_checksum
from keras_sed.inference.backends.tflite import TFLiteScorer
from keras_sed.inference.parallel import map_in_threads
from keras_sed.inference.score_files import read_provenance


def test_results_keep_their_order_when_a_later_item_finishes_first():
    second_finished = threading.Event()

    def square(number):
        if number == 0:
            assert second_finished.wait(60)
        second_finished.set()
        return number**2

    assert list(map_in_threads([square] * 2, range(9))) == [number**2 for number in range(9)]


@pytest.mark.parametrize(("thread_count", "expected_read_count"), [(1, 10), (3, 13)])
def test_read_ahead_is_bounded(thread_count, expected_read_count):
    numbers = count()
    assert len(list(islice(map_in_threads([str] * thread_count, numbers), 10))) == 10
    assert next(numbers) == expected_read_count


def test_error_of_a_function_is_raised():
    with pytest.raises(ValueError, match="'x'"):
        list(map_in_threads([int] * 2, "12x45678"))


@pytest.mark.xdist_group("compact")
def test_one_recording_on_several_cores_gives_the_same_results_and_resumes(
    get_model, concatenated_scenes, write_audio, tmp_path, monkeypatch
):
    detector = keras_sed.load(get_model("compact", "edge"))
    path = write_audio("long.wav", np.tile(concatenated_scenes, 3))
    keras_sed.detect(detector, path, expected := io.StringIO(), workers=1)
    expected_scores = detector.scores(path)

    used_scorers, score_windows = set(), TFLiteScorer.__call__

    def record_scorer(scorer, windows):
        used_scorers.add(scorer)
        return score_windows(scorer, windows)

    monkeypatch.setattr(TFLiteScorer, "__call__", record_scorer)
    arguments = detector, path, tmp_path / "events.tsv"
    assert keras_sed.detect(*arguments, workers=2, scores=tmp_path / "scores").events > 20
    assert len(used_scorers) == 2
    assert (tmp_path / "events.tsv").read_text() == expected.getvalue()
    (scores_path,) = (tmp_path / "scores").iterdir()
    np.testing.assert_array_equal(detector.scores(scores_path), expected_scores)
    assert read_provenance(scores_path).checksum == compute_checksum(path)
    assert keras_sed.detect(*arguments, workers=2, scores=tmp_path / "scores").reused == 1
