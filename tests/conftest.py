import gc
import logging
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import urllib3
from filelock import FileLock
from hypothesis import HealthCheck, settings

import keras_sed
from keras_sed import recipes
from keras_sed.cli import run_command
from keras_sed.data.synthesis import write_soundbank
from keras_sed.onednn import import_tensorflow

import_tensorflow()  # With oneDNN, as in `train`, whichever test module imports Keras first.
# Tracing allocates millions of long-lived objects, which frequent collections would scan in vain.
gc.set_threshold(100_000)

ROOT = Path(__file__).parents[1]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not (directory := os.environ.get("KERAS_SED_DATA")):
        pytest.skip("KERAS_SED_DATA does not name the directory of public data")
    return Path(directory)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")
        # One worker takes all the tests of a model, so that the other does not wait for it.
        if not item.get_closest_marker("xdist_group"):
            uses_adamd = any(
                name in item.fixturenames or item.name.endswith(f"[{name}]")
                for name in ("model_directory", "export_directory")
            )
            item.add_marker(pytest.mark.xdist_group("adamd" if uses_adamd else item.path.stem))
    # Quick tests run last, so that both workers finish together.
    items.sort(key=lambda item: not ("soundbank" in item.fixturenames or "slow" in item.keywords))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape file names that are not UTF-8 in captured logs, which execnet 2.1 cannot send."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def small_recipe():
    """An AdaMD that learns the synthetic sounds in seconds."""
    return recipes.load(
        "adamd",
        {
            "sample_rate": 16_000,
            "fft_samples": 1024,
            "mels": 32,
            "clip_frames": 128,
            "channels": 8,
            "gru_units": [16, 16, 16, 16],
            "gru_layers": 1,
            "batch_size": 16,
            "learning_rate": 0.01,
            "events_per_minute": 30,
            "mixtures_per_epoch": 1600,
            "validation_mixtures": 96,
        },
    )


@pytest.fixture(scope="session")
def small_glu():
    """A GLU-CRNN for the same sounds, on clips of 2.56 s."""
    features = {"sample_rate": 16_000, "frame_seconds": 0.04, "hop_seconds": 0.02, "mels": 32}
    network = {"filters": [8, 16, 16], "time_halvings": 1, "gru_units": 16, "gru_layers": 1}
    training = {"batch_size": 16, "learning_rate": 0.01, "dropout": 0.1, "time_mask_frames": 8}
    data = {"events_per_minute": 30, "mixtures_per_epoch": 320, "validation_mixtures": 32}
    sizes = {"fft_samples": 1024, "clip_frames": 128, "frequency_mask_bands": 4}
    return recipes.load("glu_crnn", features | sizes | network | training | data)


@pytest.fixture(scope="session")
def soundbank(tmp_path_factory):
    directory = tmp_path_factory.mktemp("soundbank")
    write_soundbank(directory, examples=20, seed=0)
    return directory


@pytest.fixture(scope="session")
def scenes(tmp_path_factory, small_recipe):
    """Labelled mixtures of sounds that are not in `soundbank`."""
    directory = tmp_path_factory.mktemp("scenes")
    write_soundbank(directory / "bank", examples=6, seed=1)
    keras_sed.data.mix(
        directory / "bank",
        directory / "set",
        count=6,
        seconds=9,
        recipe=small_recipe,
        synthetic_share=0,
    )
    return directory / "set"


