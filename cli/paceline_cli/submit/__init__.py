"""TrainingJobs from a local script or project, with no YAML and no image build."""

from paceline_cli.submit.manifests import manifest
from paceline_cli.submit.options import SubmitOptions
from paceline_cli.submit.script import MAX_BYTES

__all__ = ["MAX_BYTES", "SubmitOptions", "manifest"]
