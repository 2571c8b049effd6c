import io
import json
import signal
import socket
import threading
import time
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import cycle, repeat
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sed
from keras_sed import InputError
from keras_sed.listening import ClipStore, Gap, Heartbeat, Notice, Pipe, health, listen, sources
from keras_sed.listening import listener as listener_module
from keras_sed.listening.sources import AudioSource, Block, Discontinuity

pytestmark = pytest.mark.xdist_group("live")
SAMPLE_RATE = 16_000


class ScriptedSource(AudioSource):
    """Yields the given blocks and discontinuities, without a queue."""

    def __init__(self, stream_items):
        super().__init__()
        self._stream_items = stream_items

    def read_items(self):
        yield from self._stream_items


def create_pipe(samples, read_sizes=(4096,), sample_rate=SAMPLE_RATE):
    """Create a `Pipe` whose reads return the byte counts in `read_sizes`, cyclically."""
    buffer, read_sizes = io.BytesIO(samples.tobytes()), cycle(read_sizes)
    stream = SimpleNamespace(read=lambda _: buffer.read(next(read_sizes)))
    return Pipe(stream, sample_rate=sample_rate)


def collect_messages(detector, source, message_type=Notice, **options):
    messages = []
    listen(detector, source, messages.append, **options)
    return filter_messages(messages, message_type)


def filter_messages(messages, message_type):
    return [message for message in messages if isinstance(message, message_type)]


def get_spans(notices):
    """Return the label, onset and offset of each ended event, sorted by offset."""
    ended_notices = [notice for notice in notices if notice.offset is not None]
    ended_notices.sort(key=lambda notice: (notice.offset, notice.event_label))
    return [(notice.event_label, notice.onset, notice.offset) for notice in ended_notices]


def find_long_event(spans):
    """Return the label and the onset of the first event that lasts more than 0.9 s."""
    return next((label, onset) for label, onset, offset in spans if offset - onset > 0.9)


@pytest.fixture
def clock(monkeypatch):
    """Simulated clocks that advance only with `seconds`. The wall clock starts in 2030."""
    state = SimpleNamespace(seconds=0.0, epoch=datetime(2030, 1, 1, tzinfo=UTC).timestamp())
    fake_time = SimpleNamespace(
        monotonic=lambda: state.seconds, time=lambda: state.epoch + state.seconds, sleep=time.sleep
    )
    for module in (listener_module, sources, health):
        monkeypatch.setattr(module, "time", fake_time)
    return state


def generate_real_time_blocks(clock, samples, start=0.0, clock_rate=1.0):
    for index in range(0, len(samples), 1600):
        clock.seconds += 0.1 * clock_rate
        block = np.float32(samples[index : index + 1600])
        yield Block(block, SAMPLE_RATE, start + index / SAMPLE_RATE, clock.seconds)


@pytest.mark.parametrize("name", ["live", pytest.param("adamd", marks=pytest.mark.slow)])
@settings(max_examples=20)
@given(
    read_sizes=st.lists(st.integers(1, 200_000), max_size=4),
    last_size=st.integers(301, 9999),
    sample_rate=st.sampled_from([SAMPLE_RATE, 44_100]),
)
def test_any_block_size_gives_the_events_of_detect(
    get_model, concatenated_scenes, name, read_sizes, last_size, sample_rate
):
    detector = keras_sed.load(get_model(name, "edge"))
    samples = soxr.resample(
        concatenated_scenes[: 20 * SAMPLE_RATE + last_size], SAMPLE_RATE, sample_rate
    )
    notices = collect_messages(
        detector, create_pipe(samples, [*read_sizes, last_size], sample_rate)
    )
    events = detector.detect(samples, sample_rate)
    detections = {
        (notice.event_label, notice.onset, notice.offset, notice.score)
        for notice in notices
        if notice.offset
    }
    assert detections == {
        (event.label, event.onset, event.offset, round(event.score, 4)) for event in events
    }
    assert len(notices) == len(events) * (2 if name == "live" else 1) > 3


def test_monophonic_model_keeps_detecting_after_its_first_event(
    detector, concatenated_scenes, expected_spans
):
    decoding = replace(detector.description.decoding, monophonic=True)
    config = replace(detector.description, decoding=decoding)
    monophonic_detector = keras_sed.Detector(config, detector.files, detector.scorer)
    assert (
        get_spans(collect_messages(monophonic_detector, create_pipe(concatenated_scenes)))
        == expected_spans
    )


