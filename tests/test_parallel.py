"""Work over the cores and over a cluster gives the numbers of a local run."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dcgl import parallel
from dcgl.parallel import spread, workers

MODEL = """
data "d.csv"
set width = 4
set draws = 64
node kind, x
node y ~ Normal <- x, kind with conditioner = network
query curve = E(y | do(x = v)) for v in -1..1
query draws = sample(kind, y) with draws = 5
query each = E(y[x = v] | r) for r in rows() for v in 0..9
query never = E(y | x > 1, x < 0, y > 0)
"""


def die_once(marker, number):
    """Ends the worker that is first to get 3, as the system would if memory ran out."""
    if number == 3 and not marker.exists():
        marker.touch()
        time.sleep(1)  # Dask would spend 30 seconds on a result that it was fetching just then.
        os.kill(os.getpid(), signal.SIGKILL)
    return number**2, os.getpid()


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, worker_dashboard_address="127.0.0.1:0", **options
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def run(cli):
    rng = np.random.default_rng(0)
    x, kind = rng.normal(size=80), rng.choice(["p", "q"], 80)
    pd.DataFrame({"kind": kind, "x": x, "y": x**2 + rng.normal(size=80)}).to_csv("d.csv", index=False)
    Path("m.dcg").write_text(MODEL)
    return partial(cli, "run", "m.dcg", "--json", "--no-cache")


def test_jobs_give_the_same_output(run, monkeypatch):
    local, shared = run(), []
    assert [len(query["results"]) for query in local.json["queries"]] == [3, 1, 800, 0]
    monkeypatch.setattr("dcgl.engine.plug_in.MIN_PARALLEL_WORK", 1)
    monkeypatch.setattr("dcgl.parallel.spread", lambda *work: shared.append(work) or spread(*work))
    assert run("--jobs", 2).stdout == local.stdout
    assert shared, "the points of the sweep over rows went to the workers"


def test_jobs_share_out_the_chunks_of_a_long_sweep(run, monkeypatch):
    monkeypatch.setattr("dcgl.engine.chunks.CHUNK_POINTS", 50)
    local, shared = run(), []
    monkeypatch.setattr("dcgl.parallel.spread", lambda *work: shared.append(work) or spread(*work))
    assert run("--jobs", 2).stdout == local.stdout
    assert shared


def test_workers_import_while_the_caller_goes_on(tmp_path):
    (tmp_path / "marking.py").write_text("open(__file__ + '.done', 'w').close()")
    script = (
        "import os, time; from dcgl.parallel import *\n"
        "with workers(2), importing('marking'):\n"
        "    while not os.path.exists('marking.py.done'): time.sleep(0.02)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=60, check=True)


def test_large_systems_are_solved_after_the_number_of_threads_is_set():
    """As every worker sets it. From then on, torch's LU fails or hangs on a batch of large matrices."""
    script = (
        "import torch; from dcgl.estimation.mestimator import solve; torch.set_num_threads(2)\n"
        "roots, steps = torch.randn(5, 260, 600).double(), torch.randn(5, 1, 260).double()\n"
        "assert torch.allclose(solve(roots @ roots.mT, steps @ roots @ roots.mT), steps, atol=1e-6)"
    )
    subprocess.run([sys.executable, "-c", script], timeout=60, check=True)


def test_an_error_in_the_table_ends_workers_that_are_starting(run):
    Path("d.csv").write_text("kind,x\np,1\n")
    result = run("--jobs", 2)
    assert (result.exit_code, result.json["diagnostics"][0]["code"]) == (1, "unknown-column")


def test_a_killed_job_is_an_error(tmp_path):
    with pytest.raises(parallel.WorkersError, match="was killed"), workers(2):
        list(spread(partial(die_once, tmp_path / "died"), range(6)))


def test_a_cluster_does_again_what_a_killed_worker_held(scheduler, tmp_path):
    with workers(scheduler=scheduler):
        squares, processes = zip(*spread(partial(die_once, tmp_path / "died"), range(8)), strict=True)
    assert (list(squares), (tmp_path / "died").exists()) == ([number**2 for number in range(8)], True)
    assert os.getpid() not in processes


def test_a_cluster_gives_the_same_output(scheduler, run):
    assert run("--scheduler", scheduler).stdout == run().stdout


def test_an_unreachable_scheduler_is_an_error(run, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(parallel, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        result = run("--scheduler", address)
    assert result.exit_code == 1
    assert f"cannot reach a Dask scheduler at {address}" in result.json["diagnostics"][0]["message"]


def test_without_dask_the_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "dcgl[cluster]" in run("--scheduler", "unused").stderr


def test_jobs_and_a_scheduler_together_are_a_wrong_call(run):
    assert run("--jobs", 2, "--scheduler", "unused").exit_code == 2


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_ctrl_c_ends_the_jobs():
    script = (
        "import signal, time; from dcgl.parallel import *\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # A job in the background starts out deaf.
        "try:\n"
        "    with workers(2): [print(flush=True) for _ in spread(time.sleep, [0.5, 0.5, 100, 100])]\n"
        "except KeyboardInterrupt: print('stopped')"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as process:
        process.stdout.readline(), process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        # The pipes close only when every worker has ended too.
        output, errors = process.communicate(timeout=60)
    assert (output, "Traceback" in errors) == ("stopped\n", False)
