"""What all agents share, and the random one."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.stats

from unitprune.amc.config import AGENTS, agent_name
from unitprune.amc.env import AmcEnv, Episode
from unitprune.utils import checks, storage

State = dict[str, np.ndarray]
_FIELDS = ("observations", "actions", "rewards", "following", "dones")
_FIRST_SIGMA, _SIGMA_DECAY = 0.5, 0.95
# The module and class of each agent.
_CLASSES = {
    "ddpg": ("ddpg", "Ddpg"),
    "random": ("agents", "Agent"),
    "td3": ("baselines", "Td3"),
    "ppo": ("baselines", "Ppo"),
    "ppo-discrete": ("baselines", "Ppo"),
}


class Agent:
    """Acts uniformly at random, as the agents that learn do while they heat up.

    An episode depends only on the agent's state, the seed and its number.

    Args:
        env: The environment.
        heatup_episodes: The episodes before the agent follows its policy.
        seed: For everything that is random.

    Attributes:
        episodes: The number of episodes played.
        memory: The transitions that it has kept, an array for each field.
    """

    def __init__(self, env: AmcEnv, heatup_episodes: int, seed: int) -> None:
        self.env, self.heatup_episodes, self.seed = env, heatup_episodes, seed
        self.episodes = 0
        self.memory: State = {}

    def play(self) -> Episode:
        """Plays one episode, and learns from it."""
        rng = np.random.default_rng([self.seed, self.episodes])
        observation, _ = self.env.reset(seed=int(rng.integers(2**31)))
        steps, done = [], False
        while not done:
            action = self._act(observation, rng)
            following, reward, done, _, _ = self.env.step(action)
            steps.append((observation, [action], [reward], following, [done]))
            observation = following
        columns = (np.array(column, np.float32) for column in zip(*steps, strict=True))
        self._learn(dict(zip(_FIELDS, columns, strict=True)), rng)
        self.episodes += 1
        return self.env.episode

    def get_state(self) -> State:
        """All that the next episode depends on, as named arrays."""
        memory = {f"memory/{name}": x for name, x in self.memory.items()}
        return {"episodes": np.array(self.episodes), **memory}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes back what `get_state` gave."""
        self.episodes = int(state["episodes"])
        self.memory = storage.section(state, "memory")

    @property
    def _heating_up(self) -> bool:
        return self.episodes < self.heatup_episodes

    def _act(self, observation: np.ndarray, rng: np.random.Generator) -> float:
        low, high = self.env.config.action_range
        return rng.uniform(low, high)

    def _learn(self, steps: State, rng: np.random.Generator) -> None:
        pass

    def _remember(self, steps: State, capacity: int) -> None:
        """Adds transitions to the memory, which keeps the newest that fit."""
        self.memory = {
            name: np.concatenate([self.memory.get(name, x[:0]), x])[-capacity:]
            for name, x in steps.items()
        }

    def _explore(self, action: float, rng: np.random.Generator) -> float:
        """A truncated normal draw around an action, which narrows with time."""
        low, high = self.env.config.action_range
        decay = _SIGMA_DECAY ** (self.episodes - self.heatup_episodes)
        sigma = max(_FIRST_SIGMA * decay, 1e-9)
        ends = (low - action) / sigma, (high - action) / sigma
        return float(scipy.stats.truncnorm.ppf(rng.random(), *ends, action, sigma))


def require_agent(name: str) -> str:
    """An agent's key. Refuses one that is unknown, or whose package is missing."""
    key = agent_name(name)
    module, _ = _CLASSES[key]
    if module == "baselines" and not importlib.util.find_spec("stable_baselines3"):
        raise ValueError(
            f"The agent {name!r} needs Stable-Baselines3. In unitprune's folder, run: "
            "pip install '.[rl]'"
        )
    return key


def make_agent(
    name: str, env: AmcEnv, heatup_episodes: int = 100, seed: int = 8, **options: Any
) -> Agent:
    """Makes "ddpg", "random", "td3", "ppo" or "ppo-discrete" for an environment."""
    key = require_agent(name)
    checks.integers(0, heatup_episodes=heatup_episodes)
    checks.seed(seed)
    # Every agent but PPO acts in the same space.
    spaces = {AGENTS[key], env.config.agent_algo}
    if len(spaces) > 1 and any("PPO" in space for space in spaces):
        raise ValueError(
            f"The agent {name!r} does not fit the action space of "
            f"{env.config.agent_algo}. Set the config's `agent_algo` to {name!r}."
        )
    module, kind = _CLASSES[key]
    agent_class = getattr(importlib.import_module(f"unitprune.amc.{module}"), kind)
    return agent_class(env, heatup_episodes, seed, **options)
