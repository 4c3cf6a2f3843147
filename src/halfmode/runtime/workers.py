"""A parallel map in bounded memory, on local threads or a Dask cluster."""

import ctypes
import os
import platform
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Protocol

from halfmode.runtime.errors import InputError
from halfmode.runtime.output_reservations import with_current_reservations

CONNECT_TIMEOUT_SECONDS = 20
# The scheduler is asked for its thread count at most this often, since each request is a network round trip.
THREAD_COUNT_INTERVAL_SECONDS = 1.0
# A Dask task costs about 8 ms, so items that are faster than this are sent in batches of about this duration.
BATCH_SECONDS = 0.2
MAX_BATCH_SIZE = 100
_DASK_DEFAULT_TRIM_THRESHOLD = "65536"
# Parameters of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def resolve_thread_count(threads: int | None) -> int:
    """Return `threads`, or if it is None the number of CPUs available to this process."""
    if threads is None:
        return os.process_cpu_count() or 1
    if threads < 1:
        raise InputError(f"threads is {threads}; it must be at least 1")
    return threads


@dataclass(frozen=True)
class Workers:
    """An executor: `threads` local threads, or else `scheduler`, a Dask `Client` or its address."""

    threads: int | None = None
    scheduler: Any = None

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], *, ordered: bool = True
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item. At most two tasks per thread are pending, which bounds the memory.

        If not `ordered`, results are yielded as they complete, so that a slow task leaves no other worker idle. For a
        Dask cluster, `function` must be picklable.
        """
        function = with_current_reservations(function)
        with ExitStack() as stack:
            if self.scheduler is None:
                thread_count = resolve_thread_count(self.threads)
                if thread_count == 1:
                    yield from map(function, items)
                    return
                pool = ThreadPoolExecutor(thread_count)
                stack.callback(pool.shutdown, cancel_futures=True)
                yield from _iterate_results(partial(pool.submit, function), items, lambda: thread_count, ordered)
            else:
                client = self._get_client(stack)
                function = partial(_call_on_dask_worker, function)
                submit, get_thread_count = partial(client.submit, pure=False), _create_thread_counter(client)
                if ordered:
                    yield from _iterate_results(partial(submit, function), items, get_thread_count, ordered)
                else:
                    submit_batch = partial(submit, partial(_run_batch, function))
                    yield from _iterate_batched_results(submit_batch, items, get_thread_count)

    def _get_client(self, stack: ExitStack) -> Any:
        """Return the Dask client. If `scheduler` is an address, connect to it until `stack` closes."""
        if not isinstance(self.scheduler, str):
            return self.scheduler
        try:
            from distributed import Client
        except ImportError:
            raise InputError("scheduler requires Dask; install halfmode with the extra 'cluster'") from None
        try:
            client = Client(self.scheduler, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot connect to a Dask scheduler at {self.scheduler} ({error})") from error
        return stack.enter_context(client)


def _call_on_dask_worker[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    _restore_malloc_thresholds()
    return function(item)


@cache
def _restore_malloc_thresholds() -> None:
    """Undo Dask's default `MALLOC_TRIM_THRESHOLD_`, which makes a lens fit or scan 1.3 to 1.5 times slower.

    With that variable set, glibc stops adapting its thresholds and maps every array above 128 kB afresh, at one page
    fault per 4 kB. The values set here are the largest that it adapts to by itself.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASK_DEFAULT_TRIM_THRESHOLD and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def _create_thread_counter(client: Any) -> Callable[[], int]:
    """Return a function that gives the Dask cluster's thread count, which changes as workers join and leave."""

    @lru_cache(1)
    def request_thread_count(_interval_index: float) -> int:
        return max(1, sum(client.nthreads().values()))

    return lambda: request_thread_count(time.monotonic() // THREAD_COUNT_INTERVAL_SECONDS)


class _Future[Result](Protocol):
    """The interface shared by `concurrent.futures` and Dask futures."""

    def result(self) -> Result: ...

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None: ...


def _iterate_results[Item, Result](
    submit: Callable[[Item], _Future[Result]], items: Iterable[Item], get_thread_count: Callable[[], int], ordered: bool
) -> Iterator[Result]:
    # A future enters the queue when it is submitted if `ordered`, and otherwise when it completes.
    queue: SimpleQueue[_Future[Result]] = SimpleQueue()
    pending: set[_Future[Result]] = set()

    def get_next_result() -> Result:
        future = queue.get()
        pending.remove(future)
        return future.result()

    for item in items:
        pending.add(future := submit(item))
        if ordered:
            queue.put(future)
        else:
            future.add_done_callback(queue.put)
        while len(pending) > 2 * get_thread_count():
            yield get_next_result()
    while pending:
        yield get_next_result()


def _run_batch[Item, Result](
    function: Callable[[Item], Result], batch: list[Item]
) -> tuple[list[Result], list[Item], float]:
    """Return the results, the items that were not started within twice `BATCH_SECONDS`, and the elapsed seconds."""
    start, results = time.perf_counter(), []
    for item in batch:
        results.append(function(item))
        if time.perf_counter() - start > 2 * BATCH_SECONDS:
            break
    return results, batch[len(results) :], time.perf_counter() - start


def _iterate_batched_results[Item, Result](
    submit_batch: Callable[[list[Item]], _Future[tuple[list[Result], list[Item], float]]],
    items: Iterable[Item],
    get_thread_count: Callable[[], int],
) -> Iterator[Result]:
    """Yield results as their batches complete. A batch's size follows the speed of the last one.

    Items that `_run_batch` returns are submitted again, so slow items after fast ones still reach every worker.
    """
    new_items, batch_size = iter(items), 1
    returned_items: deque[Item] = deque()

    def take_batch() -> list[Item]:
        batch = [returned_items.popleft() for _ in range(min(batch_size, len(returned_items)))]
        return batch or list(islice(new_items, batch_size))

    while True:
        for results, unstarted, seconds in _iterate_results(
            submit_batch, iter(take_batch, []), get_thread_count, False
        ):
            returned_items.extend(unstarted)
            batch_size = max(1, min(int(len(results) * BATCH_SECONDS / max(seconds, 1e-6)), MAX_BATCH_SIZE))
            yield from results
        if not returned_items:
            return
