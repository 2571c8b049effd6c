"""The embedding backend: a frozen TFLite model on windows of a waveform."""

import hashlib
import io
import logging
import os
import re
import struct
import threading
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_sed.errors import InputError
from keras_sed.pretrained import flatbuffer, yamnet
from keras_sed.types import FloatArray, PathLike

try:
    from ai_edge_litert import interpreter as runtime
except ModuleNotFoundError:
    from tflite_runtime import interpreter as runtime

logger = logging.getLogger(__name__)

YAMNET = "yamnet"
BIRDNET_LICENCE_NOTICE = (
    "BirdNET's weights are licensed CC BY-NC-SA 4.0, for non-commercial use only. "
    "That applies to any model directory or export that contains them"
)

# BirdNET 2.4 has no metadata. These sizes identify it, and its custom classifiers.
_BIRDNET_WINDOW_SAMPLES, _BIRDNET_SAMPLE_RATE = 144_000, 48_000
_MIN_WINDOW_SAMPLES, _MIN_EMBEDDING_SIZE = 256, 8
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 1_000, 1_000_000
_RATE_SUFFIX = re.compile(r"(.+)@(\d+)", re.DOTALL)
_MAX_LABEL_FILE_BYTES = 10_000_000


class PretrainedOutputs(NamedTuple):
    """A pretrained model's outputs for a batch of windows.

    Attributes:
        scores: Class probabilities, shaped `(windows, class_count)`.
        embeddings: Shaped `(windows, embedding_size)`.
        logits: The values before `scores`. They resolve low scores that int8 rounds to 0.

    Example:
        ```python
        scores, embeddings, logits = model.run_windows(windows)
        ```
    """

    scores: FloatArray
    embeddings: FloatArray
    logits: FloatArray


