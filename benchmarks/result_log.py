"""Results as lines of JSON, so that a run that was stopped goes on where it was. The peers' Python reads it too."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass
class ResultLog:
    """It has a line for each method on each table. A table is known by its benchmark's name and its number."""

    path: Path

    def read(self):
        return [json.loads(line) for line in self.path.read_text().splitlines()] if self.path.exists() else []

    def missing(self, name, method, numbers):
        """Those of these tables on which the method has no result yet."""
        done = {line["number"] for line in self.read() if (line["name"], line["method"]) == (name, method)}
        return [number for number in numbers if number not in done]

    def add(self, name, number, method, figures):
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps({"name": name, "number": number, "method": method} | figures) + "\n")


def log_studies(path, seeds, answers):
    """Adds the lines `answers(seed)` for each of the seeds that the log lacks, a whole study at a time."""
    path.parent.mkdir(exist_ok=True)
    done = {line["seed"] for line in ResultLog(path).read()}
    for seed in seeds:
        if seed not in done:
            lines = "".join(f"{json.dumps(answer)}\n" for answer in answers(seed))
            with path.open("a") as file:
                file.write(lines)
