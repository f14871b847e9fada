"""Scripts as their frameworks teach them, which know nothing of Paceline."""

from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
