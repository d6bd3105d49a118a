"""Learners of treatment rules from each row's doubly robust score under each action.

`tree` searches for a shallow tree, and `flexible` regresses the scores. `splits` has the conditions of a tree.
"""
