"""Detection with a verifier, behind a scorer that proposes every loud sound."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_sed
from keras_sed import Detector, Event, InputError, recipes
from keras_sed.inference import saving
from keras_sed.inference.audio_history import AudioHistory
from keras_sed.inference.decoding import Bounds, Decoding
from keras_sed.inference.event_scores import ScoreModel
from keras_sed.inference.verifier import SpanEncoder, Verifier, create_array_reader
from keras_sed.pretrained import PretrainedModel
from keras_sed.training.verifier_examples import Example, ExampleSet
from keras_sed.training.verifier_head import fit_head
from tests.tflite_models import create_waveform_model

STORED_MODEL = Path(__file__).parents[1] / "stored" / "format-1" / "edge"
RATE, KNOWN_HZ, UNKNOWN_HZ = 16_000, 620, 2900
TONES = [(1, 2, KNOWN_HZ), (6, 7, UNKNOWN_HZ), (12, 12.5, KNOWN_HZ), (17, 18, KNOWN_HZ)]


def synthesize_tones(tones, seconds, seed=0):
    times = np.arange(round(seconds * RATE)) / RATE
    samples = np.random.default_rng(seed).normal(0, 0.002, len(times))
    for onset, offset, hz in tones:
        span = slice(round(onset * RATE), round(offset * RATE))
        samples[span] += 0.3 * np.sin(2 * np.pi * hz * times[span])
    return samples.astype(np.float32)


class LoudnessScorer:
    """Scores a frame by its peak: 0.99 from 0.2, and 0.4 from 0.02."""

    batch_size = 4

    def __init__(self, features):
        self._shape = -1, features.clip_frames, features.hop_samples

    def __call__(self, windows):
        peaks = np.abs(windows.reshape(self._shape)).max(2, keepdims=True)
        return np.select([peaks > 0.2, peaks > 0.02], [0.99, 0.4], 0.001).astype(np.float32)

    def compute_tags(self, window, frame_count):
        return self(window[None])[0].max(0)


@pytest.fixture(scope="module", params=[4096, 24_000], ids=["isolated", "shared"])
def detector(request):
    """A detector of `KNOWN_HZ`, whose pretrained model has a window of 0.5 s or 3 s at 8 kHz."""
    model, examples = PretrainedModel(create_waveform_model((request.param,)), 8000), []
    for seed in range(8):
        samples = synthesize_tones([(1, 1.5 + seed / 10, KNOWN_HZ + 5 * seed)], 7, seed)
        encoder = SpanEncoder(model, create_array_reader(samples), RATE)
        for span, labels in ((1, 1.5 + seed / 10), {"tone"}), ((6, 6.5), set()):
            examples.append(Example(encoder.encode_span(*span), frozenset(labels), str(seed)))
    head = fit_head(ExampleSet.from_examples(examples, ["tone"], model)).head
    config, _ = saving.read_model(STORED_MODEL)
    score_models = (ScoreModel(evidence_weight=1),)
    decoding = Decoding((0.3,), 1, bounds=(Bounds(0.3, 2, 0.5),), score_models=score_models)
    config = replace(
        config,
        front_end=recipes.load("compact", {"sample_rate": RATE}).features,
        classes=("tone",),
        decoding=decoding,
        tag_thresholds=(0.5,),
        validation=None,
    ).with_weak_classes([])
    files = saving.ModelFiles(Verifier(model, head).to_files() | {"encoder.tflite": b""})
    return Detector(config, files, LoudnessScorer(config.front_end))


def replace_config(detector, **changes):
    return Detector(replace(detector.description, **changes), detector.files, detector.scorer)


def list_spans(events):
    return [(round(event.onset, 1), round(event.offset, 1)) for event in events]


def test_unknown_sound_is_rejected_on_every_path(detector, tmp_path):
    samples, path = synthesize_tones(TONES, 18), tmp_path / "a.wav"
    soundfile.write(path, samples, RATE, "FLOAT")
    expected = list(detector.detect(samples, RATE))
    assert list_spans(expected) == [(1, 2), (12, 12.5), (17, 18)]
    assert detector.detect_file(path, "") == expected
    assert detector.decode(detector.scores(path), audio=path) == expected
    assert detector.decode(detector.scores(path), audio=samples, sample_rate=RATE) == expected
    keras_sed.detect(detector, path, tmp_path / "events.tsv", workers=1)
    events = keras_sed.labels.read(tmp_path / "events.tsv")
    assert list_spans(events) == list_spans(expected)


def test_weight_of_zero_never_runs_the_pretrained_model(detector, monkeypatch):
    decoding = replace(detector.description.decoding, score_models=(ScoreModel(),))
    monkeypatch.setattr(PretrainedModel, "run_windows", None)
    events = replace_config(detector, decoding=decoding).detect(synthesize_tones(TONES, 18), RATE)
    assert list_spans(events) == [tone[:2] for tone in TONES]


def test_audio_without_candidates_never_runs_the_pretrained_model(detector, monkeypatch):
    monkeypatch.setattr(PretrainedModel, "run_windows", None)
    assert not list(detector.detect(synthesize_tones([], 18), RATE))


@settings(max_examples=4)
@given(block_samples=st.integers(500, 400_000))
def test_stream_matches_file_for_any_block_size(detector, block_samples):
    # The last candidate closes 45 s after its offset, when that audio is no longer kept.
    samples = synthesize_tones([*TONES, (22, 70, KNOWN_HZ)], 72)
    samples[23 * RATE :] *= 0.2
    blocks = np.split(samples, range(block_samples, len(samples), block_samples))
    detections = list(detector.follow(blocks))
    events = [detection for detection in detections if isinstance(detection, Event)]
    assert events == list(detector.detect(samples, RATE))
    assert list_spans(events) == [(1, 2), (12, 12.5), (17, 18), (22, 23)]
    assert len(detections) == 2 * len(events)  # The rejected sound has no `Onset`.


def test_long_event_is_reported_while_it_lasts(detector):
    samples = synthesize_tones([(1, 59, KNOWN_HZ)], 60)
    blocks = iter(np.split(samples, 60))
    assert not isinstance(next(detector.follow(blocks)), Event)
    assert len(list(blocks)) >= 45
    onset, event = detector.follow(np.split(samples, [12_345]))
    assert [event] == list(detector.detect(samples, RATE))
    assert (onset.onset, *list_spans([event])) == (event.onset, (1, 59))


def test_stream_memory_does_not_grow(detector):
    block = synthesize_tones([(1, 2, KNOWN_HZ)], 20)
    peak_bytes = []
    for block_count in (6, 30):
        tracemalloc.start()
        assert sum(1 for _ in detector.follow([block] * block_count)) == 2 * block_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 2 * block.nbytes


@pytest.mark.parametrize("weak_classes", [[], ["tone"]])
def test_tags_are_verified(detector, weak_classes):
    config = detector.description.with_weak_classes(weak_classes)
    detector = Detector(config, detector.files, detector.scorer)
    assert list(detector.tags(synthesize_tones([(1, 2, KNOWN_HZ)], 4), RATE)) == ["tone"]
    assert detector.tags(synthesize_tones([(1, 2, UNKNOWN_HZ)], 4), RATE) == {}


def test_scores_without_audio_are_refused(detector, tmp_path):
    with pytest.raises(InputError, match="verifier needs the audio"):
        detector.decode(np.zeros((10, 1), np.float32))
    with pytest.raises(InputError, match="saved scores do not hold"):
        detector.detect_file(tmp_path / "a.wav.scores.npz", "a.wav")


def test_model_without_its_verifier_files_is_refused(detector):
    with pytest.raises(InputError, match=r"does not list verifier\.npz"):
        Detector(detector.description, saving.ModelFiles(), detector.scorer)


def test_source_error_during_read_ahead_reaches_the_scorer_after_the_audio(detector):
    def generate_blocks():
        yield from np.arange(6, dtype=np.float32).reshape(3, 2)
        raise OSError("unplugged")

    history = AudioHistory(generate_blocks(), detector.description.front_end, 1)
    assert history.read_samples(3, 10).tolist() == [3, 4, 5]
    blocks = iter(history)
    assert [next(blocks).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(OSError, match="unplugged"):
        next(blocks)


@pytest.mark.parametrize("is_point", [False, True])
def test_min_precision_sets_thresholds_on_verified_scores(
    detector, is_point, tmp_path, write_table
):
    tones = [
        (4 * index + 1, 4 * index + 2, (KNOWN_HZ, UNKNOWN_HZ)[index % 2]) for index in range(20)
    ]
    soundfile.write(tmp_path / "a.wav", synthesize_tones(tones, 81), RATE)
    spans = [(start + 0.5,) * 2 if is_point else (start, end) for start, end, _ in tones[::2]]
    write_table(*(("a.wav", *span, "tone") for span in spans))
    decoding = replace(detector.description.decoding, thresholds=(1.0,), is_point=(is_point,))
    config = replace(detector.description, decoding=decoding)
    strict_detector = Detector(config, detector.files, detector.scorer)
    calibrated = keras_sed.recalibrate(
        strict_detector, tmp_path, min_precision=0.7, thresholds="balanced"
    )
    events = calibrated.detect(tmp_path / "a.wav")
    assert [event.onset for event in events] == pytest.approx([span[0] for span in spans], abs=0.1)
    assert calibrated.description.precision.micro.detections == 10
