"""Share a kernel's work among threads. Kernels release the GIL, so the threads use real cores."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

# Waking a thread costs about as much as this many multiply-adds.
WORTH_A_THREAD = 2_000_000


class Threads:
    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count)
        self._started: Future[object] | None = None

    def share[Result](
        self, job: Callable[[int, int, int], Result], items: int, work: float
    ) -> list[Result]:
        """Call `job(thread, first, stop)` on consecutive ranges that together cover `items`.

        `work` estimates the whole in multiply-adds; a small job stays on the calling thread.
        """
        parts = min(self.count, items, int(work // WORTH_A_THREAD))
        if parts <= 1:
            return [job(0, 0, items)]
        own, *others = enumerate(pairwise(items * part // parts for part in range(parts + 1)))
        futures = [self._pool.submit(job, thread, *bounds) for thread, bounds in others]
        return [job(0, *own[1]), *(future.result() for future in futures)]

    def in_order[Item, Result](
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """`map`, for large jobs. Whichever thread is free takes the next item."""
        return (self._pool.map if self.count > 1 and len(items) > 1 else map)(job, items)

    def start(self, job: Callable[[], object]) -> None:
        """Run `job` beside the caller's own work, if there is a core for it. `finish` waits for it.

        Only one runs at a time, which leaves the other threads free for whatever it shares out.
        """
        self.finish()
        if self.count > 1:
            self._started = self._pool.submit(job)
        else:
            job()

    def finish(self) -> None:
        started, self._started = self._started, None
        if started:
            started.result()

    def close(self) -> None:
        wait([self._started] if self._started else [])  # it may yet share work out
        self._pool.shutdown(cancel_futures=True)
