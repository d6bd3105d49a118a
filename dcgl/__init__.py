"""dcgl: a language and compiler for causal questions."""

from dcgl.api import DcglWarning, Fit, Model, load, parse
from dcgl.diagnostics import DcglError, Diagnostic
from dcgl.planner.answer import Answer, Result

__all__ = ["Answer", "DcglError", "DcglWarning", "Diagnostic", "Fit", "Model", "Result", "load", "parse"]
