"""Integrates missing cells out, by putting several weighted copies in the place of each record that has any.

This is fractional imputation (Kim, 2011). What learns from the records needs to know nothing of it.
"""

from dcgl.compiler.gaps.completion import completed
from dcgl.compiler.gaps.recording import fit_recording
from dcgl.compiler.gaps.ties import Ties

__all__ = ["Ties", "completed", "fit_recording"]
