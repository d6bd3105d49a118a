"""Prints DoubleML's average effect of t on y, with LightGBM's defaults. Usage: scale_doubleml.py TABLE"""

import sys

import pandas as pd
from doubleml import DoubleMLData, DoubleMLIRM
from lightgbm import LGBMClassifier, LGBMRegressor

if __name__ == "__main__":
    data = DoubleMLData(pd.read_parquet(sys.argv[1]), "y", "t")
    fit = DoubleMLIRM(data, LGBMRegressor(verbose=-1), LGBMClassifier(verbose=-1)).fit()
    print(fit.coef[0], fit.confint().to_numpy()[0])
