"""Speed suite: the fixed costs of training and export, and the time of the other commands."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.evaluation import EVENT_COLLAR_SECONDS, EVENT_PROTOCOL
from benchmarks.inputs import BASELINE_MODEL, BASELINE_VERSION, EXPORT_OPTIONS, Workspace
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import KERAS_SED_COMMAND, measure_command

_RECIPE_NAMES = "compact", "transfer", "glu_crnn", "adamd"
_FIRST_STEP, _EXPORT = "First step", "`export --to tflite`"
_STAGES = "Imports and data", _FIRST_STEP, "Validation and calibration", _EXPORT
_TARGET_SPEEDUP = 3
_BASELINE_TITLE = f"`adamd`, version {BASELINE_VERSION}"


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    durations_by_title = {f"`{name}`": _time_stages(workspace, name) for name in _RECIPE_NAMES}
    durations_by_title[_BASELINE_TITLE] = _time_stages(workspace, "adamd", is_baseline=True)
    rows = [
        (title, *(f"{seconds:.1f}" for seconds in durations.values()))
        for title, durations in durations_by_title.items()
    ]
    results = [
        TargetResult(
            f"`adamd`, {stage.lower()}, speedup over version {BASELINE_VERSION}",
            durations_by_title[_BASELINE_TITLE][stage] / durations_by_title["`adamd`"][stage],
            _TARGET_SPEEDUP,
        )
        for stage in (_FIRST_STEP, _EXPORT)
    ]
    yield Table("training", ("Recipe", *_STAGES), rows, results)
    yield _measure_other_commands(workspace)


def _time_stages(
    workspace: Workspace, recipe_name: str, *, is_baseline: bool = False
) -> dict[str, float]:
    """Train for two steps and export. Return the seconds of each of `_STAGES`."""
    name = BASELINE_MODEL if is_baseline else recipe_name
    model, export = workspace.get_untrained_model(name), workspace.get_untrained_export(name)
    python_command = workspace.get_python_command(is_baseline=is_baseline)
    settings = {"recipe": recipe_name}
    if recipe_name == "transfer":
        settings["pretrained"] = str(workspace.yamnet_path)
    arguments = workspace.soundbank_directory, model, json.dumps(settings)
    script_path = Path(__file__).with_name("stages.py")
    stages = subprocess.run(
        [*python_command, script_path, *arguments], check=True, capture_output=True
    )
    export_arguments = "export", model, "--out", export, *EXPORT_OPTIONS
    usage = measure_command([*python_command, "-m", "keras_sed", *export_arguments])
    return dict(zip(_STAGES, [*json.loads(stages.stdout), usage.seconds], strict=True))


def _measure_other_commands(workspace: Workspace) -> Table:
    export = workspace.ensure_trained_export("compact")
    soundbank, scenes = workspace.soundbank_directory, workspace.scenes_directory
    evaluation = "evaluate", scenes / "labels.tsv", export, "--audio", scenes
    calibration = "calibrate", export, scenes, f"--set=collar_seconds={EVENT_COLLAR_SECONDS}"

    def format_output_option(name: str) -> str:
        return f"--out={workspace.temporary_directory / name}"

    arguments_by_name: dict[str, list[object]] = {
        "`--help`": ["--help"],
        "`check`, the soundbank": ["check", soundbank],
        "`mix`, an hour": ["mix", soundbank, "--count", 120, format_output_option("mixed")],
        "`calibrate`, on the scenes": [*calibration, format_output_option("calibrated")],
        "the same with `--min-precision 0.5`": [
            *calibration,
            "--min-precision=0.5",
            format_output_option("precise"),
        ],
        "`evaluate --psds`, on the scenes": [*evaluation, "--protocol", EVENT_PROTOCOL, "--psds"],
    }
    commands: dict[str, list[object]] = {
        "(`import tensorflow`)": [sys.executable, "-c", "import tensorflow"],
        **{name: [*KERAS_SED_COMMAND, *arguments] for name, arguments in arguments_by_name.items()},
    }
    rows = [(name, *measure_command(command).format_cells()) for name, command in commands.items()]
    return Table("commands", ("Command", "Seconds", "MB"), rows)
