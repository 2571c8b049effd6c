import math

import keras
import numpy as np
import pytest

from keras_sed.models import GLUCRNN, MeanTeacher
from keras_sed.models.losses import compute_consistency_loss

X = np.random.default_rng(0).normal(1, 2, (4, 8, 4)).astype(np.float32)
Y = (np.random.default_rng(1).random((4, 8, 2)) > 0.5).astype(np.float32)


def compile_student(teacher, **options):
    keras.utils.set_random_seed(0)
    model = GLUCRNN(2, mels=4, filters=(4,), time_halvings=1, gru_layers=0, dropout=0)
    model.compile(keras.optimizers.SGD(0.5), mean_teacher=teacher, **options)
    return model


def test_ema_matches_formula_including_batch_norm_statistics():
    teacher = MeanTeacher(4, decay=0.7)
    model = compile_student(teacher)
    assert any("moving_mean" in weight.path for weight in teacher.network.weights)
    expected = teacher.network.get_weights()
    for step in range(6):
        ramp = math.exp(-5 * (1 - min(step / 4, 1)) ** 2)
        assert float(teacher.compute_loss_weight()) == pytest.approx(2 * ramp, rel=1e-5)
        model.train_on_batch(X, Y)
        decay = min(0.7, 1 - 1 / (step + 1))
        pairs = zip(expected, model.get_weights(), strict=True)
        expected = [decay * average + (1 - decay) * weight for average, weight in pairs]
        for actual, expected_weight in zip(teacher.network.get_weights(), expected, strict=True):
            np.testing.assert_allclose(actual, expected_weight, atol=1e-6)


def test_consistency_loss_is_squared_error_of_frames_and_tags_without_padding():
    def create_outputs(*scores):
        return {"strong": np.array([scores], np.float32)[..., None]}

    frame_mask = np.array([[1, 1, 0]], np.float32)
    loss = compute_consistency_loss(
        create_outputs(0.1, 0.5, 0.9), create_outputs(0.3, 0.4, 0.0), frame_mask
    )
    assert float(loss) == pytest.approx((0.2**2 + 0.1**2) / 2 + 0.1**2)


@pytest.mark.parametrize("weight", [0, 2])
def test_unlabelled_clips_train_only_through_consistency_loss(weight):
    model = compile_student(MeanTeacher(0, weight=weight))
    initial_weights = [variable.numpy() for variable in model.trainable_weights]
    model.train_on_batch(X, {"strong": Y, "mask": 0 * Y})
    pairs = zip(initial_weights, model.trainable_weights, strict=True)
    assert {np.array_equal(initial, final) for initial, final in pairs} == {not weight}


@pytest.mark.slow
def test_fit_validates_teacher_and_saved_student_excludes_it(tmp_path):
    teacher = MeanTeacher(10)
    f1 = keras.metrics.F1Score("macro", threshold=0.5, name="f1")
    model = compile_student(
        teacher, metrics=[keras.metrics.MeanSquaredError("mse")], tag_metrics=[f1]
    )
    logs = model.fit(X, Y, 2, 3, 0, validation_data=(X, Y)).history
    for name, network in (("val_mse", model), ("val_teacher_mse", teacher.network)):
        assert logs[name][-1] == pytest.approx(np.mean((network(X)["strong"] - Y) ** 2), rel=1e-4)
    assert logs["val_mse"] != logs["val_teacher_mse"]
    assert {"f1", "val_f1", "val_teacher_f1"} <= logs.keys()

    model.save(tmp_path / "a.keras")
    loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    assert loaded_model.count_params() == teacher.network.count_params()
    np.testing.assert_array_equal(loaded_model(X)["strong"], model(X)["strong"])
