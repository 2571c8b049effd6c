"""Reassignment of frame scores between classes, by the classes that a verifier finds nearby.

With many similar classes and few recordings of each, the network locates a sound more reliably than
it classifies it, and it splits one sound between classes. Rescoring events repairs neither error,
so each frame's total score is divided again before decoding.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.special import softmax

from keras_sed.inference.verifier import SpanEncoder, VerifierHead
from keras_sed.types import FloatArray

# A frame whose scores sum to less than this is unchanged, and does not run the pretrained model.
_MIN_TOTAL_SCORE = 0.2
# The exponent of the network's scores, which are overconfident, against 1 for the verifier's.
_NETWORK_EXPONENT = 0.5
_MIN_SCORE = 1e-7


def reassign_scores(
    blocks: Iterable[FloatArray],
    head: VerifierHead,
    encoder: SpanEncoder,
    hop_seconds: float,
    start: float = 0.0,
) -> Iterator[FloatArray]:
    """Yield each of `blocks` with its scores reassigned. Block sizes do not change the result.

    Args:
        blocks: Consecutive frame scores, each shaped `(frames, classes)`.
        head: The head whose probe gives the probability that each class is present.
        encoder: The encoder of the audio that was scored.
        hop_seconds: The time from one frame to the next.
        start: The time of the first frame in `encoder`'s audio, in seconds.
    """
    start_frame = 0
    for block in blocks:
        total_scores = block.sum(axis=1, keepdims=True)
        active_indices = np.flatnonzero(total_scores > _MIN_TOTAL_SCORE)
        window_indices = encoder.find_windows(start + (start_frame + active_indices) * hop_seconds)
        reassigned = block.copy()
        for window_index in np.unique(window_indices).tolist():
            rows = active_indices[window_indices == window_index]
            log_presence = head.compute_log_presence(encoder.encode_context(window_index))
            log_scores = np.log(np.maximum(block[rows], _MIN_SCORE))
            shares = softmax(_NETWORK_EXPONENT * log_scores + log_presence, axis=1)
            reassigned[rows] = np.minimum(total_scores[rows], 1) * shares
        start_frame += len(block)
        yield reassigned
