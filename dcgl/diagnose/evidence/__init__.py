"""The evidence for an answer: its arms, their balance, other estimators, its sensitivity and its methods."""
