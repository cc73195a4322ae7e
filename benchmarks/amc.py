"""AMC beside random search, equal fractions and `prune()`, and an episode's cost."""

import argparse
import pathlib
import tempfile
import time

import numpy as np

import unitprune
from unitprune.amc import AmcConfig, AmcEnv, make_agent
from unitprune.experiments import amc
from unitprune.experiments.common import setup
from unitprune.graph.groups import discovery
from unitprune.graph.tracing import tracer
from unitprune.methods.evaluation.evaluator import Evaluator


def memory_gb() -> float:
    """What this process holds now."""
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * 4096 / 1e9


def environment(case: setup.Setup, density: float) -> AmcEnv:
    """As `unitprune amc` makes it."""
    config = AmcConfig(
        density,
        agent_algo="ddpg",
        pruning_pattern="channels",
        pruning_method="fm-reconstruction",
    )
    rewards, fitted = (case.examples[name] for name in ("subset_val2", "subset_val"))
    return AmcEnv(case.model, config, rewards, calibration_data=fitted)


def accuracy(case: setup.Setup, model: object) -> str:
    """On the whole test split."""
    structure = discovery.find_groups(tracer.trace(model))
    _, top1, _ = Evaluator(structure.network, case.collector.task)(
        case.examples["dataset_test"]
    )
    return f"{top1:.2%}"


def learning(case: setup.Setup, density: float, episodes: int) -> None:
    """The mean reward of the last 50 episodes, for three seeds."""
    env = environment(case, density)
    for seed in (8, 9, 10):
        for name in ("ddpg", "random"):
            agent = make_agent(name, env, episodes // 4, seed)
            rewards = [agent.play().reward for _ in range(episodes)]
            print(
                f"{name}, seed {seed}: {np.mean(rewards[-50:]):.3f}, best "
                f"{max(rewards):.3f}"
            )


def baselines(case: setup.Setup, density: float) -> None:
    """Equal fractions, `prune()`, and an episode's time beside a validation pass."""
    start = time.perf_counter()
    env = environment(case, density)
    env.reset()
    for _ in range(env.steps_per_episode):
        env.step([1 - density])
    model, seconds = env.shrink(), time.perf_counter() - start
    refitted = accuracy(case, env.masked_model.refitted(env.plan).model)
    print(
        f"Equal fractions: {accuracy(case, model)} in {seconds:.0f} s; {refitted} "
        "refitted"
    )
    start = time.perf_counter()
    model = unitprune.prune(
        case.model, case.examples["subset_val"], keep_macs=density, edits="width"
    ).model
    seconds = time.perf_counter() - start
    print(f"prune(): {accuracy(case, model)} in {seconds:.0f} s")

    agent = make_agent("ddpg", env, 0)
    (chunk,) = case.examples["subset_val2"].chunks(10**6)
    ratios = []
    for _ in range(8):
        times = [time.perf_counter()]
        for job in (agent.play, lambda: case.model.predict(chunk.inputs[0], verbose=0)):
            job()
            times.append(time.perf_counter())
        ratios.append(np.divide(*np.diff(times)))
    print(f"An episode takes {np.median(ratios[1:]):.2f} validation passes.")


def search(args: argparse.Namespace, case: setup.Setup, agent: str) -> None:
    """One whole search, with the memory that it holds along the way."""
    held = []

    def reward(result: object) -> float:
        held.append(memory_gb())
        return result.accuracy

    folder = args.outdir / agent
    start = time.perf_counter()
    outcome = amc.search_widths(
        args.model,
        args.density,
        agent=agent,
        episodes=args.episodes,
        reward_fn=reward,
        outdir=folder,
        data_options={"data_dir": args.data_dir},
    )
    seconds = time.perf_counter() - start
    best, _ = unitprune.amc.load_checkpoint(max(folder.glob("BEST_*")))
    print(
        f"{agent}: {outcome.test_accuracy:.2%} in {seconds:.0f} s, and "
        f"{accuracy(case, best)} before the final refit. GB held at each eighth: "
        f"{np.round(held[len(held) // 8 - 1 :: len(held) // 8], 2)}"
    )


def main() -> None:
    """Runs the parts that are asked for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "parts", nargs="+", choices=("ddpg", "random", "baselines", "learning")
    )
    parser.add_argument("--data_dir")
    parser.add_argument("--density", type=float, default=0.5)
    parser.add_argument("--episodes", type=int, default=400)
    parser.add_argument("--outdir", type=pathlib.Path, default=tempfile.mkdtemp())
    args = parser.parse_args()
    case = setup.prepare(None, args.model, 8, {"data_dir": args.data_dir}, None)
    for part in args.parts:
        if part == "learning":
            learning(case, args.density, args.episodes)
        elif part == "baselines":
            baselines(case, args.density)
        else:
            search(args, case, part)


if __name__ == "__main__":
    main()
