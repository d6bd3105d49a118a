"""What treated units would have shown untreated.

rows          a panel's outcome and weights, and what every estimator here returns
two_way       under parallel trends: unit and period effects, fitted to the untreated rows
covariates    what covariates add to those
pre_trends    the test of parallel trends
synthetic     under a synthetic control, with its test
bootstrap     new outcomes from these fits, for `simulate`
"""
