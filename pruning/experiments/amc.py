"""`unitprune amc`."""

if __name__ == "__main__":
    from unitprune.experiments import launch

    launch.run_command("amc")

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import gin
import keras

from unitprune.amc import AmcConfig, AmcEnv, agents, load_checkpoint
from unitprune.amc.rewards import Reward
from unitprune.data.sources import Dataset
from unitprune.experiments.common import provenance
from unitprune.experiments.common.episodes import Episodes, saved_states
from unitprune.experiments.common.run import Outcome, save_outcome
from unitprune.experiments.common.setup import (
    PYTHON_ONLY,
    LazyDataset,
    Options,
    Setup,
    prepare,
)
from unitprune.experiments.common.store import Store, claim
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Structure
from unitprune.graph.tracing import tracer
from unitprune.methods.evaluation.evaluator import Evaluator
from unitprune.models import model_files, run_folder
from unitprune.reports import amc_table, records
from unitprune.reports.amc_table import Search
from unitprune.training import tuning
from unitprune.training.optimization import Optimization, with_loss
from unitprune.utils import checks, files, progress

_EPISODES_PER_HEATUP = 4


@gin.configurable(denylist=PYTHON_ONLY)
def search_widths(
    model_dir: files.PathLike = gin.REQUIRED,
    target_density: float | None = gin.REQUIRED,
    dataset_name: Dataset | None = None,
    agent: str = "ddpg",
    episodes: int = 400,
    heatup_episodes: int | None = None,
    protocol: str | Reward = "mac-constrained",
    reward_fn: Reward | None = None,
    action_range: Sequence[float] = (0.0, 0.8),
    layers: Sequence[str] | None = None,
    pruning_pattern: str = "channels",
    pruning_method: str = "fm-reconstruction",
    group_size: int = 1,
    ranking_noise: float = 0.0,
    num_ft_epochs: int = 0,
    ft_frequency: int | None = None,
    reward_frequency: int | None = None,
    ft_learning_rate: float = 0.1,
    save_chkpts: bool = False,
    final_refit: bool = True,
    finetune_epochs: int = 0,
    seed: int = 8,
    lr: Any = None,
    optimizer: Any = None,
    lr_schedule: Any = None,
    loss: Any = None,
    *,
    outdir: files.PathLike,
    data_options: Options = None,
    model_options: Options = None,
) -> Outcome:
    """Lets an agent search for each layer's width, or resumes the search in `outdir`.

    Rewards come from `subset_val2` and the reconstruction from `subset_val`, both
    training images. Arguments that are not listed here are those of `AmcConfig`.

    Args:
        model_dir: A run folder, one checkpoint in it, or a .keras file.
        target_density: The share of the MACs that may remain.
        dataset_name: None means the run folder's own, or else cifar10.
        agent: "ddpg", "random", "td3", "ppo" or "ppo-discrete".
        episodes: The length of the search.
        heatup_episodes: The random ones at its start. None means a quarter.
        save_chkpts: Whether every episode's model is saved, not just each best.
        final_refit: Whether the best widths get the refit of `prune()`, which is
            too slow for every episode. It stays if it does no worse on the rewards'
            images. It needs reconstruction, and episodes that do not fine-tune.
        finetune_epochs: Then distils from the full model for so many epochs.
        seed: Drives the agent, and where the two subsets start.
        lr: This and the next two are as for `train_model`, and serve the final
            distillation. Without any of them it is Adam, as in `finetune`.
        optimizer: See `lr`.
        lr_schedule: See `lr`.
        loss: The labels' loss in that distillation, as for `train_model`.
        outdir: The folder for the results.
        data_options: Arguments of `get_datasets`, in place of gin bindings.
        model_options: Arguments of `get_model`, likewise.
    """
    given = locals()
    names = [
        field.name for field in dataclasses.fields(AmcConfig) if field.name in given
    ]
    config = AmcConfig(
        agent_algo=agents.require_agent(agent), **{k: given[k] for k in names}
    )
    checks.paths(model_dir=model_dir)
    checks.integers(1, episodes=episodes)
    checks.integers(0, finetune_epochs=finetune_epochs, num_ft_epochs=num_ft_epochs)
    checks.optional_integers(0, heatup_episodes=heatup_episodes)
    checks.booleans(save_chkpts=save_chkpts, final_refit=final_refit)
    adam = keras.optimizers.Adam(tuning.LEARNING_RATE)
    optimization = Optimization(optimizer or adam, lr, lr_schedule, 0, loss, 0)
    with claim(outdir, Search) as store:
        earlier = store.record if saved_states(store.folder) else None
        if earlier is None:
            store.refuse([amc_table.FILE], f"but no {amc_table.STATE} to resume from")
        elif heatup_episodes is None:  # It stays as it was if the search is lengthened.
            heatup_episodes = earlier.settings.get("heatup_episodes")
        if heatup_episodes is None:
            heatup_episodes = episodes // _EPISODES_PER_HEATUP
        setup = prepare(dataset_name, model_dir, seed, data_options, model_options)
        settings = provenance.plain(_settings(setup, config, heatup_episodes))
        if earlier is not None:
            store.require_same(earlier.settings, settings)
        labelled_task = with_loss(setup.collector.task, optimization.loss_object())
        trains = bool(num_ft_epochs or ft_frequency)
        env = _environment(setup, config, trains)
        player = agents.make_agent(agent, env, heatup_episodes, seed)
        if earlier is None:
            store.save(Search(settings, env.layers))
            full = env.masked_model.structure.model
            model_files.save_model(full, store.folder / run_folder.INITIAL)
        best = _search(store, player, episodes, save_chkpts)
        refits = final_refit and config.reconstructs and not trains
        steps = finetune_epochs * setup.datasets.steps_per_epoch

        def distil(narrow: Structure) -> Structure:
            labelled = setup.examples["subset_val"].first(1)
            return tuning.distil(
                narrow,
                tuning.DistillationLoss(labelled_task, labelled),
                setup.datasets.training_batches(0),
                steps,
                optimization.build(steps, lambda x: tuning.usual_schedule(x, steps)),
            )

        return _finish(store, setup, env, best, refits, steps, distil)


