import inspect
import json
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.special import softmax

from keras_sed import InputError, models, recipes
from keras_sed.models.building import configurable
from keras_sed.models.kernels import use_portable_ops
from keras_sed.models.layers.recurrent import GRU

SMALL_SETTINGS = {
    "AdaMD": {"channels": 4},
    "Compact": {"filters": [4, 4], "mels": 8},
    "CRNN": {"channels": 4, "frequency_pooling": [2, 4]},
    "GLUCRNN": {"filters": [4, 4], "time_halvings": 1, "dropout": 0},
}
X = np.random.default_rng(0).normal(size=(12, 16, 16)).astype(np.float32)
Y = (np.random.default_rng(1).random((12, 16, 2)) > 0.5).astype(np.float32)


def build_small_network(name="adamd", classes="ab", **settings):
    keras.utils.set_random_seed(0)
    network_settings = SMALL_SETTINGS[recipes.load(name).network]
    common_settings = {"mels": 16} | ({} if "mels" in network_settings else {"gru_layers": 1})
    return models.build(recipes.load(name, common_settings | network_settings | settings), classes)


def test_adamd_recurrent_layers_match_paper():
    model = models.AdaMD(5)
    assert [shape[2] for shape in model.encoder.output_shape] == [16, 32, 64, 128]
    assert sum(x.count_params() for x in model.head.layers if isinstance(x, GRU)) == 519_936


def test_glu_crnn_sizes_match_paper():
    features = recipes.load("glu_crnn").features
    assert (features.frame_samples, features.hop_samples, features.clip_frames) == (2048, 511, 864)
    assert models.GLUCRNN(10).encoder.compute_output_shape((1, 864, 64, 1)) == [(1, 108, 1, 128)]


@pytest.mark.parametrize("name", sorted({*recipes.names()} - {"live"}))
def test_recipe_settings_equal_network_defaults(name):
    recipe = recipes.load(name)
    defaults = inspect.signature(getattr(models, recipe.network).__init__).parameters
    assert recipe.model == json.loads(json.dumps({k: defaults[k].default for k in recipe.model}))


@pytest.mark.parametrize(
    "name",
    [
        "compact",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("adamd", "crnn", "glu_crnn", "live")
        ),
    ],
)
def test_fit_evaluate_predict_and_resume_after_loading(name, tmp_path):
    model = build_small_network(name)
    model.compile(keras.optimizers.Adam(0.01), metrics=[keras.metrics.BinaryAccuracy()])
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "a.keras")
    history = model.fit(X, Y, 4, 4, 0, callbacks=[checkpoint], validation_data=(X, Y)).history
    assert history["loss"][-1] < history["loss"][0]

    outputs = model.predict(X, 4, verbose=0)
    results = model.evaluate(X, Y, 4, verbose=0, return_dict=True)
    assert results["binary_accuracy"] == pytest.approx(((outputs["strong"] > 0.5) == Y).mean())
    assert results["loss"] == pytest.approx(history["val_loss"][-1], rel=1e-4)
    if "attention" in outputs:
        tags = (softmax(outputs["attention"][:, :, 0], axis=1) * outputs["strong"]).sum(1)
    else:
        tags = outputs["strong"].max(1)
    np.testing.assert_allclose(outputs["weak"], tags, atol=1e-6)
    np.testing.assert_allclose(model(X[3:4])["strong"][0], outputs["strong"][3], atol=1e-5)

    loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    for network in (model, loaded_model):
        network.fit(X, Y, 4, verbose=0, shuffle=False)
    for actual, expected in zip(model.get_weights(), loaded_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_frozen_encoder_stays_frozen_after_loading(tmp_path):
    model = build_small_network()
    model.encoder.trainable = False
    model.save(tmp_path / "a.keras")
    loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    assert not loaded_model.encoder.trainable_weights
    assert len(loaded_model.trainable_weights) == len(model.head.trainable_weights) > 0


@pytest.mark.slow
def test_custom_training_loop_matches_fit():
    fit_model, loop_model = build_small_network(), build_small_network()
    fit_model.compile(keras.optimizers.SGD(0.1))
    fit_model.fit(X, Y, batch_size=12, shuffle=False, verbose=0)
    with tf.GradientTape() as tape:
        loss = loop_model.compute_loss(X, Y, loop_model(X, training=True))
    weights = loop_model.trainable_weights
    keras.optimizers.SGD(0.1).apply(tape.gradient(loss, weights), weights)
    for actual, expected in zip(loop_model.get_weights(), fit_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "branch_count", "gru_count"),
    [
        ({"gru_layers": 0}, 4, 0),
        ({"bidirectional": False}, 4, 4),
        ({"scales": [2], "gru_layers": 3}, 1, 6),
        ({"fusion": "logistic"}, 4, 8),
    ],
)
def test_paper_variants_are_configurable_and_train_with_one_class(
    settings, branch_count, gru_count
):
    model = build_small_network(classes="a", **settings)
    assert sum(len(x.directions) for x in model.head.layers if isinstance(x, GRU)) == gru_count
    with tf.GradientTape() as tape:
        outputs = model(X, training=True)
        loss = model.compute_loss(X, Y[..., :1], outputs)
    assert outputs["logits"].shape == (12, 16, branch_count, 1)
    assert all(np.any(gradient) for gradient in tape.gradient(loss, model.trainable_weights))


