"""`search` on synthetic sweeps, whose times and classes are known."""

import io
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sed
from keras_sed import InputError
from keras_sed.searching import ranking
from keras_sed.searching.segments import Segmenter

ONSETS = {"a.wav": {"up": [0.5, 3.0], "down": [1.7]}, "b.wav": {"down": [0.8, 2.2], "up": [3.3]}}


@pytest.fixture
def archive(tmp_path, write_audio, create_sweeps, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for seed, (name, onsets) in enumerate(ONSETS.items()):
        write_audio(f"archive/{name}", create_sweeps(4, onsets, seed=seed))
    for label in ("up", "down"):
        write_audio(f"examples/{label}/1.wav", create_sweeps(0.22, {label: [0.01]}, seed=9))
    return tmp_path / "archive"


def assert_best_hits(events, label, name=None, tolerance=0.03):
    hits = [event for event in events if event.label == (name or label)][:3]
    expected = [(file, onset) for file, onsets in ONSETS.items() for onset in sorted(onsets[label])]
    hits.sort(key=lambda hit: (hit.filename, hit.onset))
    for hit, (filename, onset) in zip(hits, expected, strict=True):
        assert hit.filename == filename
        assert (hit.onset, hit.offset) == pytest.approx((onset, onset + 0.2), abs=tolerance)


def test_command_ranks_each_class_in_a_table_that_review_reads(archive, tmp_path, run_cli):
    table = tmp_path / "hits.tsv"
    assert run_cli("search", tmp_path / "examples", archive, "--out", table)[:2] == (0, "")
    events = keras_sed.labels.read(table)
    assert_best_hits(events, "up")
    assert_best_hits(events, "down")
    scores = [float(line.split("\t")[4]) for line in table.read_text().splitlines()[1:]]
    assert scores == sorted(scores, reverse=True)
    summary = keras_sed.review(None, archive, tmp_path / "page.html", events=table, limit=2)
    assert summary.total_count == len(events)
    status, _, error = run_cli("search", tmp_path / "examples", archive, "--out", table)
    assert status == 1 and "already exists" in error


@pytest.mark.parametrize("seconds, onset, rate", [(0.2, 0, 16_000), (3, 1.2, 44_100)])
def test_one_clip_is_trimmed_and_resampled(
    archive, write_audio, create_sweeps, seconds, onset, rate
):
    clip = write_audio("call.wav", 0.1 * create_sweeps(seconds, {"up": [onset]}, rate), rate)
    assert_best_hits(keras_sed.search(clip, archive).events, "up", "call")


@pytest.mark.parametrize("offset, source", [(1.2, "set"), (1.2, "set/labels.tsv"), (1.1, "set")])
def test_labelled_recordings_are_examples(
    archive, tmp_path, write_audio, write_table, create_sweeps, offset, source
):
    write_audio("set/x.wav", create_sweeps(3, {"down": [1.0], "up": [2.0]}, seed=5))
    onset = offset if offset == 1.1 else 1.0  # A point.
    write_table(("x.wav", onset, offset, "down"), ("x.wav", 2, 2.2, "up"), name="set/labels.tsv")
    events = keras_sed.search(tmp_path / source, archive, classes=["DOWN"], limit=3).events
    assert len(events) == 3
    assert_best_hits(events, "down")


def test_only_changed_recordings_and_truncated_entries_are_indexed_again(
    archive, tmp_path, write_audio, create_sweeps
):
    def search():
        return keras_sed.search(tmp_path / "examples/up", archive, index=tmp_path / "index")

    first, second = search(), search()
    assert (first.reused, second.reused) == (0, 2) and first.events == second.events
    entry = next((tmp_path / "index").iterdir())
    entry.write_bytes(entry.read_bytes()[:-100])
    assert search()[:3] == (first.events, 2, 1)

    status = (archive / "a.wav").stat()
    write_audio("archive/a.wav", create_sweeps(4, {"up": [2.0]}))
    os.utime(archive / "a.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    result = search()
    assert result.reused == 1
    assert result.events.by_file()["a.wav"][0].onset == pytest.approx(2, abs=0.03)

    content = entry.read_bytes()
    entry.write_bytes(content[:100] + content[-16:])
    with pytest.raises(InputError, match=r"index of .* is damaged"):
        search()
    assert search().events == result.events


def test_unreadable_empty_and_silent_recordings(archive, tmp_path, write_audio, run_cli):
    (archive / "broken.wav").write_text("not audio")
    for name, sample_count in (("silent", 16_000), ("tiny", 3), ("empty", 0)):
        write_audio(f"archive/{name}.wav", np.zeros(sample_count))
    status, table, error = run_cli("search", tmp_path / "examples", archive)
    assert status == 1 and "1 of 6 files could not be read" in error
    assert "silent.wav\t\t\t\t\n" in table and "a.wav\t0." in table
    assert not keras_sed.search(tmp_path / "examples", archive / "silent.wav").events


@pytest.mark.parametrize(
    "example, options, message",
    [
        ("silent.wav", {}, r"silent\.wav: the example is silent"),
        ("missing.wav", {}, "no such file"),
        ("examples", {"pretrained": "missing.tflite"}, r"missing\.tflite"),
        ("examples", {"classes": ["upp"]}, "upp, which has no examples"),
        ("examples", {"limit": 0}, "at least 1"),
        ("examples", {"sample_rate": 16}, "sample_rate"),
    ],
)
def test_bad_input_fails_before_indexing(archive, tmp_path, write_audio, example, options, message):
    write_audio("silent.wav", np.zeros(8000))
    with pytest.raises(InputError, match=message):
        keras_sed.search(tmp_path / example, archive, index=tmp_path / "index", **options)
    assert not (tmp_path / "index").exists()


def test_html_output_is_refused(archive, tmp_path):
    with pytest.raises(InputError, match="review --events"):
        keras_sed.search(tmp_path / "examples", archive, tmp_path / "hits.html")


def test_batch_size_does_not_change_the_ranking(archive, tmp_path, monkeypatch):
    def list_hits():
        events = keras_sed.search(tmp_path / "examples", archive, limit=3).events
        return {(event.filename, event.onset, event.label) for event in events}

    expected = list_hits()
    monkeypatch.setattr(ranking, "_BATCH_SEGMENTS", 1)
    assert list_hits() == expected


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 16_000), max_size=6), st.sampled_from([8000, 16_000, 250_000]))
def test_block_sizes_do_not_change_segments(create_sweeps, boundaries, rate):
    samples, segmenter = create_sweeps(1, {"up": [0.3]}).astype(np.float32), Segmenter(rate)
    (expected,) = segmenter.find_segments([samples])
    (actual,) = segmenter.find_segments(np.split(samples, sorted(boundaries)))
    assert actual.end == expected.end == pytest.approx(16_000 / rate, abs=segmenter.hop_seconds)
    assert actual.segments["onset"].tolist() == expected.segments["onset"].tolist()