class PretrainedModel:
    """A frozen TFLite model that maps windows of mono audio to embeddings and class scores.

    Get one from `load_pretrained`. It is thread-safe and picklable. The embedding is the output
    with `embedding` in its name; else the input of the last dense layer; else the first output.

    Args:
        content: The `.tflite` file.
        sample_rate: The input's sample rate, in Hz. Default: from the file.
        class_names: One name for each class. Default: the list that the file embeds, if any.
        name: The model's name in messages.
        thread_count: The number of threads that the runtime uses.

    Attributes:
        window_samples: The input's length. It is one second if the model takes any length.
        embedding_size: The length of an embedding.
        class_count: The number of class scores, which is 0 without a classifier.
        is_birdnet: Whether the model has BirdNET's architecture, and so its licence.
        path: The file that `load_pretrained` read, or `None`.

    Raises:
        InputError: If `content` is not such a model, or its sample rate is unknown.

    Example:
        ```python
        model = keras_sed.pretrained.load_pretrained("yamnet")
        print(model.sample_rate, model.window_seconds, model.class_names[:3])
        ```
    """

    def __init__(
        self,
        content: bytes,
        sample_rate: int | None = None,
        class_names: Sequence[str] = (),
        name: str = "the pretrained model",
        thread_count: int = 1,
    ) -> None:
        self.content, self.name, self.thread_count = content, name, thread_count
        self.path: Path | None = None
        self._lock = threading.Lock()
        if not flatbuffer.is_tflite(content):
            raise InputError(f"{name} is not a TFLite model: give {YAMNET}, or a .tflite file")
        try:
            self._create_interpreter(sample_rate)
            outputs = self._run_window(np.zeros(self.window_samples, np.float32))
        except InputError:
            raise
        except (ValueError, RuntimeError, IndexError, struct.error) as error:
            raise InputError(
                f"{name} is damaged, or this TFLite runtime cannot run it: {error}"
            ) from error
        self.class_count, self.embedding_size = len(outputs.scores), len(outputs.embeddings)
        if self.embedding_size < _MIN_EMBEDDING_SIZE:
            raise InputError(
                f"{name} has no embedding: expected at least {_MIN_EMBEDDING_SIZE} values for a "
                f"window; got {self.embedding_size}"
            )
        self.class_names = tuple(class_names) or _select_class_names(
            _read_embedded_texts(content), self.class_count
        )

    @property
    def window_seconds(self) -> float:
        """The length of a window, in seconds."""
        return self.window_samples / self.sample_rate

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `content`, in hexadecimal."""
        return hashlib.sha256(self.content).hexdigest()

    def run_windows(self, windows: Iterable[FloatArray]) -> PretrainedOutputs:
        """Run the model on each window, independently of the others.

        Args:
            windows: Arrays of `window_samples` mono samples at `sample_rate`, or a generator.

        Returns:
            The outputs, with one row for each window.

        Raises:
            InputError: If a window has another shape.

        Example:
            ```python
            embeddings = model.run_windows(samples.reshape(-1, model.window_samples)).embeddings
            ```
        """
        rows = []
        for window in windows:
            if np.shape(window) != (self.window_samples,):
                raise InputError(
                    f"each window must be shaped ({self.window_samples},); got {np.shape(window)}"
                )
            rows.append(self._run_window(window))
        sizes = self.class_count, self.embedding_size, self.class_count
        return PretrainedOutputs._make(
            np.array([row[index] for row in rows], np.float32).reshape(len(rows), size)
            for index, size in enumerate(sizes)
        )

    def __reduce__(self) -> tuple[type["PretrainedModel"], tuple[object, ...]]:
        arguments = self.content, self.sample_rate, self.class_names, self.name, self.thread_count
        return PretrainedModel, arguments

    def __repr__(self) -> str:
        return f"PretrainedModel({self.name}, {self.sample_rate} Hz, {self.window_seconds:g} s)"

    def _create_interpreter(self, sample_rate: int | None) -> None:
        classifier = self._classifier = flatbuffer.find_classifier(self.content)
        added_indices = [classifier.embedding_index, classifier.logits_index] if classifier else []
        interpreter = runtime.Interpreter(
            model_content=flatbuffer.add_outputs(self.content, added_indices),
            num_threads=self.thread_count,
        )
        inputs = interpreter.get_input_details()
        shape = inputs[0]["shape"].tolist() if len(inputs) == 1 else []
        has_any_length = max(shape, default=0) == 1 and inputs[0]["shape_signature"][-1] == -1
        is_waveform = np.prod(shape) == max(shape, default=0) >= _MIN_WINDOW_SAMPLES
        if not (is_waveform or has_any_length) or inputs[0]["dtype"] != np.float32:
            actual_inputs = ", ".join(
                f"{details['dtype'].__name__} {details['shape'].tolist()}" for details in inputs
            )
            raise InputError(
                f"{self.name} does not take a waveform: expected one float32 input shaped "
                f"[samples] or [1, samples]; got {actual_inputs}"
            )
        stated_rate = flatbuffer.read_sample_rate(self.content)
        self.is_birdnet = (
            shape == [1, _BIRDNET_WINDOW_SAMPLES]
            and classifier is not None
            and (sample_rate or stated_rate or _BIRDNET_SAMPLE_RATE) == _BIRDNET_SAMPLE_RATE
        )
        self.sample_rate = self._resolve_sample_rate(sample_rate, stated_rate)
        if has_any_length:
            shape[-1] = self.sample_rate
            interpreter.resize_tensor_input(inputs[0]["index"], shape)
        interpreter.allocate_tensors()
        self.window_samples: int = max(shape)
        self._interpreter, self._input_index = interpreter, inputs[0]["index"]
        self._input_shape = shape
        self._outputs: dict[int, dict[str, Any]] = {
            details["index"]: details for details in interpreter.get_output_details()
        }
        named_indices = [
            index
            for index, details in self._outputs.items()
            if "embedding" in details["name"].lower()
        ]
        self._embedding_index = [*named_indices, *added_indices, *self._outputs][0]
        if classifier and self._embedding_index == classifier.output_index:
            self._classifier = None  # The last dense layer projects, and does not classify.

    def _resolve_sample_rate(self, given_rate: int | None, stated_rate: int | None) -> int:
        if given_rate is None:
            if stated_rate is None and not self.is_birdnet:
                raise InputError(
                    f"{self.name} does not state its sample rate: append the rate in Hz to the "
                    f"path, as in {self.name}@16000"
                )
            return stated_rate or _BIRDNET_SAMPLE_RATE
        if stated_rate not in (None, given_rate):
            raise InputError(f"{self.name} takes audio at {stated_rate} Hz; got {given_rate}")
        if not _MIN_SAMPLE_RATE <= given_rate <= _MAX_SAMPLE_RATE:
            raise InputError(
                f"the sample rate of {self.name} must be {_MIN_SAMPLE_RATE} to "
                f"{_MAX_SAMPLE_RATE} Hz; got {given_rate}"
            )
        return given_rate

    def _run_window(self, window: FloatArray) -> PretrainedOutputs:
        samples = np.ascontiguousarray(window, np.float32).reshape(self._input_shape)
        with self._lock:
            self._interpreter.set_tensor(self._input_index, samples)
            self._interpreter.invoke()
            embedding = self._read_output(self._embedding_index)
            if self._classifier is None:
                return PretrainedOutputs(embedding[:0], embedding, embedding[:0])
            logits = self._read_output(self._classifier.logits_index)
            if self._classifier.has_activation:
                scores = self._read_output(self._classifier.output_index)
            else:
                scores = np.exp(-np.logaddexp(np.float32(0), -logits))
        return PretrainedOutputs(scores, embedding, logits)

    def _read_output(self, tensor_index: int) -> FloatArray:
        """Return an output as floats, averaged over all axes but the last."""
        values: FloatArray = self._interpreter.get_tensor(tensor_index).astype(np.float32)
        scale, zero_point = self._outputs[tensor_index]["quantization"]
        if scale:
            values = (values - np.float32(zero_point)) * np.float32(scale)
        values = np.nan_to_num(np.atleast_1d(values))
        mean: FloatArray = values.reshape(-1, values.shape[-1]).mean(axis=0)
        return mean


def load_pretrained(
    source: PathLike | PretrainedModel, *, thread_count: int = 1
) -> PretrainedModel:
    """Open a pretrained model. Only the name `yamnet` causes a download.

    Args:
        source: `yamnet`, to download and cache it; or the path of a `.tflite` file that takes a
            waveform. For a file that does not state its sample rate, append the rate in Hz:
            `model.tflite@32000`. An open model is returned unchanged.
        thread_count: The number of threads that the runtime uses.

    Returns:
        The model. Its `class_names` come from the file, or from a label file beside it with one
        line for each class, and are otherwise empty.

    Raises:
        InputError: If the file is missing, cannot be downloaded, or is not a suitable model.

    Example:
        ```python
        model = keras_sed.pretrained.load_pretrained("yamnet")
        outputs = model.run_windows(np.zeros((2, model.window_samples), np.float32))
        ```
    """
    if isinstance(source, PretrainedModel):
        return source
    path, sample_rate = _resolve_source(source)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    model = PretrainedModel(content, sample_rate, name=str(path), thread_count=thread_count)
    model.name, model.path = path.name, path
    if not model.class_names:
        model.class_names = _select_class_names(_read_label_files(path), model.class_count)
    if model.is_birdnet:
        logger.warning(BIRDNET_LICENCE_NOTICE, extra={"once_key": "birdnet_licence"})
    return model


def is_pretrained(source: PathLike) -> bool:
    """Tell a pretrained model from a model directory, without opening it.

    Args:
        source: A path, or a name.

    Returns:
        Whether `source` is `yamnet` or a `.tflite` path, and not a directory.

    Example:
        >>> is_pretrained("birdnet.tflite"), is_pretrained("model/")
        (True, False)
    """
    text = os.fspath(source)
    is_match = text.lower() == YAMNET or re.search(r"\.tflite(@\d+)?$", text, re.IGNORECASE)
    return bool(is_match) and not Path(text).is_dir()


def _resolve_source(source: PathLike) -> tuple[Path, int | None]:
    """Return the model's path, and the sample rate that `source` appends to it."""
    text = os.fspath(source)
    if Path(text).is_file():
        return Path(text), None
    if text.lower() == YAMNET:
        return yamnet.download_model(), None
    if text.lower() == "birdnet":
        raise InputError(
            "BirdNET is never downloaded, because its weights are for non-commercial use only: "
            "give the path of its .tflite file, from the BirdNET-Analyzer project"
        )
    match = _RATE_SUFFIX.fullmatch(text)
    if match and Path(match[1]).is_file():
        return Path(match[1]), int(match[2])
    problem = "is a directory" if Path(text).is_dir() else "does not exist"
    raise InputError(f"the pretrained model {text} {problem}: give {YAMNET}, or a .tflite file")


