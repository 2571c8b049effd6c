"""The verifier, which rescores candidate events from a frozen pretrained model's outputs.

A `SpanEncoder` turns a span of audio into two vectors, and a `VerifierHead` maps each to a *cue*
for every class:

- The **similarity** is the cosine between the span's class scores and those of the user's examples.
  It uses what the pretrained model knows, so it is low for a sound that is unlike any example.
- The **probe** is a linear classifier on the embedding. It separates the user's classes from each
  other and from their backgrounds.

The evidence is a weighted sum of the cues' log-sigmoids, and is a term in the event's logit.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import soxr
from numpy.typing import NDArray
from scipy.special import expit, log_expit

from keras_sed.events import Event
from keras_sed.inference.audio_history import AudioHistory
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.inference.saving import ModelFiles, pack_arrays
from keras_sed.types import FloatArray

if TYPE_CHECKING:
    from keras_sed.pretrained import PretrainedModel

VERIFIER_FILE = "verifier.npz"
PRETRAINED_FILE = "pretrained.tflite"

# Maps a start sample and a sample count to samples, which are fewer at the end of the audio.
SampleReader: TypeAlias = Callable[[int, int], FloatArray]

# A span is represented by up to this many windows, within its last `_MAX_SPAN_SECONDS`.
_MAX_WINDOW_COUNT = 4
_MAX_SPAN_SECONDS = 20.0
_MIN_SPAN_SECONDS = 0.15
_MARGIN_SECONDS = 0.05
# Longer windows are slow, so they lie on a grid and nearby spans share them.
_MAX_ISOLATED_WINDOW_SECONDS = 2.0
_MAX_CACHED_WINDOWS = 64
# The time by which a candidate's low-scoring tail may outlast its offset.
_MAX_TAIL_SECONDS = 10.0
_MIN_EVIDENCE = -20.0
# A tag is rejected if the evidence of all of its class's candidates is below this.
_MIN_TAG_EVIDENCE = -4.0


class SpanFeatures(NamedTuple):
    """The features of the audio from `start` to `end` seconds.

    Attributes:
        profile: The square roots of the class scores; or the embedding, if the model has none.
        embedding: The mean embedding of the windows.
    """

    profile: FloatArray
    embedding: FloatArray
    start: float
    end: float


class SpanEncoder:
    """Runs a pretrained model on spans of one recording, and caches the latest windows.

    Args:
        model: The pretrained model.
        read_samples: Reads the recording.
        sample_rate: The rate of `read_samples`, in Hz.
    """

    def __init__(
        self, model: "PretrainedModel", read_samples: SampleReader, sample_rate: int
    ) -> None:
        self._model, self._read_samples, self._sample_rate = model, read_samples, sample_rate
        self._window_samples = round(model.window_seconds * sample_rate)
        self._get_shared_start = lru_cache(_MAX_CACHED_WINDOWS)(self._find_shared_start)
        self._run_cached_window = lru_cache(_MAX_CACHED_WINDOWS)(self._run_window)

    def encode_span(self, onset: float, offset: float) -> SpanFeatures:
        """Return the features of the sound from `onset` to `offset` seconds."""
        onset = max(onset, offset - _MAX_SPAN_SECONDS)
        offset = max(offset, onset + _MIN_SPAN_SECONDS)
        half_window_count = math.ceil(2 * (offset - onset) / self._model.window_seconds)
        window_count = min(max(half_window_count - 1, 1), _MAX_WINDOW_COUNT)
        start_sample = max(round((onset - _MARGIN_SECONDS) * self._sample_rate), 0)
        stop_sample = max(round((offset + _MARGIN_SECONDS) * self._sample_rate), start_sample + 1)
        sample_count = min(stop_sample - start_sample, self._window_samples)
        starts = np.linspace(start_sample, stop_sample - sample_count, window_count)
        if shares_windows(self._model):
            window_indices = self.find_windows((starts + sample_count / 2) / self._sample_rate)
            return self._encode_shared_windows(window_indices.tolist())
        return self._encode_windows(starts.astype(int).tolist(), sample_count)

    def find_windows(self, seconds: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the index of the grid window whose centre is nearest to each time in `seconds`."""
        # The grid's step is half a window, so window `k` is centred on step `k + 1`.
        steps = np.rint(seconds * self._sample_rate / (self._window_samples // 2))
        return np.maximum(steps.astype(np.intp) - 1, 0)

    def encode_context(self, window_index: int) -> SpanFeatures:
        """Return the features of one grid window together with the window on each side of it."""
        return self._encode_shared_windows(range(max(window_index - 1, 0), window_index + 2))

    def _encode_shared_windows(self, window_indices: Iterable[int]) -> SpanFeatures:
        start_samples = map(self._get_shared_start, window_indices)
        return self._encode_windows(start_samples, self._window_samples)

    def _encode_windows(self, starts: Iterable[int], sample_count: int) -> SpanFeatures:
        start_samples = sorted(set(starts))
        outputs = [self._run_cached_window(start, sample_count) for start in start_samples]
        scores, embedding = (np.mean(rows, axis=0) for rows in zip(*outputs, strict=True))
        return SpanFeatures(
            profile=np.sqrt(scores) if len(scores) else embedding,
            embedding=embedding,
            start=start_samples[0] / self._sample_rate,
            end=(start_samples[-1] + sample_count) / self._sample_rate,
        )

    def _find_shared_start(self, window_index: int) -> int:
        """Return the start of a window of the grid, moved back to fit in the recording."""
        step_samples = self._window_samples // 2
        for start_sample in range(window_index * step_samples, 0, -step_samples):
            if sample_count := len(self._read_samples(start_sample, self._window_samples)):
                return max(start_sample + sample_count - self._window_samples, 0)
        return 0

    def _run_window(self, start_sample: int, sample_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the scores and embedding of the samples, peak-normalised and padded with zeros."""
        model, samples = self._model, self._read_samples(start_sample, sample_count)
        if self._sample_rate != model.sample_rate and len(samples):
            samples = soxr.resample(samples, self._sample_rate, model.sample_rate)
        samples = samples[: model.window_samples]
        window = np.zeros(model.window_samples, np.float32)
        padding = (len(window) - len(samples)) // 2
        window[padding : padding + len(samples)] = samples
        outputs = model.run_windows([window / max(float(np.abs(window).max()), 1e-9)])
        scores, logits = outputs.scores[0], outputs.logits[0]
        # An int8 sigmoid rounds most scores to 0, so they are recomputed. A softmax is kept.
        is_sigmoid = np.allclose(scores, expit(logits), atol=0.02)
        return expit(logits) if is_sigmoid else scores, outputs.embeddings[0]


@dataclass(frozen=True)
class VerifierHead:
    """The fitted parameters, which are also the arrays of `VERIFIER_FILE`.

    Attributes:
        nuisance_directions: `(rank, profile size)`, the orthonormal directions in which the
            profiles of one class vary most, such as those of background sounds.
        nuisance_shares: `(rank,)`, the fraction of each that is removed before the cosine.
        prototypes: `(classes, profile size)`, each class's mean profile as a unit vector. It is
            zero for a class without examples, whose evidence is 0.
        probe_weights: `(classes, embedding size)`, for embeddings of unit length.
        probe_biases: `(classes,)`.
        cue_weights: `(2,)`, the weight of each cue's log-sigmoid: the similarity, then the probe.
        cue_slopes: `(2,)`, the slope of each sigmoid.
        cue_centres: `(2,)`, the value of each cue at which its sigmoid is one half.
    """

    nuisance_directions: FloatArray
    nuisance_shares: FloatArray
    prototypes: FloatArray
    probe_weights: FloatArray
    probe_biases: FloatArray
    cue_weights: FloatArray
    cue_slopes: FloatArray
    cue_centres: FloatArray

    @property
    def rejects_unknown_sounds(self) -> bool:
        """Whether the similarity, which alone rejects sounds never seen, outweighs the probe."""
        return bool(self.cue_weights[0] > self.cue_weights[1])

    def whiten_profiles(self, profiles: FloatArray) -> FloatArray:
        """Return the rows of `profiles` as unit vectors, with the nuisance directions reduced."""
        coefficients = profiles @ self.nuisance_directions.T * self.nuisance_shares
        whitened_profiles = profiles - coefficients @ self.nuisance_directions
        return normalize_rows(whitened_profiles.astype(np.float32, copy=False))

    def compute_cues(self, profiles: FloatArray, embeddings: FloatArray) -> FloatArray:
        """Return the similarity and the probe of each row, shaped `(rows, classes, 2)`."""
        similarities = self.whiten_profiles(profiles) @ self.prototypes.T
        probes = normalize_rows(embeddings) @ self.probe_weights.T + self.probe_biases
        return np.stack([similarities, probes], axis=-1)

    def compute_evidence(self, features: SpanFeatures, class_index: int) -> float:
        """Return the term, at most 0, for the logit of a candidate of one class."""
        if not self.prototypes[class_index].any():
            return 0.0
        terms = self._compute_log_sigmoids(features)[class_index]
        return max(float(self.cue_weights @ terms), _MIN_EVIDENCE)

    def compute_log_presence(self, features: SpanFeatures) -> FloatArray:
        """Return the probe's log-probability that each class is present, shaped `(classes,)`."""
        return self._compute_log_sigmoids(features)[:, 1]

    def _compute_log_sigmoids(self, features: SpanFeatures) -> FloatArray:
        """Return the log-sigmoid of each cue, shaped `(classes, 2)`."""
        cues = self.compute_cues(features.profile[None], features.embedding[None])[0]
        return np.asarray(log_expit(self.cue_slopes * (cues - self.cue_centres)))


@dataclass(frozen=True)
class Verifier:
    """A pretrained model, and the head that was fitted on its outputs for the user's examples.

    With `reassigns_scores`, a detector's frame scores pass through `reassignment.reassign_scores`.
    """

    model: "PretrainedModel"
    head: VerifierHead
    reassigns_scores: bool = False

    @classmethod
    def from_files(cls, files: ModelFiles) -> "Verifier":
        """Load the verifier of a model directory."""
        from keras_sed.pretrained import PretrainedModel

        arrays = files.load_arrays(VERIFIER_FILE)
        model = PretrainedModel(
            files[PRETRAINED_FILE], int(arrays["sample_rate"]), name=str(arrays["name"])
        )
        parameters = {field.name: arrays[field.name] for field in fields(VerifierHead)}
        return cls(model, VerifierHead(**parameters), bool(arrays.get("reassigns_scores")))

    def to_files(self) -> dict[str, bytes]:
        """Return the files that make a model directory independent of the pretrained file."""
        name, sample_rate = np.array(self.model.name), np.array(self.model.sample_rate)
        arrays = pack_arrays(
            name=name,
            sample_rate=sample_rate,
            reassigns_scores=np.array(self.reassigns_scores),
            **vars(self.head),
        )
        return {VERIFIER_FILE: arrays, PRETRAINED_FILE: self.model.content}

    @property
    def history_seconds(self) -> float:
        """The audio that a stream must keep before the decoder's position, in seconds."""
        return _MAX_SPAN_SECONDS + _MAX_TAIL_SECONDS + 2 * self.model.window_seconds

    def create_evidence_function(
        self, encoder: SpanEncoder, classes: Sequence[str], start: float = 0.0
    ) -> EvidenceFunction:
        """Return the evidence for candidates timed from `start` seconds of `encoder`'s audio."""

        def compute_evidence(candidate: Event) -> float:
            features = encoder.encode_span(start + candidate.onset, start + candidate.offset)
            return self.head.compute_evidence(features, classes.index(candidate.label))

        return compute_evidence

    def create_stream_evidence_function(
        self, encoder: SpanEncoder, history: AudioHistory, sample_rate: int, classes: Sequence[str]
    ) -> EvidenceFunction:
        """Return the evidence for the candidates of a stream, whose `history` `encoder` reads.

        A candidate that closes long after its offset is verified on the oldest audio that is kept.
        """
        compute_evidence = self.create_evidence_function(encoder, classes)

        def compute_stream_evidence(candidate: Event) -> float:
            onset = max(candidate.onset, candidate.offset - _MAX_SPAN_SECONDS)
            delay = 0.0
            if history.start_sample:
                min_onset = history.start_sample / sample_rate + 2 * self.model.window_seconds
                delay = max(min_onset + _MARGIN_SECONDS - onset, 0.0)
            return compute_evidence(Event(onset + delay, candidate.offset + delay, candidate.label))

        return compute_stream_evidence


class EvidenceRecorder:
    """An `EvidenceFunction` that records the highest evidence of each class, to verify tags."""

    def __init__(self, compute_evidence: EvidenceFunction) -> None:
        self._compute_evidence = compute_evidence
        self._max_evidence_by_class: dict[str, float] = {}

    def __call__(self, candidate: Event) -> float:
        evidence, maxima = self._compute_evidence(candidate), self._max_evidence_by_class
        maxima[candidate.label] = max(evidence, maxima.get(candidate.label, evidence))
        return evidence

    def find_rejected_classes(self) -> list[str]:
        """Return the classes that had candidates, none of which is like their examples."""
        maxima = self._max_evidence_by_class
        return [label for label, evidence in maxima.items() if evidence < _MIN_TAG_EVIDENCE]


def uses_verifier(decoding: Decoding) -> bool:
    """Return whether the events of `decoding` depend on a verifier."""
    return any(score_model.evidence_weight for score_model in decoding.score_models)


def select_verifier_files(files: ModelFiles) -> dict[str, bytes]:
    """Return the files that inference needs for the verifier, if the model has one."""
    return {name: files[name] for name in (VERIFIER_FILE, PRETRAINED_FILE) if name in files}


def shares_windows(model: "PretrainedModel") -> bool:
    """Return whether windows lie on a grid, instead of holding one span between zeros."""
    return model.window_seconds > _MAX_ISOLATED_WINDOW_SECONDS


def create_array_reader(samples: FloatArray) -> SampleReader:
    """Return a reader of audio that is in memory."""
    return lambda start_sample, sample_count: samples[start_sample : start_sample + sample_count]


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale each row to unit length. A row of zeros is unchanged."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-9), np.float32)