@pytest.fixture(scope="session")
def get_model(request, tmp_path_factory, soundbank, small_recipe, small_glu):
    """Return the directory of a recipe's small `model`, or of its `edge` or `served` export.

    Each is created once, by whichever worker first needs it.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    short_run = {"epochs": 1, "clip_frames": 192, "validation_mixtures": 64}
    small_crnn = {"sample_rate": 16_000, "mels": 32, "clip_frames": 100, "gru_units": 16}
    small_crnn |= {
        "gru_layers": 1,
        "batch_size": 16,
        "learning_rate": 0.01,
        "events_per_minute": 30,
    }
    small_crnn |= {"mixtures_per_epoch": 640, "validation_mixtures": 64, "epochs": 3}
    options = {
        "adamd": {"recipe": small_recipe, "epochs": 5},
        "compact": short_run,
        "live": short_run,
        "transfer": short_run | {"clip_frames": 256, "mixtures_per_epoch": 800, "taps": [13]},
        "crnn": small_crnn | {"channels": 8, "frequency_pooling": [2, 2]},
        "glu_crnn": {"recipe": small_glu, "epochs": 3},
        "glu_crnn_mean_teacher": {
            "recipe": recipes.load(small_glu, {"mean_teacher": True}),
            "epochs": 3,
            "seed": 1,
        },
    }

    def create_model(name, kind, out):
        if kind != "model":
            export = keras_sed.export.to_tflite if kind == "edge" else keras_sed.export.to_serving
            export(get_model_directory(name), out)
        elif name == "ensemble":
            keras_sed.ensemble(
                [get_model_directory("glu_crnn"), get_model_directory("glu_crnn_mean_teacher")],
                out=out,
            )
        else:
            settings = {"recipe": name, **options.get(name, short_run)}
            if name == "transfer":
                settings["pretrained"] = (
                    request.getfixturevalue("real_data") / "yamnet/yamnet.tflite"
                )
            keras_sed.train(soundbank, out=out, verbose=False, **settings)

    def get_model_directory(name, kind="model"):
        with FileLock(root / f"{name}-{kind}.lock"):
            if not any((out := root / "zoo" / kind / name).glob("*")):
                create_model(name, kind, out)
        return out

    return get_model_directory


@pytest.fixture(scope="session")
def model_directory(get_model):
    """The directory of a trained model."""
    return get_model("adamd")


@pytest.fixture(scope="session")
def export_directory(get_model):
    """The directory of its int8 export."""
    return get_model("adamd", "edge")


@pytest.fixture(scope="session")
def serve_model(get_model):
    """Serve a directory of versions from a mock of TF Serving, and return its URL."""
    script = ROOT / "tests" / "export" / "rest_server.py"
    with subprocess.Popen([sys.executable, "-I", script], stdout=subprocess.PIPE) as server:
        address = f"http://127.0.0.1:{int(server.stdout.readline())}"

        def add_model(directory, name=None, failures=()):
            name = name or directory.name
            urllib3.request("PUT", f"{address}/{name}", json=[str(directory), failures])
            return f"{address}/v1/models/{name}"

        yield add_model
        server.kill()


@pytest.fixture(scope="session")
def concatenated_scenes(scenes):
    """The scenes as one recording of 16-bit samples at 16 kHz."""
    paths = sorted(scenes.glob("audio/*"))
    return np.concatenate([soundfile.read(path, dtype="int16")[0] for path in paths])


@pytest.fixture
def write_audio(tmp_path):
    """Write a file below `tmp_path`: an array of `samples`, or that many seconds of noise.

    The noise is seeded by the name, because identical files would count as copies.
    """

    def write_file(name, samples=1.0, rate=16_000, subtype=None):
        if np.isscalar(samples):
            samples = np.random.default_rng(zlib.crc32(os.fsencode(name))).uniform(
                -0.1, 0.1, round(samples * rate)
            )
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / name, samples, rate, subtype)
        return tmp_path / name

    return write_file


@pytest.fixture(scope="session")
def create_sweeps():
    """Create noise with 0.2 s sweeps between 2 and 4 kHz, at the `onsets` of `up` and `down`."""

    def create_samples(seconds, onsets, rate=16_000, seed=0):
        samples = np.random.default_rng(seed).normal(0, 0.01, round(seconds * rate))
        times = np.arange(round(0.2 * rate)) / rate
        sweep = 0.1 * np.sin(2 * np.pi * (2000 * times + 5000 * times**2))
        for direction, direction_onsets in onsets.items():
            for start in (round(onset * rate) for onset in direction_onsets):
                samples[start : start + len(sweep)] += sweep if direction == "up" else sweep[::-1]
        return samples

    return create_samples


@pytest.fixture
def write_table(tmp_path):
    """Write a label table below `tmp_path`, from rows of cells."""

    def write_file(*rows, name="labels.tsv", header=("filename", "onset", "offset", "event_label")):
        lines = ["\t".join(map(str, row)) + "\n" for row in (header, *rows)]
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("".join(lines), encoding="utf-8")
        return tmp_path / name

    return write_file


@pytest.fixture
def run_cli(capsys):
    """Run the command line in this process, and return its status, stdout and stderr."""

    def run_arguments(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_command([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    yield run_arguments
    logger = logging.getLogger("keras_sed")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def find_program():
    """Return the path of a program. Outside CI, skip the test if it is not installed."""

    def find_executable(name):
        path = shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
        if not path and not os.environ.get("CI"):
            pytest.skip(f"{name} is not installed")
        assert path, f"{name} is not installed"
        return path

    return find_executable


@pytest.fixture
def run_on_device(tmp_path):
    """Run Python in the environment that mirrors a 32-bit Pi's: tflite-runtime only."""
    if not (python := os.environ.get("KERAS_SED_DEVICE_PYTHON")):
        pytest.skip("KERAS_SED_DEVICE_PYTHON does not name a Python with tflite-runtime")

    def run_python(*arguments):
        return subprocess.run([python, *arguments], capture_output=True, text=True, cwd=ROOT)

    return run_python