def _search(
    store: Store[Search], agent: agents.Agent, episodes: int, save_all: bool
) -> amc_table.Row:
    """Plays the episodes that the folder lacks. Returns the best of all."""
    played = Episodes(store.folder, agent)
    done = len(played.rows)
    if done > episodes:
        raise ValueError(
            f"The search in {store.folder} has {done} episodes, so it cannot end at "
            f"{episodes}. Lengthen it, or use another --outdir."
        )
    store.save_config()
    with progress.Progress("amc", episodes, "episode", initial=done) as bar:
        for _ in range(done, episodes):
            played.add(agent.play(), save_all)
            bar.set_postfix_str(f"best top-1 {played.best.top1:.1f}", refresh=False)
            bar.advance()
    played.write_tables()  # An earlier start may have ended before it wrote them.
    return played.best


def _environment(setup: Setup, config: AmcConfig, trains: bool) -> AmcEnv:
    datasets, examples = setup.datasets, setup.examples
    # The same augmented epoch at each pass, so that a resumed search repeats it.
    epoch = LazyDataset(
        lambda: datasets.training_batches(0).take(datasets.steps_per_epoch)
    )
    return AmcEnv(
        setup.model,
        config,
        examples["subset_val2"],
        epoch if trains else None,
        calibration_data=examples["subset_val"],
    )


def _settings(setup: Setup, config: AmcConfig, heatup: int) -> dict[str, Any]:
    own = config.reward_fn or (config.protocol if callable(config.protocol) else None)
    return {
        **vars(config),
        "heatup_episodes": heatup,
        "the reward's code": own and provenance.code(own),
        **setup.settings("seed", "val_size", "eval_size"),
    }


def _finish(
    store: Store[Search],
    setup: Setup,
    env: AmcEnv,
    best: amc_table.Row,
    refits: bool,
    steps: int,
    distil: Callable[[Structure], Structure],
) -> Outcome:
    """Saves the best episode's model, after any refit and fine-tuning."""
    folder = store.folder
    model, plan = load_checkpoint(folder / best.ckpt_name)
    narrow = discovery.find_groups(tracer.trace_like(model, setup.structure.network))
    task = setup.collector.task
    if refits:
        refitted = env.masked_model.refitted(plan)
        _, accuracy, _ = Evaluator(refitted.network, task)(
            setup.examples["subset_val2"]
        )
        narrow = refitted if 100 * accuracy >= best.top1 - 1e-6 else narrow
    if steps:
        narrow = distil(narrow)
    loss, top1, top5 = Evaluator(narrow.network, task)(setup.examples["dataset_test"])
    outcome = save_outcome(store, setup, narrow, plan, steps, loss, top1)
    if steps:
        row = amc_table.FinalRow(
            folder.name,
            best.ckpt_name,
            outcome.macs,
            best.top1,
            100 * top1,
            100 * top5,
            loss,
        )
        files.write(
            folder / amc_table.FINAL_FILE, records.to_csv(amc_table.FinalRow, [row])
        )
    return outcome
