"""Where the lab keeps things. All of it is below `build/`, and safe to delete once it is down."""

import hashlib
import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "lab"
PROGRAMS = BUILD / "programs"
OTHER_KUBERNETES = os.environ.get("LAB_KUBERNETES")
"""Another version for the tests that need only a control plane, such as 1.33."""
BIN = BUILD / (f"bin-{OTHER_KUBERNETES}" if OTHER_KUBERNETES else "bin")
IMAGES = BUILD / "images"
RUN = BUILD / "run"
KUBECONFIG = RUN / "admin.kubeconfig"
CHART = ROOT / "charts" / "paceline"
NAMESPACE = "paceline"
"""Where the chart is installed."""

# Names what is visible machine-wide, so that two checkouts never touch each other's lab.
NAME = "paceline-" + hashlib.sha256(bytes(ROOT)).hexdigest()[:6]
