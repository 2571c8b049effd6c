"""Each page's commands and snippets run in order, in their own working directory."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from matplotlib import pyplot

import keras_sed
from keras_sed.audio.formats import encode_wav
from keras_sed.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("export/*/*.md"))]
PAGES.remove(ROOT / "docs/api.md")  # Its code blocks are signatures and docstring examples.
# These commands need a sound card, a Coral, a server or a cluster. Other tests run them.
PARSE_ONLY = re.compile(
    r"--input USB|--list|--cluster|http:|rtsp:|mqtt:|/opt/|(listen|self-test) model-coral"
)
# The commands that create an input which a page uses without creating it.
PREREQUISITE_COMMANDS = {
    "model": "keras-sed train sounds --out model",
    "events.tsv": "keras-sed detect model-edge recordings --out events.tsv",
}

pytestmark = pytest.mark.slow


def read_code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text("utf-8"))


def unroll_loop(match):
    variable, values, body = match.groups()
    return "".join(body.replace(f"${variable}", value) for value in values.split())


def find_commands(script):
    """Return the calls of keras-sed in a shell script."""
    script = re.sub(r"(?s)for (\w+) in (.*?); do\n(.*?)done", unroll_loop, script)
    return re.findall(r"(?m)(?:^ *|\| |bin/)(keras-sed .*)", script)


def read_examples(page):
    """Return the language and the code of each Python snippet and each command."""
    examples = []
    for language, code in read_code_blocks(page):
        if language == "python":
            examples.append((language, code))
        elif not language:
            examples += [("shell", line) for line in find_commands(code)]
    return examples


def find_prerequisites(page_code):
    return [
        ("shell", line)
        for path, line in PREREQUISITE_COMMANDS.items()
        if re.search(rf"(export|--from|evaluate \S+) {path}\s", page_code)
        and f"--out {path}" not in page_code.replace(f"{path}-", "")
    ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_examples(page)],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
@pytest.mark.usefixtures("fast_training")
def test_page_examples_run(page, example_directory, tmp_path, monkeypatch, run_cli, request):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "page", symlinks=True))
    examples = read_examples(page)
    page_code = "".join(f"{code}\n" for _, code in examples)
    if re.search(r'--out model-edge\s|, "model-edge/"', page_code):
        Path("model-edge").unlink()
    if "yamnet.tflite" in page_code:
        shutil.copy(request.getfixturevalue("real_data") / "yamnet/yamnet.tflite", ".")
    noise = np.random.default_rng(0).normal(0, 0.1, (16, 451_584)).astype(np.float32)
    Path("stdin").write_bytes(encode_wav(noise[0], 16_000, "PCM_16"))
    namespace = {
        "keras_sed": keras_sed,
        "reference": keras_sed.EventTable(filenames=["night.flac"]),
        "blocks": noise[:1],
        "clips": noise,
        "strong": noise[:, :1536].reshape(16, 512, 3) > 0,
    }
    if page.name == "plots.md":
        namespace["detector"] = keras_sed.load("model-edge")
    monkeypatch.setattr(
        keras_sed.listening, "Microphone", lambda: keras_sed.listening.Pipe(sys.stdin)
    )

    for language, code in find_prerequisites(page_code) + examples:
        with Path("stdin").open("rb") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            if language == "python":
                exec(code, namespace)
                continue
            _, command_name, *arguments = shlex.split(code, comments=True)
            if PARSE_ONLY.search(code):
                subcommand = typer.main.get_command(app).commands[command_name]
                subcommand.make_parser(typer.Context(subcommand)).parse_args(arguments)
            else:
                exit_status, _, stderr = run_cli(command_name, *arguments)
                assert exit_status == 0, f"{code}\n{stderr}"
    pyplot.close("all")


def test_contributing_guide_adds_a_working_network(soundbank, scenes, tmp_path):
    """Apply the guide's example to a copy of the package."""
    page = ROOT / "CONTRIBUTING.md"
    shutil.copytree(ROOT / "keras_sed", tmp_path / "keras_sed")
    *file_blocks, (_, script) = read_code_blocks(page)
    paths = re.findall(r"In `(keras_sed/.*?)`:", page.read_text("utf-8"))
    for path, (_, code) in zip(paths, file_blocks, strict=True):
        with (tmp_path / path).open("a") as file:
            file.write(code)
    (tmp_path / "sounds").symlink_to(soundbank)
    (tmp_path / "recordings").symlink_to(scenes)
    for line in find_commands(script):
        if " train " in line:
            line += " --epochs 1 --set mixtures_per_epoch=1200 --set clip_frames=128"
        _, *arguments = shlex.split(line)
        result = subprocess.run(
            [sys.executable, "-m", "keras_sed", *arguments],
            env=os.environ | {"PYTHONPATH": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
    with pytest.raises(keras_sed.InputError, match="Dilated is not a part of keras-sed"):
        keras_sed.load(tmp_path / "model")
    (tmp_path / "events.tsv").write_text(result.stdout)
    assert keras_sed.evaluate(scenes / "labels.tsv", tmp_path / "events.tsv").segment.micro.f1 > 0.7
