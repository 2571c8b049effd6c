import keras
import numpy as np
import pytest

from keras_sed.models import Muon
from keras_sed.models.optimizers import FusedAdam


@pytest.mark.parametrize("shape", [(3, 3, 8, 20), (20, 60)])
def test_kernel_update_has_gradient_singular_vectors_and_singular_values_near_one(shape):
    gradient = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    kernel = keras.Variable(np.zeros(shape, np.float32))
    Muon(0.5, kernel_rate=2).apply([1000 * gradient], [kernel])
    left, _, right = np.linalg.svd(gradient.reshape(-1, shape[-1]), full_matrices=False)
    singular_values = left.T @ -kernel.numpy().reshape(-1, shape[-1]) @ right.T
    np.testing.assert_allclose(singular_values, np.eye(20) * singular_values.diagonal(), atol=1e-3)
    assert 0.6 < singular_values.diagonal().min() <= singular_values.diagonal().max() < 1.25


def test_bias_and_small_kernel_updates_match_adam():
    def train_weights(optimizer):
        weights = [keras.Variable(np.ones(shape, np.float32)) for shape in ((30,), (30, 2))]
        rng = np.random.default_rng(0)
        for _ in range(3):
            optimizer.apply(
                [rng.normal(size=weight.shape).astype("f") for weight in weights], weights
            )
        return np.concatenate([weight.numpy().ravel() for weight in weights])

    adam = keras.optimizers.Adam(0.1, beta_2=0.99, epsilon=1e-8)
    np.testing.assert_allclose(train_weights(Muon(0.1)), train_weights(adam), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"amsgrad": True}, {"beta_1": 0.5, "weight_decay": 0.1}])
def test_fused_adam_matches_keras(settings):
    results = []
    for optimizer in (FusedAdam(0.1, **settings), keras.optimizers.Adam(0.1, **settings)):
        weight, rng = keras.Variable(np.ones((30, 2), np.float32)), np.random.default_rng(0)
        for _ in range(3):
            optimizer.apply([rng.normal(size=weight.shape).astype("f")], [weight])
        results.append([variable.numpy() for variable in (weight, *optimizer.variables)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
