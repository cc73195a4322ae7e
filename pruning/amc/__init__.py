"""AMC: He et al. 2018, "AutoML for Model Compression and Acceleration"."""

from unitprune.amc.agents import Agent, make_agent
from unitprune.amc.checkpoints import load_checkpoint
from unitprune.amc.config import AmcConfig
from unitprune.amc.env import AmcEnv, Episode
from unitprune.amc.rewards import Performance

__all__ = [
    "Agent",
    "AmcConfig",
    "AmcEnv",
    "Episode",
    "Performance",
    "load_checkpoint",
    "make_agent",
]
