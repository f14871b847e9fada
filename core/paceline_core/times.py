"""Kubernetes timestamps, as seconds of Unix time."""

from datetime import UTC, datetime


def parse_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def format_time(seconds: float, *, microseconds: bool = False) -> str:
    precision = "microseconds" if microseconds else "seconds"
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")