def test_targets_of_wrong_shape_are_rejected_and_not_broadcast():
    model = build_small_network()
    with pytest.raises(ValueError, match="targets"):
        model.compute_loss(X, Y[..., :1], model(X))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 2}, "alpha: .* 1; got 2"),
        ({"scales": [5]}, "scales"),
        ({"branch_weights": [1, 2]}, "one weight per scale"),
        ({"mels": 20}, "mels: .* multiple of 8"),
        ({"clip_frames": 100}, "multiple of 8; got 100"),
    ],
)
def test_error_names_invalid_setting(settings, message):
    with pytest.raises(InputError, match=message):
        build_small_network(**settings)


def test_inference_has_no_dropout_updates_no_statistics_and_matches_portable_ops():
    model = build_small_network("glu_crnn", dropout=0.5)
    initial_weights = model.get_weights()
    with use_portable_ops():
        portable_logits = model.copy()(X)["logits"]
    for outputs in (model(X), model(X, training=False), model.predict(X, verbose=0)):
        np.testing.assert_allclose(outputs["logits"], portable_logits, atol=1e-5)
    for expected, actual in zip(initial_weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(expected, actual)


def test_single_example_has_same_outputs_as_in_batch():
    model = models.CRNN(2, mels=8, channels=4, frequency_pooling=(2,), gru_layers=0)
    log_mels = np.random.default_rng(0).normal(size=(3, 16, 8)).astype(np.float32)
    for single_outputs in (model(log_mels[:1]), model.predict(log_mels[:1], verbose=0)):
        for name, outputs in model(log_mels).items():
            np.testing.assert_allclose(single_outputs[name], outputs[:1], atol=1e-5)


def test_network_registered_in_user_module_can_be_built_and_loaded(tmp_path):
    recipe = replace(recipes.load("crnn", {"mels": 16}), network="Linear", model={})
    with pytest.raises(InputError, match=r"network must be .*got 'Linear'"):
        models.build(recipe, "ab")

    @keras.saving.register_keras_serializable("user_package")
    class Linear(models.Network):
        @configurable
        def __init__(self, num_classes: int, *, mels: int = 128) -> None:
            image = keras.Input((None, mels, 1))
            encoder = keras.Model(image, [keras.layers.Conv2D(16, (1, mels))(image)])
            embeddings = keras.Input((None, 1, 16))
            head = keras.Model([embeddings], keras.layers.Dense(num_classes)(embeddings))
            super().__init__(encoder, head)

    try:
        model = models.build(recipe, "ab")
        model.save(tmp_path / "a.keras")
        loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    finally:
        del keras.saving.get_custom_objects()["user_package>Linear"]
    assert isinstance(loaded_model, Linear)
    np.testing.assert_array_equal(loaded_model(X)["strong"], model(X)["strong"])
