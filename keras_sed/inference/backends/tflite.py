"""The backend for TFLite and Coral exports. It needs LiteRT or tflite-runtime, not TensorFlow.

An export has three stages: front end, encoder and head. On Coral, only the encoder runs on the
Edge TPU.
"""

import ctypes
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from keras_sed.audio.spectrum import MelPower
from keras_sed.errors import InputError, format_list
from keras_sed.inference.saving import COMPILED_ENCODER_FILE, COMPILER_LOG_FILE, ModelFiles
from keras_sed.inference.windowing import State, score_clip_in_steps
from keras_sed.recipes import Features
from keras_sed.types import FloatArray

try:
    from ai_edge_litert import interpreter as runtime
except ModuleNotFoundError:
    from tflite_runtime import interpreter as runtime

SPECTRUM_FILE = "spectrum.npz"
FRONT_END_FILE = "front_end.tflite"
ENCODER_FILE = "encoder.tflite"
HEAD_FILE = "head.tflite"
FLOAT_MODEL_FILE = "model_float.tflite"

COMPILER = "edgetpu_compiler"
# An operation's name, count and status.
_COMPILER_LOG_ROW = re.compile(r"^(\w+) +(\d+) +(\S.*?)\s*$", re.MULTILINE)
_EDGE_TPU_LIBRARIES = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}

# Several windows share the overhead of a GRU loop. Larger batches mostly add memory.
_HEAD_BATCH_SIZE = 4