def _read_embedded_texts(content: bytes) -> list[bytes]:
    """Return the text files of the zip archive that TFLite's metadata appends to a model."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return [
                archive.read(entry)
                for entry in archive.infolist()
                if entry.filename.endswith(".txt") and entry.file_size < _MAX_LABEL_FILE_BYTES
            ]
    except zipfile.BadZipFile:
        return []


def _read_label_files(model_path: Path) -> Iterator[bytes]:
    """Yield the text files that may name the classes, those most like `model_path` first."""
    stem = model_path.stem.lower()
    paths = sorted(
        (
            path
            for path in model_path.parent.glob("*.txt")
            if "label" in path.stem.lower() or path.stem.lower() == stem
        ),
        key=lambda path: (-SequenceMatcher(None, stem, path.stem.lower()).ratio(), path.stem),
    )
    for path in [*paths, model_path.parent / "labels" / "en_us.txt"]:
        if path.is_file() and path.stat().st_size < _MAX_LABEL_FILE_BYTES:
            yield path.read_bytes()


def _select_class_names(texts: Iterable[bytes], class_count: int) -> tuple[str, ...]:
    """Return the lines of the first of `texts` that has `class_count` lines."""
    for text in texts:
        lines = text.decode("utf-8-sig", errors="replace").strip().splitlines()
        if len(lines) == class_count:
            return tuple(line.strip() for line in lines)
    return ()
