"""The transfer of calibrated scores to a refitted network."""

import numpy as np
import pytest
from scipy.special import expit

from keras_sed.calibration.refit_transfer import transfer_decoding
from keras_sed.inference.decoding import Bounds, Decoding
from keras_sed.inference.event_scores import ScoreModel

DECODING = Decoding((0.6,), 1, bounds=(Bounds(0.1),), score_models=(ScoreModel(-1, 0.5),))


def create_clips(peak_logits):
    return expit(peak_logits).astype(np.float32).reshape(-1, 1, 1)


@pytest.mark.parametrize(
    ("increase", "expected_bias"), [(0, -1), (0.6, -1.3), (-1, -0.5), (4, -1.5)]
)
def test_bias_offsets_a_change_in_confidence_up_to_a_limit(increase, expected_bias):
    rng = np.random.default_rng(0)
    logits = rng.uniform(0, 6, 50)
    refitted_clips = create_clips(rng.permutation(logits) + increase)
    decoding = transfer_decoding(DECODING, create_clips(logits), refitted_clips, 0.02)
    assert decoding.score_models[0].bias == pytest.approx(expected_bias, abs=1e-3)
    assert decoding.thresholds == DECODING.thresholds


@pytest.mark.parametrize("logits", [[], [2.0] * 5])
def test_too_few_candidates_change_nothing(logits):
    logits = np.array(logits)
    clips = create_clips(logits), create_clips(logits + 1)
    assert transfer_decoding(DECODING, *clips, 0.02) == DECODING
