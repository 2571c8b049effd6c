"""A GRU layer that equals Keras's, with the fastest implementation for each device.

A GRU step has so little arithmetic that op dispatch dominates its cost. On a CPU, both directions
run in one XLA-compiled loop with a custom gradient. For TF Serving, that loop is partly unrolled,
and for TFLite it is nested. On a GPU, Keras's layers, which always hold the weights, use cuDNN.

In the loop functions, sequences are shaped `(time, direction, batch, features)`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from keras_sed.models.kernels import get_portable_runtime, has_gpu, is_portable

_CHUNK_STEPS = 16
_CARRIED_STATES: ContextVar[dict["GRU", tf.Tensor] | None] = ContextVar("states", default=None)


@keras.saving.register_keras_serializable("keras_sed")
class GRU(keras.layers.Layer):
    """The equivalent of `Bidirectional(GRU(units, return_sequences=True))`.

    Args:
        units: The number of units per direction.
        bidirectional: If `False`, only the forward direction runs.
    """

    def __init__(self, units: int, *, bidirectional: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = False  # It compiles itself. The rest of a model is faster without XLA.
        self.units = units
        # This attribute's name is part of the weight paths in saved models.
        self.directions = [
            keras.layers.GRU(units, return_sequences=True, kernel_initializer="glorot_normal")
            for _ in range(2 if bidirectional else 1)
        ]

    def build(self, shape: tuple[int | None, ...]) -> None:
        for direction in self.directions:
            direction.build(shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        sequence = _swap_batch_and_time(inputs)
        states = _CARRIED_STATES.get()
        if states is None:
            outputs = self._run_directions(sequence)
        else:
            outputs, states[self] = self._run_from_state(sequence, states[self])
        outputs = _swap_batch_and_time(outputs)
        return tf.ensure_shape(outputs, self.compute_output_shape(inputs.shape))

    def _run_directions(self, sequence: tf.Tensor) -> tf.Tensor:
        """Run every direction from a zero state on a time-major `sequence`."""
        sequences = _reverse_backward_direction([sequence] * len(self.directions))
        if has_gpu() and not is_portable():
            outputs = [
                _swap_batch_and_time(direction(_swap_batch_and_time(x)))
                for direction, x in zip(self.directions, sequences, strict=True)
            ]
        else:
            cells = [direction.cell for direction in self.directions]
            projections = [
                _project_inputs(x, cell) for x, cell in zip(sequences, cells, strict=True)
            ]
            kernel = tf.stack([cell.recurrent_kernel.value for cell in cells])
            bias = tf.stack([cell.bias[1:] for cell in cells])
            loops = {
                None: _run_compiled_loop,
                "serving": _run_unrolled_loop,
                "tflite": _run_tflite_loop,
            }
            run_loop = loops[get_portable_runtime()]
            outputs = tf.unstack(run_loop(tf.stack(projections, 1), kernel, bias), len(cells), 1)
        return tf.concat(_reverse_backward_direction(outputs), 2)

    def _run_from_state(
        self, sequence: tf.Tensor, initial_state: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Run forwards on a short time-major `sequence`. Return the outputs and the final state."""
        cell = self.directions[0].cell
        kernel, bias = cell.recurrent_kernel.value, cell.bias[1]
        states = _run_steps(initial_state, _project_inputs(sequence, cell), kernel, bias)
        return tf.stack(states), states[-1]

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*shape[:2], self.units * len(self.directions))

    def get_config(self) -> dict[str, Any]:
        bidirectional = len(self.directions) == 2
        return {**super().get_config(), "units": self.units, "bidirectional": bidirectional}


@contextmanager
def carry_states(states: dict[GRU, tf.Tensor]) -> Iterator[None]:
    """Make each forward GRU start from its entry in `states`, and store its final state there.

    This stands in for Keras's `initial_state` and `return_state`, which cannot be passed to a layer
    inside a functional model that is already built.
    """
    token = _CARRIED_STATES.set(states)
    try:
        yield
    finally:
        _CARRIED_STATES.reset(token)


def _swap_batch_and_time(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, (1, 0, 2))


def _reverse_backward_direction(sequences: list[tf.Tensor]) -> list[tf.Tensor]:
    return [sequences[0], *(tf.reverse(sequence, [0]) for sequence in sequences[1:])]


