import configparser
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import keras_sed
from keras_sed.listening import shutdown

ROOT = Path(__file__).parents[2]
UNIT_PATH = ROOT / "export" / "raspberry_pi" / "keras-sed.service"
TRAINING_PACKAGES = {"tensorflow", "keras", "librosa", "pandas", "matplotlib", "scikit-learn"}
PIP_AS_MACHINE_SCRIPT = """
import platform, runpy, sys
machine = sys.argv.pop(1)
platform.machine = lambda: machine
runpy.run_module("pip", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.xdist_group("live")
@pytest.mark.parametrize("name", ["live", "compact"])
def test_cortex_a72_detects_the_same_events_as_x86(name, get_model, scenes, tmp_path):
    if not (python := os.environ.get("KERAS_SED_ARM_PYTHON")):
        pytest.skip("KERAS_SED_ARM_PYTHON is not set to the Python that tests/arm.sh installs")
    site_directory = Path(python).with_name("site")
    installed_packages = {
        path.name.split("-")[0].replace("_", "-") for path in site_directory.glob("*.dist-info")
    }
    assert {"keras-sed", "ai-edge-litert"} <= installed_packages
    assert not installed_packages & TRAINING_PACKAGES

    export_directory, output_path = get_model(name, "edge"), tmp_path / "events.tsv"
    script = "import platform, keras_sed.cli; print(platform.machine()); keras_sed.cli.main()"
    arguments = [
        python,
        "-c",
        script,
        "detect",
        export_directory,
        scenes / "audio",
        "--out",
        output_path,
    ]
    assert subprocess.check_output(arguments, cwd=ROOT) == b"aarch64\n"
    detections, expected = (
        keras_sed.labels.read(output_path),
        keras_sed.load(export_directory).detect(scenes / "audio"),
    )
    assert len(detections) == len(expected) > 10
    # The two processors' kernels may round an int8 sum differently.
    report = keras_sed.evaluate(expected, detections, collar_seconds=0.021, offset_share=0)
    assert report.event.micro.f1 == 1


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["armv7l", pytest.param("armv8l", marks=pytest.mark.slow)])
def test_32_bit_pi_resolves_to_tflite_runtime_without_tensorflow(machine, run_on_device):
    """Run pip's resolver with `platform.machine` patched. Wheel tags are still the host's."""
    options = shlex.split(
        "install --quiet --dry-run --ignore-installed --report - .[microphone,mqtt]"
    )
    result = run_on_device("-c", PIP_AS_MACHINE_SCRIPT, machine, *options)
    assert result.returncode == 0, result.stderr
    versions = {
        package["metadata"]["name"].replace("_", "-"): package["metadata"]["version"]
        for package in json.loads(result.stdout)["install"]
    }
    assert (versions["tflite-runtime"], versions["numpy"][:2]) == ("2.14.0", "1.")
    assert not versions.keys() & {"ai-edge-litert", *TRAINING_PACKAGES}


def read_coral_requirement():
    guide = (ROOT / "export" / "coral" / "README.md").read_text("utf-8")
    (requirement,) = re.findall(r"pip install (ai-edge-litert==\S+)", guide)
    return requirement


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python_version", "glibc_version", "extra_requirement"),
    [
        pytest.param("3.13", "2_40", "", id="trixie"),
        pytest.param("3.13", "2_40", read_coral_requirement(), id="trixie-coral"),
        pytest.param("3.11", "2_36", "", id="bookworm"),
    ],
)
def test_64_bit_pi_resolves_to_wheels_without_tensorflow(
    python_version, glibc_version, extra_requirement
):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    requirements = [config["options"]["install_requires"], extras["microphone"], extras["mqtt"]]
    options = f"--python-version {python_version} --only-binary :all:"
    options += f" --python-platform aarch64-manylinux_{glibc_version} --no-header --no-annotate"
    result = subprocess.run(
        [sys.executable, "-m", "uv", "pip", "compile", "-", *options.split()],
        input="\n".join([*requirements, extra_requirement]),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    names = {line.partition("==")[0] for line in result.stdout.splitlines()}
    assert {"ai-edge-litert", "sounddevice", "paho-mqtt"} <= names
    assert not names & {"tflite-runtime", *TRAINING_PACKAGES}
    assert extra_requirement in result.stdout


def test_self_test_prints_speed_memory_and_runtime(run_on_device, export_directory):
    result = run_on_device("-m", "keras_sed", "self-test", export_directory)
    rows = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert (rows["self-test"], rows["runtime"]) == ("passed", "tflite-runtime 2.14.0")
    assert rows["speed"].endswith("times real time")
    assert rows["memory"].endswith(" MB")


def test_systemd_accepts_the_unit_and_the_command_accepts_its_arguments(
    find_program, run_cli, tmp_path
):
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(UNIT_PATH)
    service = unit["Service"]
    assert (service["User"], service["Restart"], service["Type"]) == (
        "keras-sed",
        "always",
        "notify",
    )
    assert int(service["TimeoutStartSec"]) >= int(service["WatchdogSec"]) > 10
    assert int(service["TimeoutStopSec"]) > shutdown.SHUTDOWN_TIMEOUT_SECONDS
    command = service["ExecStart"].replace("${MODEL}", service["Environment"].split("MODEL=")[1])
    installed_executable, *arguments, options = shlex.split(command)
    assert options == "$OPTIONS"
    assert "is not a model directory" in run_cli(*arguments)[2]

    # systemd-analyze checks that the executable exists.
    executable = Path(sys.executable).with_name("keras-sed")
    (tmp_path / UNIT_PATH.name).write_text(
        UNIT_PATH.read_text().replace(installed_executable, str(executable))
    )
    verify_command = [
        find_program("systemd-analyze"),
        "verify",
        "--man=no",
        tmp_path / UNIT_PATH.name,
    ]
    result = subprocess.run(verify_command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
