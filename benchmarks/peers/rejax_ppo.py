"""PPO in Rejax, on gymnax's Pendulum: one compiled program for all seeds.

Prints one JSON line. Its training time leaves out compiling.
"""

import argparse
import json
import time

import jax
import rejax

STEPS = 300_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=16)
seeds = parser.parse_args().seeds

settings = {
    "total_timesteps": STEPS,
    "eval_freq": STEPS,
    "num_envs": 16,
    "num_steps": 128,
    "num_epochs": 5,
    "num_minibatches": 8,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "normalize_observations": True,
    "agent_kwargs": {"activation": "tanh"},
}
ppo = rejax.PPO.create(env="Pendulum-v1", **settings)
keys = jax.random.split(jax.random.PRNGKey(0), seeds)
program = jax.jit(jax.vmap(ppo.train)).lower(keys).compile()
began = time.perf_counter()
_, (_, returns) = jax.block_until_ready(program(keys))
seconds = time.perf_counter() - began
print(json.dumps({"steps": STEPS * seeds, "train_s": seconds, "score": float(returns[:, -1].mean())}))
