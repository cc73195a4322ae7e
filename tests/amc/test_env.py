import math

import gymnasium.utils.env_checker
import keras
import numpy as np
import pytest

import unitprune
from tests import zoo
from unitprune.amc import AmcConfig, AmcEnv, Performance, make_agent


def convnet():
    keras.utils.set_random_seed(0)
    return zoo.randomized(
        zoo.chain(
            (8, 8, 2),
            zoo.conv(10, "a", activation="relu"),
            zoo.conv(20, "b", strides=2, activation="relu"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(10, "relu", name="c"),
            keras.layers.Dense(7, name="out"),
        )
    )


def make(model=None, train=False, size=40, **config):
    model = model or convnet()
    data = zoo.batch(model, size)
    settings = {"target_density": 1, "agent_algo": "DDPG", **config}
    return AmcEnv(model, settings, data, data if train else None)


def play(env, actions):
    env.reset(seed=0)
    return [env.step([action]) for action in actions]


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric|not having a spec)")
@pytest.mark.parametrize(
    "agent", ["DDPG", "ClippedPPO-continuous", "ClippedPPO-discrete"]
)
def test_gymnasium_accepts_it(agent):
    env = make(agent_algo=agent, target_density=0.5, ranking_noise=0.5)

    gymnasium.utils.env_checker.check_env(env)

    assert env.steps_per_episode == 3
    assert "MACs" in env.render()


@pytest.mark.parametrize(("action", "achieved"), [(0.1, 0.5), (0.7, 0.7)])
def test_the_constraint_of_the_paper(action, achieved):
    env = make(target_density=0.5)

    play(env, [action])

    # Of 40,590 MACs, the first step can shrink 40,320 and later steps the other 270.
    # So it must remove at least (0.5 * 40,590 - 0.8 * 270) / 40,320 = 0.498.
    assert env.episode.achieved == [achieved]


def test_the_observations():
    env = make()
    a, b, c, out = 64 * 18 * 10, 16 * 90 * 20, 200, 70
    whole = a + b + c + out

    first, _ = env.reset()
    second, third, last = (step[0] for step in play(env, [0.5, 0.25, 0]))

    # The index, outputs, inputs, height, width, stride, kernel, weights and MACs.
    assert first == pytest.approx(
        [0, 0, 0, 1, 1, 0.5, 1, 0, 1, 0, (c + out) / whole, 0]
    )
    macs = (b + c - c - out) / (a + b - c - out)
    moving = [(a + b) / 2 / whole, out / whole, 0.5]
    assert second == pytest.approx([0.5, 1, 8 / 18, 1, 1, 1, 1, 1, macs, *moving])
    assert (third[-1], last[-1]) == (0.25, 0)
    np.testing.assert_array_equal(last[:9], third[:9])
    assert not np.shares_memory(third, last)


def test_constant_features_are_zero_and_residual_streams_are_skipped():
    env = make(zoo.MODELS["residual"]())

    assert env.layers == ["inner_0", "inner_1"]
    assert not play(env, [0])[0][0][1:9].any()
    assert make(zoo.MODELS["residual"](), layers=["inner_1", "outer_0"]).layers == [
        "a",
        "inner_1",
    ]


@pytest.mark.parametrize(
    ("agent", "actions", "achieved"),
    [
        ("DDPG", [np.float32([0.7]), [5], -1], [0.7, 0.8, 0]),
        ("ppo", [[0], [99], [-99]], [0.4, 0.8, 0]),
        ("ppo-discrete", [3, np.int64(9), np.array([0])], [0.3, 0.9, 0]),
    ],
)
def test_actions(agent, actions, achieved):
    env = make(agent_algo=agent)
    env.reset()

    steps = list(map(env.step, actions))

    assert env.episode.achieved == achieved
    assert [(s[1], s[2], s[4]) for s in steps[:2]] == [(0, False, {})] * 2
    assert steps[2][2]
    # The last action removed nothing, and the model is thinned all the same.
    assert env.shrink().get_layer("a").filters == round(10 * (1 - achieved[0]))


@pytest.mark.parametrize("name", ["convnet", "residual", "nested", "shared", "mlp"])
@pytest.mark.parametrize(("density", "group_size"), [(0.8, 2), (0.65, 1)])
def test_every_episode_meets_the_budget_by_a_recount(name, density, group_size):
    model = zoo.MODELS[name]()
    layers = [g.name for g in unitprune.analyze(model).groups if g.maskable]
    env = make(
        model,
        target_density=density,
        group_size=group_size,
        action_range=(0, 0.3),
        layers=layers,
        pruning_method="fm-reconstruction",
    )
    agent, before, (x, y) = (
        make_agent("random", env),
        model.get_weights(),
        zoo.batch(model, 40),
    )

    results = [agent.play().performance for _ in range(8)]

    narrow, whole = env.shrink(), unitprune.analyze(model).macs
    assert max(result.macs for result in results) <= density * whole
    assert (results[-1].macs, results[-1].full_macs) == (
        unitprune.analyze(narrow).macs,
        whole,
    )
    assert results[-1].top1 == pytest.approx(
        100 * np.mean(zoo.predict(narrow, x).argmax(1) == y)
    )
    assert all(
        (env.plan.widths[k] - len(v)) % group_size == 0
        for k, v in env.plan.keep.items()
    )
    assert all(map(np.array_equal, before, model.get_weights()))
    assert not unitprune.masks(model)


