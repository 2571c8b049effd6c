"""Pretrained classifiers as detectors. Class `band N` of the test model is a tone in band N."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import keras_sed
from keras_sed import Event, EventTable, InputError
from keras_sed.pretrained import yamnet
from tests.tflite_models import CLASS_COUNT, compute_reference_outputs, create_waveform_model

SAMPLE_RATE, WINDOW_SAMPLES = 8000, 8192
# Each tone's band, onset and offset. All are shorter than the model's window.
TONES = [(4, 1.5, 2.1), (9, 4.03, 4.53), (4, 7.3, 7.9)]


def generate_scene(tones=TONES, seconds=10):
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    samples = np.random.default_rng(0).normal(0, 0.003, len(times))
    for band, onset, offset in tones:
        tone = np.sin(2 * np.pi * (250 * band + 62.5) * times)
        samples += 0.8 * tone * ((onset <= times) & (times < offset))
    return samples.astype(np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    (directory / "bands.tflite").write_bytes(create_waveform_model((1, WINDOW_SAMPLES)))
    names = [f"Genus {band}_Band {band}, tone" for band in range(CLASS_COUNT)]
    (directory / "labels.txt").write_text("\n".join(names))
    return f"{directory / 'bands.tflite'}@{SAMPLE_RATE}"


@pytest.fixture(scope="module")
def detector(model):
    return keras_sed.load(model).with_classes("genus 4, band 9, tone")


def test_bounds_are_tighter_than_the_window(detector):
    events = detector.detect(generate_scene(), SAMPLE_RATE)
    assert [event.label.split("_")[0] for event in events] == [f"Genus {n}" for n, _, _ in TONES]
    spans = [(event.onset, event.offset) for event in events]
    np.testing.assert_allclose(spans, [tone[1:] for tone in TONES], atol=0.06)


def test_steady_sound_is_one_event_with_the_classifier_score(detector):
    samples = generate_scene([(4, 0, 12)], seconds=12)
    (event,) = detector.detect(samples, SAMPLE_RATE)
    _, logits = compute_reference_outputs(samples[:WINDOW_SAMPLES])
    assert (event.onset, event.offset) == (0, 12)
    assert event.score == pytest.approx(expit(logits[4]), abs=1e-3)


def test_selection_keeps_the_events_of_all_classes(model, detector):
    all_events = keras_sed.load(model).detect(generate_scene(), SAMPLE_RATE)
    expected = [event for event in all_events if event.label in detector.classes]
    assert list(detector.detect(generate_scene(), SAMPLE_RATE)) == expected


@settings(max_examples=8)
@given(st.lists(st.integers(0, 40_000), max_size=12))
def test_stream_gives_the_events_of_a_file(detector, split_indices):
    samples = generate_scene(seconds=5)
    detections = detector.follow(np.split(samples, sorted(split_indices)))
    events = [detection for detection in detections if isinstance(detection, Event)]
    assert events == list(detector.detect(samples, SAMPLE_RATE))


@pytest.mark.parametrize("sample_count", [0, 1, 160, 3000, 20_000])
def test_silence_of_any_length_has_no_events(detector, sample_count):
    samples = np.zeros(sample_count, np.float32)
    assert detector.scores(samples, SAMPLE_RATE).shape == (sample_count // 160, 2)
    assert not detector.detect(samples, SAMPLE_RATE)


def test_low_threshold_finds_weak_events(detector):
    samples = 0.05 * generate_scene([(4, 1, 2)], seconds=3)
    assert not detector.detect(samples, SAMPLE_RATE)
    assert detector.with_threshold({"genus 4": 0.008}).detect(samples, SAMPLE_RATE)


@pytest.mark.slow
def test_workers_give_the_same_events_and_resume(model, detector, write_audio, tmp_path):
    for name in ("a", "b"):
        write_audio(f"audio/{name}.wav", generate_scene(), SAMPLE_RATE)
    arguments = model, tmp_path / "audio", tmp_path / "events.tsv"
    assert keras_sed.detect(*arguments, classes=detector.classes, workers=2)[:3] == (2, 0, 6)
    assert keras_sed.detect(*arguments, classes=detector.classes)[:3] == (2, 2, 6)
    assert keras_sed.detect(*arguments, classes="genus 9")[:3] == (2, 0, 2)


def test_evaluate_uses_the_classes_of_the_reference(model, write_audio, write_table, run_cli):
    write_audio("a.wav", generate_scene(), SAMPLE_RATE)
    label_by_band = {4: "band 4, tone", 9: "whistle"}
    reference = write_table(*(("a.wav", *span, label_by_band[band]) for band, *span in TONES))
    arguments = "evaluate", reference, model, "--json"
    _, output, stderr = run_cli(*arguments)
    assert json.loads(output)["event"]["macro"]["f1"] == 0.5
    assert "not in the model: whistle" in stderr
    _, output, _ = run_cli(*arguments, "--rename", "Genus 9=whistle")
    assert json.loads(output)["event"]["macro"]["f1"] == 1


def test_review_shows_only_misses_of_detected_classes(model, write_audio, tmp_path):
    path = write_audio("a.wav", generate_scene(), SAMPLE_RATE)
    reference = EventTable([Event(3, 3.2, "cat", filename="a.wav")])
    summary = keras_sed.review(
        model, path, tmp_path / "a.html", classes="genus 4", reference=reference
    )
    assert summary.total_count == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export MODEL --to tflite --out OUT", "cannot be exported"),
        ("calibrate MODEL AUDIO --out OUT", "cannot be calibrated"),
        ("train AUDIO --from MODEL --out OUT", "fine-tuned"),
        ("detect missing.tflite AUDIO", "missing.tflite does not exist"),
        ("detect birdnet AUDIO", "BirdNET is never downloaded"),
    ],
)
def test_unsupported_use_is_explained(model, arguments, message, write_audio, tmp_path, run_cli):
    values = {"MODEL": model, "OUT": tmp_path / "out", "AUDIO": write_audio("audio/a.wav").parent}
    status, _, stderr = run_cli(*(values.get(word, word) for word in arguments.split()))
    assert (status, message in stderr) == (1, True), stderr
    assert not (tmp_path / "out").exists()


def test_classifier_cannot_be_saved(detector, tmp_path):
    with pytest.raises(InputError, match="cannot be saved"):
        detector.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("last_operator", "message"), [("LOGISTIC", "labels.txt"), ("MEAN", "no classes")]
)
def test_model_without_class_names_is_refused(tmp_path, last_operator, message):
    (tmp_path / "a.tflite").write_bytes(create_waveform_model(last_operator=last_operator))
    with pytest.raises(InputError, match=message):
        keras_sed.load(f"{tmp_path / 'a.tflite'}@8000")


@pytest.mark.slow
def test_listen_imports_no_tensorflow(model, write_audio):
    script = (
        "import sys; sys.modules.update(tensorflow=None, keras=None); "
        "from keras_sed.cli import run_command; run_command(sys.argv[1:])"
    )
    options = "--input", "-", "--classes", "genus 4,genus 9", "--threshold", "genus 4=1"
    content = write_audio("a.wav", generate_scene(), SAMPLE_RATE).read_bytes()
    command = [sys.executable, "-c", script, "listen", model, *options]
    output = subprocess.run(command, input=content, capture_output=True, check=True).stdout
    assert [b"Genus 9" in line for line in output.splitlines()] == [True, True]


@pytest.mark.slow
def test_classifier_runs_on_a_device(model, write_audio, run_on_device):
    path = write_audio("a.wav", generate_scene(), SAMPLE_RATE)
    result = run_on_device("-m", "keras_sed", "detect", model, path, "--classes", "genus 4")
    assert result.stdout.count("Genus 4") == 2, result.stderr


def test_yamnet_tags_a_dog(real_data, monkeypatch):
    monkeypatch.setattr(yamnet, "download_model", lambda: real_data / "yamnet/yamnet.tflite")
    detector = keras_sed.load("yamnet").with_classes("dog,baby cry, infant cry")
    paths = sorted((real_data / "soundbank/events/dog").iterdir())[:4]
    assert {label for path in paths for label in detector.tags(path)} == {"Dog"}


@pytest.mark.slow
def test_birdnet_runs_with_all_classes(real_data):
    detector = keras_sed.load(real_data / "birdnet/birdnet_v2.4_fp16.tflite")
    assert detector.scores(generate_scene(seconds=1), SAMPLE_RATE).shape == (50, 6522)
    selected = detector.with_classes("eurasian blackbird,Alauda arvensis")
    expected = "Alauda arvensis_Eurasian Skylark", "Turdus merula_Eurasian Blackbird"
    assert selected.classes == expected
