"""The estimators of the designs. `registry` has one for each kind of `DesignTerm`; `task` is their input."""
