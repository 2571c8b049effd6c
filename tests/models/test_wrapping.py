"""`from_keras`, and the loading of user-defined classes."""

import json
import sys
import zipfile
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy.special import expit

import keras_sed
from keras_sed import InputError, models, recipes
from keras_sed.export import tflite, tflite_converter
from keras_sed.inference.backends.keras import MODEL_FILENAME, KerasScorer
from keras_sed.inference.saving import ModelFiles

X = np.random.default_rng(0).normal(size=(3, 16, 8)).astype(np.float32)


class Gain(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return self.factor * x


class Subclass(keras.Model):
    def __init__(self, is_squashed=False):
        super().__init__()
        self.dense = layers.Dense(2)
        self.is_squashed = is_squashed

    def call(self, x):
        logits = self.dense(x)
        return ops.sigmoid(logits)[:, :, None] if self.is_squashed else logits


def stack_layers(input_shape, *model_layers):
    return keras.Sequential([keras.Input(input_shape), *model_layers])


def build_u_net():
    log_mels = keras.Input((None, 8))
    coarse = layers.UpSampling1D(4)(layers.MaxPooling1D(4)(log_mels))
    return keras.Model(log_mels, layers.Dense(2)(layers.Concatenate()([log_mels, coarse])))


@pytest.mark.parametrize(
    ("build_model", "to_model_input", "stride", "frame_multiple"),
    [
        (lambda: stack_layers((None, 8), layers.Conv1D(2, 2, 2)), lambda x: x, 2, 2),
        (lambda: stack_layers((16, 8, 1), layers.Conv2D(2, (4, 8), 4)), lambda x: x, 4, 16),
        (
            lambda: stack_layers((None, 4, 2), layers.Conv2D(2, (1, 4))),
            lambda x: np.stack([x[..., :4], x[..., 4:]], -1),
            1,
            1,
        ),
        (build_u_net, lambda x: x, 1, 4),
    ],
    ids=["strided", "fixed", "two-views", "u-net"],
)
def test_scores_are_the_sigmoid_of_the_model_repeated_by_its_stride(
    build_model, to_model_input, stride, frame_multiple
):
    model = build_model()
    network = models.from_keras(model)
    logits = np.reshape(model(to_model_input(X)), (3, -1, 2))
    expected_scores = expit(np.repeat(logits, stride, 1))
    assert network.frame_multiple == frame_multiple
    np.testing.assert_allclose(network(X)["strong"], expected_scores, atol=1e-6)
    longer_outputs = network(np.concatenate([X, X[:, :5]], 1))
    assert longer_outputs["strong"].shape == (3, 21, 2)
    np.testing.assert_allclose(longer_outputs["strong"][:, :16], expected_scores, atol=1e-6)
    np.testing.assert_allclose(longer_outputs["weak"], np.max(longer_outputs["strong"], 1))


def test_loss_is_cross_entropy_plus_the_regularizer_and_weights_are_shared():
    model = stack_layers((None, 8), layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.5)))
    network, targets = models.from_keras(model), (X[..., :2] > 0).astype(np.float32)
    expected = np.mean(keras.losses.binary_crossentropy(targets, model(X), from_logits=True))
    expected += 0.5 * np.sum(model.get_weights()[0] ** 2)
    assert float(network.compute_loss(X, targets, network(X))) == pytest.approx(expected, 1e-5)
    assert [*map(id, network.trainable_weights)] == [*map(id, model.trainable_weights)]


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: stack_layers((None, 8), layers.Dense(2, "sigmoid")), "ends in a sigmoid"),
        (
            lambda: stack_layers((8, 8), layers.TimeDistributed(layers.Dense(2, "softmax"))),
            "ends in a softmax",
        ),
        (
            lambda: stack_layers((None, 8), layers.Dense(2, "sigmoid"), layers.UpSampling1D(1)),
            "ends in a sigmoid",
        ),
        (lambda: stack_layers((None, 8), layers.GlobalMaxPooling1D()), r"got \(2, 8\).*time axis"),
        (lambda: stack_layers((None, 8, 1), layers.Dense(2)), r"got \(2, 64, 8, 2\)"),
        (lambda: stack_layers((16, 8), layers.Conv1D(2, 3)), "14 steps for 16 frames"),
        (lambda: stack_layers((None, 8), layers.Conv1D(2, 3)), "62 steps for 64 frames"),
        (lambda: stack_layers((8, None, 1), Gain(1)), "only frames may be None"),
        (lambda: stack_layers((16_000,), Gain(1)), "must take log-mels"),
        (lambda: stack_layers((None, 8), layers.Lambda(lambda x: x)), "never loads stored code"),
        (lambda: stack_layers((None, 8), Gain(np.ones(8, "float32"))), "get_config"),
        (Subclass, r"from_keras\(model, input_shape="),
        (lambda: "model.keras", "must be a keras.Model"),
    ],
)
def test_unsuitable_model_is_rejected_with_the_cause(build_model, message):
    with pytest.raises(InputError, match=message):
        models.from_keras(build_model())


