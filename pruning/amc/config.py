"""The settings of an AMC environment."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from unitprune.amc import rewards
from unitprune.utils import checks

# Each agent's name in a search, with the name of its action space.
AGENTS = {
    "ddpg": "DDPG",
    "td3": "TD3",
    "random": "Random-policy",
    "ppo": "ClippedPPO-continuous",
    "ppo-discrete": "ClippedPPO-discrete",
}
_PATTERNS = ("filters", "channels")
_METHODS = ("l1-rank", "fm-reconstruction")


@dataclasses.dataclass(frozen=True)
class AmcConfig:
    """What an `AmcEnv` prunes, how, and for what reward.

    Attributes:
        target_density: The share of the MACs that may remain.
        protocol: A name from `rewards.PROTOCOLS`, or a function from a
            `Performance` to the reward. Only "mac-constrained" adjusts actions.
        reward_fn: Replaces the protocol's reward, and keeps its constraint.
        agent_algo: Chooses the action space: a key or a value of `AGENTS`.
        action_range: The least and the most of a group that an action removes.
        layers: The layers to visit. None means all groups but residual streams.
        pruning_pattern: Ranks units by their producers' weights ("filters") or
            their consumers' ("channels").
        pruning_method: "fm-reconstruction" also refits the consumers.
        group_size: Units go in multiples of this.
        ranking_noise: The chance that a group's scores are multiplied by noise.
        num_ft_epochs: Fine-tuning before each reward. None means 1 with
            `train_data`, and 0 without.
        ft_frequency: One more epoch after every so many steps.
        reward_frequency: A reward after every so many steps, not just the last.
        ft_learning_rate: Of SGD in that fine-tuning.
        ft_batch_size: Likewise.
    """

    target_density: float | None = None
    protocol: str | rewards.Reward = "mac-constrained"
    reward_fn: rewards.Reward | None = None
    agent_algo: str = "ClippedPPO-continuous"
    action_range: Sequence[float] = (0.0, 0.8)
    layers: Sequence[str] | None = None
    pruning_pattern: str = "filters"
    pruning_method: str = "l1-rank"
    group_size: int = 1
    ranking_noise: float = 0.0
    num_ft_epochs: int | None = None
    ft_frequency: int | None = None
    reward_frequency: int | None = None
    ft_learning_rate: float = 0.1
    ft_batch_size: int = 256

    def __post_init__(self) -> None:
        if not callable(self.protocol):
            self._choose("protocol", rewards.PROTOCOLS)
        object.__setattr__(self, "agent_algo", AGENTS[agent_name(self.agent_algo)])
        self._choose("pruning_pattern", _PATTERNS)
        self._choose("pruning_method", _METHODS)
        if self.target_density is not None or self.protocol in rewards.NEED_A_TARGET:
            checks.shares(target_density=self.target_density)
        if self.reward_fn is not None and not callable(self.reward_fn):
            raise ValueError(f"`reward_fn` must be a function, got {self.reward_fn!r}.")
        ((low, high),) = checks.pairs("action_range", [self.action_range], "(0, 0.8)")
        checks.non_negative(low=low, high=high, ranking_noise=self.ranking_noise)
        if not low < high <= 1 or self.ranking_noise > 1:
            raise ValueError(
                "`action_range` must rise, and it and `ranking_noise` must lie within "
                f"0 and 1. Got {self.action_range} and {self.ranking_noise}."
            )
        if self.layers is not None:
            checks.lists(layers=self.layers)
        checks.integers(1, group_size=self.group_size, ft_batch_size=self.ft_batch_size)
        checks.optional_integers(0, num_ft_epochs=self.num_ft_epochs)
        checks.optional_integers(
            1, ft_frequency=self.ft_frequency, reward_frequency=self.reward_frequency
        )
        checks.non_negative(ft_learning_rate=self.ft_learning_rate)

    def _choose(self, field: str, known: Collection[str]) -> None:
        value = getattr(self, field)
        checks.choice(field, str(value).lower(), known)
        object.__setattr__(self, field, value.lower())

    @classmethod
    def of(cls, config: "AmcConfig | Mapping[str, Any]") -> "AmcConfig":
        """The config itself, or one from a dict of its fields."""
        if isinstance(config, AmcConfig):
            return config
        if not isinstance(config, Mapping):
            raise ValueError(
                f"`config` must be an `AmcConfig` or a dict, got {config!r}."
            )
        known = [field.name for field in dataclasses.fields(cls)]
        for name in config:
            checks.choice("setting", name, known)
        return cls(**config)

    @property
    def reconstructs(self) -> bool:
        """Whether the consumers of a pruned group are refitted."""
        return self.pruning_method == "fm-reconstruction"

    @property
    def reward(self) -> rewards.Reward:
        """The reward function."""
        if callable(self.protocol):
            return self.reward_fn or self.protocol
        return self.reward_fn or rewards.PROTOCOLS[self.protocol]


def agent_name(name: str) -> str:
    """An agent's key in `AGENTS`, from either of its names in any letter case."""
    for key, space in AGENTS.items():
        if str(name).lower() in (key, space.lower()):
            return key
    raise ValueError(checks.unknown("agent", name, AGENTS))
