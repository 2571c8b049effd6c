"""Transfers calibrated event scores from a network to its refitted version.

No labelled audio is held out from a refitted network. But both networks trained on the training
set, so their scores of the same augmented clips of it show how much the scale of scores has moved.
Validation clips would overstate that, as only the refitted network has trained on them.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.special import logit

from keras_sed.evaluation.curves import get_candidate_decoding
from keras_sed.inference.calibration_set import decode_clips
from keras_sed.inference.decoding import Decoding
from keras_sed.types import FloatArray

# Only logits in this range are compared. Thresholds lie in it, and higher ones show memorization.
_MIN_LOGIT, _MAX_LOGIT = -1.0, 3.0
_MIN_CANDIDATE_COUNT = 20
# Confidence rises more on training clips than on new audio, so a large shift is an overestimate.
_MAX_SHIFT = 0.5


def transfer_decoding(
    decoding: Decoding,
    scores: Iterable[FloatArray],
    refitted_scores: Iterable[FloatArray],
    hop_seconds: float,
) -> Decoding:
    """Return `decoding` with its biases shifted, to keep the number of detections after a refit.

    The shift is the median difference between the logits of equal rank among the candidates in
    `scores` and in `refitted_scores`, which are two networks' frame scores of the same clips.
    """
    logits = _rank_logits(decoding, scores, hop_seconds)
    refitted_logits = _rank_logits(decoding, refitted_scores, hop_seconds)[: len(logits)]
    logits = logits[: len(refitted_logits)]
    is_compared = (logits > _MIN_LOGIT) & (logits < _MAX_LOGIT)
    if is_compared.sum() < _MIN_CANDIDATE_COUNT:
        return decoding
    difference = np.median(logits[is_compared] - refitted_logits[is_compared])
    shift = float(difference.clip(-_MAX_SHIFT, _MAX_SHIFT))
    models = (replace(model, bias=round(model.bias + shift, 4)) for model in decoding.score_models)
    return replace(decoding, score_models=tuple(models))


def _rank_logits(
    decoding: Decoding, scores: Iterable[FloatArray], hop_seconds: float
) -> np.ndarray:
    """Return the logits of all candidates in `scores`, without evidence, from the highest."""
    classes = [""] * len(decoding.thresholds)
    candidate_decoding = get_candidate_decoding(decoding, max_threshold=0.0)
    candidates = decode_clips(scores, candidate_decoding, classes, hop_seconds)
    return np.sort(logit([event.score or 0 for events in candidates for event in events]))[::-1]