def _project_inputs(x: tf.Tensor, cell: keras.layers.GRUCell) -> tf.Tensor:
    """Return the inputs' contribution to the three gates, for all time steps in one matmul."""
    rows = tf.nn.bias_add(tf.reshape(x, (-1, x.shape[-1])) @ cell.kernel.value, cell.bias[0])
    return tf.reshape(rows, (*keras.ops.shape(x)[:-1], rows.shape[-1]))


def _compute_gates(
    input_projection: tf.Tensor, recurrent_projection: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the update gate, the reset gate and the candidate state."""
    split = input_projection.shape[-1] // 3 * 2
    gates = tf.sigmoid(input_projection[..., :split] + recurrent_projection[..., :split])
    update, reset = tf.split(gates, 2, -1)
    candidate = tf.tanh(input_projection[..., split:] + reset * recurrent_projection[..., split:])
    return update, reset, candidate


def _compute_next_state(
    state: tf.Tensor, input_projection: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    return _update_state(state, input_projection, state @ kernel + bias)


def _update_state(
    state: tf.Tensor, input_projection: tf.Tensor, recurrent_projection: tf.Tensor
) -> tf.Tensor:
    update, _, candidate = _compute_gates(input_projection, recurrent_projection)
    return candidate + update * (state - candidate)


def _run_steps(
    state: tf.Tensor, input_projections: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> list[tf.Tensor]:
    """Return the state after each time step, with no loop op in the graph."""
    states = []
    for input_projection in tf.unstack(input_projections):
        state = _compute_next_state(state, input_projection, kernel, bias)
        states.append(state)
    return states


def _run_unrolled_loop(
    input_projections: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> tf.Tensor:
    """Return all states, from a loop over chunks of unrolled time steps."""

    def run_chunk(previous_states: tf.Tensor, chunk: tf.Tensor) -> tf.Tensor:
        return tf.stack(_run_steps(previous_states[-1], chunk, kernel, bias))

    chunks = _split_chunks(input_projections)
    states = tf.scan(run_chunk, chunks, tf.zeros_like(chunks[0, ..., : kernel.shape[1]]))
    return _join_chunks(states, tf.shape(input_projections)[0])


def _run_tflite_loop(input_projections: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Return all states, from a loop over chunks around a loop over their time steps.

    TFLite copies a loop's outputs in every iteration, so the inner loop has few. Nothing is
    unrolled, which would slow down conversion, and give each step its own copy of the weights.
    """
    step_count, direction_count, _, projection_size = keras.ops.shape(input_projections)
    units, kernels = projection_size // 3, tf.unstack(kernel)
    # Inside the matmul, the bias would be a loop variable, and XNNPACK needs a constant there.
    row_biases = tf.reshape(tf.zeros_like(input_projections[0]) + bias, (-1, projection_size))

    def run_step(state: tf.Tensor, input_projection: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # A matmul for each direction: tflite-runtime 2.14 takes twice as long for a batched one.
        products = list(map(tf.matmul, tf.split(state, direction_count), kernels))
        state = _update_state(state, input_projection, tf.concat(products, 0) + row_biases)
        return state, state

    def run_chunk(state: tf.Tensor, chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _scan_in_place(run_step, state, chunk)

    chunks = _split_chunks(tf.reshape(input_projections, (step_count, -1, projection_size)))
    _, states = _scan_in_place(run_chunk, tf.zeros_like(chunks[0, 0, :, :units]), chunks)
    return tf.reshape(_join_chunks(states, step_count), (step_count, direction_count, -1, units))


def _scan_in_place(
    function: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
    initial_state: tf.Tensor,
    inputs: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Apply `function(state, input) -> (state, output)` along axis 0 of `inputs`.

    Return the final state and the outputs. `tf.scan` converts to TFLite only with static shapes.
    """
    outputs = tf.zeros_like(inputs[..., : initial_state.shape[-1]])
    iteration_count = keras.ops.shape(inputs)[0]

    def run_iteration(
        index: tf.Tensor, state: tf.Tensor, outputs: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        next_state, output = function(state, tf.gather(inputs, index))
        start_indices = tf.stack([index, *[0] * output.shape.rank])
        next_outputs = dynamic_update_slice(outputs, tf.expand_dims(output, 0), start_indices)
        next_state.set_shape(state.shape)
        next_outputs.set_shape(outputs.shape)
        return index + 1, next_state, next_outputs

    _, state, outputs = tf.while_loop(
        lambda index, *_: index < iteration_count, run_iteration, (0, initial_state, outputs)
    )
    return state, outputs


def _split_chunks(sequence: tf.Tensor) -> tf.Tensor:
    """Pad the end of a time-major `sequence`, and reshape it to `(chunks, _CHUNK_STEPS, ...)`."""
    step_count, *step_shape = keras.ops.shape(sequence)
    padding = [(0, -step_count % _CHUNK_STEPS)] + [(0, 0)] * len(step_shape)
    return tf.reshape(tf.pad(sequence, padding), (-1, _CHUNK_STEPS, *step_shape))


def _join_chunks(chunks: tf.Tensor, step_count: tf.Tensor | int) -> tf.Tensor:
    """Invert `_split_chunks`, for a sequence of `step_count` time steps."""
    return tf.reshape(chunks, (-1, *keras.ops.shape(chunks)[2:]))[:step_count]


@tf.custom_gradient
def _run_compiled_loop(
    input_projections: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, ...]]]:
    """Return all states, from an XLA-compiled loop."""
    arguments = (input_projections, kernel, bias)
    # Without stop_gradient, an eager tape would also ask XLA for its own derivative of the loop.
    states = _compute_states(*map(tf.stop_gradient, arguments))
    return states, lambda upstream: _compute_gradients(*arguments, states, upstream)


@tf.function(jit_compile=True, autograph=False)
def _compute_states(input_projections: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    initial_state = tf.zeros_like(input_projections[0, ..., : kernel.shape[1]])

    # TensorFlow 2.22's XLA does not vectorize a computation that it fuses with a dynamic slice. So
    # each iteration only passes its slice on, as the input projection of the next iteration.
    def run_step(
        accumulator: tuple[tf.Tensor, tf.Tensor], next_projection: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        state, projection = accumulator
        return _compute_next_state(state, projection, kernel, bias), next_projection

    next_projections = tf.roll(input_projections, -1, axis=0)
    states, _ = tf.scan(run_step, next_projections, (initial_state, input_projections[0]))
    return states


@tf.function(jit_compile=True, autograph=False)
def _compute_gradients(
    input_projections: tf.Tensor,
    kernel: tf.Tensor,
    bias: tf.Tensor,
    states: tf.Tensor,
    upstream: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Backpropagate through time to `input_projections`, `kernel` and `bias`.

    Everything that is not sequential is computed outside the loop.
    """
    zeros = tf.zeros_like(states[0])
    previous_states = tf.concat([zeros[None], states[:-1]], 0)
    recurrent_projections = tf.einsum("tdbu,dug->tdbg", previous_states, kernel) + bias
    update, reset, candidate = _compute_gates(input_projections, recurrent_projections)

    # The derivatives of each state with respect to its three pre-activations.
    candidate_slope = (1 - update) * (1 - candidate**2)
    update_slope = (previous_states - candidate) * update * (1 - update)
    reset_slope = candidate_slope * tf.split(recurrent_projections, 3, -1)[2] * reset * (1 - reset)
    input_slopes = tf.concat([update_slope, reset_slope, candidate_slope], -1)
    recurrent_slopes = tf.concat([update_slope, reset_slope, candidate_slope * reset], -1)
    transposed_kernel = tf.transpose(kernel, (0, 2, 1))

    def backpropagate_step(
        accumulator: tuple[tf.Tensor, ...], step: tuple[tf.Tensor, ...]
    ) -> tuple[tf.Tensor, ...]:
        """Return the gradient that flows to the previous state, and this state's total gradient."""
        carried_gradient, _ = accumulator
        output_gradient, update_gate, slopes = step
        gradient = carried_gradient + output_gradient
        direct_gradient = gradient * update_gate
        gate_gradient = (tf.tile(gradient, (1, 1, 3)) * slopes) @ transposed_kernel
        return direct_gradient + gate_gradient, gradient

    _, state_gradients = tf.scan(
        backpropagate_step, (upstream, update, recurrent_slopes), (zeros, zeros), reverse=True
    )
    state_gradients = tf.tile(state_gradients, (1, 1, 1, 3))
    recurrent_gradients = state_gradients * recurrent_slopes
    return (
        state_gradients * input_slopes,
        tf.einsum("tdbu,tdbg->dug", previous_states, recurrent_gradients),
        tf.reduce_sum(recurrent_gradients, (0, 2))[:, None],
    )
