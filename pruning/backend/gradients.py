"""Gradients and training steps, in each backend's own way."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from unitprune.backend.tensors import Tensor
from unitprune.utils.lazy_tensorflow import tf

# From a batch to a scalar loss.
BatchLoss = Callable[[Any], Tensor]


def no_gradients() -> contextlib.AbstractContextManager[Any]:
    """Within it, PyTorch keeps no graph. The others keep none unless asked."""
    if keras.backend.backend() != "torch":
        return contextlib.nullcontext()
    import torch

    return torch.no_grad()


def gradient(function: Callable[[Any], Tensor], at: Any) -> Any:
    """The gradient of a scalar function at a nested structure of tensors.

    It is zero for a tensor that the function does not depend on.
    """
    if keras.backend.backend() == "jax":
        import jax

        return jax.grad(function)(at)
    if keras.backend.backend() == "torch":
        return _torch_gradient(function, at)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value = function(at)
    return tape.gradient(value, at, unconnected_gradients="zero")


def _torch_gradient(function: Callable[[Any], Tensor], at: Any) -> Any:
    import torch

    leaves = [x.detach().requires_grad_() for x in keras.tree.flatten(at)]
    with torch.enable_grad():
        value = function(keras.tree.pack_sequence_as(at, leaves))
    if not (leaves and value.requires_grad):
        return keras.tree.map_structure(torch.zeros_like, at)
    found = torch.autograd.grad(value, leaves, materialize_grads=True)
    return keras.tree.pack_sequence_as(at, found)


def training_step(
    loss_of: BatchLoss, model: keras.Model, also_read: Sequence[keras.Variable] = ()
) -> BatchLoss:
    """A function that updates a model on one batch, and returns the loss.

    It is compiled on JAX. On TensorFlow the caller compiles it, with its input.

    Args:
        loss_of: Runs the model in training mode.
        model: Compiled, and on JAX with its optimizer built.
        also_read: Other variables that the loss reads, such as a teacher's.
    """
    if keras.backend.backend() == "jax":
        return _jax_step(loss_of, model, also_read)
    step = _torch_step if keras.backend.backend() == "torch" else _tensorflow_step
    return lambda batch: step(loss_of, model, batch)


def _tensorflow_step(loss_of: BatchLoss, model: keras.Model, batch: Any) -> Tensor:
    with tf.GradientTape() as tape:
        loss = loss_of(batch)
        scaled = model.optimizer.scale_loss(loss)
    weights = model.trainable_weights
    model.optimizer.apply(tape.gradient(scaled, weights), weights)
    return loss


def _torch_step(loss_of: BatchLoss, model: keras.Model, batch: Any) -> Tensor:
    import torch

    with torch.enable_grad():
        loss = loss_of(keras.tree.map_structure(keras.ops.convert_to_tensor, batch))
        scaled = model.optimizer.scale_loss(loss)
    weights = model.trainable_weights
    found = torch.autograd.grad(scaled, [w.value for w in weights], allow_unused=True)
    with torch.no_grad():
        model.optimizer.apply(list(found), weights)
    return loss.detach()


def _jax_step(
    loss_of: BatchLoss, model: keras.Model, also_read: Sequence[keras.Variable]
) -> BatchLoss:
    """Every variable is an argument of the compiled function, and not a constant."""
    import jax

    optimizer, weights = model.optimizer, model.trainable_variables
    others = model.non_trainable_variables  # Such as moving means and dropout's seeds.
    changing = [weights, others, optimizer.variables]
    variables = keras.tree.flatten([changing, list(also_read)])

    def forward(values: list[Tensor], rest: Any, batch: Any) -> Any:
        pairs = list(zip(variables, keras.tree.flatten([values, rest]), strict=True))
        with keras.StatelessScope(pairs, collect_losses=True) as scope:
            loss = loss_of(batch)
            scaled = optimizer.scale_loss(loss)
        return scaled, (loss, list(map(scope.get_current_value, others)))

    @jax.jit
    def update(state: Any, read: list[Tensor], batch: Any) -> Any:
        values, other_values, slots = state
        found, (loss, other_values) = jax.grad(forward, has_aux=True)(
            values, [other_values, slots, read], batch
        )
        values, slots = optimizer.stateless_apply(slots, found, values)
        return loss, [*values, *other_values, *slots]

    def step(batch: Any) -> Tensor:
        state = [[variable.value for variable in each] for each in changing]
        loss, values = update(state, [variable.value for variable in also_read], batch)
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)
        return loss

    return step
