"""The `listen` command."""

import logging
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer
from typer import Option

import keras_sed
from keras_sed.audio.pcm import Encoding
from keras_sed.cli.options import (
    ChannelOption,
    ListClassesOption,
    ModelArgument,
    ModelClassesOption,
    ThresholdOption,
    parse_thresholds,
)
from keras_sed.errors import InputError

if TYPE_CHECKING:
    from keras_sed.listening import Message, Publisher
    from keras_sed.listening.sources import AudioSource

logger = logging.getLogger(__name__)

_INPUT_VARIABLE = "KERAS_SED_INPUT"
# Also matches USER:PASSWORD@HOST without a scheme, which an error about a device would quote.
_URL_PATTERN = re.compile(r"://|:\S*@")


def _print_input_devices(is_requested: bool) -> None:
    if not is_requested:
        return
    devices = keras_sed.listening.input_devices()
    if not devices:
        raise InputError("no audio input device found. On Linux, is this user in the group audio?")
    print(*devices, sep="\n")
    raise typer.Exit


def listen_to_input(
    model: ModelArgument,
    input_name: Annotated[
        str | None,
        Option(
            "--input",
            metavar="DEVICE|URL|-",
            help="Microphone name or number from --list, the URL of an RTSP or HTTP stream, or - "
            f"for standard input. Default: the variable {_INPUT_VARIABLE}, which keeps a password "
            "out of the process list, or else the system's default input.",
        ),
    ] = None,
    _: Annotated[
        bool,
        Option(
            "--list",
            callback=_print_input_devices,
            is_eager=True,
            help="List the audio input devices and exit.",
        ),
    ] = False,
    sample_rate: Annotated[
        int | None,
        Option(
            "--rate",
            min=1_000,
            max=1_000_000,
            metavar="HZ",
            help="Sample rate of the microphone, or of raw samples on standard input. "
            "Default: the device's rate; standard input is then read as WAV.",
        ),
    ] = None,
    channels: Annotated[
        int,
        Option(
            min=1, max=1024, metavar="N", help="Channel count of the microphone or raw samples."
        ),
    ] = 1,
    channel: ChannelOption = None,
    encoding: Annotated[
        Encoding,
        Option(metavar="FORMAT", help=f"Format of raw samples: {', '.join(get_args(Encoding))}."),
    ] = "s16le",
    stall_seconds: Annotated[
        float,
        Option(
            "--stall-timeout",
            min=1,
            max=60,
            metavar="SECONDS",
            help="Time without audio after which a stream's URL is reconnected.",
        ),
    ] = 10,
    classes: ModelClassesOption = None,
    _list_classes: ListClassesOption = False,
    threshold: ThresholdOption = None,
    clips: Annotated[
        Path | None, Option(metavar="DIR", help="Save each event's audio in this directory.")
    ] = None,
    clips_mb: Annotated[
        float,
        Option(metavar="MB", help="Size limit of --clips, in megabytes. The oldest are deleted."),
    ] = 500,
    mqtt: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Also publish to an MQTT broker: mqtt://HOST:PORT/TOPIC, or mqtts:// for TLS. "
            "PORT and TOPIC are optional.",
        ),
    ] = None,
    allow_plaintext_password: Annotated[
        bool,
        Option("--mqtt-plaintext-password", help="Allow an unencrypted password on mqtt://."),
    ] = False,
    home_assistant: Annotated[
        bool,
        Option(
            "--home-assistant",
            help="Create an on/off sensor for each class in Home Assistant. Requires --mqtt.",
        ),
    ] = False,
    hold_seconds: Annotated[
        float,
        Option(
            "--hold", min=0, metavar="SECONDS", help="Time that a sensor stays on after an event."
        ),
    ] = 30,
    discovery_prefix: Annotated[
        str, Option(metavar="TOPIC", help="Home Assistant's MQTT discovery prefix.")
    ] = "homeassistant",
    heartbeat: Annotated[
        float,
        Option(
            min=0.1,
            metavar="SECONDS",
            help="Interval between heartbeats, which report the input's state and level.",
        ),
    ] = 60,
) -> None:
    """Detect events from a microphone, a camera's stream or a pipe, and print them as JSON lines.

    It runs until the input ends, or until Ctrl-C or SIGTERM.
    """
    listening = keras_sed.listening
    if str(model).lower().startswith("rtsp") and _URL_PATTERN.search(str(model)):
        raise typer.BadParameter("give a stream's URL with --input", param_hint="MODEL")
    if home_assistant and not mqtt:
        raise typer.BadParameter("give the broker's URL with --mqtt", param_hint="--home-assistant")
    if input_name and re.search(r"://.*[@?]", input_name):
        logger.warning("Other users can read --input. Put a secret URL in %s", _INPUT_VARIABLE)
    input_name = input_name or os.environ.get(_INPUT_VARIABLE) or None
    if input_name == "-" and sys.stdin.isatty():
        raise typer.BadParameter("pipe audio in, as from arecord or ffmpeg", param_hint="--input -")
    from keras_sed.inference.loading import resolve_detector
    from keras_sed.listening.home_assistant import MAX_SENSORS
    from keras_sed.listening.shutdown import stop_on_signal

    detector = resolve_detector(model, parse_thresholds(threshold), channel, classes or ())
    publisher: Publisher | None = None
    if mqtt and home_assistant:
        publisher = listening.HomeAssistantPublisher(
            mqtt,
            detector.selected_classes,
            hold_seconds=hold_seconds,
            discovery_prefix=discovery_prefix,
            max_sensors=len(detector.selected_classes) if classes else MAX_SENSORS,
            allow_plaintext_password=allow_plaintext_password,
        )
    elif mqtt:
        publisher = listening.Publisher(mqtt, allow_plaintext_password=allow_plaintext_password)
    source: AudioSource
    if input_name and _URL_PATTERN.search(input_name):
        source = listening.NetworkStream(input_name, stall_seconds=stall_seconds)
    elif input_name == "-":
        # Unbuffered: Python cannot exit while a thread waits in a buffered read.
        stream = open(sys.stdin.fileno(), "rb", 0, closefd=False)  # noqa: SIM115
        source = listening.Pipe(
            stream, sample_rate=sample_rate, channels=channels, encoding=encoding
        )
    else:
        source = listening.Microphone(
            int(input_name) if input_name and input_name.isdecimal() else input_name,
            sample_rate=sample_rate,
            least_rate=detector.description.front_end.sample_rate,
            channels=channels,
        )
    clip_store = listening.ClipStore(clips, clips_mb) if clips else None

    def report_message(message: "Message") -> None:
        if publisher:
            publisher.publish(message)
        if isinstance(message, listening.Notice):
            print(listening.to_json(message), flush=True)

    with stop_on_signal(source.stop), publisher or nullcontext():
        listening.listen(
            detector,
            source,
            report_message,
            clips=clip_store,
            heartbeat_seconds=heartbeat,
            report_starts=home_assistant,
        )