def test_non_causal_model_reports_starts_only_on_request(export_directory, concatenated_scenes):
    detector, samples = keras_sed.load(export_directory), concatenated_scenes[: 20 * SAMPLE_RATE]
    end_notices = collect_messages(detector, create_pipe(samples))
    notices = collect_messages(detector, create_pipe(samples), report_starts=True)
    assert end_notices
    assert all(notice.offset is not None for notice in end_notices)
    assert get_spans(notices) == get_spans(end_notices)
    assert len(notices) == 2 * len(end_notices)


def test_command_prints_each_onset_and_offset_and_writes_no_files(
    start_listener, concatenated_scenes, expected_spans, write_audio, tmp_path, monkeypatch
):
    path = write_audio("in.wav", concatenated_scenes)
    monkeypatch.chdir(tmp_path)
    launch_time = datetime.now(UTC)
    with path.open("rb") as file:
        process = start_listener("--input", "-", stdin=file)
    lines = process.read_notices()
    assert (process.wait(), process.stderr_reader.read_until(), list(tmp_path.iterdir())) == (
        0,
        [],
        [path],
    )
    assert get_spans(SimpleNamespace(**line) for line in lines) == expected_spans
    for label in ("beep", "buzz", "chirp"):
        is_onset = [line["offset"] is None for line in lines if line["event_label"] == label]
        assert is_onset == [True, False] * (len(is_onset) // 2)
    stream_start_times = [
        datetime.fromisoformat(line[f"{key}_utc"]) - timedelta(seconds=line[key])
        for line in lines
        for key in ("onset", "offset")
        if line[key] is not None
    ]
    assert max(stream_start_times) - min(stream_start_times) <= timedelta(milliseconds=1)
    assert launch_time - timedelta(seconds=5) < stream_start_times[0] < datetime.now(UTC)


def test_sigterm_closes_open_events_and_systemd_is_notified(
    start_listener, concatenated_scenes, expected_spans, tmp_path_factory, monkeypatch
):
    label, onset = find_long_event(expected_spans)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        address = str(tmp_path_factory.mktemp("s") / "n")  # Socket paths must be short.
        systemd.bind(address)
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        process = start_listener("--input", "-", "--rate", SAMPLE_RATE)
        process.stdin.write(concatenated_scenes[: round((onset + 0.7) * SAMPLE_RATE)].tobytes())
        process.stdin.flush()
        assert systemd.recv(99) == b"READY=1"
        assert systemd.recv(99) == b"WATCHDOG=1"
    while abs(json.loads(process.stdout_reader.read_until(label)[-1])["onset"] - onset) > 0.2:
        pass
    process.send_signal(signal.SIGTERM)
    last_notice = [line for line in process.read_notices() if line["event_label"] == label][-1]
    assert process.wait() == 0
    assert onset + 0.3 < last_notice["offset"] <= onset + 0.7


def test_ready_is_sent_once_and_only_after_the_first_audio(detector, clock, monkeypatch):
    history = []
    monkeypatch.setattr(health, "notify_systemd", history.append)

    def generate_items():
        yield Discontinuity("the input stalled")
        history.append("audio starts")
        yield from generate_real_time_blocks(clock, np.zeros(SAMPLE_RATE))

    listen(detector, ScriptedSource(generate_items()), lambda _: None)
    assert history == ["audio starts", "READY=1", "WATCHDOG=1"]


def test_gap_closes_events_is_reported_and_shifts_later_timestamps(
    detector, concatenated_scenes, clock
):
    scene = concatenated_scenes[: 9 * SAMPLE_RATE] / 32_768

    def generate_items():
        yield from generate_real_time_blocks(clock, scene)
        for _ in range(13):
            clock.seconds += 5
            yield Discontinuity("unplugged")
        yield from generate_real_time_blocks(clock, scene, start=9)

    messages = collect_messages(detector, ScriptedSource(generate_items()), object)
    start_time = datetime(2030, 1, 1, tzinfo=UTC)
    (gap,) = filter_messages(messages, Gap)
    assert (gap.seconds, gap.cause, gap.utc) == (
        65,
        "unplugged",
        start_time + timedelta(seconds=74),
    )
    states = [heartbeat.input for heartbeat in filter_messages(messages, Heartbeat)]
    assert states == ["ok", "stalled", "stalled", "ok"]  # At 5 s, 14 s, 74 s and 79 s.
    notices = [notice for notice in filter_messages(messages, Notice) if notice.offset]
    assert len(notices) == 2 * len(detector.detect(scene, SAMPLE_RATE)) > 0
    for before_gap, after_gap in zip(notices, notices[len(notices) // 2 :], strict=False):
        assert after_gap.onset == pytest.approx(before_gap.onset + 9)
        assert (before_gap.onset_utc - start_time).total_seconds() == pytest.approx(
            before_gap.onset, abs=1e-3
        )
        assert (after_gap.onset_utc - before_gap.onset_utc).total_seconds() == pytest.approx(
            74, abs=1e-3
        )


def test_timestamps_follow_clock_steps_and_drift_but_not_jitter(clock):
    stream_clock, rng = listener_module.StreamClock(), np.random.default_rng(0)
    blocks = generate_real_time_blocks(clock, np.zeros(600 * SAMPLE_RATE), clock_rate=1.005)
    stream_clock.set_anchor(next(blocks))
    clock.epoch += 86_400
    errors = []
    for block in blocks:
        delay_seconds = 3 if rng.random() < 0.3 else 0
        stream_clock.correct_drift(block._replace(arrival_time=block.arrival_time + delay_seconds))
        errors.append(stream_clock.to_utc(block.end).timestamp() - clock.epoch - clock.seconds)
    assert np.abs(errors).max() < 0.8  # It would be 3 s without drift correction.
    assert 3 < np.count_nonzero(np.abs(np.diff(errors)) > 0.01) < 7


def test_heartbeats_report_level_and_flat_clipped_and_stalled_input(detector, clock, caplog):
    tone = np.sin(np.arange(4 * SAMPLE_RATE))

    def generate_items():
        yield from generate_real_time_blocks(
            clock, np.concatenate([0.1 * tone, 0 * tone + 0.2, (3 * tone).clip(-1, 1)])
        )
        for _ in range(3):
            clock.seconds += 1
            yield Discontinuity("unplugged")

    heartbeats = collect_messages(
        detector, ScriptedSource(generate_items()), Heartbeat, heartbeat_seconds=0.95
    )
    states = [heartbeat.input for heartbeat in heartbeats]
    assert states == ["ok"] * 4 + ["flat"] * 4 + ["clipped"] * 4 + ["stalled"] * 3
    assert (heartbeats[0].level_db, heartbeats[-1].level_db) == (-23.0, None)
    assert (caplog.text.count("is flat"), caplog.text.count("is clipped")) == (1, 1)


def test_slow_inference_drops_live_audio_and_reports_the_duration(detector, clock, caplog):
    source, one_second = AudioSource(stall_seconds=0.01), np.zeros(SAMPLE_RATE, np.float32)

    def put_audio(seconds):
        for _ in range(seconds):
            clock.seconds += 1
            source.put_samples(one_second, SAMPLE_RATE)

    def handle_message(message):
        messages.append(message)
        if isinstance(message, Heartbeat) and message.input == "stalled":
            put_audio(3)
            source.stop()

    def advance_to_next_heartbeat():
        if not source.is_stopped:
            clock.seconds += 60

    messages = []
    source.reopen = advance_to_next_heartbeat
    put_audio(50)  # Nothing is scored meanwhile.
    listen(detector, source, handle_message)
    assert source.dropped_seconds == 19
    (gap,) = filter_messages(messages, Gap)
    assert "too slow" in gap.cause
    assert gap.seconds % 60 == 19
    assert "In all, 19.0 s of audio were dropped" in caplog.text


def test_audio_faster_than_real_time_blocks_the_producer_and_is_not_dropped(clock):
    source, one_second = AudioSource(), np.zeros(SAMPLE_RATE, np.float32)
    thread = threading.Thread(
        target=lambda: [source.put_samples(one_second, SAMPLE_RATE) for _ in range(100)]
    )
    thread.start()
    thread.join(0.3)
    assert thread.is_alive()
    starts = [block.start for _, block in zip(range(100), source.read_items(), strict=False)]
    assert (starts, source.dropped_seconds) == (list(range(100)), 0)


def test_live_stream_with_an_initial_burst_is_reclassified_as_live(clock):
    source, states = AudioSource(), []
    for second in range(60):
        if second >= 15:
            clock.seconds += 1
        source.put_samples(np.zeros(SAMPLE_RATE, np.float32), SAMPLE_RATE)
        source._consumed_seconds += 1
        states.append(source.is_recorded)
    assert (states[14], states[-1]) == (True, False)


def test_stop_drops_the_backlog_after_the_drain_timeout(clock):
    source = AudioSource()
    for _ in range(9):
        source.put_samples(np.zeros(SAMPLE_RATE, np.float32), SAMPLE_RATE)
    source.stop()
    for _ in source.read_items():
        clock.seconds += 2
    assert source.dropped_seconds == 6


def test_scorer_error_closes_open_events(detector, concatenated_scenes, expected_spans):
    _, onset = find_long_event(expected_spans)
    successful_calls = iter(range(int((onset + 0.7) / 0.16)))
    blocks = iter(np.split(concatenated_scenes, range(2560, len(concatenated_scenes), 2560)))
    stream = SimpleNamespace(read=lambda _: bytes(next(blocks, b"")))

    def run_steps(samples, state):
        if next(successful_calls, None) is None:
            raise ConnectionError
        return detector.scorer.run_steps(samples, state)

    failing_detector = keras_sed.Detector(
        detector.description, {}, SimpleNamespace(run_steps=run_steps)
    )
    messages = []
    with pytest.raises(ConnectionError):
        listen(failing_detector, Pipe(stream, sample_rate=16_000), messages.append)
    assert max(offset for _, _, offset in get_spans(messages)) > onset + 0.2
    assert 2 * len(get_spans(messages)) == len(messages)


def test_nan_samples_close_open_events_and_then_raise(
    detector, concatenated_scenes, expected_spans
):
    _, onset = find_long_event(expected_spans)
    samples = np.float32([*concatenated_scenes[: int((onset + 0.7) * 100) * 160] / 32_768, np.nan])
    buffer = io.BytesIO(samples.tobytes())
    pipe = Pipe(
        SimpleNamespace(read=lambda _: buffer.read(640)), sample_rate=SAMPLE_RATE, encoding="f32le"
    )
    messages = []
    with pytest.raises(InputError, match="NaN"):
        listen(detector, pipe, messages.append)
    assert max(offset for _, _, offset in get_spans(messages)) > onset + 0.3


def test_clips_contain_their_events_and_only_the_oldest_clips_are_evicted(
    detector, concatenated_scenes, tmp_path
):
    (tmp_path / "user_file.wav").write_bytes(bytes(10**6))
    old_clip_path = tmp_path / "20200101T000000.000Z_beep.1.wav"
    old_clip_path.write_bytes(bytes(1000))
    config = replace(detector.description, classes=("../a", "b/c", "b:c"))
    renamed_detector = keras_sed.Detector(config, detector.files, detector.scorer)
    notices = [
        notice
        for notice in collect_messages(
            renamed_detector, create_pipe(concatenated_scenes), clips=ClipStore(tmp_path, 0.4)
        )
        if notice.offset
    ]
    clip_sizes = {str(path): path.stat().st_size for path in tmp_path.glob("2*")}
    assert 250_000 < sum(clip_sizes.values()) <= 400_000
    assert clip_sizes.keys() == {notice.clip for notice in notices[-len(clip_sizes) :]}
    assert (old_clip_path.exists(), (tmp_path / "user_file.wav").exists()) == (False, True)
    for notice in notices[-len(clip_sizes) :]:
        samples, _ = soundfile.read(notice.clip, dtype="int16")
        onset_index = round(notice.onset * SAMPLE_RATE)
        assert len(samples) >= (notice.offset - notice.onset + 1) * SAMPLE_RATE
        np.testing.assert_array_equal(
            samples, concatenated_scenes[onset_index - SAMPLE_RATE :][: len(samples)]
        )


def test_event_is_reported_when_its_clip_cannot_be_saved(
    detector, concatenated_scenes, tmp_path, caplog
):
    store = ClipStore(tmp_path / "clips")
    (tmp_path / "clips").rmdir()
    (tmp_path / "clips").touch()
    notices = collect_messages(
        detector, create_pipe(concatenated_scenes[: 9 * SAMPLE_RATE]), clips=store
    )
    assert {notice.clip for notice in notices} == {None}
    assert "A clip was not saved" in caplog.text


def test_memory_does_not_grow_with_stream_length(detector, concatenated_scenes, tmp_path):
    """Compare Python's allocations after 4 and after 9 minutes. The benchmark runs 24 hours."""
    samples, allocated_bytes = np.float32(concatenated_scenes / 32_768), []

    def generate_blocks():
        for index, block in enumerate(repeat(samples, 10)):
            allocated_bytes.append(tracemalloc.get_traced_memory()[0])
            yield Block(block.copy(), SAMPLE_RATE, 54.0 * index, 54.0 * index)

    tracemalloc.start()
    listen(
        detector, ScriptedSource(generate_blocks()), lambda _: None, clips=ClipStore(tmp_path, 1)
    )
    tracemalloc.stop()
    assert allocated_bytes[-1] - allocated_bytes[5] < 100_000
