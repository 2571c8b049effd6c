"""A user's plain Keras models give the same events with Keras, TFLite and a SavedModel."""

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
from keras import layers, ops

import keras_sed
from keras_sed import InputError, models
from keras_sed.export import staging, tflite, tflite_converter
from keras_sed.inference.backends.tflite import TFLiteRunner

MELS, CLIP_FRAMES, CLASS_COUNT = 16, 64, 3
SETTINGS = {"mels": MELS, "clip_frames": CLIP_FRAMES, "events_per_minute": 60, "batch_size": 16}
SETTINGS |= {"mixtures_per_epoch": 640, "validation_mixtures": 64}
DEVICE_SCRIPT = """
import pathlib, sys, numpy, keras_sed
from keras_sed.inference.backends.tflite import TFLiteRunner, get_runtime_version
directory = pathlib.Path(sys.argv[1])
scores = keras_sed.load(directory / "edge").scores(directory / "scenes.wav")
run_float_model = TFLiteRunner((directory / "edge/model_float.tflite").read_bytes())
float_scores = run_float_model(samples=numpy.load(directory / "window.npy"))["scores"]
numpy.savez(directory / "device.npz", scores=scores, float_scores=float_scores)
print(get_runtime_version())
"""


class ResidualBlock(keras.Layer):
    """A custom layer as written in a notebook: not registered, and without `get_config`."""

    def __init__(self, width):
        super().__init__()
        self.convolution = layers.Conv1D(width, 3, padding="same", dilation_rate=2, name="dilated")

    def call(self, x):
        return x + ops.relu(self.convolution(x))


class AttentionModel(keras.Model):
    def __init__(self, width):
        super().__init__()
        self.stem = layers.Conv1D(width, 5, padding="same", activation="gelu", name="stem")
        self.norm = layers.LayerNormalization(name="norm")
        self.attention = layers.MultiHeadAttention(2, 4, name="attention")
        self.classifier = layers.Dense(CLASS_COUNT, name="classifier")

    def call(self, log_mels):
        x = self.stem(log_mels)
        normalized = self.norm(x)
        return self.classifier(x + self.attention(normalized, normalized))


