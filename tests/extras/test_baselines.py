import numpy as np
import pytest

from tests.amc.test_env import make
from unitprune.amc import make_agent
from unitprune.utils import storage


@pytest.mark.parametrize("name", ["td3", "ppo", "ppo-discrete"])
def test_an_agent_learns_and_resumes(name, tmp_path):
    env = make(agent_algo=name, protocol=lambda result: 10 * result.density)
    options = {} if name == "td3" else {"rollout_steps": 30}
    agent, resumed = (make_agent(name, env, 10, **options) for _ in range(2))
    rewards = [agent.play().reward for _ in range(25)]
    storage.save_state(tmp_path / "state.npz", agent.get_state())

    resumed.set_state(storage.load_state(tmp_path / "state.npz"))

    ours, theirs = ([x.play().requested for _ in range(12)] for x in (agent, resumed))
    assert ours == theirs
    later = [agent.play().reward for _ in range(250)]
    assert np.mean(later[-50:]) > np.mean(rewards[:10]) + 0.5
