"""The files that the manual's examples refer to, and patches that make training fast."""

import shutil
from functools import partial

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf

import keras_sed
from keras_sed import recipes
from keras_sed.export import tflite, tflite_converter
from keras_sed.pretrained import yamnet
from keras_sed.training import trainer

FAST_SETTINGS = {
    "clip_frames": 64,
    "clip_step": 1,
    "mixtures_per_epoch": 8,
    "validation_mixtures": 8,
    "batch_size": 8,
}
TINY_NETWORK_ARGUMENTS = {
    "AdaMD": {"channels": 2, "gru_layers": 0, "scales": [4]},
    "GLUCRNN": {"filters": [2, 2, 2], "gru_layers": 0},
    "Compact": {"filters": [2, 2], "width": 4, "gru_units": 2},
    "Transfer": {"filters": [2, 2], "width": 4, "gru_units": 2, "taps": [12]},
}
TUT_RARE_DIRECTORY = "TUT-rare-sound-events-2017-development/data/mixture_data/devtrain"
TUT_STREET_DIRECTORIES = ("TUT-sound-events-2017-development", "TUT-sound-events-2017-evaluation")
AUDIO_DIRECTORIES = (
    *("recordings", "cards", "archive", "mixtures"),
    *("dataset/audio/train/synthetic", "dataset/audio/validation"),
    *(f"{directory}/audio" for directory in (TUT_RARE_DIRECTORY, *TUT_STREET_DIRECTORIES)),
)


def write_label_files(root, label_table, events):
    """Write `label_table`, or its `events`, in each layout that an example reads."""
    headerless_rows = label_table.split("\n", 1)[1].replace("beep", "babycry")
    review_rows = [
        f"{event.filename}\t{event.onset}\t{event.offset}\t{event.label}\tconfirmed\n"
        for event in events
    ]
    text_by_path = {
        "labels.tsv": label_table,
        "recordings/labels.tsv": label_table,
        "dataset/metadata/train/synthetic.tsv": label_table,
        "dataset/metadata/validation/validation.tsv": label_table,
        "event_list.csv": headerless_rows,
        f"{TUT_RARE_DIRECTORY}/meta/event_list.csv": headerless_rows,
        **{f"{directory}/meta/street.ann": headerless_rows for directory in TUT_STREET_DIRECTORIES},
        "review.tsv": "filename\tonset\toffset\tevent_label\tstatus\n" + "".join(review_rows),
    }
    # A review that trains a model by itself needs rejections too.
    text_by_path["hits-review.tsv"] = text_by_path["review.tsv"].replace(
        "confirmed", "rejected", 10
    )
    for path, text in text_by_path.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


@pytest.fixture(scope="session")
def example_directory(tmp_path_factory, get_model):
    root = tmp_path_factory.mktemp("examples")
    keras_sed.data.write_soundbank(root / "sounds", examples=5)
    shutil.copytree(root / "sounds/events", root / "tagged")
    shutil.copy(min((root / "sounds/events/beep").iterdir()), root / "beep.wav")
    keras_sed.data.write_soundbank(root / "other-sounds", examples=5, seed=2)
    shutil.copytree(root / "other-sounds/backgrounds", root / "quiet")

    settings = {"sample_rate": 16_000, "events_per_minute": 90, "synthetic_share": 0}
    events = keras_sed.data.mix(root / "sounds", root / "mixed", count=5, seconds=4, **settings)
    for directory in AUDIO_DIRECTORIES:
        shutil.copytree(root / "mixed/audio", root / directory)
    write_label_files(root, (root / "mixed/labels.tsv").read_text(), events)
    for index, name in enumerate(events.filenames):
        directory = root / "deployment" / ("pond/card-1", "ridge/card-1/Data")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "mixed/audio" / name, directory / f"20240501_2{index % 4}0{index}00.wav")
    samples, sample_rate = soundfile.read(root / "mixed/audio" / events.filenames[0])
    soundfile.write(root / "night.flac", np.tile(samples, 24), sample_rate)

    (root / "model-edge").symlink_to(get_model("compact", "edge"))
    (root / "model-live").symlink_to(get_model("live", "edge"))
    return root


@pytest.fixture
def fast_training(monkeypatch, request):
    """Run the real code with tiny networks and one batch, eagerly and without a subprocess."""
    original_train, original_fit = trainer.train, keras.Model.fit

    def train_one_epoch(data, *, recipe=None, minutes=None, epochs=None, **options):
        if "model" in options:
            options |= FAST_SETTINGS
        elif not options.get("from_model"):
            options |= FAST_SETTINGS | TINY_NETWORK_ARGUMENTS[recipes.load(recipe).network]
        return original_train(data, recipe=recipe, epochs=1, **options | {"checkpoints": 1})

    def fit_one_step(self, *arguments, epochs=1, **options):
        return original_fit(self, *arguments, steps_per_epoch=1, **options)

    def convert_in_process(config, files, precision):
        return tflite_converter.convert_detector(config, files, int8=precision == "int8")

    def get_local_yamnet():
        return request.getfixturevalue("real_data") / "yamnet/yamnet.tflite"

    monkeypatch.setattr(trainer, "train", train_one_epoch)
    load_fast = partial(keras_sed.data.load, **FAST_SETTINGS)
    monkeypatch.setattr(keras_sed.data, "load", load_fast, raising=False)
    for network in ("AdaMD", "GLUCRNN"):
        build_tiny = partial(getattr(keras_sed.models, network), **TINY_NETWORK_ARGUMENTS[network])
        monkeypatch.setattr(keras_sed.models, network, build_tiny)
    monkeypatch.setattr(keras.Model, "fit", fit_one_step)
    monkeypatch.setattr(tflite, "_convert_in_subprocess", convert_in_process)
    monkeypatch.setattr(yamnet, "download_model", get_local_yamnet)
    tf.config.run_functions_eagerly(True)
    yield
    tf.config.run_functions_eagerly(False)
