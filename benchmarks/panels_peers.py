"""Prints a peer's effect on the treated, and its standard error. Usage: panels_peers.py PEER TABLE"""

import sys

import pandas as pd

if __name__ == "__main__":
    peer, table = sys.argv[1], pd.read_csv(sys.argv[2])
    if peer.startswith("csdid"):
        from csdid.att_gt import ATTgt

        fit = ATTgt("y", "period", "id", "first", table, control_group="notyettreated").fit(bstrap=peer == "csdid")
        overall = fit.aggte("simple").atte
        print(overall["overall_att"], overall["overall_se"])
    else:
        import pyfixest

        # Its did2s would need 93 GB for an indicator of each unit.
        fit = pyfixest.event_study(table, "y", "id", "period", "first", estimator="saturated")
        print(fit.aggregate())
