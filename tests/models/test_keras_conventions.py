"""What works for any Keras model works for every network."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_sed import InputError, models, recipes

NETWORK_BUILDERS = {
    "adamd": lambda: models.AdaMD(2, mels=8, channels=2, gru_layers=0, scales=(1,)),
    "compact": lambda: models.Compact(2, mels=4, filters=(2, 2), width=4, gru_units=2),
    "crnn": lambda: models.CRNN(2, mels=8, channels=2, frequency_pooling=(2,), gru_layers=0),
    "glu_crnn": lambda: models.GLUCRNN(2, mels=8, filters=(2,), time_halvings=1, gru_layers=0),
    "transfer": lambda: models.Transfer(2, pretrained=None, taps=(12,), filters=(2, 2), width=4),
}


def create_log_mels(frame_count, band_count=8):
    return np.random.default_rng(0).normal(size=(2, frame_count, band_count)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORK_BUILDERS)
def test_network_has_gradients_in_mixed_precision_and_scores_any_length(name):
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = NETWORK_BUILDERS[name]()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    log_mels = create_log_mels(21, model.bands)
    assert model.encoder.outputs[0].dtype == "float16"
    model.compile(optimizer="adam")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(log_mels, log_mels[..., :2] > 0, model(log_mels, training=True))
    gradients = tape.gradient(loss, model.trainable_weights)
    assert all(np.isfinite(gradient).all() for gradient in gradients)

    mixed_scores = model(log_mels)["strong"]
    assert (mixed_scores.shape, mixed_scores.dtype) == ((2, 21, 2), "float32")
    model.disable_mixed_precision()
    np.testing.assert_allclose(model(log_mels)["strong"], mixed_scores, atol=0.02)


def test_predict_pads_with_the_last_frame_and_crops():
    model, log_mels = NETWORK_BUILDERS["glu_crnn"](), create_log_mels(7)
    padded_outputs = model(np.pad(log_mels, [(0, 0), (0, 1), (0, 0)], "edge"))
    outputs = model.predict(log_mels, verbose=0)
    np.testing.assert_allclose(outputs["strong"], padded_outputs["strong"][:, :7], atol=1e-6)


def test_clone_keeps_the_class_and_has_new_weights():
    model = NETWORK_BUILDERS["crnn"]()
    clone = keras.models.clone_model(model)
    assert (type(clone), clone.get_config()) == (models.CRNN, model.get_config())
    assert not np.array_equal(clone.get_weights()[0], model.get_weights()[0])


def test_summary_lists_the_nested_layers(capsys):
    NETWORK_BUILDERS["compact"]().summary(line_length=120)
    summary = capsys.readouterr().out
    assert all(f"({name})" in summary for name in ("Conv2D", "GRU", "Dense"))
    assert "GetItem" not in summary


def test_subclass_without_configurable_is_copied_with_its_arguments():
    class Narrow(models.CRNN):
        def __init__(self, width):
            super().__init__(2, mels=8, channels=width, frequency_pooling=(2,), gru_layers=0)

    model, log_mels = Narrow(3), create_log_mels(4)
    assert model.get_config() == {"width": 3}
    np.testing.assert_array_equal(model.copy()(log_mels)["strong"], model(log_mels)["strong"])


def test_features_that_do_not_fit_name_the_recipes():
    model = NETWORK_BUILDERS["crnn"]()
    with pytest.raises(InputError, match=r"8 bands, but the recipe compact has 128.*CRNN: crnn"):
        model.check_features(recipes.load("compact").features, "compact")
    with pytest.raises(InputError, match=r"\(batch, frames, 8\); got \(2, 4, 6\).*CRNN: crnn"):
        model(create_log_mels(4, 6))
    with pytest.raises(InputError, match=r"pass log_mels\[None\]"):
        model(create_log_mels(4)[0])


def test_log_mel_of_one_clip_equals_that_of_a_batch():
    features = recipes.load("compact").features
    samples = np.random.default_rng(0).normal(size=10 * features.hop_samples + 7)
    front_end = models.LogMel(features)
    assert front_end(samples).shape == (10, features.bands)
    np.testing.assert_array_equal(front_end(samples), front_end(samples[None])[0])
