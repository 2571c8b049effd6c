"""Each optimized layer against the Keras layer that it replaces."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_sed.export.tflite_converter import _convert_graph, _Graph
from keras_sed.inference.backends.tflite import TFLiteRunner
from keras_sed.models.kernels import use_portable_ops
from keras_sed.models.layers.convolution import (
    BatchNormReLU,
    Repeat,
    ViewsToChannels,
    create_convolution,
)
from keras_sed.models.layers.recurrent import GRU


def assert_layers_match(custom_layer, keras_layer, shape):
    """Assert that equal weights give equal outputs and gradients, in training and inference."""
    rng = np.random.default_rng(0)
    x = tf.constant(rng.normal(size=shape), tf.float32)
    custom_layer(x)
    keras_layer(x)
    weights = [
        rng.uniform(-0.7, 0.7, weight.shape) + (1 if "variance" in weight.name else 0)
        for weight in keras_layer.weights
    ]
    upstream = rng.normal(size=keras_layer(x).shape)
    results = []
    for layer in (custom_layer, keras_layer):
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(y * upstream)
        results.append([y, *tape.gradient(loss, [x, *layer.trainable_weights]), layer(x)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("implementation", ["compiled", "portable", "gpu"])
def test_gru_matches_keras(bidirectional, implementation, monkeypatch):
    keras_layer = keras.layers.GRU(5, return_sequences=True)
    custom_layer = GRU(5, bidirectional=bidirectional)
    if bidirectional:
        keras_layer = keras.layers.Bidirectional(keras_layer)
    if implementation == "gpu":
        monkeypatch.setattr("keras_sed.models.layers.recurrent.has_gpu", lambda: True)
    with use_portable_ops() if implementation == "portable" else nullcontext():
        assert_layers_match(custom_layer, keras_layer, (3, 24, 4))


@pytest.mark.parametrize("bidirectional", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_converted_gru_matches_keras_for_any_batch_size_and_length(bidirectional):
    keras_layer = keras.layers.GRU(5, return_sequences=True)
    if bidirectional:
        keras_layer = keras.layers.Bidirectional(keras_layer)
    custom_layer, rng = GRU(5, bidirectional=bidirectional), np.random.default_rng(0)
    for layer in (keras_layer, custom_layer):
        layer.build((None, None, 4))
    keras_layer.set_weights(
        [rng.uniform(-0.7, 0.7, weight.shape) for weight in keras_layer.weights]
    )
    custom_layer.set_weights(keras_layer.get_weights())
    graph = _Graph(lambda x: {"y": custom_layer(x)}, {"x": (1, 16, 4)}, is_resizable=True)
    runner = TFLiteRunner(_convert_graph(graph, [weight.value for weight in custom_layer.weights]))
    for shape in ((1, 16, 4), (3, 21, 4), (2, 1, 4), (1, 16, 4)):
        x = rng.normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(runner(x=x)["y"], keras_layer(x), atol=1e-5)


def test_fused_batch_normalization_matches_keras():
    keras_layer = keras.layers.BatchNormalization(momentum=0.9, epsilon=2e-5)
    assert_layers_match(
        BatchNormReLU(), keras.Sequential([keras_layer, keras.layers.ReLU()]), (4, 32, 32, 3)
    )


def test_pointwise_convolution_matches_keras():
    assert_layers_match(
        create_convolution(3, 1, bias=True), keras.layers.Conv2D(3, 1), (2, 4, 5, 6)
    )


def test_repeat_matches_keras_upsampling():
    assert_layers_match(Repeat((4, 2)), keras.layers.UpSampling2D((4, 2)), (2, 3, 5, 2))


@pytest.mark.parametrize("context", [nullcontext, use_portable_ops])
def test_views_become_channels(context):
    image = np.random.default_rng(0).normal(size=(2, 3, 10, 1)).astype(np.float32)
    with context():
        channels = ViewsToChannels()(tf.constant(image))
    np.testing.assert_array_equal(channels, np.concatenate([image[:, :, :5], image[:, :, 5:]], -1))
