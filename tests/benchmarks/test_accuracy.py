"""The accuracy benchmark's metrics, splits and tables, on cases computed by hand."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sed
from benchmarks.accuracy import metrics, suite, tasks
from benchmarks.accuracy.recipes import count_steps
from benchmarks.accuracy.results import Detections, Result, Training, get_result_path, write_json
from keras_sed import Event, EventTable

HEADER = "filename\tonset\toffset\tevent_label\n"


def write_recordings(directory, rows):
    (directory / "audio").mkdir(parents=True)
    lines = ["\t".join(map(str, row)) + "\n" for row in rows]
    (directory / "labels.tsv").write_text(HEADER + "".join(lines))
    for filename, *_ in rows:
        soundfile.write(directory / "audio" / filename, np.zeros(80), 8000)


def write_distractors(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / name, np.zeros(80), 8000)


def test_metrics_match_a_case_computed_by_hand(tmp_path):
    write_recordings(tmp_path / "scenes", [("a.wav", 1, 2, "dog"), ("b.wav", 3, 4, "dog")])
    names = [f"cow/1-{index:02}-A-3.wav" for index in range(20)]
    write_distractors(tmp_path / "distractors", names)
    rows = [("a.wav", 1.01, 2, "dog", 0.95), ("b.wav", 2.97, 4, "dog", 0.65)]
    false_row = "a.wav", 6, 7, "dog", 0.55
    distractor_rows = [(names[0], 0, 1, "dog", 0.99), (names[1], 0, 1, "dog", 0.7)]
    filenames = ["a.wav", "b.wav"]
    result = Result(
        training=Training(),
        detections={
            "test": Detections(filenames=filenames, rows=[*rows, false_row]),
            "float": Detections(filenames=filenames, rows=rows),
            "8khz": Detections(filenames=filenames, rows=rows[:1]),
            "distractors": Detections(filenames=names, rows=distractor_rows),
        },
    )

    actual = metrics.compute_metrics(tasks.Task("scenes", tmp_path, tmp_path / "work"), result)

    expected = {
        "f1": 80,
        "int8_loss": 20,
        "8khz_share": 100 * (2 / 3) / 0.8,
        "onset_error_ms": 20,
        "firing": 10,
        "held_out_firing": 10,
        "limited_f1": 100 * 2 / 3,  # One distractor may fire, so scores must exceed 0.7.
        "precision": 100 * 2 / 3,
        "calibration_error": 100 * (0.05 + 0.35 + 0.55) / 3,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_mean_average_precision_ranks_files_without_a_score_last():
    events = [Event(0, 1, "owl", filename=name) for name in "ac"]
    references = EventTable([*events, Event(0, 1, "tit", filename="b")], "abcd")
    file_scores = {"a": {"owl": 0.9}, "b": {"owl": 0.8, "tit": 0.1}}
    expected = 100 * ((1 + 2 / 4) / 2 + 1) / 2
    actual = metrics.compute_mean_average_precision(references, file_scores)
    assert actual == pytest.approx(expected)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 0.2, 0.5, 0.9, 1]), min_size=1, max_size=60))
def test_threshold_is_the_lowest_that_limits_firing(scores):
    names = [str(index) for index in range(len(scores))]
    events = [Event(0, 1, "dog", score, name) for name, score in zip(names, scores, strict=True)]
    threshold = metrics.find_threshold(EventTable(events, names), 0.05)
    assert sum(score > threshold for score in scores) <= 0.05 * len(scores)
    assert sum(score >= threshold for score in scores) > 0.05 * len(scores)


def test_distractor_halves_share_categories_but_no_source(tmp_path):
    names = ["cow/1-10-A-3.wav", "cow/1-10-B-3.wav", "cow/2-11-A-3.wav"]
    other_names = ["pig/1-20-A-2.wav", "pig/1-21-A-2.wav"]
    write_distractors(tmp_path, names + other_names)
    assert tasks.split_distractors(tmp_path) == (
        [*names[:2], other_names[0]],
        [names[2], other_names[1]],
    )


def test_quick_mode_splits_the_training_data_by_group(tmp_path):
    directory = tmp_path / "heart" / "train"
    write_recordings(directory, [(f"{index}.wav", 0, 0.01, "S1") for index in range(10)])
    group_rows = [f"audio/{index}.wav\tpatient{index // 2}\n" for index in range(10)]
    (directory / "groups.tsv").write_text("filename\tgroup\n" + "".join(group_rows))
    task = tasks.Task("heart", tmp_path, tmp_path / "work", is_quick=True)

    training = keras_sed.labels.read(task.train_directory / "labels.tsv")

    assert list(task.references.filenames) == ["2.wav", "3.wav"]
    assert {path.name for path in (task.test_directory / "audio").iterdir()} == {"2.wav", "3.wav"}
    assert set(training.filenames) == {f"{index}.wav" for index in (0, 1, *range(4, 10))}


@pytest.mark.parametrize(
    ("steps", "expected"), [([400, 800, 950], 950), ([400, 500, 300, 350], 850), ([], None)]
)
def test_step_count_adds_up_the_stages(steps, expected):
    assert count_steps("".join(f"Epoch 1, step {step}: loss 1\n" for step in steps)) == expected


def test_suite_keeps_results_and_writes_the_best_peer_into_the_page(tmp_path):
    rows = [("a.wav", 1, 1.1, "call"), ("a.wav", 2, 2.1, "call")]
    write_recordings(tmp_path / "mouse" / "test", rows)
    (tmp_path / "mouse" / "peers").mkdir()
    (tmp_path / "mouse" / "peers" / "mupet.tsv").write_text(HEADER + "a.wav\t1\t1.1\tcall\n")
    (tmp_path / "mouse" / "peers" / "vocalmat.tsv").write_text(HEADER + "a.wav\t1.02\t1.1\tcall\n")
    for seed, row_count in enumerate([2, 0]):
        detections = Detections(filenames=["a.wav"], rows=[(*row, 1) for row in rows[:row_count]])
        result = Result(training=Training(), detections={"test": detections})
        write_json(result, get_result_path(tmp_path / "work", "mouse", "default", seed))
    page = tmp_path / "page.md"
    page.write_text("Before\n\n<!-- tasks -->\n\n| old |\n\nAfter\n")
    selection = suite.Selection(["mouse"], ["default", "mupet", "vocalmat"], seeds=[0])

    suite.run_suite(tmp_path, tmp_path / "work", selection, [page])

    text = page.read_text("utf-8")
    assert "| Ultrasonic mouse calls | 10 ms | 50.0 ± 70.7 (2) |  | 66.7 (1) | MUPET |" in text
    assert "| Heart sounds | 50 ms | not measured |  | not measured |  |" in text
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "old" not in text