def build_convolutional_network():
    """Functional, with a channel axis, a fixed time axis, a time stride and a custom layer."""
    x = log_mels = keras.Input((CLIP_FRAMES, MELS, 2))
    x = layers.Conv2D(8, 3, padding="same", name="stem")(x)
    x = layers.BatchNormalization(momentum=0.8, name="norm")(x)
    x = layers.MaxPooling2D(2)(ops.relu(x))
    x = ResidualBlock(4 * MELS)(layers.Reshape((CLIP_FRAMES // 2, 4 * MELS))(x))
    logits = layers.Dense(CLASS_COUNT, name="classifier")(x)
    return models.from_keras(keras.Model(log_mels, logits))


def build_lstm_network():
    """Sequential, with a free time axis, and nothing that can be int8."""
    lstm = layers.LSTM(24, return_sequences=True, dropout=0.05, name="lstm")
    classifier = layers.Dense(CLASS_COUNT, name="classifier")
    return models.from_keras(keras.Sequential([keras.Input((None, 2 * MELS)), lstm, classifier]))


def build_attention_network():
    return models.from_keras(AttentionModel(16), input_shape=(None, 2 * MELS))


def convert_in_process(config, files, precision):
    return tflite_converter.convert_detector(config, files, int8=precision == "int8")


def get_spans(events):
    return [(event.label, event.onset, event.offset) for event in events]


@pytest.fixture(scope="module")
def data(soundbank):
    return keras_sed.data.load(soundbank, **SETTINGS)


@pytest.fixture(scope="module")
def training_batches(data):
    return data.train.cache()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_network", "int8_layers", "float_layers"),
    [
        (build_convolutional_network, ["stem", "norm", "dilated"], ["classifier"]),
        (build_lstm_network, [], ["lstm", "classifier"]),
        (build_attention_network, ["stem"], ["norm", "attention", "classifier"]),
    ],
    ids=["convolutional", "lstm", "attention"],
)
def test_user_model_gives_the_same_events_on_every_runtime(
    build_network,
    int8_layers,
    float_layers,
    data,
    training_batches,
    concatenated_scenes,
    run_on_device,
    tmp_path,
    monkeypatch,
):
    keras.utils.set_random_seed(0)
    network = build_network()
    network.compile(optimizer=keras.optimizers.Adam(0.01))
    losses = network.fit(training_batches, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    detector = keras_sed.calibrate(network, data)
    assert detector.validation.event.macro.f1 > 0.5
    detector.save(tmp_path / "model")
    audio_path = tmp_path / "scenes.wav"
    soundfile.write(audio_path, concatenated_scenes, 16_000)
    expected_scores = detector.scores(audio_path)
    expected_events = detector.decode(expected_scores, "a")
    assert len(expected_events) > 10

    keras_sed.export.to_serving(tmp_path / "model", tmp_path / "served")
    for name in ("model", "served"):
        scores = keras_sed.load(tmp_path / name).scores(audio_path)
        np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
        assert get_spans(detector.decode(scores)) == [
            pytest.approx(span, abs=1e-3) for span in get_spans(expected_events)
        ]

    if build_network is not build_attention_network:  # One subprocess is enough, and takes seconds.
        monkeypatch.setattr(tflite, "_convert_in_subprocess", convert_in_process)
    result = keras_sed.export.to_tflite(tmp_path / "model", tmp_path / "edge")
    assert result.layers_by_precision == {"int8": int8_layers, "float": float_layers}
    assert f"Layers in float: {', '.join(float_layers)}\n" in str(result)

    clip_samples = data.recipe.features.clip_samples
    start = round(expected_events[0].onset * 16_000)
    window = concatenated_scenes[None, start : start + clip_samples].astype(np.float32) / 2**15
    np.save(tmp_path / "window.npy", window)
    process = run_on_device("-c", DEVICE_SCRIPT, tmp_path)
    assert process.stdout.startswith("tflite-runtime"), process.stderr
    device_outputs = np.load(tmp_path / "device.npz")
    run_float_model = TFLiteRunner((tmp_path / "edge/model_float.tflite").read_bytes())
    for scores in (run_float_model(samples=window)["scores"], device_outputs["float_scores"]):
        np.testing.assert_allclose(scores, detector.scorer(window), atol=1e-3)
    for scores in (keras_sed.load(tmp_path / "edge").scores(audio_path), device_outputs["scores"]):
        assert tflite.compute_agreement(scores[None], expected_scores[None]) > 0.99
        tables = map(keras_sed.EventTable, (expected_events, detector.decode(scores, "a")))
        assert keras_sed.evaluate(*tables).event.micro.f1 > 0.9


@pytest.mark.slow
def test_train_and_fine_tune_a_plain_model_without_changing_it(soundbank, tmp_path):
    model = keras.Sequential(
        [keras.Input((40, 24)), layers.Conv1D(CLASS_COUNT, 5, strides=5, padding="same")]
    )
    initial_weights = model.get_weights()
    settings = {"epochs": 1, "mixtures_per_epoch": 32, "validation_mixtures": 16, "verbose": False}
    detector = keras_sed.train(soundbank, model=model, out=tmp_path / "model", **settings)
    features = detector.description.front_end
    assert (features.mels, features.clip_frames) == (12, 40)
    np.testing.assert_array_equal(model.get_weights()[0], initial_weights[0])
    trained_kernel = detector.scorer.model.model.get_weights()[0]
    assert 0 < np.abs(trained_kernel - initial_weights[0]).max() < 0.05

    fine_tuned = keras_sed.train(soundbank, from_model=tmp_path / "model", **settings)
    assert 0 < np.abs(fine_tuned.scorer.model.model.get_weights()[0] - trained_kernel).max() < 0.05
    with pytest.raises(InputError, match=r"24 bands, but the recipe adamd has 128.*mels=24"):
        keras_sed.train(soundbank, model=model, recipe="adamd")


def test_split_encoder_equals_the_encoder_and_keeps_skip_connections():
    log_mels = keras.Input((None, 4))
    convolved = layers.Conv1D(4, 3, padding="same", activation="relu", name="first")(log_mels)
    x = layers.LayerNormalization(name="norm")(convolved) + convolved + log_mels
    network = models.from_keras(keras.Model(log_mels, layers.Conv1D(2, 1, name="last")(x)))
    image = tf.random.stateless_normal((1, 8, 4, 1), (0, 0))

    def encode_log_mels(log_mels):
        return {"map_0": tf.nest.flatten(network.encoder(log_mels))[0]}

    split = staging.SplitEncoder(encode_log_mels, image.shape)
    assert split.list_layers_by_precision(network) == {"int8": ["first"], "float": ["norm", "last"]}
    assert len(split.map_shapes) == 2
    apply_both = tf.function(lambda x: split.apply_float_part(split.apply_int8_part(x)))
    np.testing.assert_allclose(apply_both(image)["map_0"], encode_log_mels(image)["map_0"], 0, 1e-5)
    assert not staging.is_built_in(network)


def test_op_that_tflite_lacks_is_named():
    graph = tflite_converter._Graph(
        lambda x: {"y": tf.math.lgamma(x) + tf.math.digamma(x)}, {"x": (1, 2)}
    )
    with pytest.raises(InputError, match=r"ops that TFLite does not have.*Digamma"):
        tflite_converter._convert_graph(graph, [])