def test_subclass_is_checked_by_its_graph_and_its_last_call():
    model = Subclass(is_squashed=True)
    model(X)
    with pytest.raises(InputError, match="ends in a sigmoid"):
        models.from_keras(model)
    model.is_squashed = False
    network = models.from_keras(model)
    assert network.model_input_shape == (None, 8)
    np.testing.assert_allclose(network.copy()(X)["strong"], expit(model(X)), atol=1e-6)


def test_subclass_that_uses_an_unpicklable_global_is_converted_in_this_process(monkeypatch):
    dataset = tf.data.Dataset.range(2)

    class NotebookModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale = layers.Lambda(lambda x: 2 * x)  # Its constructor recreates this.
            self.dense = layers.Dense(len(dataset))

        def call(self, x):
            return self.dense(self.scale(x))

    network = models.from_keras(NotebookModel(), input_shape=(None, 8))
    files = KerasScorer(recipes.load("crnn", {"mels": 8}).features, network).to_files()
    monkeypatch.setattr(tflite_converter, "convert_detector", lambda _, files, int8: (files, int8))
    config = SimpleNamespace(runtime="keras")
    assert tflite._convert_in_subprocess(config, files, "int8") == (files, True)


def test_model_whose_config_loses_a_setting_is_rejected():
    model = stack_layers((None, 8), Gain(2))
    model.layers[0].factor = 3
    with pytest.raises(InputError, match="gives other outputs when rebuilt"):
        models.from_keras(model)


def test_loading_needs_the_class_in_this_process_and_never_imports_it(tmp_path, monkeypatch):
    features = recipes.load("crnn", {"mels": 8, "clip_frames": 16}).features
    network = models.from_keras(stack_layers((None, 8), layers.Dense(2), Gain(3)))
    files = KerasScorer(features, network).to_files()
    loaded_network = KerasScorer.from_files(features, files).model
    np.testing.assert_array_equal(loaded_network(X)["strong"], network(X)["strong"])

    (tmp_path / "stored_layers.py").write_text("raise AssertionError('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.dumps(keras.saving.serialize_keras_object(network))
    config = config.replace('"Gain"', '"Unknown"').replace(__name__, "stored_layers")
    with zipfile.ZipFile(tmp_path / "a.keras", "w") as archive:
        archive.writestr("config.json", config)
    files = ModelFiles({MODEL_FILENAME: (tmp_path / "a.keras").read_bytes()})
    with pytest.raises(InputError, match=r"Unknown is not a part .* stored_layers.*--import"):
        KerasScorer.from_files(features, files)
    assert "stored_layers" not in sys.modules


@pytest.mark.parametrize(
    "use_model",
    [
        lambda model: keras_sed.load(model),
        lambda model: keras_sed.export.to_tflite(model, "edge"),
        lambda model: keras_sed.export.to_serving(model, "served"),
        lambda model: keras_sed.ensemble([model, model]),
        lambda model: keras_sed.train("sounds", from_model=model),
        lambda model: keras_sed.train("sounds", recipe=model),
    ],
)
def test_keras_model_in_place_of_a_detector_names_from_keras(use_model):
    with pytest.raises(InputError, match="from_keras"):
        use_model(keras.Sequential())


def test_import_option_defines_a_module_or_names_its_error(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "valid_user_module.py").write_text("")
    (tmp_path / "invalid_user_module.py").write_text("1 / 0")
    assert run_cli("--import", tmp_path / "valid_user_module.py", "check", "--help")[0] == 0
    assert sys.modules.pop("valid_user_module")
    status, _, stderr = run_cli("--import", tmp_path / "invalid_user_module.py", "check", "a")
    assert status == 1
    assert "ZeroDivisionError" in stderr
