"""`calibrate` on a trained network."""

from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_sed
from keras_sed import InputError


@pytest.fixture(scope="module")
def model(model_directory):
    return keras.saving.load_model(model_directory / "model.keras")


@pytest.fixture(scope="module")
def data(soundbank, small_recipe):
    return keras_sed.data.load(soundbank, recipe=small_recipe)


@pytest.fixture(scope="module")
def arrays(data):
    batches = [
        (log_mels.numpy(), targets["strong"].numpy()) for log_mels, targets in data.validation
    ]
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


@pytest.mark.slow
def test_calibrate_matches_train_for_each_input_type(model, data, arrays, model_directory):
    expected = keras_sed.load(model_directory).description
    clip_options = {"classes": data.classes, "recipe": data.recipe}
    dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(16)
    for validation_data, options in ((data, {}), (arrays, clip_options), (dataset, clip_options)):
        actual = keras_sed.calibrate(model, validation_data, **options).description
        assert actual.decoding == expected.decoding
        report = actual.validation
        if validation_data is not data:  # Arrays lack the sources over which the interval is taken.
            report = replace(report, f1_interval=expected.validation.f1_interval)
        assert report == expected.validation


@pytest.mark.slow
def test_calibrate_fits_fusion_and_copies_the_weights(model, data, arrays):
    model_copy = model.copy()
    model_copy.fusion.kernel.assign(np.full((4, 3), 0.25))
    detector = keras_sed.calibrate(model_copy, data, thresholds="default", monophonic=True)
    assert detector.description.decoding.thresholds == (0.5, 0.5, 0.5)
    assert detector.description.decoding.monophonic

    logits = model_copy.predict(arrays[0], verbose=0)["logits"]
    losses = [
        keras.losses.BinaryCrossentropy(from_logits=True)(arrays[1], logits[:, :, branch])
        for branch in range(4)
    ]
    inverse_losses = 1 / np.array(losses)
    np.testing.assert_allclose(
        model_copy.fusion.kernel[:, 0], inverse_losses / inverse_losses.sum(), rtol=1e-3
    )

    samples = np.random.default_rng(0).normal(size=16_000)
    expected_scores = detector.scores(samples, 16_000)
    model_copy.set_weights([0 * weights for weights in model_copy.get_weights()])
    np.testing.assert_array_equal(detector.scores(samples, 16_000), expected_scores)


def test_calibrate_rejects_clips_that_do_not_match_recipe_or_model(model, data, arrays):
    with pytest.raises(InputError, match="`classes` is required"):
        keras_sed.calibrate(model, arrays)
    with pytest.raises(InputError, match="has 3 classes"):
        keras_sed.calibrate(model, arrays, classes=["a"], recipe=data.recipe)
    with pytest.raises(InputError, match="Use the recipe that the network was built for"):
        keras_sed.calibrate(model, arrays, classes=data.classes)
    with pytest.raises(InputError, match=r"\(512, 32\).*got \(128, 32\)"):
        keras_sed.calibrate(
            model, arrays, classes=data.classes, recipe=data.recipe, clip_frames=512
        )
