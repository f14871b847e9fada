"""TrainingJobs from a local script or project, with no YAML and no image build."""

from paceline_cli.submit.manifests import manifest
from paceline_cli.submit.options import SubmitOptions

__all__ = ["SubmitOptions", "manifest"]
