"""Random access to a recording's samples, at its own rate and with all its channels."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from keras_sed.audio import ffmpeg
from keras_sed.audio.io import BLOCK_SAMPLES, count_samples, open_audio
from keras_sed.types import FloatArray

_MAX_BUFFERED_VALUES = 1 << 22
# To seek in these, a decoder scans the file from its start, or a new process has to start.
_SEQUENTIAL_SUFFIXES = ffmpeg.SUFFIXES | {".mp3"}


class SpanReader:
    """Reads spans in bounded memory. In order of time, they take at most one pass over the file.

    Use it as a context manager. Entering it, and reading, raise `InputError` for unreadable audio.

    Attributes:
        sample_rate: The rate of the recording, in Hz.
        sample_count: The length of the recording.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stack = ExitStack()
        self._blocks: Iterator[FloatArray] | None = None
        self._buffer: deque[FloatArray] = deque()
        self._buffer_start = self._buffer_end = 0

    def __enter__(self) -> Self:
        self.sample_count, self.sample_rate = count_samples(self._path)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def read_blocks(self, start: int, end: int) -> Iterator[FloatArray]:
        """Yield the samples from `start` to `end` that exist, shaped `(samples, channels)`."""
        position, end = max(start, 0), min(end, self.sample_count)
        while position < end and len(block := self._read_from(position)[: end - position]):
            position += len(block)
            yield block

    def _read_from(self, position: int) -> FloatArray:
        """Return the samples from `position` to the end of the block that contains it."""
        is_far_ahead = (
            position > self._buffer_end + 2 * BLOCK_SAMPLES
            and self._path.suffix.lower() not in _SEQUENTIAL_SUFFIXES
        )
        if self._blocks is None or position < self._buffer_start or is_far_ahead:
            self._stack.close()
            _, self._blocks = self._stack.enter_context(
                open_audio(self._path, position / self.sample_rate)
            )
            self._buffer.clear()
            self._buffer_start = self._buffer_end = position
        while position >= self._buffer_end:
            if (new_block := next(self._blocks, None)) is None:
                return np.zeros((0, 1), np.float32)
            max_buffered_samples = _MAX_BUFFERED_VALUES // new_block.shape[1]
            while self._buffer_end - self._buffer_start > max_buffered_samples:
                self._buffer_start += len(self._buffer.popleft())
            self._buffer.append(new_block)
            self._buffer_end += len(new_block)
        block_start = self._buffer_end
        for buffered_block in reversed(self._buffer):
            block_start -= len(buffered_block)
            if block_start <= position:
                break
        return buffered_block[position - block_start :]
