"""`Detector`, which converts audio to events."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from itertools import tee
from pathlib import Path
from typing import TypeAlias

import numpy as np

from keras_sed.audio import find_audio_files, read_array_blocks, read_audio, read_file_blocks
from keras_sed.audio.discovery import SCORES_SUFFIX
from keras_sed.audio.io import prefetch_blocks
from keras_sed.audio.spectrum import estimate_bandwidth_hz
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.inference import saving, score_files
from keras_sed.inference.audio_history import AudioHistory
from keras_sed.inference.backends import pretrained
from keras_sed.inference.class_selection import Threshold, index_classes
from keras_sed.inference.decoding import Onset, decode_events, stream_events
from keras_sed.inference.event_scores import EvidenceFunction
from keras_sed.inference.reassignment import reassign_scores
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.verifier import (
    VERIFIER_FILE,
    EvidenceRecorder,
    SpanEncoder,
    Verifier,
    create_array_reader,
    uses_verifier,
)
from keras_sed.inference.windowing import Scorer, score_blocks, score_tags
from keras_sed.report import Report, format_html_table, format_percent
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

Audio: TypeAlias = PathLike | np.ndarray
BlockFunction: TypeAlias = Callable[[Iterable[FloatArray]], Iterable[FloatArray]]

# Audio with less than this fraction of the training audio's bandwidth causes a warning.
_MIN_BANDWIDTH_RATIO = 0.8


class Detector:
    """A trained model with its feature extraction and post-processing.

    Get one from `keras_sed.train`, `keras_sed.calibrate` or `keras_sed.load`.

    Args:
        description: The contents of `detector.json`: classes, `front_end`, `decoding` and so on.
        files: The contents of the model directory's other files, by name.
        scorer: The backend that computes frame scores.

    Example:
        ```python
        detector = keras_sed.load("model/")
        for event in detector.detect("night.flac"):
            print(event.onset, event.offset, event.label)
        ```
    """

    def __init__(self, description: DetectorConfig, files: ModelFiles, scorer: Scorer) -> None:
        self.description = description
        self.files = files
        self.scorer = scorer
        self.parallel_scorers: Sequence[Scorer] = ()  # See `loading.add_scoring_threads`.
        self.channel = description.training_channel
        has_verifier = VERIFIER_FILE in files or uses_verifier(description.decoding)
        self.verifier = Verifier.from_files(files) if has_verifier else None
        self._logged_warnings: set[str] = set()  # Shared with copies.

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the score columns."""
        return self.description.classes

    @property
    def selected_classes(self) -> tuple[str, ...]:
        """The classes that are detected: all of `classes`, or those given to `with_classes`."""
        return self.description.selected_classes or self.classes

    @property
    def training_channel(self) -> int:
        """The audio channel that the model was trained on, from 1; or 0 for the mean."""
        return self.description.training_channel

    @property
    def weak_classes(self) -> tuple[str, ...]:
        """The classes that had only weak labels, whose `tags` do not come from events."""
        return self.description.weak_classes

    @property
    def hop_seconds(self) -> float:
        """The interval between consecutive frames of scores, in seconds."""
        return self.description.front_end.exact_hop_seconds

    @property
    def validation(self) -> Report | None:
        """Metrics on the validation clips, which also selected the weights and thresholds."""
        return self.description.validation

    def detect(
        self, audio: Audio | Sequence[PathLike], sample_rate: int | None = None, *, name: str = ""
    ) -> EventTable:
        """Detect the events in files or in an array.

        Args:
            audio: A file, a directory, a list of those, or an array shaped `(samples,)` or
                `(samples, channels)`. A file may also be saved scores.
            sample_rate: The sample rate of an array, in Hz.
            name: The `filename` of an array's events.

        Returns:
            The events of every recording, with times in seconds.

        Raises:
            InputError: If a file cannot be read. `keras_sed.detect` skips such files instead.

        Example:
            ```python
            events = detector.detect("recordings/")
            events = detector.detect(samples, 16_000, name="night.wav")
            ```
        """
        if isinstance(audio, np.ndarray) or sample_rate is not None:
            return EventTable(self._detect_recording(audio, sample_rate, name), [name])
        paths = [audio] if isinstance(audio, str | os.PathLike) else audio
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise InputError("audio must be paths, or an array with its sample_rate")
        files = find_audio_files(paths)
        events = [
            event for filename, path in files.items() for event in self.detect_file(path, filename)
        ]
        return EventTable(events, files)

    def detect_file(
        self, path: Path, name: str, *, wrap_scores: BlockFunction = iter
    ) -> list[Event]:
        """Detect the events in one file.

        Args:
            path: An audio file, or saved scores.
            name: The `filename` of the events.
            wrap_scores: A generator function that receives the blocks of frame scores, and yields
                them to the decoder. It can save them or report progress.

        Returns:
            The events, sorted by onset.

        Example:
            ```python
            events = detector.detect_file(Path("site/night.flac"), "night.flac")
            ```
        """
        return self._detect_recording(path, None, name, wrap_scores)

    def scores(self, audio: Audio, sample_rate: int | None = None) -> FloatArray:
        """Compute the frame scores of one recording.

        Args:
            audio: A file, or an array shaped `(samples,)` or `(samples, channels)`.
            sample_rate: The sample rate of an array, in Hz.

        Returns:
            Probabilities shaped `(frames, classes)`. Frame `t` starts at `t * hop_seconds`.

        Example:
            ```python
            peak_scores = detector.scores("night.flac").max(axis=0)
            ```
        """
        empty_block = np.zeros((0, len(self.classes)), np.float32)
        return np.concatenate([empty_block, *self.score_blocks(audio, sample_rate)])

    def score_blocks(
        self, audio: Audio | Sequence[PathLike], sample_rate: int | None = None
    ) -> Iterator[FloatArray]:
        """Compute the frame scores of one recording in blocks, in constant memory.

        Args:
            audio: A file, or an array shaped `(samples,)` or `(samples, channels)`.
            sample_rate: The sample rate of an array, in Hz.

        Returns:
            An iterator over consecutive blocks of `scores`, each shaped `(frames, classes)`.

        Example:
            ```python
            frame_count = sum(len(block) for block in detector.score_blocks("night.flac"))
            ```
        """
        if isinstance(audio, str | os.PathLike) and _is_saved_scores(audio):
            if self.channel not in (0, self.training_channel):
                raise InputError(f"{audio}: saved scores have no channels to choose from")
            return score_files.read_blocks(Path(audio), self.description, self.files)
        blocks = self._read_blocks(audio, sample_rate)
        if self.verifier and self.verifier.reassigns_scores:
            return iter(self._attach_verifier(blocks, self._score_frames)[0])
        return self._score_frames(blocks)

    def decode(
        self,
        scores: FloatArray | Iterable[FloatArray],
        name: str = "",
        *,
        audio: Audio | None = None,
        sample_rate: int | None = None,
    ) -> list[Event]:
        """Post-process the frame scores of one recording into events.

        Args:
            scores: An array shaped `(frames, classes)`, or consecutive blocks of one.
            name: The `filename` of the events.
            audio: The file or array that was scored. Only a model with a verifier needs it.
            sample_rate: The sample rate of an array, in Hz.

        Returns:
            The events, sorted by onset.

        Raises:
            InputError: If the model has a verifier, and `audio` is `None`.

        Example:
            ```python
            scores = detector.scores("night.flac")
            events = detector.with_threshold(0.9).decode(scores)
            ```
        """
        blocks = [scores] if isinstance(scores, np.ndarray) else scores
        if not uses_verifier(self.description.decoding):
            return self._decode_blocks(blocks, name, None)
        if audio is None:
            raise InputError(
                "this model's verifier needs the audio of each candidate event: pass `audio` to "
                "decode, or call detect"
            )
        return self._decode_blocks(blocks, name, self.create_evidence_function(audio, sample_rate))

    def create_evidence_function(
        self, audio: Audio, sample_rate: int | None = None, *, start: float = 0.0
    ) -> EvidenceFunction | None:
        """Prepare the verifier for the candidate events of one recording, in any order.

        Args:
            audio: A file that can seek, or an array shaped `(samples,)` or `(samples, channels)`.
            sample_rate: The sample rate of an array, in Hz.
            start: The time in `audio`, in seconds, from which the events are timed.

        Returns:
            A function from an event to the verifier's term in its logit, which is near 0 for a
            sound like the examples of its class and negative otherwise. `None` without a verifier.

        Example:
            ```python
            if compute_evidence := detector.create_evidence_function("night.flac"):
                print(compute_evidence(keras_sed.Event(2.0, 3.5, "dog")))
            ```
        """
        if self.verifier is None:
            return None
        model_rate = self.description.front_end.sample_rate
        if isinstance(audio, str | os.PathLike):
            path = Path(audio)

            def read_samples(start_sample: int, sample_count: int, /) -> FloatArray:
                start, end = start_sample / model_rate, (start_sample + sample_count) / model_rate
                return self.read_audio(path, model_rate, start=start, end=end)[:sample_count]

            encoder = SpanEncoder(self.verifier.model, read_samples, model_rate)
        else:
            blocks = self._read_blocks(audio, sample_rate)
            samples = np.concatenate([np.zeros(0, np.float32), *blocks])
            encoder = SpanEncoder(self.verifier.model, create_array_reader(samples), model_rate)
        return self.verifier.create_evidence_function(encoder, self.classes, start)

    def follow(self, blocks: Iterable[FloatArray]) -> Iterator[Onset | Event]:
        """Run streaming detection.

        Args:
            blocks: Arrays of any length, of mono float32 samples at
                `description.front_end.sample_rate`.

        Returns:
            An iterator that yields an `Onset` when an event starts, and an `Event` when it ends. If
            the score depends on more than the peak, as in `compact`, the `Onset` waits for the
            event's end, or for its first passing score at a multiple of 3 s.

        Example:
            ```python
            for detection in detector.follow(blocks):
                if isinstance(detection, keras_sed.Event):
                    print(detection.label, detection.offset - detection.onset)
            ```
        """
        # `monophonic` allows one event per class and recording, and a stream has no end.
        decoding = replace(self.description.get_selected_decoding(), monophonic=False)
        errors = []

        def generate_scores(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
            try:
                yield from self._score_frames(blocks, low_latency=True)
            except Exception as error:
                errors.append(error)

        scores, compute_evidence = self._attach_verifier(blocks, generate_scores)
        yield from stream_events(scores, decoding, self.classes, self.hop_seconds, compute_evidence)
        if errors:  # Deferred, so that every `Onset` is followed by its `Event`.
            raise errors[0]

    def tags(self, audio: Audio, sample_rate: int | None = None) -> dict[str, float]:
        """List the classes that occur in one recording.

        A class occurs if it has an event. One of `weak_classes` occurs if its value in
        `tag_scores` exceeds its tag threshold, unless a verifier rejects all of its candidates.

        Args:
            audio: A file, or an array shaped `(samples,)` or `(samples, channels)`.
            sample_rate: The sample rate of an array, in Hz.

        Returns:
            Each class that occurs, with its highest event score or its tag score.

        Example:
            ```python
            has_dog = "dog" in detector.tags("night.flac")
            ```
        """
        weak_classes = self.weak_classes
        if not weak_classes:
            return self.get_tags(self._detect_recording(audio, sample_rate, ""))
        if len(weak_classes) == len(self.classes) and not uses_verifier(self.description.decoding):
            event_tags, tag_scores = {}, self.tag_scores(audio, sample_rate)
        else:
            events, tag_scores = self._detect_with_tag_scores(self._read_blocks(audio, sample_rate))
            event_tags = self.get_tags(events)
        tags = {}
        for name, score, threshold in zip(
            self.classes, tag_scores.tolist(), self.description.tag_thresholds, strict=True
        ):
            if name in weak_classes:
                if score > threshold and name in self.selected_classes:
                    tags[name] = score
            elif name in event_tags:
                tags[name] = event_tags[name]
        return tags

    def get_tags(self, events: Iterable[Event]) -> dict[str, float]:
        """Reduce detected events to tags.

        Args:
            events: The events of one recording.

        Returns:
            Each class that has an event, with its highest event score.

        Example:
            ```python
            tags = detector.get_tags(detector.detect("night.flac"))
            ```
        """
        max_scores: dict[str, float] = {}
        for event in events:
            max_scores[event.label] = max(max_scores.get(event.label, 0.0), event.score or 0.0)
        return {name: max_scores[name] for name in self.classes if name in max_scores}

    def tag_scores(self, audio: Audio, sample_rate: int | None = None) -> FloatArray:
        """Compute the network's clip-level probability of each class in one recording.

        Args:
            audio: A file, or an array shaped `(samples,)` or `(samples, channels)`.
            sample_rate: The sample rate of an array, in Hz.

        Returns:
            The maximum over the recording's windows, shaped `(classes,)`.

        Example:
            ```python
            scores_by_class = dict(zip(detector.classes, detector.tag_scores("night.flac")))
            ```
        """
        window_scores = self._score_tags(self._read_blocks(audio, sample_rate))
        return reduce(np.maximum, window_scores, np.zeros(len(self.classes), np.float32))

    def with_channel(self, channel: int) -> "Detector":
        """Select the audio channel to detect in. The default is `training_channel`.

        Args:
            channel: The channel number, from 1; or 0 for the mean of all channels.

        Returns:
            A copy of this detector that shares its network.

        Example:
            ```python
            right_events = detector.with_channel(2).detect("stereo.wav")
            ```
        """
        detector = copy(self)
        detector.channel = channel
        return detector

    def with_classes(self, classes: str | Sequence[str]) -> "Detector":
        """Detect only some classes. Their events and scores do not change.

        Args:
            classes: Class names, in any letter case, as a list or separated by commas.

        Returns:
            A copy of this detector that shares its network. A pretrained classifier's `classes`
            and `scores` have only these classes, and a trained model's keep all of them.

        Raises:
            InputError: If a name is not one of `selected_classes`.

        Example:
            ```python
            dog_events = detector.with_classes(["dog"]).detect("night.flac")
            ```
        """
        labels = index_classes(self.description, self.selected_classes).resolve_classes(classes)
        detector = copy(self)
        if isinstance(self.scorer, pretrained.PretrainedScorer):
            detector.description = pretrained.select_classes(self.description, labels)
            detector.scorer = self.scorer.with_classes(labels)
        elif labels != self.classes:
            detector.description = replace(self.description, selected_classes=labels)
        return detector

    def with_threshold(self, threshold: Threshold) -> "Detector":
        """Replace the calibrated thresholds.

        Args:
            threshold: From 0 to 1. A higher value gives fewer false positives and more misses. One
                value applies to every class, and a mapping to the classes that it names. Its key
                `"*"` means all other classes.

        Returns:
            A copy of this detector that shares its network. Its `validation` is `None`.

        Raises:
            InputError: If `threshold` is out of range, or names an unknown class.

        Example:
            ```python
            confident_events = detector.with_threshold(0.97).detect("night.flac")
            events = detector.with_threshold({"dog": 0.9}).detect("night.flac")
            ```
        """
        thresholds = index_classes(self.description, self.classes).resolve_thresholds(threshold)
        detector = copy(self)
        detector.description = self.description.with_thresholds(thresholds)
        if self.description.runtime == "pretrained":
            detector.description = pretrained.fit_edges(detector.description)
        elif not (decoding := self.description.decoding).score_models:
            edges = [
                bounds.edge
                for name, bounds in zip(self.classes, decoding.bounds, strict=False)
                if bounds.edge > thresholds.get(name, 1)
            ]
            if edges:
                logger.warning(
                    "Some classes have no candidate events that score under %g", max(edges)
                )
        return detector

    def read_audio(
        self, path: Path, sample_rate: int, *, start: float = 0.0, end: float | None = None
    ) -> FloatArray:
        """Read the audio channel that this detector uses.

        Args:
            path: An audio file.
            sample_rate: The rate to resample to, in Hz.
            start: The start time, in seconds.
            end: The end time, in seconds. Default: the end of the file.

        Returns:
            Mono float32 samples.

        Example:
            ```python
            samples = detector.read_audio(path, 16_000, start=event.onset, end=event.offset)
            ```
        """
        channel, allow_mono = self.channel, self._allow_mono
        return read_audio(
            path, sample_rate, start=start, end=end, channel=channel, allow_mono=allow_mono
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model directory, which `keras_sed.load` reads.

        Args:
            path: The directory to create.
            overwrite: Replace an existing model at `path`. Other files are never replaced.

        Raises:
            InputError: If `path` cannot be replaced, or this detector is a TF Serving export or a
                pretrained classifier.

        Example:
            ```python
            detector.with_threshold(0.9).save("strict-model/")
            ```
        """
        if self.description.runtime == "pretrained":
            raise InputError(pretrained.format_unsupported_error("saved as a model directory"))
        if self.description.runtime == "serving":
            raise InputError(
                "a model for TF Serving cannot be saved again: calibrate the directory that train "
                "wrote, and export the result"
            )
        saving.write_model(Path(path), self.description, self.files, overwrite=overwrite)

    def __repr__(self) -> str:
        return f"Detector({self.description.runtime}, classes={list(self.classes)})"

    def _repr_html_(self) -> str:
        description = self.description
        class_metrics = self.validation.event.classes if self.validation else {}
        f1_by_class = {name: metrics.f1 for name, metrics in class_metrics.items()}
        rows = [
            (name, f"{threshold:.3f}", format_percent(f1_by_class.get(name)))
            for name, threshold in zip(self.classes, description.decoding.thresholds, strict=True)
        ]
        caption = (
            f"Detector: {description.recipe.get('name')} on {description.runtime}; "
            f"{description.front_end.sample_rate} Hz, "
            f"a score every {1000 * self.hop_seconds:.3g} ms"
        )
        return format_html_table([("class", "threshold", "event F1 on validation"), *rows], caption)

    @property
    def _allow_mono(self) -> bool:
        """Mono audio substitutes for the training channel, but not for any other channel."""
        return self.channel == self.training_channel

    def _detect_recording(
        self,
        audio: Audio | Sequence[PathLike],
        sample_rate: int | None,
        name: str,
        wrap_scores: BlockFunction = iter,
    ) -> list[Event]:
        """Score, verify and decode one recording in a single pass."""
        if not uses_verifier(self.description.decoding):
            return self.decode(wrap_scores(self.score_blocks(audio, sample_rate)), name)
        if _is_saved_scores(audio):
            raise InputError(
                f"{audio}: this model's verifier needs the audio of each candidate event, which "
                "saved scores do not hold. Give the audio"
            )
        blocks = self._read_blocks(audio, sample_rate)
        scores, compute_evidence = self._attach_verifier(blocks, self._score_frames)
        return self._decode_blocks(wrap_scores(scores), name, compute_evidence)

    def _attach_verifier(
        self, blocks: Iterable[FloatArray], score_audio: BlockFunction
    ) -> tuple[Iterable[FloatArray], EvidenceFunction | None]:
        """Return `score_audio(blocks)` after any reassignment, and its candidates' evidence."""
        verifier, features = self.verifier, self.description.front_end
        uses_evidence = uses_verifier(self.description.decoding)
        if verifier is None or not (uses_evidence or verifier.reassigns_scores):
            return score_audio(blocks), None
        history = AudioHistory(blocks, features, verifier.history_seconds)
        encoder = SpanEncoder(verifier.model, history.read_samples, features.sample_rate)
        scores = history.track_scores(score_audio(history))
        if verifier.reassigns_scores:
            scores = reassign_scores(scores, verifier.head, encoder, self.hop_seconds)
        compute_evidence = verifier.create_stream_evidence_function(
            encoder, history, features.sample_rate, self.classes
        )
        return scores, compute_evidence if uses_evidence else None

    def _decode_blocks(
        self, blocks: Iterable[FloatArray], name: str, compute_evidence: EvidenceFunction | None
    ) -> list[Event]:
        decoding = self.description.get_selected_decoding()
        events = decode_events(blocks, decoding, self.classes, self.hop_seconds, compute_evidence)
        named_events = (event.with_names(filename=name) for event in events)
        return sorted(named_events, key=lambda event: (event.onset, event.label))

    def _read_blocks(
        self, audio: Audio | Sequence[PathLike], sample_rate: int | None
    ) -> Iterator[FloatArray]:
        """Read a file or an array as mono blocks at the model's sample rate."""
        model_rate, allow_mono = self.description.front_end.sample_rate, self._allow_mono
        if isinstance(audio, str | os.PathLike):
            if sample_rate is not None:
                raise InputError(f"{audio}: a file has its own rate; sample_rate is for arrays")
            if _is_saved_scores(audio):
                raise InputError(f"{audio}: saved scores hold no clip-level tags. Give the audio")
            blocks = read_file_blocks(
                Path(audio), model_rate, channel=self.channel, allow_mono=allow_mono
            )
            if not self.parallel_scorers:  # With them, this thread is free to read.
                blocks = prefetch_blocks(blocks)
            return self._check_bandwidth(blocks, audio)
        if sample_rate is None:
            raise InputError("sample_rate is required when audio is an array")
        blocks = read_array_blocks(
            np.asarray(audio), sample_rate, model_rate, self.channel, allow_mono=allow_mono
        )
        return self._check_bandwidth(blocks, "the array")

    def _check_bandwidth(
        self, blocks: Iterator[FloatArray], source: object
    ) -> Iterator[FloatArray]:
        """Yield `blocks`. Warn, once, if the first non-silent one has too little bandwidth."""
        training_hz = self.description.bandwidth_hz
        for block in blocks:
            yield block
            if block.any():
                bandwidth_hz = estimate_bandwidth_hz(block, self.description.front_end.sample_rate)
                is_narrowband = bandwidth_hz < _MIN_BANDWIDTH_RATIO * training_hz
                if is_narrowband and "bandwidth" not in self._logged_warnings:
                    self._logged_warnings.add("bandwidth")
                    logger.warning(
                        "%s has sound only up to about %.1f kHz, but the training audio had a "
                        "bandwidth of %.1f kHz, so events may be missed. Further such recordings "
                        "are not listed",
                        source,
                        bandwidth_hz / 1000,
                        training_hz / 1000,
                        extra={"once_key": "bandwidth"},
                    )
                break
        yield from blocks

    def _score_frames(
        self, blocks: Iterable[FloatArray], low_latency: bool = False
    ) -> Iterator[FloatArray]:
        return score_blocks(
            blocks,
            self.scorer,
            self.description.front_end,
            self.description.overlap_frames,
            self.description.short_window_frames,
            low_latency=low_latency,
            parallel_scorers=self.parallel_scorers,
        )

    def _score_tags(self, blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
        config = self.description
        sizes = config.front_end, config.overlap_frames, config.short_window_frames
        return score_tags(blocks, self.scorer, *sizes)

    def _detect_with_tag_scores(
        self, blocks: Iterable[FloatArray]
    ) -> tuple[list[Event], FloatArray]:
        """Return events and `tag_scores` from one pass, since a pipe cannot be read twice.

        The tag score of a class is 0 if the verifier rejects all of its candidates.
        """
        tag_scores = np.zeros(len(self.classes), np.float32)
        stride_frames = self.description.front_end.clip_frames - self.description.overlap_frames

        def generate_frame_scores(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
            event_blocks, tag_blocks = tee(blocks)
            window_scores = self._score_tags(tag_blocks)
            lag_frames = 0  # Advancing both consumers together bounds the buffer of `tee`.
            for frame_scores in self._score_frames(event_blocks):
                yield frame_scores
                lag_frames += len(frame_scores)
                while lag_frames >= stride_frames:
                    np.maximum(tag_scores, next(window_scores, 0), out=tag_scores)
                    lag_frames -= stride_frames
            tag_scores[:] = reduce(np.maximum, window_scores, tag_scores)

        scores, compute_evidence = self._attach_verifier(blocks, generate_frame_scores)
        recorder = compute_evidence and EvidenceRecorder(compute_evidence)
        events = self._decode_blocks(scores, "", recorder)
        for label in recorder.find_rejected_classes() if recorder else ():
            tag_scores[self.classes.index(label)] = 0
        return events, tag_scores


def _is_saved_scores(audio: object) -> bool:
    return isinstance(audio, str | os.PathLike) and os.fspath(audio).endswith(SCORES_SUFFIX)
