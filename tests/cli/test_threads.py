"""`pgrun.train` from several threads."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

from helpers import assert_same_run, posix_only
from hydra.experimental.callback import Callback

import pgrun

INSIDE, MAY_GO_ON = threading.Event(), threading.Event()


def test_four_threads_train_what_one_would(train):
    lines = ["", "num_seeds=2 cores=2", "-m seed=0,1", "-m seed=0,1 hydra/launcher=basic"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda line: train(f"episodes=64 {line}"), lines))
    alone = train("episodes=64")[0]
    for runs in results:
        assert all(run.status == "finished" for run in runs)
        assert_same_run(runs[0].directory, alone.directory)


class Waits(Callback):
    def on_run_start(self, config, **_):
        INSIDE.set()
        MAY_GO_ON.wait(60)


@posix_only
def test_a_child_forked_during_a_call_does_not_wait_for_it(train):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(train, "updates=1 +hydra.callbacks.waits._target_=test_threads.Waits")
        assert INSIDE.wait(60)
        child = multiprocessing.get_context("fork").Process(
            target=pgrun.train, args=(["--cfg", "job"],)
        )
        child.start()
        child.join(30)
        child.kill()
        MAY_GO_ON.set()
    assert child.exitcode == 0 and call.result()[0].status == "finished"
