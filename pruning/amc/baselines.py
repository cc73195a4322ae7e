"""TD3 and PPO from Stable-Baselines3, driven episode by episode so as to resume."""

import io
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common import buffers, logger

from unitprune.amc.agents import Agent, State
from unitprune.amc.env import AmcEnv

_MEMORY_CAPACITY = 1_000_000
_TD3_BATCH = 100
_PPO_CLIP, _PPO_CLIP_STEPS, _PPO_LAMBDA = 0.2, 1e6, 0.95


class _Baseline(Agent):
    """An agent around a Stable-Baselines3 algorithm."""

    algorithm: Any

    def _start(self, kind: Any, **settings: Any) -> None:
        self.algorithm = kind(
            "MlpPolicy", self.env, gamma=1, device="cpu", seed=self.seed, **settings
        )
        self.algorithm.set_logger(logger.Logger(None, []))

    def _seed(self, rng: np.random.Generator) -> None:
        seed = int(rng.integers(2**31))
        torch.manual_seed(seed)
        np.random.seed(seed)  # Its buffers draw from NumPy's global state.

    def get_state(self) -> State:
        file = io.BytesIO()
        torch.save(self.algorithm.get_parameters(), file)
        return {
            **super().get_state(),
            "parameters": np.frombuffer(file.getvalue(), np.uint8),
            "updates": np.array(self.algorithm._n_updates),
        }

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        file = io.BytesIO(state["parameters"].tobytes())
        self.algorithm.set_parameters(torch.load(file, weights_only=True))
        self.algorithm._n_updates = int(state["updates"])


class Td3(_Baseline):
    """TD3 (Fujimoto et al. 2018), with one update for each transition."""

    def __init__(self, env: AmcEnv, heatup_episodes: int, seed: int) -> None:
        super().__init__(env, heatup_episodes, seed)
        self._start(
            stable_baselines3.TD3,
            learning_rate=1e-3,
            buffer_size=_MEMORY_CAPACITY,
            tau=0.005,
            policy_delay=2,
            target_policy_noise=0.2,
            target_noise_clip=0.5,
            policy_kwargs={"net_arch": [400, 300]},
        )

    def _act(self, observation: np.ndarray, rng: np.random.Generator) -> float:
        if self._heating_up:
            return super()._act(observation, rng)
        return self._explore(
            self.algorithm.predict(observation, deterministic=True)[0].item(), rng
        )

    def _learn(self, steps: State, rng: np.random.Generator) -> None:
        self._remember(steps, _MEMORY_CAPACITY)
        self._fill(steps)
        if not self._heating_up:
            self._seed(rng)
            self.algorithm.train(len(steps["rewards"]), _TD3_BATCH)

    def _fill(self, steps: State) -> None:
        for row in range(len(steps.get("rewards", ()))):
            x = {name: values[row] for name, values in steps.items()}
            action = self.algorithm.policy.scale_action(x["actions"])
            self.algorithm.replay_buffer.add(
                x["observations"],
                x["following"],
                action,
                x["rewards"],
                x["dones"],
                [{}],
            )

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self.algorithm.replay_buffer.reset()
        self._fill(self.memory)


class Ppo(_Baseline):
    """Clipped PPO (Schulman et al. 2017). It has no heat-up.

    It learns once it has `rollout_steps`, from whole episodes. Observations are
    normalised by the moments of the earlier rollouts.
    """

    def __init__(
        self, env: AmcEnv, heatup_episodes: int, seed: int, rollout_steps: int = 1024
    ) -> None:
        super().__init__(env, heatup_episodes, seed)
        self._rollout_steps = rollout_steps
        # The count, sum and sum of squares of each feature. They start as one draw.
        self._sums = np.array([[1.0], [0.0], [1.0]]).repeat(12, axis=1)
        self._start(
            stable_baselines3.PPO,
            learning_rate=1e-4,
            batch_size=64,
            n_epochs=10,
            gae_lambda=_PPO_LAMBDA,
            ent_coef=0,
            clip_range=self._clip,
            policy_kwargs={"net_arch": [64, 64], "optimizer_kwargs": {"eps": 1e-5}},
        )

    def _clip(self, progress: float) -> float:
        steps = self.episodes * self.env.steps_per_episode
        return _PPO_CLIP * max(0, 1 - steps / _PPO_CLIP_STEPS)

    def _normalised(self, observations: np.ndarray) -> torch.Tensor:
        mean, square = self._sums[1:] / self._sums[0]
        deviation = np.sqrt(np.maximum(square - mean**2, 0) + 1e-8)
        return torch.as_tensor((observations - mean) / deviation, dtype=torch.float32)

    def _act(self, observation: np.ndarray, rng: np.random.Generator) -> float:
        self._seed(rng)
        with torch.no_grad():
            return self.algorithm.policy(self._normalised(observation[None]))[0].item()

    def _learn(self, steps: State, rng: np.random.Generator) -> None:
        self._remember(steps, _MEMORY_CAPACITY)
        if len(self.memory["rewards"]) < self._rollout_steps:
            return
        self._seed(rng)
        self.algorithm.rollout_buffer = self._rollout()
        self.algorithm.train()
        seen = self.memory["observations"].astype(float)
        self._sums += [(seen**power).sum(axis=0) for power in range(3)]
        self.memory = {}

    def _rollout(self) -> buffers.RolloutBuffer:
        memory, env = self.memory, self.env
        observations = self._normalised(memory["observations"])
        actions = torch.as_tensor(memory["actions"])
        if isinstance(env.action_space, gymnasium.spaces.Discrete):
            actions = actions.long().flatten()
        with torch.no_grad():
            values, log_probabilities, _ = self.algorithm.policy.evaluate_actions(
                observations, actions
            )
        rollout = buffers.RolloutBuffer(
            len(actions),
            env.observation_space,
            env.action_space,
            "cpu",
            gae_lambda=_PPO_LAMBDA,
            gamma=1,
        )
        starts = np.roll(memory["dones"], 1, axis=0)
        for row, x in enumerate(observations.numpy()):
            rollout.add(
                x,
                memory["actions"][row],
                memory["rewards"][row],
                starts[row],
                values[row],
                log_probabilities[row],
            )
        rollout.compute_returns_and_advantage(torch.zeros(1), np.ones(1))
        return rollout

    def get_state(self) -> State:
        return {**super().get_state(), "sums": self._sums}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self._sums = state["sums"]
