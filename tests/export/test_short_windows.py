"""Every backend gives the same scores for recordings that are shorter than a window."""

import numpy as np
import pytest

import keras_sed
from keras_sed.audio.formats import encode_wav


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.xdist_group(group))
        for name, group in (("compact", "compact"), ("adamd", "adamd"), ("ensemble", "glu_crnn"))
    ],
)
def test_backends_agree_on_short_recordings(name, get_model, concatenated_scenes):
    keras_detector, int8_detector, served_detector = (
        keras_sed.load(get_model(name, kind)) for kind in ("model", "edge", "served")
    )
    window_samples = keras_detector.description.front_end.clip_samples
    assert 0 < keras_detector.description.short_window_frames <= 24
    # A quarter of a window needs no padding, and its extra sample is not a complete hop.
    clips = [
        concatenated_scenes[start : start + length]
        for start in range(0, 4 * window_samples, window_samples)
        for length in (window_samples // 4 + 1, window_samples * 3 // 5)
    ]
    expected_scores, int8_scores, served_scores = (
        np.concatenate([detector.scores(clip, 16_000) for clip in clips])
        for detector in (keras_detector, int8_detector, served_detector)
    )
    np.testing.assert_allclose(served_scores, expected_scores, atol=1e-3)
    assert np.abs(int8_scores - expected_scores).mean() < 0.01

    # A server batches the requests of different clients, which may have any length.
    wavs = [encode_wav((clip / 32_768).astype(np.float32), 16_000) for clip in clips]
    batch_scores = served_detector.scorer._predict("serving_default", {"wav": wavs})["scores"]
    np.testing.assert_allclose(batch_scores[batch_scores[..., 0] >= 0], expected_scores, atol=1e-3)
