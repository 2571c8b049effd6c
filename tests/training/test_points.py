import numpy as np
import pytest
import soundfile

import keras_sed
from keras_sed import Event, InputError

pytestmark = pytest.mark.slow

SAMPLE_RATE = 16_000


def write_recordings(directory, *, count, seed):
    """Write recordings of clicks and tones, with Audacity points and regions as their labels."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    click = np.sin(0.9 * np.arange(800)) * np.exp(-np.arange(800) / 150)
    for index in range(count):
        samples, rows = rng.normal(0, 0.01, 10 * SAMPLE_RATE), []
        for second in range(10):
            label = rng.choice(["click", "tone"])
            sound = click if label == "click" else np.sin(0.3 * np.arange(rng.integers(5000, 8000)))
            start = round((second + rng.uniform(0.1, 0.3)) * SAMPLE_RATE)
            samples[start : start + len(sound)] += 0.3 * sound
            stop = start if label == "click" else start + len(sound)
            rows.append(f"{start / SAMPLE_RATE:.6f}\t{stop / SAMPLE_RATE:.6f}\t{label}\n")
        soundfile.write(directory / f"{index}.wav", samples, SAMPLE_RATE)
        (directory / f"{index}.txt").write_text("".join(rows))
    return directory


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    root = tmp_path_factory.mktemp("points")
    directory = write_recordings(root / "train", count=15, seed=0)
    return keras_sed.train(
        directory, out=root / "model", epochs=1, clip_frames=128, mixtures_per_epoch=3200
    )


@pytest.fixture
def test_directory(tmp_path):
    return write_recordings(tmp_path / "test", count=4, seed=1)


def test_points_and_intervals_are_detected_below_the_hop(detector, test_directory):
    events = detector.detect(test_directory)
    assert {(event.label, event.is_point) for event in events} == {("click", True), ("tone", False)}
    assert detector.description.validation.event.macro.f1 > 0.95
    assert keras_sed.evaluate(test_directory, events).event.macro.f1 > 0.95
    # Whole frames would put half of the onsets further from the reference than this collar.
    collar_seconds = detector.hop_seconds / 4
    report = keras_sed.evaluate(
        test_directory, events, protocol="dcase2017", collar_seconds=collar_seconds
    )
    assert report.event.classes["click"].recall > 0.8
    assert report.event.classes["tone"].recall > 0.8


def test_stream_gives_the_same_points_as_the_file(detector, test_directory):
    samples, _ = soundfile.read(test_directory / "0.wav", dtype="float32")
    outputs = list(detector.follow(np.array_split(samples, 50)))
    events = [output for output in outputs if isinstance(output, Event)]
    assert set(events) == set(detector.detect(samples, SAMPLE_RATE))
    times = {output.onset for output in outputs if output.label == "click"}
    assert times == {event.offset for event in events if event.label == "click"}


def test_calibration_keeps_points_and_refuses_intervals_for_them(detector, test_directory):
    calibrated_detector = keras_sed.recalibrate(detector, test_directory)
    assert calibrated_detector.description.validation.event.macro.f1 > 0.95
    events = calibrated_detector.detect(test_directory)
    assert {event.label for event in events if event.is_point} == {"click"}
    for path in test_directory.glob("*.txt"):
        path.write_text("1.0\t1.5\tclick\n")
    with pytest.raises(InputError, match="click has intervals"):
        keras_sed.recalibrate(detector, test_directory)
