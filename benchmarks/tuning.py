"""What does `pgrun tune env.id=…` reach, and how long does it take? Give task names or Gymnasium ids.

On the tasks of `tasks/`, 0 is random play and 1 is a rule written for the task.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from defaults import MODULES, TASKS
from timing import PGRUN, timed

OF_GYMNASIUM = ["MountainCar-v0", "MountainCarContinuous-v0", "LunarLander-v3", "Swimmer-v5"]


def main() -> None:
    homes = {task: name for name, module in MODULES.items() for task in module.MARKS}
    for task in sys.argv[1:] or [*MODULES["everyday_tasks"].MARKS, *OF_GYMNASIUM]:
        env_id = f"{homes[task]}:{task}-v0" if task in homes else task
        at_random, of_rule = MODULES[homes[task]].MARKS[task] if task in homes else (0, 1)
        with tempfile.TemporaryDirectory() as folder:
            command = [PGRUN, "tune", f"env.id={env_id}", "plot=false", "output_dir=out"]
            seconds, printed = timed(command, folder, PYTHONPATH=TASKS)
            print(f"{task}: {seconds:.0f} s")
            for name in ("best", "untuned"):
                paths = sorted(Path(folder, "out", name).rglob("summary.json"))
                returns = np.array([json.loads(path.read_text())["final_return"] for path in paths])
                scores = (returns - at_random) / (of_rule - at_random)
                print(f"  {name:8}", *(f"{score:.4g}" for score in scores))
            print(printed[printed.rindex("Tuned  ") : printed.rindex("To rerun")], flush=True)


if __name__ == "__main__":
    main()
