"""Where the checkout and the public data are. It imports nothing heavy, so the peers' Python reads it too."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DATA = SHARED / "data"
