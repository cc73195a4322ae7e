"""`unitprune train`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("train")

from collections.abc import Mapping
from typing import Any

import gin
import keras

from unitprune.data.sources import Dataset
from unitprune.experiments.common import provenance
from unitprune.experiments.common.probe import Methods, Probe
from unitprune.experiments.common.recipe_run import RunRecipe
from unitprune.experiments.common.run import Outcome, Run
from unitprune.experiments.common.setup import PYTHON_ONLY, Options, prepare
from unitprune.experiments.common.store import claim
from unitprune.methods.scoring.layer_choice import Layers
from unitprune.models.run_folder import RunRecord
from unitprune.training import distribution, regularizers
from unitprune.training.checkpoints import Periods
from unitprune.training.optimization import Optimization
from unitprune.training.regularizers import SparsityRegularizer
from unitprune.utils import checks, files

_USUAL_EPOCHS = 10
_USUAL_LR = 1e-2


@gin.configurable(denylist=PYTHON_ONLY)
def train_model(
    dataset_name: Dataset | None = None,
    checkpoint_every_n_epoch: int = 5,
    log_interval: int = 1000,
    epochs: int | None = None,
    lr: Any = None,
    lr_drop_iter: int = 1500,
    lr_decay: float = 0.5,
    momentum: float = 0.9,
    seed: int = 8,
    probe_methods: Methods | None = None,
    probe_fraction: float = 0.1,
    probe_layers: Layers = "all",
    keep_checkpoints: int | None = None,
    recipe: files.PathLike | None = None,
    recipe_variables: Mapping[str, Any] | str | None = None,
    teacher: files.PathLike | None = None,
    strategy: distribution.Choice = None,
    mixed_precision: bool = False,
    optimizer: Any = None,
    lr_schedule: Any = None,
    loss: Any = None,
    regularizer: SparsityRegularizer | None = None,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
) -> Outcome:
    """Trains the model of `get_model`, or resumes the run in `outdir`.

    Args:
        dataset_name: As for `get_datasets`. None means a loaded model's own, or else
            cifar10.
        checkpoint_every_n_epoch: The last epoch is saved too.
        log_interval: The steps between evaluations.
        epochs: The length of the run. None means the recipe's, or else 10.
        lr: The first learning rate, or a Keras schedule. None means the optimizer's
            own, which for the default one is 0.01.
        lr_drop_iter: Without a schedule, the rate is
            `lr * lr_decay ** (step // lr_drop_iter)`.
        lr_decay: See `lr_drop_iter`.
        momentum: Of the default optimizer.
        seed: Drives initialisation, data order, the scoring subset and `rand`.
        probe_methods: `(scorer, is_bp)` pairs. At each log step, each writes the
            rise in loss if `probe_fraction` of `probe_layers` were pruned.
        probe_fraction: See `probe_methods`.
        probe_layers: See `probe_methods`.
        keep_checkpoints: How many of the newest stay. None keeps all.
        recipe: A recipe to follow: a .yaml or .md file, or YAML text. If it sets the
            learning rate, `lr` holds only until it does.
        recipe_variables: Overrides of the recipe's variables.
        teacher: The run folder or .keras file that the recipe distils from.
        strategy: "mirrored", "mirrored:N" (on N logical CPUs), "multi_worker" (from
            TF_CONFIG) or a `tf.distribute.Strategy`. The batch is shared out.
        mixed_precision: Whether steps multiply in bfloat16, where that can be faster.
        optimizer: A Keras optimizer, its class or its name. None means SGD.
        lr_schedule: "constant", "cosine", a Keras schedule or its class. A class gets
            `lr` and the run's steps, as `initial_learning_rate` and `decay_steps`.
        loss: What training minimises: a Keras loss, its class or its name, or a
            function of class numbers and outputs. None means cross-entropy.
        regularizer: `NetworkSlimming` or `GroupLasso`, for sparsity training.
        outdir: The run folder.
        data_options: Arguments of `get_datasets`, in place of gin bindings.
        model_options: Arguments of `get_model`, likewise.
    """
    run_recipe = RunRecipe(recipe, recipe_variables, teacher)
    epochs = run_recipe.epochs(_USUAL_EPOCHS) if epochs is None else epochs
    checks.integers(
        1, epochs=epochs, log_interval=log_interval, lr_drop_iter=lr_drop_iter
    )
    checks.integers(1, checkpoint_every_n_epoch=checkpoint_every_n_epoch)
    checks.optional_integers(1, keep_checkpoints=keep_checkpoints)
    checks.booleans(mixed_precision=mixed_precision)
    checks.non_negative(lr_decay=lr_decay)
    checks.fractions(probe_fraction=probe_fraction)
    workers = distribution.workers_of(strategy)  # Before an optimizer makes a tensor.
    optimization = Optimization(optimizer, lr, lr_schedule, momentum, loss, _USUAL_LR)
    if run_recipe.sets_rate and optimization.has_schedule:
        raise ValueError("The recipe sets the learning rate. Leave out the schedule.")
    regularizer = regularizers.checked(regularizer)

    def decay(rate: float) -> Any:
        falling = keras.optimizers.schedules.ExponentialDecay(
            rate, lr_drop_iter, lr_decay, staircase=True
        )
        return rate if run_recipe.sets_rate else falling

    with claim(outdir, RunRecord, workers) as store:
        setup = prepare(
            dataset_name, None, seed, data_options, model_options, strategy=strategy
        )
        setup = run_recipe.prepare(setup)
        probe = None
        if probe_methods:
            probe = Probe(setup, probe_methods, probe_layers, probe_fraction, seed)
        if regularizer:
            regularizer.prepare(setup.structure)
        steps = setup.datasets.steps_per_epoch
        periods = Periods(
            "current_epoch", steps, epochs, checkpoint_every_n_epoch, keep_checkpoints
        )
        settings = {
            **optimization.settings(periods.last_step),
            "lr_drop_iter": lr_drop_iter,
            "lr_decay": lr_decay,
            **provenance.training_settings(regularizer=regularizer),
            **run_recipe.settings(),
        }
        training = (
            optimization.build(periods.last_step, decay),
            optimization.loss_object(),
        )
        run = Run(store, "train", setup, settings, *training, periods, mixed_precision)
        hooks = run_recipe.hooks(setup, store.folder, run.summaries)
        hooks += [regularizer] if regularizer else []
        return run.complete([*hooks, run.logger(log_interval, probe=probe)])
