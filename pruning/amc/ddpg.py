"""AMC's variant of DDPG (Lillicrap et al. 2016), in Keras."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unitprune.amc.agents import Agent, State
from unitprune.amc.env import AmcEnv

_HIDDEN = 300
_BATCH = 64
_ACTOR_RATE = 1e-4
_CRITIC_RATE = 1e-3
_TAU = 0.01  # How far the target networks move at each update.
_BASELINE_RATE = 0.5


class Ddpg(Agent):
    """Every transition holds its episode's final reward, less a moving baseline."""

    def __init__(self, env: AmcEnv, heatup_episodes: int, seed: int) -> None:
        super().__init__(env, heatup_episodes, seed)
        self._actor, self._target_actor = (self._make_actor() for _ in range(2))
        self._critic, self._target_critic = (self._make_critic() for _ in range(2))
        self._actor_optimizer = keras.optimizers.Adam(_ACTOR_RATE)
        self._actor_optimizer.build(self._actor.weights)
        self._critic_optimizer = keras.optimizers.Adam(_CRITIC_RATE)
        self._critic_optimizer.build(self._critic.weights)
        self._baseline = np.nan
        self._policy = tf.function(self._actor, autograph=False)
        self._update = tf.function(self._step, autograph=False)

    def _dense(self, number: int, units: int, activation: str | None = None) -> Any:
        initializer = keras.initializers.GlorotUniform((self.seed + number) % 2**31)
        return keras.layers.Dense(
            units, activation, kernel_initializer=initializer, dtype="float32"
        )

    def _make_actor(self) -> keras.Model:
        low, high = self.env.config.action_range
        x = state = keras.Input(self.env.observation_space.shape)
        for number in range(2):
            x = self._dense(number, _HIDDEN, "relu")(x)
        return keras.Model(state, low + (high - low) * self._dense(2, 1, "sigmoid")(x))

    def _make_critic(self) -> keras.Model:
        state, action = keras.Input(self.env.observation_space.shape), keras.Input((1,))
        x = keras.ops.relu(
            self._dense(3, _HIDDEN)(state) + self._dense(4, _HIDDEN)(action)
        )
        return keras.Model(
            [state, action], self._dense(6, 1)(self._dense(5, _HIDDEN, "relu")(x))
        )

    def _act(self, observation: np.ndarray, rng: np.random.Generator) -> float:
        if self._heating_up:
            return super()._act(observation, rng)
        return self._explore(self._policy(observation[None]).numpy().item(), rng)

    def _learn(self, steps: State, rng: np.random.Generator) -> None:
        count = len(steps["rewards"])
        final = np.full_like(steps["rewards"], steps["rewards"][-1])
        self._remember(
            {**steps, "rewards": final}, max(self.heatup_episodes * count, _BATCH)
        )
        for _ in range(0 if self._heating_up else count):
            rows = rng.integers(len(self.memory["rewards"]), size=_BATCH)
            batch = {name: x[rows] for name, x in self.memory.items()}
            mean = float(batch["rewards"].mean())
            before = mean if np.isnan(self._baseline) else self._baseline
            self._baseline = before + _BASELINE_RATE * (mean - before)
            self._update(
                **{**batch, "rewards": batch["rewards"] - np.float32(self._baseline)}
            )

    def targets(self, rewards: Any, following: Any, dones: Any) -> tf.Tensor:
        """The values that the critic should give. Nothing follows a last step."""
        following = tf.convert_to_tensor(following)
        later = self._target_critic([following, self._target_actor(following)])
        return rewards + (1 - dones) * later

    def _step(
        self, observations: Any, actions: Any, rewards: Any, following: Any, dones: Any
    ) -> None:
        actor, critic = self._actor, self._critic
        targets = self.targets(rewards, following, dones)
        with tf.GradientTape() as tape:
            error = tf.reduce_mean(tf.square(critic([observations, actions]) - targets))
        self._critic_optimizer.apply(
            tape.gradient(error, critic.weights), critic.weights
        )
        with tf.GradientTape() as tape:
            cost = -tf.reduce_mean(critic([observations, actor(observations)]))
        self._actor_optimizer.apply(tape.gradient(cost, actor.weights), actor.weights)
        for net, target in ((actor, self._target_actor), (critic, self._target_critic)):
            for weight, slow in zip(net.weights, target.weights, strict=True):
                slow.assign(slow + _TAU * (weight - slow))

    @property
    def _variables(self) -> dict[str, keras.Variable]:
        nets = self._actor, self._critic, self._target_actor, self._target_critic
        optimizers = self._actor_optimizer, self._critic_optimizer
        variables = [v for owner in (*nets, *optimizers) for v in owner.variables]
        return {f"variable/{index}": v for index, v in enumerate(variables)}

    def get_state(self) -> State:
        values = {name: variable.numpy() for name, variable in self._variables.items()}
        return {**super().get_state(), **values, "baseline": np.array(self._baseline)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self._baseline = float(state["baseline"])
        for name, variable in self._variables.items():
            variable.assign(state[name])
