"""Random access to the recent audio of a stream that is being scored, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from keras_sed.recipes import Features
from keras_sed.types import FloatArray

# Old audio is dropped at multiples of this time, so that block sizes do not change what is kept.
_TRIM_INTERVAL_SECONDS = 5.0


class AudioHistory:
    """Passes audio blocks on to a scorer, and keeps those near the decoder's position.

    The scorer iterates over this object, and the decoder over `track_scores`. A read beyond the
    scorer's position takes blocks from the source early. Its result therefore depends on neither
    the sizes of the blocks nor the scorer's batch size.

    Args:
        blocks: Mono samples at `features.sample_rate`.
        features: The front end of the scorer.
        retention_seconds: The minimum duration that is kept before the decoder's position.

    Attributes:
        start_sample: The index of the first sample that can be read.
    """

    def __init__(
        self, blocks: Iterable[FloatArray], features: Features, retention_seconds: float
    ) -> None:
        self.start_sample = 0
        self._source = iter(blocks)
        self._hop_samples = features.hop_samples
        self._retention_samples = round(retention_seconds * features.sample_rate)
        self._trim_frames = max(round(_TRIM_INTERVAL_SECONDS / features.exact_hop_seconds), 1)
        self._blocks_with_starts: deque[tuple[FloatArray, int]] = deque()
        self._unscored_blocks: deque[FloatArray] = deque()
        self._sample_count = 0
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[FloatArray]:
        while self._unscored_blocks or self._fetch_block():
            yield self._unscored_blocks.popleft()
        if self._error:
            raise self._error

    def track_scores(self, score_blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
        """Yield the frames of `score_blocks`, and drop the audio that is far behind them."""
        start_frame = 0
        for block in score_blocks:
            while len(block):
                interval_index, offset_frames = divmod(start_frame, self._trim_frames)
                position = interval_index * self._trim_frames * self._hop_samples
                self._drop_before(max(position - self._retention_samples, 0))
                frame_count = min(self._trim_frames - offset_frames, len(block))
                yield block[:frame_count]
                block, start_frame = block[frame_count:], start_frame + frame_count

    def read_samples(self, start_sample: int, sample_count: int) -> FloatArray:
        """Return `sample_count` samples, or fewer if the stream ends before them.

        Raises:
            ValueError: If `start_sample` is before `self.start_sample`.
        """
        if start_sample < self.start_sample:
            raise ValueError(f"start_sample must be {self.start_sample} or more: {start_sample}")
        stop_sample = start_sample + sample_count
        while self._sample_count < stop_sample and self._fetch_block():
            pass
        parts = [
            block[max(start_sample - block_start, 0) : stop_sample - block_start]
            for block, block_start in self._blocks_with_starts
            if block_start < stop_sample and start_sample < block_start + len(block)
        ]
        return np.concatenate([np.zeros(0, np.float32), *parts])

    def _fetch_block(self) -> bool:
        """Take one block from the source. Its error is deferred until the scorer reaches it."""
        try:
            # A copy, because a source may reuse its buffer.
            block = np.array(next(self._source), np.float32)
        except StopIteration:
            return False
        except Exception as error:
            self._source, self._error = iter(()), error
            return False
        self._blocks_with_starts.append((block, self._sample_count))
        self._unscored_blocks.append(block)
        self._sample_count += len(block)
        return True

    def _drop_before(self, start_sample: int) -> None:
        self.start_sample, blocks = start_sample, self._blocks_with_starts
        while len(blocks) > 1 and blocks[1][1] <= start_sample:
            blocks.popleft()