@pytest.mark.parametrize("pattern", ["filters", "channels"])
def test_ranking_is_by_mean_size_and_ties_remove_the_count(pattern):
    model = convnet()
    a, b = (np.abs(model.get_layer(name).kernel.numpy()) for name in "ab")
    scores = a.mean(axis=(0, 1, 2)) if pattern == "filters" else b.mean(axis=(0, 1, 3))
    for name in ("c", "out"):
        model.get_layer(name).kernel.assign(np.ones(model.get_layer(name).kernel.shape))
    env, noisy = (make(model, pruning_pattern=pattern, ranking_noise=x) for x in (0, 1))

    play(env, [0.5, 0, 0.3])
    play(noisy, [0.5, 0, 0.3])

    assert (
        env.plan.keep["a"]
        == tuple(np.sort(np.argsort(scores)[5:]))
        != noisy.plan.keep["a"]
    )
    assert len(env.plan.keep["c"]) == 7


@pytest.mark.parametrize("pattern", ["filters", "channels"])
def test_reconstruction_restores_copies_through_strides_biases_and_dense_layers(
    pattern,
):
    model = zoo.randomized(
        zoo.chain(
            (5, 5, 2),
            zoo.conv(6, "a", 1),
            zoo.conv(6, "b", 1, strides=2),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(3, name="out"),
        )
    )
    x, _ = zoo.batch(model)
    errors = []
    for method in ("fm-reconstruction", "l1-rank"):
        env = make(model, size=1000, pruning_method=method, pruning_pattern=pattern)
        play(env, [0.5, 0.5])
        errors.append(
            np.abs(zoo.predict(env.shrink(), x) - zoo.predict(model, x)).max()
        )

    assert errors[0] < 0.05 * errors[1]


@pytest.mark.parametrize(
    ("protocol", "macs", "reward"),
    [
        ("mac-constrained", 400, 0.8),
        ("accuracy-guaranteed", 400, -0.2 * math.log(400)),
        ("mac-constrained-experimental", 501, 1.8),
        ("mac-constrained-experimental", 600, -3.6),
        ("punish-agent", 500, 0.8),
        ("punish-agent", 600, -0.1),
        ("harmonic-mean", 400, 2 * 0.8 * 0.6 / 1.4),
        (lambda result: -result.loss, 400, -3),
    ],
)
def test_rewards(protocol, macs, reward):
    found = AmcConfig(0.5, protocol).reward(Performance(80, 90, 3, macs, 1000, 0.5))

    assert found == pytest.approx(reward)


def test_only_mac_constrained_adjusts_actions():
    env = make(target_density=0.5, protocol="punish-agent")

    *_, (_, reward, _, _, info) = play(env, [0, 0, 0])

    assert (reward, info["compress_ratio"]) == (-0.5, 100)


def test_fine_tuning_keeps_the_masks_and_is_undone_by_reset():
    env = make(train=True, num_ft_epochs=3, reward_frequency=2, ft_frequency=1)
    plain = make(reward_fn=lambda result: -result.loss)
    play(plain, [0.5] * 3)

    rewards = [step[1] for step in play(env, [0.5] * 3)]
    first = env.episode
    play(env, [0.5] * 3)

    assert rewards[0] == 0 < rewards[1]
    assert list(map(len, first.ft_top1)) == [3, 3]
    assert env.episode.performance == first.performance
    assert first.performance.loss < -plain.episode.reward
    assert (
        env.masked_model.structure.model.get_layer("a")
        .kernel.numpy()
        .any(axis=(0, 1, 2))
        .sum()
        == 5
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"target_density": 0.01}, r"cannot be reached: the least is 0\.03"),
        ({"target_density": None}, "`target_density` is the share"),
        ({"layers": ["aa"]}, "Unknown layer 'aa'"),
        ({"layers": ["out"]}, "model output"),
        ({"protocol": "best"}, "Unknown protocol"),
        ({"agent_algo": "sac"}, "Unknown agent"),
        ({"action_range": (0.5, 0.1)}, "must rise"),
        ({"num_ft_epochs": 1}, "need `train_data`"),
        ({"density": 1}, "Unknown setting"),
    ],
)
def test_bad_settings(config, message):
    with pytest.raises(ValueError, match=message):
        make(**config)


def test_bad_steps():
    env = make()
    env.reset()
    with pytest.raises(ValueError, match="one finite number"):
        env.step([math.nan])
    play(env, [0, 0, 0])
    with pytest.raises(ValueError, match=r"Call `reset\(\)`"):
        env.step([0])


def test_ddpg_stays_in_range_heats_up_for_the_count_and_stops_at_the_end():
    env = make(action_range=(0.2, 0.3))
    ddpg, random = (make_agent(name, env, 2) for name in ("ddpg", "random"))

    ours, theirs = (
        [agent.play().requested for _ in range(4)] for agent in (ddpg, random)
    )

    assert ours[:2] == theirs[:2]
    assert ours[2] != theirs[2]
    assert np.min(ours) >= 0.2 and np.max(ours) <= 0.3
    memory = ddpg.memory
    assert np.ptp(memory["rewards"].reshape(-1, 3), axis=1).max() == 0
    targets = ddpg.targets(
        memory["rewards"], memory["following"], memory["dones"]
    ).numpy()
    np.testing.assert_array_equal(targets == memory["rewards"], memory["dones"] == 1)


def test_ddpg_learns_where_the_reward_is():
    env = make(protocol=lambda result: -abs(result.density - 0.7))
    agent = make_agent("ddpg", env, 30)

    rewards = [agent.play().reward for _ in range(130)]

    assert np.mean(rewards[-20:]) > np.mean(rewards[:30]) / 2
