"""A map that runs here, over this machine's cores or over a Dask cluster, and gives the same numbers in each case."""

import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import islice
from threading import current_thread, main_thread
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[str, float], None]
"""Told what is being done, and what share of it is done."""

# An idle thread of torch spins while it waits. By default it does so for long enough that two programs on the same
# cores each run ten times slower. The setting is read when torch is imported, which dcgl does after this.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "4000")
# With this, torch asks Linux for huge pages, as numpy does. It saves most of the page faults on a long table.
if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

MAX_JOBS = 256
CONNECT_SECONDS = 3
WORKER_SECONDS = 20
"""How long to wait for a cluster that has no worker."""


class WorkersError(Exception):
    """The workers cannot be reached, or cannot do the work."""


@dataclass(frozen=True)
class Local:
    """A callback, such as a progress bar's, that stays behind when its holder is sent to a worker."""

    function: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self.function:
            self.function(*arguments)

    def __reduce__(self) -> tuple[type["Local"], tuple[()]]:
        return Local, ()


class LocalCache(dict[Any, Any]):
    """Work that can be done again, and that stays behind when its holder is sent to a worker."""

    def __reduce__(self) -> tuple[type["LocalCache"], tuple[()]]:
        return LocalCache, ()


@dataclass(frozen=True)
class _Pool:
    size: int
    run: Callable[[bytes, list[bytes]], Any]
    """Generates None once the work has begun, and then a pickled function's outcome for each pickled item, in order."""


_pool: ContextVar[_Pool | None] = ContextVar("pool", default=None)


@contextmanager
def workers(jobs: int = 1, scheduler: str | None = None) -> Iterator[None]:
    """Within the block, dcgl spreads its work over `jobs` processes, or over the Dask cluster at `scheduler`."""
    if not 1 <= jobs <= MAX_JOBS:
        raise ValueError(f"jobs must be from 1 to {MAX_JOBS}")
    if scheduler is None:
        with _using(_Pool(jobs, partial(_on_cores, jobs)) if jobs > 1 else None):
            yield
        return
    with _connected(scheduler) as client:
        size = max(2, sum(client.nthreads().values()))
        with _using(_Pool(size, partial(_on_cluster, client, size))):
            yield


def worker_count() -> int:
    """How many items `spread` can work on at once."""
    pool = _pool.get()
    return pool.size if pool else 1


def spread(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`. The function, a module's own or a `partial` of one, the items and the results must pickle.

    A result may depend on nothing but the function and its item, since a lost one is computed again.
    """
    pool = _pool.get()
    if pool is None or len(items := list(items)) < 2:
        yield from map(function, items)
        return
    with _begun(pool, function, items) as results:
        yield from results


@contextmanager
def importing(module: str) -> Iterator[None]:
    """A block during which the workers import a module, so that they need not do so after the caller has."""
    if (pool := _pool.get()) is None:
        yield
        return
    with _begun(pool, _import, [module] * pool.size) as results:
        yield
        deque(results)


def parallel_map(function: Callable[[T], R], items: Callable[[], Iterable[T]]) -> Iterator[R]:
    """As `map`, with one task for each worker, since the function travels with every task. Items need not pickle."""
    tasks = sum(1 for _ in islice(items(), worker_count())) if worker_count() > 1 else 1
    if tasks == 1:
        return map(function, items())
    results = list(spread(partial(_every_nth, function, items, tasks), range(tasks)))
    return (results[index % tasks][index // tasks] for index in range(sum(map(len, results))))


@contextmanager
def _begun(pool: _Pool, function: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[R]]:
    """Starts `function` on the items in the workers, and gives the results to come. An exit cancels the rest."""
    torch = sys.modules.get("torch")
    task = torch and (torch.get_num_threads(), torch.is_grad_enabled()), pickle.dumps(function)
    with closing(pool.run(pickle.dumps(task), [pickle.dumps(item) for item in items])) as outcomes:
        next(outcomes)
        yield map(pickle.loads, outcomes)


def _import(module: str) -> None:
    import_module(module)


def _every_nth(function: Callable[[T], R], items: Callable[[], Iterable[T]], step: int, start: int) -> list[R]:
    return [*map(function, islice(items(), start, None, step))]


@contextmanager
def _using(pool: _Pool | None) -> Iterator[None]:
    token = _pool.set(pool)
    try:
        yield
    finally:
        _pool.reset(token)


def _perform(task: bytes, item: bytes) -> bytes:
    """The order of a sum depends on the number of threads, so a worker takes the caller's."""
    settings, function = pickle.loads(task)
    if settings:
        torch = import_module("torch")
        torch.set_num_threads(settings[0])
        torch.set_grad_enabled(settings[1])
    return pickle.dumps(Context().run(pickle.loads(function), pickle.loads(item)))


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Ctrl-C reaches every process of the terminal. Those that start in this block leave it to their parent."""
    if current_thread() is not main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _on_cores(jobs: int, task: bytes, items: list[bytes]) -> Iterator[bytes | None]:
    import warnings
    from concurrent.futures import BrokenExecutor

    from joblib import Parallel, delayed

    with _ignoring_interrupts():
        outcomes = Parallel(jobs, return_as="generator")(delayed(_perform)(task, item) for item in items)
    try:
        yield None
        for outcome in outcomes:  # noqa: UP028 (closing it is left to the last clause)
            yield outcome
    except BrokenExecutor:
        raise WorkersError("a worker process was killed; if memory ran out, try fewer jobs") from None
    finally:
        with warnings.catch_warnings(action="ignore"):
            outcomes.close()


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    if not address.strip():
        raise WorkersError("the scheduler's address is empty")
    try:
        import dask
        import distributed
    except ImportError:
        raise WorkersError("a cluster needs Dask: pip install 'dcgl[cluster]'") from None
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as failure:
            why = str(failure.__cause__ or failure).rpartition(">: ")[2]
            raise WorkersError(f"cannot reach a Dask scheduler at {address}: {why}") from None
        with client:
            _require_workers(client)
            _require_version(client)
            yield client


def _require_version(client: Any) -> None:
    from importlib.metadata import version

    for worker, found in client.run(version, "dcgl", on_error="return").items():
        if found != version("dcgl"):
            has = f"dcgl {found}" if isinstance(found, str) else "no dcgl"
            raise WorkersError(f"the worker at {worker} has {has}; install dcgl {version('dcgl')} there")


def _require_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=WORKER_SECONDS)
    except TimeoutError:
        raise WorkersError(f"the Dask cluster has had no worker for {WORKER_SECONDS} seconds") from None


def _on_cluster(client: Any, size: int, task: bytes, items: list[bytes]) -> Iterator[bytes | None]:
    """Each item goes with its own copy of the task, a few at a time, so that no worker waits on one that has died."""
    from concurrent.futures import CancelledError

    from distributed import KilledWorker

    unsent = (client.submit(_perform, task, item, key=f"dcgl-{os.urandom(8).hex()}") for item in items)
    try:
        sent = deque(islice(unsent, 3 * size))
        yield None
        while sent:
            with suppress(TimeoutError):
                sent[0].exception(timeout=1)
            if sent[0].done():
                sent.extend(islice(unsent, 1))
                yield sent.popleft().result()
            else:
                _require_workers(client)
    except KilledWorker:
        raise WorkersError("worker after worker died on the same task; they may lack memory") from None
    except (CancelledError, OSError):
        raise WorkersError("the connection to the Dask scheduler was lost") from None
