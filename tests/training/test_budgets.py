"""Learning-rate schedules and stopping times of the training budgets."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

from keras_sed import models, recipes
from keras_sed.training import budgets


@pytest.fixture
def model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def test_time_budget_decays_learning_rate_and_stops_before_deadline(model, monkeypatch):
    learning_rates = []
    monkeypatch.setattr(budgets, "time", SimpleNamespace(monotonic=lambda: len(learning_rates)))

    class OneSecondPerStep(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            learning_rates.append(float(self.model.optimizer.learning_rate))

    fit_callbacks = [budgets.TimeBudget(deadline=10, decay=0.5), OneSecondPerStep()]
    model.fit(np.ones((4, 1)), np.ones((4, 1)), 1, epochs=100, callbacks=fit_callbacks, verbose=0)
    assert learning_rates == pytest.approx([0.1] * 6 + [0.08, 0.06, 0.04])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.1)


def test_resumed_time_budget_continues_learning_rate_schedule(model, monkeypatch):
    monkeypatch.setattr(budgets, "time", SimpleNamespace(monotonic=lambda: 0))
    budget = budgets.TimeBudget(deadline=10, decay=0.5, progress=0.8)
    budget.set_model(model)
    budget.on_train_begin()
    budget.on_train_batch_begin(0)
    assert (budget.progress, float(model.optimizer.learning_rate)) == pytest.approx((0.8, 0.04))


def test_step_budget_warms_up_and_decays_learning_rate(model):
    learning_rates = []

    class RecordLearningRate(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            learning_rates.append(float(self.model.optimizer.learning_rate))

    fit_callbacks = [budgets.StepBudget(8, warm_up=0.25, decay=0.5), RecordLearningRate()]
    model.fit(np.ones((8, 1)), np.ones((8, 1)), 1, callbacks=fit_callbacks, verbose=0)
    assert learning_rates == pytest.approx([0.005, 0.05, 0.1, 0.1, 0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize(
    ("compute_score", "epoch_range"),
    [
        (lambda epoch: 0.5 + epoch / 500 + epoch % 2 / 10, (99, 100)),
        (lambda epoch: 0.7, (59, 62)),
        (lambda epoch: 0.999, (23, 27)),
    ],
)
def test_budget_is_shortened_only_on_plateau(model, monkeypatch, compute_score, epoch_range):
    learning_rates = []
    monkeypatch.setattr(budgets, "time", SimpleNamespace(monotonic=lambda: len(learning_rates)))
    budget = budgets.TimeBudget(deadline=100)
    callback_list = keras.callbacks.CallbackList(
        [budget, budgets.StopOnPlateau(budget, "f")], model=model
    )
    model.stop_training = False
    callback_list.on_train_begin()
    while not model.stop_training:
        callback_list.on_train_batch_begin(0)
        learning_rates.append(float(model.optimizer.learning_rate))
        callback_list.on_epoch_end(len(learning_rates), {"f": compute_score(len(learning_rates))})
    assert epoch_range[0] <= len(learning_rates) <= epoch_range[1]
    assert learning_rates[-1] < 0.06


SHORT_RUN_SETTINGS = {"batch_size": 8, "learning_rate": 0.003, "output_bias": -2.5}


@pytest.mark.parametrize(
    ("name", "settings", "has_gpu", "expected_changes"),
    [
        ("adamd", {"minutes": 20}, False, SHORT_RUN_SETTINGS),
        ("adamd", {"minutes": 60}, False, SHORT_RUN_SETTINGS | {"batch_size": 24}),
        ("glu_crnn", {"minutes": 60}, False, {"output_bias": -2.5}),
        (
            "crnn",
            {"minutes": 20, "training.batch_size": 45},
            False,
            {"learning_rate": 0.003, "output_bias": -2.5},
        ),
        (
            "adamd",
            {"minutes": 20, "output_bias": 0, "learning_rate": 0.001},
            False,
            {"batch_size": 8},
        ),
        ("adamd", {"minutes": 20}, True, {}),
        ("adamd", {"epochs": 3}, False, {}),
        ("adamd", {}, False, {}),
        ("compact", {"minutes": 1}, False, {}),
    ],
)
def test_only_unset_paper_settings_adapt_to_minutes_on_cpu(
    name, settings, has_gpu, expected_changes, monkeypatch, caplog
):
    monkeypatch.setattr(budgets, "has_gpu", lambda: has_gpu)
    with caplog.at_level("INFO", logger="keras_sed"):
        recipe = budgets.adapt_to_time_budget(recipes.load(name, settings), settings)
    assert recipe == recipes.load(name, settings | expected_changes)
    assert ("Chosen for" in caplog.text) == bool(expected_changes)
    assert all(f"{key}={value}" in caplog.text for key, value in expected_changes.items())


@pytest.mark.parametrize("name", ["adamd", "crnn", "glu_crnn"])
def test_output_bias_is_the_initial_logit_of_zero_input(name):
    recipe = recipes.load(name, {"mels": 64, "gru_layers": 0, "output_bias": -2.5})
    outputs = models.build(recipe, "ab")(np.zeros((2, 8, 64), np.float32))
    np.testing.assert_allclose(outputs["logits"], -2.5)
