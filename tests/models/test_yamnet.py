import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_sed import InputError, models, recipes
from keras_sed.audio import read_audio
from keras_sed.audio.spectrum import MelPower
from keras_sed.models import yamnet


def test_front_end_and_backbone_match_tflite_model(real_data):
    path, features = real_data / "yamnet" / "yamnet.tflite", recipes.load("transfer").features
    samples = read_audio(next((real_data / "soundbank/events/rooster").iterdir()), 16_000)[:15_600]
    front_end = models.LogMel(features)
    # The front end sets the level, so the TFLite model gets the samples at that level.
    samples /= np.sqrt(front_end.compute_mel_power_from_padded(samples[None]).numpy().mean())
    interpreter = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], samples)
    interpreter.invoke()
    output_indices = {op["op_name"]: op["outputs"][0] for op in interpreter._get_ops_details()}
    scale, zero_point = interpreter.get_tensor_details()[output_indices["MEAN"]]["quantization"]
    embedding = scale * (
        interpreter.get_tensor(output_indices["MEAN"]).ravel() - np.float32(zero_point)
    )

    mel_power = MelPower(features, front_end.window, front_end.filterbank)
    scipy_power = mel_power.compute_from_padded(samples)[None]
    for power in (scipy_power, front_end.compute_mel_power_from_padded(samples[None])):
        log_mels = front_end.compress_power(power)
        np.testing.assert_allclose(
            log_mels[0], interpreter.get_tensor(output_indices["LOG"]), atol=0.01
        )
    backbone = yamnet.Hearing([27])
    backbone.build((1, 96, 64, 1))
    backbone.load_pretrained_weights(path)
    actual_embedding = backbone(log_mels[..., None])[0].numpy().mean((0, 1, 2))
    assert np.linalg.norm(actual_embedding - embedding) < 0.15 * np.linalg.norm(embedding)


@pytest.mark.slow
def test_saved_model_contains_frozen_weights_and_no_path(real_data, tmp_path):
    model = models.Transfer(2, pretrained=real_data / "yamnet" / "yamnet.tflite", taps=[13])
    frozen_kernels = [
        weight.numpy() for weight in model.non_trainable_weights if "kernel" in weight.path
    ]
    x = np.random.default_rng(0).normal(size=(16, 32, 64)).astype(np.float32)
    model.compile(models.Muon())
    model.fit(x, x[..., :2] > 0, batch_size=1, verbose=0)
    model.save(tmp_path / "a.keras")
    assert b"yamnet.tflite" not in (tmp_path / "a.keras").read_bytes()
    loaded_model = keras.saving.load_model(tmp_path / "a.keras")
    loaded_kernels = [
        weight.numpy() for weight in loaded_model.non_trainable_weights if "kernel" in weight.path
    ]
    assert len(loaded_kernels) > 13
    np.testing.assert_equal(loaded_kernels, frozen_kernels)
    np.testing.assert_allclose(loaded_model(x)["strong"], model(x)["strong"], atol=1e-6)


def test_backbone_rejects_file_with_wrong_hash(tmp_path):
    (tmp_path / "model").write_bytes(b"other")
    with pytest.raises(InputError, match=r"is not the yamnet\.tflite"):
        yamnet.Hearing([12]).load_pretrained_weights(tmp_path / "model")
