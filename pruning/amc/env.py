"""The environment: an episode visits each group once, and prunes a share of it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium
import keras
import numpy as np

from unitprune import analysis
from unitprune.amc.config import AGENTS, AmcConfig
from unitprune.amc.episode_state import EpisodeState
from unitprune.amc.masked_model import MaskedModel
from unitprune.amc.rewards import Performance
from unitprune.graph.groups import discovery
from unitprune.graph.surgery.plan import Plan
from unitprune.inputs.examples import Examples
from unitprune.methods.scoring import selection
from unitprune.reports import tables

_FEATURES = 12
_PPO_LIMIT = 3  # PPO's continuous actions lie within plus and minus this.
_DISCRETE_ACTIONS = 10
_UNKNOWN = Performance(math.nan, math.nan, math.nan, 0, 1, None)


class EpisodeOver(gymnasium.error.ResetNeeded, ValueError):
    """A `step` with no episode under way."""


@dataclasses.dataclass
class Episode:
    """What has happened in an episode.

    Attributes:
        requested: The agent's actions, as it gave them.
        achieved: The share of each group that was removed.
        ft_top1: For each reward, the accuracy after each epoch of fine-tuning.
        performance: At the last reward.
        reward: The last reward.
        densities: The share of each layer's MACs that remained then.
        kernel_weights: The number of weights in kernels then.
    """

    requested: list[float] = dataclasses.field(default_factory=list)
    achieved: list[float] = dataclasses.field(default_factory=list)
    ft_top1: list[list[float]] = dataclasses.field(default_factory=list)
    performance: Performance = _UNKNOWN
    reward: float = math.nan
    densities: dict[str, float] = dataclasses.field(default_factory=dict)
    kernel_weights: int = 0


class AmcEnv(gymnasium.Env[np.ndarray, Any]):
    """Chooses a model's widths, one group a step. Your model is left untouched.

    Args:
        model: A trained classifier.
        config: An `AmcConfig`, or a dict of its fields.
        validation_data: Labelled examples for the rewards.
        train_data: Labelled examples, if episodes fine-tune.
        calibration_data: Examples for the reconstruction. By default, up to 1,024
            of `validation_data`.
        render_mode: "ansi" returns a table of the widths, and "human" prints it.

    Attributes:
        config: The settings.
        episode: The episode under way, or the last.
        masked_model: The masked copy of the model.
    """

    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": ["ansi", "human"],
        "render_fps": 1,
    }

    def __init__(
        self,
        model: keras.Model,
        config: AmcConfig | Mapping[str, Any],
        validation_data: Any,
        train_data: Any = None,
        *,
        calibration_data: Any = None,
        render_mode: str | None = "ansi",
    ) -> None:
        self.config = config = AmcConfig.of(config)
        self.render_mode = render_mode
        self._ft_epochs = config.num_ft_epochs or 0
        if config.num_ft_epochs is None and train_data is not None:
            self._ft_epochs = 1
        if train_data is None and (self._ft_epochs or config.ft_frequency):
            raise ValueError("`num_ft_epochs` and `ft_frequency` need `train_data`.")
        validation = Examples(model, validation_data)
        original, _ = discovery.open_model(model, validation)
        self._state = EpisodeState(original, config)
        self.masked_model = MaskedModel(
            original,
            self._state.groups,
            config,
            validation,
            train_data,
            calibration_data,
        )
        self.observation_space = gymnasium.spaces.Box(
            0, np.inf, (_FEATURES,), np.float32
        )
        self.action_space = _action_space(config)
        self.episode, self._running = Episode(), False

    @property
    def steps_per_episode(self) -> int:
        """The number of groups that an episode visits."""
        return len(self._state.groups)

    @property
    def layers(self) -> list[str]:
        """Those groups' names, in order."""
        return [group.name for group in self._state.groups]

    @property
    def plan(self) -> Plan:
        """The units that stay, so far in the episode."""
        self.masked_model.cut(self._state.keep)
        return self.masked_model.plan()

    def shrink(self) -> keras.Model:
        """The episode's model so far, as a new and narrower one."""
        self.masked_model.cut(self._state.keep)
        return analysis.remove_masked(
            self.masked_model.structure.model, self.masked_model.sample
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Restores the original model. Returns the first observation, and no info."""
        super().reset(seed=seed)
        self._state.reset()
        self.masked_model.reset()
        self.episode, self._running = Episode(), True
        return self._state.observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Prunes the next group.

        Returns:
            The observation, the reward, whether the episode is over, False, and
            at the end the `accuracy` and the `compress_ratio`, both in percent.
        """
        if not self._running:
            raise EpisodeOver("No episode is under way. Call `reset()` before `step`.")
        state, config = self._state, self.config
        requested = _number(action)
        count = state.count(self._share(requested))
        self.episode.requested.append(requested)
        self.episode.achieved.append(state.advance(self._ranking()[:count]))
        self._running = state.step < self.steps_per_episode
        if config.ft_frequency and state.step % config.ft_frequency == 0:
            self._train(1)
        due = config.reward_frequency and state.step % config.reward_frequency == 0
        reward = self._reward() if due or not self._running else 0.0
        result = self.episode.performance
        info = {"accuracy": result.top1, "compress_ratio": 100 * result.density}
        done = not self._running
        return state.observation(), reward, done, False, info if done else {}

    def render(self) -> Any:
        """A table of the widths so far."""
        keep = self._state.keep
        widths = {g.name: (g.width, int(keep[g.ids].sum())) for g in self._state.groups}
        rows = tables.ratio_rows(
            {**widths, "MACs": (self._state.full_macs, self._state.macs)}
        )
        text = tables.table(("Units", *tables.RATIO_HEADERS), rows)
        if self.render_mode == "human":
            print(text)
        return text if self.render_mode == "ansi" else None

    def _share(self, action: float) -> float:
        """The share of a group that an action asks for."""
        low, high = self.config.action_range
        if self.config.agent_algo == AGENTS["ppo-discrete"]:
            if action not in range(_DISCRETE_ACTIONS):
                raise ValueError(f"A discrete action is from 0 to 9, got {action:g}.")
            return action / _DISCRETE_ACTIONS
        if self.config.agent_algo == AGENTS["ppo"]:
            action = (low + high) / 2 + action * (high - low) / (2 * _PPO_LIMIT)
        # A float32 action of 0.7 is a little less than that.
        return min(max(round(action, 6), low), high)

    def _ranking(self) -> np.ndarray:
        scores = self.masked_model.scores(self._state.groups[self._state.step])
        probability = self.config.ranking_noise
        if probability and self.np_random.random() < probability:
            scores = scores * self.np_random.standard_normal(len(scores))
        return selection.ranking(scores, np.ones(len(scores), bool))

    def _train(self, epochs: int) -> list[float]:
        self.masked_model.cut(self._state.keep)
        if not epochs:
            return []
        return self.masked_model.train(epochs, seed=int(self.np_random.integers(2**30)))

    def _reward(self) -> float:
        state, episode = self._state, self.episode
        episode.ft_top1.append(self._train(self._ft_epochs))
        episode.performance = Performance(
            *self.masked_model.evaluate(),
            state.macs,
            state.full_macs,
            self.config.target_density,
        )
        episode.reward = float(self.config.reward(episode.performance))
        if not math.isfinite(episode.reward):
            raise ValueError(
                f"The reward is {episode.reward} for {episode.performance}."
            )
        episode.densities = state.densities()
        episode.kernel_weights = self.masked_model.kernel_weights(state.keep)
        return episode.reward


def _action_space(config: AmcConfig) -> gymnasium.Space[Any]:
    if config.agent_algo == AGENTS["ppo-discrete"]:
        return gymnasium.spaces.Discrete(_DISCRETE_ACTIONS)
    is_ppo = config.agent_algo == AGENTS["ppo"]
    low, high = (-_PPO_LIMIT, _PPO_LIMIT) if is_ppo else config.action_range
    return gymnasium.spaces.Box(low, high, (1,), np.float32)


def _number(action: Any) -> float:
    values = np.asarray(action)
    is_one_number = values.size == 1 and values.dtype.kind in "iuf"
    if not is_one_number or not np.isfinite(values).all():
        raise ValueError(f"An action must be one finite number, got {action!r}.")
    return float(values.item())
