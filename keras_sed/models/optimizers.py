"""Adam as one op, and Jordan et al.'s "Muon: An optimizer for hidden layers in neural networks"."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

# Adam updates a kernel that has at most this many inputs or outputs.
_MAX_ADAM_DIMENSION = 16
_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 4
_ADAM_SETTINGS = {"beta1": 0.9, "beta2": 0.99, "epsilon": 1e-8}


@keras.saving.register_keras_serializable("keras_sed")
class FusedAdam(keras.optimizers.Adam):
    """Keras's `Adam` with one update op per variable, so that a large network traces sooner."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        if self.amsgrad or isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        index = self._get_variable_index(variable)
        moments = self._momentums[index].value, self._velocities[index].value
        settings = {"beta1": self.beta_1, "beta2": self.beta_2, "epsilon": self.epsilon}
        _apply_adam(gradient, variable, moments, learning_rate, self.iterations, settings)


@keras.saving.register_keras_serializable("keras_sed")
class Muon(keras.optimizers.Optimizer):
    """An optimizer that updates kernels by their orthogonalized momentum, and the rest by Adam.

    Keras 3.16's `Muon` updates convolution kernels by Adam. This one flattens every kernel to a
    matrix of inputs by outputs, and uses Adam only if either dimension is at most 16.

    Args:
        learning_rate: Adam's learning rate.
        kernel_rate: The learning rate of kernels, as a multiple of `learning_rate`.
        kernel_decay: The decoupled weight decay of kernels, relative to their learning rate.
        **kwargs: Passed to `keras.optimizers.Optimizer`.

    Example:
        ```python
        model.compile(optimizer=keras_sed.models.Muon(learning_rate=0.003))
        ```
    """

    def __init__(
        self,
        learning_rate: float = 0.003,
        kernel_rate: float = 3.0,
        kernel_decay: float = 0.05,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.kernel_rate = kernel_rate
        self.kernel_decay = kernel_decay

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._moments = [self._add_moments(variable) for variable in variables]

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        moments = [moment.value for moment in self._moments[self._get_variable_index(variable)]]
        learning_rate = tf.cast(learning_rate, variable.dtype)
        if _is_large_kernel(variable):
            momentum = moments[0].assign(_MOMENTUM * moments[0] + gradient)
            nesterov_update = tf.reshape(gradient + _MOMENTUM * momentum, (-1, variable.shape[-1]))
            update = tf.reshape(orthogonalize_matrix(nesterov_update), variable.shape)
            step_size = self.kernel_rate * learning_rate
            variable.assign_sub(step_size * (update + self.kernel_decay * variable))
            return
        _apply_adam(gradient, variable, moments, learning_rate, self.iterations, _ADAM_SETTINGS)

    def get_config(self) -> dict[str, Any]:
        config = {"kernel_rate": self.kernel_rate, "kernel_decay": self.kernel_decay}
        return super().get_config() | config

    def _add_moments(self, variable: keras.Variable) -> list[keras.Variable]:
        """Create Muon's momentum for `variable`, or Adam's two moments."""
        moment_count = 1 if _is_large_kernel(variable) else 2
        return [self.add_variable_from_reference(variable, "moment") for _ in range(moment_count)]


def orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Bring the singular values of `matrix` close to 1 by Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix /= tf.norm(matrix) + 1e-12
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
        factor = 3.4445 * tf.eye(gram.shape[0]) - 4.775 * gram + 2.0315 * (gram @ gram)
        matrix = matrix @ factor if is_tall else factor @ matrix
    return matrix


def _apply_adam(
    gradient: tf.Tensor,
    variable: tf.Variable,
    moments: Sequence[tf.Variable],
    learning_rate: Any,
    completed_steps: Any,
    settings: Mapping[str, float],
) -> None:
    """Update `variable` and its two `moments`. `settings` has `beta1`, `beta2` and `epsilon`."""
    step_count = tf.cast(tf.add(completed_steps, 1), variable.dtype)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=moments[0].handle,
        v=moments[1].handle,
        beta1_power=tf.pow(settings["beta1"], step_count),
        beta2_power=tf.pow(settings["beta2"], step_count),
        lr=tf.cast(learning_rate, variable.dtype),
        grad=gradient,
        **settings,
    )


def _is_large_kernel(variable: keras.Variable | tf.Variable) -> bool:
    *input_shape, output_count = variable.shape or (1,)
    return min(math.prod(input_shape), output_count) > _MAX_ADAM_DIMENSION
