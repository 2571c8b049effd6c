"""`train`, and `fit` on the same data."""

import keras
import numpy as np
import pytest

import keras_sed
from keras_sed import InputError, recipes


def test_fit_gets_new_mixtures_in_each_epoch(soundbank, small_recipe):
    data = keras_sed.data.load(soundbank, recipe=small_recipe, mixtures_per_epoch=16, gru_layers=0)
    model = keras_sed.models.build(data.recipe, data.classes)
    model.compile(keras.optimizers.SGD(0.0))
    losses = model.fit(data.train, epochs=3, shuffle=False, verbose=0).history["loss"]
    assert len({round(loss, 4) for loss in losses}) == 3


@pytest.mark.slow
def test_seed_determines_weights_regardless_of_global_random_state(soundbank, small_glu):
    def train_first_weight(previous_seed):
        keras.utils.set_random_seed(previous_seed)
        settings = {"gru_layers": 0, "mixtures_per_epoch": 32, "validation_share": 0}
        detector = keras_sed.train(soundbank, recipe=small_glu, epochs=1, verbose=False, **settings)
        return detector.scorer.model.get_weights()[0]

    np.testing.assert_allclose(train_first_weight(1), train_first_weight(2), atol=1e-4)


@pytest.mark.slow
def test_one_short_recording_of_one_class_trains_and_exports(
    tmp_path, write_audio, write_table, small_recipe, caplog
):
    write_audio("data/a.wav", 2.0)
    write_table(("a.wav", 0.5, 1, "only"), name="data/labels.tsv")
    detector = keras_sed.train(tmp_path / "data", recipe=small_recipe, epochs=1, scales=[1])
    assert (detector.validation, detector.description.decoding.thresholds) == (None, (0.5,))
    assert "No timed validation events" in caplog.text
    assert keras_sed.export.to_tflite(detector, tmp_path / "edge").agreement > 0.98


def test_time_limit_below_startup_time_is_rejected(soundbank, small_recipe):
    with pytest.raises(InputError, match="no time to train"):
        keras_sed.train(soundbank, recipe=small_recipe, minutes=0.001, gru_layers=0)


@pytest.mark.parametrize(("recipe", "batch_size"), [("crnn", 8), (recipes.load("crnn"), 45)])
def test_minutes_adapt_only_a_recipe_given_by_name(soundbank, recipe, batch_size, monkeypatch):
    def report_batch_size(*_, recipe, **options):
        raise RuntimeError(f"batch of {recipe.training.batch_size} clips")

    monkeypatch.setattr("keras_sed.data.pipeline.load", report_batch_size)
    with pytest.raises(RuntimeError, match=f"batch of {batch_size} clips"):
        keras_sed.train(soundbank, recipe=recipe, minutes=20, gru_layers=0)
