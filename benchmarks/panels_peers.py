"""Prints a peer's effect on the treated, and its standard error. Usage: panels_peers.py csdid|pyfixest TABLE"""

import sys

import pandas as pd

if __name__ == "__main__":
    table = pd.read_csv(sys.argv[2])
    if sys.argv[1] == "csdid":
        from csdid.att_gt import ATTgt

        fit = ATTgt("y", "period", "id", "first", table, control_group="notyettreated").fit(bstrap=False)
        overall = fit.aggte("simple").atte
        print(overall["overall_att"], overall["overall_se"])
    else:
        import pyfixest

        fit = pyfixest.did2s(table, "y", "~ 0 | id + period", "~ t", "t", "id")
        print(fit.coef().iloc[0], fit.se().iloc[0])
