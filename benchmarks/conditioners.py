"""Held-out log-likelihood a node and row, and time, under each conditioner, on a small graph and a wide one."""

import time

import numpy as np
from harness import use_one_core
from scale import many_nodes

import dcgl

if __name__ == "__main__":
    use_one_core()
    print(f"{'nodes':>6}{'conditioner':>13}{'log-likelihood':>16}{'CPU seconds':>13}")
    for size in (6, 60):
        model, table = many_nodes(size, rows=1000)
        for conditioner in ("linear", "network", "shared", "auto"):
            start = time.process_time()
            fit = dcgl.parse(model.replace(" <-", " ~ Normal <-"), conditioner=conditioner).fit(table)
            logliks = [node.heldout_loglik for node in fit.nodes[1:]]  # Reading the nodes fits them.
            seconds = time.process_time() - start
            print(f"{size:6}{conditioner:>13}{np.mean(logliks):16.4f}{seconds:13.1f}", flush=True)
