"""PPO in RLtools' C++, on its own Pendulum, with two 64×64 ReLU networks. It runs on one core.

It needs g++, and compiles once for each number of steps. Prints one JSON line.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import rltools

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300_000)
steps = parser.parse_args().steps

# RLtools takes a C++ environment as a folder with this header. Its wheel holds the Pendulum.
folder = Path(tempfile.gettempdir(), "rltools-peer")
if not folder.exists():
    folder.mkdir()
    (folder / "environment.h").write_text(
        "#include <rl_tools/rl/environments/pendulum/operations_cpu.h>\n"
        "namespace environments = rl_tools::rl::environments;\n"
        "template <typename Number, typename Index> using ENVIRONMENT_FACTORY =\n"
        "    environments::Pendulum<environments::pendulum::Specification<Number, Index>>;\n"
    )
settings = {
    "TOTAL_STEP_LIMIT": steps,
    "EPISODE_STEP_LIMIT": 200,
    "N_ENVIRONMENTS": 4,
    "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024,
    "BATCH_SIZE": 256,
    "N_EPOCHS": 2,
    "GAMMA": 0.9,
    "ACTION_ENTROPY_COEFFICIENT": 0.0,
}
pendulum = {"path": str(folder), "observation_dim": 3, "action_dim": 1}
ppo = rltools.PPO(pendulum, interface_name=f"peer_{steps}", enable_evaluation=False, **settings)
training, began, is_done = ppo.State(0), time.perf_counter(), False
while not is_done:
    is_done = training.step()
print(json.dumps({"steps": steps, "train_s": time.perf_counter() - began}))
