"""The language server. `server` has its requests, `documents` the open files, and `analysis` their verdicts."""