@pytest.mark.slow
def test_long_recording_has_exact_times_and_flat_memory(
    archive, tmp_path, write_audio, create_sweeps
):
    peak_bytes = []
    for seconds in (200, 600):
        onsets = [10, 61.35, 122.9, seconds - 1]  # Chunks end at 61.44 and 122.88 s.
        path = write_audio(f"{seconds}.wav", create_sweeps(seconds, {"up": onsets}))
        tracemalloc.start()
        events = keras_sed.search(tmp_path / "examples/up", path, limit=4).events
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert sorted(event.onset for event in events) == pytest.approx(onsets, abs=0.03)
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.slow
def test_processes_and_a_cluster_write_the_same_index(archive, tmp_path):
    from distributed import LocalCluster

    def search(name, **options):
        table = io.StringIO()
        keras_sed.search(tmp_path / "examples", archive, table, index=tmp_path / name, **options)
        return table.getvalue()

    expected = search("serial")
    assert search("processes", workers=2) == expected
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, processes=False, **options) as cluster:
        assert search("cluster", cluster=cluster.scheduler_address) == expected


@pytest.mark.slow
@pytest.mark.real_data
def test_pretrained_model_needs_no_tensorflow(archive, tmp_path, real_data):
    code = "import keras_sed, sys; keras_sed.search(*sys.argv[1:4], pretrained=sys.argv[4]);"
    code += "assert 'tensorflow' not in sys.modules"
    paths = (
        tmp_path / "examples",
        archive,
        tmp_path / "hits.tsv",
        real_data / "yamnet/yamnet.tflite",
    )
    subprocess.run([sys.executable, "-c", code, *paths], check=True)
    assert_best_hits(keras_sed.labels.read(tmp_path / "hits.tsv"), "up")
    assert keras_sed.search(tmp_path / "examples", archive).reused == 0


def test_default_index_is_pruned_to_its_limit_except_for_recent_entries(
    archive, tmp_path, monkeypatch
):
    monkeypatch.setattr("keras_sed.searching.index._MAX_CACHE_BYTES", 1)
    example, cache = tmp_path / "examples/up", tmp_path / "cache/keras-sed/index"
    for index, is_pruned in ((None, True), (tmp_path / "index", False)):
        directory = index or cache
        keras_sed.search(example, archive, index=index)
        for name in ("old.segments", "old.partial", "notes.txt"):
            (directory / name).write_text("content")
        for path in directory.iterdir():
            os.utime(path, (0, 0))
        (directory / "recent.segments").write_text("content")
        names = {path.name for path in directory.iterdir()}
        assert keras_sed.search(example, archive, index=index).reused == 2
        deleted_names = names - {path.name for path in directory.iterdir()}
        assert deleted_names == ({"old.segments", "old.partial"} if is_pruned else set())


def test_entries_of_another_format_are_not_reused(archive, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("keras_sed.searching.index.FORMAT", 0)
        keras_sed.search(tmp_path / "examples", archive)
    assert keras_sed.search(tmp_path / "examples", archive).reused == 0


def test_silent_example_fails_with_a_complete_index(archive, tmp_path, write_audio):
    keras_sed.search(tmp_path / "examples", archive)
    with pytest.raises(InputError, match="the example is silent"):
        keras_sed.search(write_audio("silent.wav", np.zeros(8000)), archive)
