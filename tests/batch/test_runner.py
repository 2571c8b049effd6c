import io
import os
import resource
import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest

import keras_sed
from keras_sed import InputError, labels
from keras_sed.batch import executors

pytestmark = pytest.mark.xdist_group("compact")


def round_events(table):
    """Group rounded events by recording name, without the suffix, which Audacity labels lack."""
    return {
        name.removesuffix(".wav").removesuffix(".flac"): [
            (round(event.onset, 4), round(event.offset, 4), event.label, round(event.score, 4))
            for event in events
        ]
        for name, events in table.by_file().items()
    }


@pytest.mark.parametrize(
    ("out", "format"),
    [("a.tsv", None), ("a.csv", None), ("a.jsonl", None), ("a", "audacity"), ("a", "raven")],
)
def test_each_format_round_trips_the_detected_events(detector, recordings, tmp_path, out, format):
    summary = keras_sed.detect(detector, recordings, tmp_path / out, format=format)
    expected = detector.detect(recordings)
    assert summary == (5, 0, len(expected), {})
    assert len(expected) > 10
    assert round_events(labels.read(tmp_path / out)) == round_events(expected)


def test_rerun_processes_only_changed_inputs(
    detector, recordings, tmp_path, write_audio, concatenated_scenes
):
    def run_detect(**options):
        return keras_sed.detect(detector, recordings, tmp_path / "a.tsv", **options)

    assert (run_detect().reused, run_detect().reused) == (0, 5)
    write_audio("recordings/night 0/0.wav", concatenated_scenes[: len(concatenated_scenes) // 3])
    write_audio("recordings/new.wav")
    assert run_detect().reused == 4
    assert round_events(labels.read(tmp_path / "a.tsv")) == round_events(
        detector.detect(recordings)
    )
    assert (run_detect(threshold=0.9).reused, run_detect(threshold=0.9).reused) == (0, 6)
    assert run_detect(threshold=0.9, channel=1).reused == 0
    assert run_detect(threshold=0.9, channel=1, scores=tmp_path / "scores").reused == 0


def test_unreadable_file_is_skipped_and_retried_in_the_next_run(
    run_cli, model, recordings, tmp_path, write_audio
):
    (recordings / "bad.wav").write_text("not audio")
    (recordings / "gone.wav").symlink_to("nowhere")
    arguments = "detect", model, recordings, "--out", tmp_path / "a.tsv"
    status, _, stderr = run_cli(*arguments)
    assert (status, stderr.splitlines()[-1]) == (1, "Error: 2 of 7 files could not be read")
    assert len(labels.read(tmp_path / "a.tsv").filenames) == 5
    write_audio("recordings/bad.wav")
    (recordings / "gone.wav").unlink()
    assert run_cli(*arguments)[0] == 0
    assert "bad.wav" in labels.read(tmp_path / "a.tsv").filenames


def test_an_edited_table_is_never_replaced(detector, recordings, tmp_path):
    keras_sed.detect(detector, recordings, out := tmp_path / "a.tsv")
    out.write_text(edited_table := out.read_text().replace("beep", "bleep"))
    with pytest.raises(InputError, match="was edited"):
        keras_sed.detect(detector, recordings, out, overwrite=True)
    assert out.read_text() == edited_table


def test_manually_edited_label_files_are_not_overwritten(detector, recordings, caplog):
    manual_path, corrected_path, unedited_path = (
        recordings / f"night {name}.txt" for name in ("0/0", "0/1", "1/0")
    )
    manual_path.write_text("1\t2\towl\n")
    keras_sed.detect(detector, recordings, recordings, format="audacity")
    corrected_path.write_text("3\t4\tfox\n")
    assert unedited_path.read_text()
    with pytest.raises(InputError, match="--trust-detections"):
        keras_sed.train(recordings)
    keras_sed.detect(detector, recordings, recordings, format="audacity", threshold=1)
    assert [path.read_text() for path in (manual_path, corrected_path, unedited_path)] == [
        "1\t2\towl\n",
        "3\t4\tfox\n",
        "",
    ]
    assert "1.txt is kept" in caplog.text
    assert "1/0.txt is empty, and in the output of detect" in str(keras_sed.check(recordings))


@pytest.mark.parametrize("other_input", ["night 1", "quiet.flac"])
def test_results_of_other_recordings_need_overwrite(detector, recordings, tmp_path, other_input):
    for path in recordings.glob("*/*.wav"):  # Recorders on one schedule give equal times.
        os.utime(path, (0, 0))
    keras_sed.detect(detector, recordings / "night 0", out := tmp_path / "a.tsv")
    original_table = out.read_text()
    with pytest.raises(InputError, match=r"(?s)earlier results.*--overwrite.*0\.wav"):
        keras_sed.detect(detector, recordings / other_input, out)
    assert out.read_text() == original_table
    keras_sed.detect(detector, recordings / other_input, out, overwrite=True)
    assert round_events(labels.read(out)) == round_events(detector.detect(recordings / other_input))
    assert keras_sed.detect(detector, recordings / other_input, out).reused


def test_table_is_kept_after_a_failed_rerun_a_tags_run_or_replaced_audio(
    detector, recordings, tmp_path
):
    keras_sed.detect(detector, card_directory := recordings / "night 0", out := tmp_path / "a.tsv")
    original_table = out.read_text()
    for options in ({"channel": 2}, {"tags": True}, {}):
        if not options:
            shutil.copytree(recordings / "night 1", card_directory, dirs_exist_ok=True)
        with pytest.raises(InputError, match="earlier results"):
            keras_sed.detect(detector, card_directory, out, **options)
        assert out.read_text() == original_table


def test_saved_scores_are_refreshed_and_not_replaced_by_other_audio(detector, recordings, tmp_path):
    def run_detect(night, **options):
        return keras_sed.detect(detector, recordings / night, tmp_path / f"{night}.tsv", **options)

    run_detect("night 0", scores=tmp_path / "scores")
    run_detect("night 0", channel=1)
    assert run_detect("night 0", channel=1, scores=tmp_path / "scores").reused == 0
    with pytest.raises(InputError, match=r"(?s)earlier results.*0\.wav\.scores\.npz"):
        run_detect("night 1", scores=tmp_path / "scores")


def test_unusual_file_names_do_not_affect_other_results(
    detector, recordings, tmp_path, write_audio
):
    write_audio(f"recordings/{'a' * 240}.wav")
    (recordings / os.fsdecode(b"caf\xe9.m4a")).touch()
    summary = keras_sed.detect(
        detector, [recordings, recordings / "../recordings"], tmp_path / "out", format="raven"
    )
    assert (summary.recordings, len(summary.failures)) == (7, 1)
    assert len(labels.read(tmp_path / "out").filenames) == 6


def test_results_are_reused_after_the_archive_is_moved(detector, recordings, tmp_path):
    keras_sed.detect(detector, recordings, tmp_path / "a.tsv")
    assert (
        keras_sed.detect(detector, recordings.rename(tmp_path / "b"), tmp_path / "a.tsv").reused
        == 5
    )


def test_full_disk_leaves_no_table_and_the_run_can_be_resumed(
    model, large_archive, reference_table, tmp_path
):
    arguments = [
        sys.executable,
        "-B",
        "-m",
        "keras_sed",
        "detect",
        model,
        large_archive,
        "--workers",
        "1",
    ]
    result = subprocess.run(
        [*arguments, "--out", out := tmp_path / "a.tsv"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, out.exists()) == (1, False)
    error_line = result.stderr.splitlines()[-1]  # On a slow machine, progress lines precede it.
    assert error_line.startswith(f"Error: {out} is not finished: cannot write")
    assert 0 < keras_sed.detect(model, large_archive, out, workers=1).reused < 80
    assert out.read_text() == reference_table


def test_clock_times_need_a_zone(run_cli, model, concatenated_scenes, write_audio):
    path = write_audio("S4A01234_20240229_235958.wav", concatenated_scenes[:160_000])
    _, out, stderr = run_cli("detect", model, path)
    assert "--zone" in stderr
    assert "clock" not in out
    header, *rows = run_cli("detect", model, path, "--zone", "-03:30")[1].splitlines()
    assert header.endswith("\tonset_clock\toffset_clock")
    start = datetime.fromisoformat("2024-03-01T03:29:58Z")
    assert rows
    for _, onset, offset, _, _, *clock_times in (row.split("\t") for row in rows):
        milliseconds = [int(1000 * Decimal(time)) for time in (onset, offset)]
        expected = [start + timedelta(milliseconds=count) for count in milliseconds]
        assert list(map(datetime.fromisoformat, clock_times)) == expected


def test_saved_scores_give_the_same_events_and_psds_as_the_audio(detector, scenes, tmp_path):
    audio, scores_directory = (
        shutil.copytree(scenes / "audio", tmp_path / "audio"),
        tmp_path / "scores",
    )
    keras_sed.detect(detector, audio, io.StringIO(), scores=scores_directory)
    with np.load(scores_directory / "mixture_1.wav.scores.npz") as npz:
        np.testing.assert_array_equal(npz["scores"], detector.scores(audio / "mixture_1.wav"))
    tables, reports = [], []
    for source in (audio, scores_directory):
        keras_sed.detect(detector, source, text := io.StringIO(), threshold=0.7)
        tables.append(text.getvalue())
        reports.append(keras_sed.evaluate(scenes / "labels.tsv", detector, audio=source, psds=True))
    assert (tables[0], reports[0]) == (tables[1], reports[1])
    assert reports[0].psds["psds1"] > 0


def test_channel_option_selects_one_channel(run_cli, model, concatenated_scenes, write_audio):
    stereo_path = write_audio(
        "stereo/a.wav", np.stack([np.zeros(160_000, np.int16), concatenated_scenes[:160_000]], 1)
    )
    mono_output = run_cli(
        "detect", model, write_audio("mono/a.wav", concatenated_scenes[:160_000])
    )[1]
    assert run_cli("detect", model, stereo_path, "--channel", 2)[1] == mono_output
    assert run_cli("detect", model, stereo_path, "--channel", 1)[1] != mono_output
    assert (
        "has 2 channels, so no channel 3"
        in run_cli("detect", model, stereo_path, "--channel", 3)[2]
    )


def test_narrowband_audio_causes_a_warning(run_cli, model, write_audio):
    assert (
        "only up to about 3.9 kHz" in run_cli("detect", model, write_audio("a.wav", 2.0, 8000))[2]
    )
    assert run_cli("detect", model, write_audio("b.wav", 2.0, 48_000))[2] == ""


def test_progress_log_includes_the_remaining_time(detector, recordings, monkeypatch, caplog):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(executors, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    caplog.set_level("INFO", "keras_sed")
    keras_sed.detect(detector, recordings, io.StringIO())
    percentages = [int(message.split(", ")[1].split("%")[0]) for message in caplog.messages]
    assert percentages == sorted(percentages)
    assert any(message.startswith("2 of 5 files, 49%; 0:") for message in caplog.messages)