class TFLiteRunner:
    """One `.tflite` model, as a function from named float arrays to named float arrays.

    Inputs may have other shapes than `input_shapes`, if the model's ops allow that.

    Args:
        content: The model file.
        compiled: Optionally, the same model compiled for an accelerator, and the delegate that
            runs it. `content` then provides only the names of the inputs and outputs.
    """

    def __init__(self, content: bytes, compiled: tuple[bytes, object] | None = None) -> None:
        try:
            interpreter = runtime.Interpreter(model_content=content, num_threads=1)
            signature = interpreter.get_signature_runner()
            inputs, outputs = signature.get_input_details(), signature.get_output_details()
            # A signature runner resizes and allocates on every call, and blocks `invoke`.
            del signature
            if compiled:
                compiled_content, delegate = compiled
                interpreter = runtime.Interpreter(
                    model_content=compiled_content, experimental_delegates=[delegate]
                )
                # A compiler may drop the signature and reorder tensors, but keeps their names.
                all_details = *interpreter.get_input_details(), *interpreter.get_output_details()
                details_by_name = {details["name"]: details for details in all_details}
                inputs, outputs = (
                    {key: details_by_name[details["name"]] for key, details in tensors.items()}
                    for tensors in (inputs, outputs)
                )
            interpreter.allocate_tensors()
        except (ValueError, RuntimeError, KeyError) as error:
            raise InputError(f"this TFLite runtime cannot load the model: {error}") from error
        self._content = content
        self.has_batch_axis = all(detail["shape_signature"][0] < 0 for detail in inputs.values())
        self.input_shapes = {name: tuple(details["shape"]) for name, details in inputs.items()}
        self._inputs, self._outputs = (
            [(key, details["index"], *details["quantization"]) for key, details in tensors.items()]
            for tensors in (inputs, outputs)
        )
        self._interpreters_by_shapes = {tuple(self.input_shapes.values()): interpreter}

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        interpreter = self._get_interpreter(tuple(inputs[name].shape for name in self.input_shapes))
        for name, index, scale, zero_point in self._inputs:
            array = inputs[name]
            if scale:  # The tensor is int8. `np.clip` is slower than `minimum` and `maximum`.
                quantized = np.rint(array * np.float32(1 / scale) + zero_point)
                array = np.minimum(np.maximum(quantized, -128), 127).astype(np.int8)
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        outputs = {}
        for name, index, scale, zero_point in self._outputs:
            array = interpreter.get_tensor(index)
            if scale:
                array = (array.astype(np.float32) - zero_point) * np.float32(scale)
            outputs[name] = array
        return outputs

    def _get_interpreter(self, shapes: tuple[tuple[int, ...], ...]) -> Any:
        """Return an interpreter for inputs of `shapes`, in the order of `input_shapes`.

        Each has its own, because tflite-runtime 2.14 cannot resize a loop that XNNPACK has run.
        """
        if shapes not in self._interpreters_by_shapes:
            interpreter = runtime.Interpreter(model_content=self._content, num_threads=1)
            for (_, index, *_), shape in zip(self._inputs, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            try:
                interpreter.allocate_tensors()
            except RuntimeError as error:
                raise InputError(
                    f"the model cannot run on inputs shaped {shapes}. Check that "
                    f"short_window_frames in its detector.json was not edited: {error}"
                ) from error
            self._interpreters_by_shapes[shapes] = interpreter
        return self._interpreters_by_shapes[shapes]


class TFLiteScorer:
    """A `Scorer` that runs an export's stages on windows or, if it is causal, one step at a time.

    SciPy computes the mel power, and the self-test verifies it against the Keras layer. `encoder`
    replaces the export's CPU encoder.
    """

    def __init__(
        self, features: Features, files: ModelFiles, encoder: TFLiteRunner | None = None
    ) -> None:
        spectrum = files.load_arrays(SPECTRUM_FILE)
        if spectrum["sizes"].tolist() != get_spectrum_sizes(features):
            raise InputError("the model is damaged: its front_end is not the one exported")
        filterbank = scipy.sparse.csr_array(
            (spectrum["weights"], (spectrum["bins"], spectrum["bands"])),
            shape=(features.fft_size // 2 + 1, features.mels),
        )
        self._features = features
        self._mel_power = MelPower(features, spectrum["window"], filterbank)
        self._front_end = TFLiteRunner(files[FRONT_END_FILE])
        self._head = TFLiteRunner(files[HEAD_FILE])
        self._encoder = encoder or TFLiteRunner(files[ENCODER_FILE])
        self.batch_size = _HEAD_BATCH_SIZE if self._head.has_batch_axis else 1

    def __call__(self, windows: FloatArray) -> FloatArray:
        if self._features.causal:
            return np.stack(
                [score_clip_in_steps(window, self.run_steps, self._features) for window in windows]
            )
        return self.score_clips([self._compute_log_mels(window) for window in windows])

    def compute_tags(self, window: FloatArray, frame_count: int) -> FloatArray:
        if self._features.causal:
            return self(window[None])[0, :frame_count].max(0)
        return self._run_network([self._compute_log_mels(window)], frame_count)["tags"][0]

    def run_steps(self, samples: FloatArray, state: State) -> FloatArray:
        if not state:
            state |= self._create_initial_state()
        power = self._mel_power.compute_from_padded(samples)
        step_scores = []
        for step_power in power.reshape(-1, 1, self._features.step_frames, self._features.mels):
            outputs = self._front_end(power=step_power, sums=state["sums"])
            state["sums"] = outputs["next_sums"]
            step_scores.append(self._run_network_step(outputs["log_mels"][0], state))
        return np.concatenate(step_scores)

    def score_clips(self, clips: Sequence[FloatArray] | np.ndarray) -> FloatArray:
        """Return the frame scores of the log-mels of `clips`, which all have the same length."""
        if self._features.causal:
            return np.stack([self.score_log_mels(log_mels) for log_mels in clips])
        starts = range(0, len(clips), self.batch_size)
        batches = (clips[start : start + self.batch_size] for start in starts)
        return np.concatenate(
            [self._run_network(batch, len(batch[0]))["scores"] for batch in batches]
        )

    def score_log_mels(self, log_mels: FloatArray) -> FloatArray:
        """Return the frame scores of one clip's `log_mels`, shaped `(frames, bands)`."""
        frame_count = len(log_mels)
        if not self._features.causal:
            return self._run_network([log_mels], frame_count)["scores"][0]
        delay_frames, step_frames = self._features.look_ahead_frames, self._features.step_frames
        padding_frames = delay_frames + -(frame_count + delay_frames) % step_frames
        padded_log_mels = np.pad(log_mels, ((0, padding_frames), (0, 0)))
        steps = np.split(padded_log_mels, len(padded_log_mels) // step_frames)
        state = self._create_initial_state()
        scores = np.concatenate([self._run_network_step(step, state) for step in steps])
        return scores[delay_frames : delay_frames + frame_count]

    def _compute_log_mels(self, window: FloatArray) -> FloatArray:
        return self._front_end(power=self._mel_power(window)[None])["log_mels"][0]

    def _run_network(
        self, clips: Sequence[FloatArray] | np.ndarray, frame_count: int
    ) -> dict[str, np.ndarray]:
        """Run the encoder on each clip, then the head on all. Padding starts at `frame_count`."""
        frame_mask = np.zeros((len(clips), len(clips[0]), 1), np.float32)
        frame_mask[:, :frame_count] = 1
        outputs = [self._encoder(log_mels=log_mels[None, ..., None]) for log_mels in clips]
        feature_maps = {
            name: np.concatenate([maps[name] for maps in outputs]) for name in outputs[0]
        }
        return self._head(present=frame_mask, **feature_maps)

    def _create_initial_state(self) -> State:
        """Return zeros for the encoder's left context, the running sums and the recurrent state."""
        _, frame_count, band_count, _ = self._encoder.input_shapes["log_mels"]
        return {
            "before": np.zeros((frame_count - self._features.step_frames, band_count), np.float32),
            "sums": np.zeros(self._front_end.input_shapes["sums"], np.float32),
            "memory": np.zeros(self._head.input_shapes["memory"], np.float32),
        }

    def _run_network_step(self, step_log_mels: FloatArray, state: State) -> FloatArray:
        log_mels = np.concatenate([state["before"], step_log_mels])
        feature_maps = self._encoder(log_mels=log_mels[None, ..., None])
        outputs = self._head(memory=state["memory"], **feature_maps)
        state["before"] = log_mels[len(step_log_mels) :]
        state["memory"] = outputs["next_memory"]
        return outputs["scores"][0]


def get_spectrum_sizes(features: Features) -> list[int]:
    """Return the settings that an export's window, filterbank and stages depend on."""
    return [
        features.sample_rate,
        features.frame_samples,
        features.hop_samples,
        features.fft_size,
        features.mels,
        features.clip_frames,
        int(features.uses_power_spectrum),
        features.look_ahead_frames,
        features.step_frames,
    ]


def get_runtime_version() -> str:
    """Return the name and version of the installed TFLite runtime."""
    package_name = runtime.__name__.partition(".")[0].replace("_", "-")
    return f"{package_name} {version(package_name)}"


def get_compiler_command(directory: Path) -> list[str]:
    """Return the command that adds the compiled encoder and its log to the export `directory`."""
    return [COMPILER, "--out_dir", str(directory), str(directory / ENCODER_FILE)]


def check_compiler_log(files: ModelFiles) -> None:
    """Raise `InputError` unless every operation is mapped to the Edge TPU.

    The compiler reports a partial mapping as a success.
    """
    rows = _COMPILER_LOG_ROW.findall(files[COMPILER_LOG_FILE].decode(errors="replace"))
    if not rows:
        raise InputError(f"{COMPILER_LOG_FILE} lists no operations, so the compiler did not finish")
    unmapped_operations = [
        f"{count} {operation}: {status}"
        for operation, count, status in rows
        if status != "Mapped to Edge TPU"
    ]
    if unmapped_operations:
        raise InputError(
            f"{COMPILER} left part of the encoder on the CPU. Train with a smaller clip_frames, "
            f"or export with --to tflite:{format_list(unmapped_operations)}"
        )


def load_edge_tpu_encoder(directory: Path, files: ModelFiles) -> TFLiteRunner:
    """Load the compiled encoder of the export in `directory` on the first Edge TPU."""
    if not {COMPILED_ENCODER_FILE, COMPILER_LOG_FILE} <= files.keys():
        raise InputError(
            f"{directory} is not compiled yet. On Linux for x86-64, run: "
            + shlex.join(get_compiler_command(directory))
        )
    check_compiler_log(files)
    library = _EDGE_TPU_LIBRARIES.get(sys.platform, "libedgetpu.so.1")
    alternative = "Without a Coral, use an export --to tflite"
    try:
        delegate = load_delegate(library)
    except OSError as error:
        raise InputError(
            f"{library} cannot be loaded: install Coral's runtime, libedgetpu1-std, as in "
            f"export/coral/README.md. {alternative}"
        ) from error
    except ValueError as error:
        raise InputError(
            "no Edge TPU was found: plug it in again, stop other programs that use it, and add "
            f"this user to the group plugdev (USB) or apex (PCIe). {alternative}"
        ) from error
    return TFLiteRunner(files[ENCODER_FILE], (files[COMPILED_ENCODER_FILE], delegate))


def load_delegate(library: str) -> object:
    """Load a delegate. Raise `OSError` without its `library`, and `ValueError` without a device."""
    ctypes.CDLL(library)  # tflite-runtime 2.14 would print its own traceback.
    return runtime.load_delegate(library)
