"""Runs causal-learn's PC or GES on a saved table, for discovery.py. Usage: discovery_peers.py pc|ges TABLE.npy DISCRETE

Prints the graph and the CPU seconds of the search. Both have their default settings, with the chi-squared test and the
BDeu score if the table is discrete.
"""

import json
import sys
import time

import numpy as np
from causallearn.search.ConstraintBased.PC import pc
from causallearn.search.ScoreBased.GES import ges

method, table, discrete = sys.argv[1], np.load(sys.argv[2]), sys.argv[3] == "True"
start = time.process_time()
if method == "pc":
    ends = pc(table, indep_test="chisq" if discrete else "fisherz", show_progress=False).G.graph
else:
    ends = ges(table, score_func="local_score_BDeu" if discrete else "local_score_BIC")["G"].graph
# -1 is a tail and 1 a head, at the row's node. An edge with two heads counts as open.
marks = (ends == -1) | ((ends == 1) & (ends.T == 1))
print(json.dumps({"marks": marks.tolist(), "seconds": time.process_time() - start}))
