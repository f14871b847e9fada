"""The `paceline` logger. It prints to standard error until the script sets up logging itself."""

import logging
import sys

logger = logging.getLogger("paceline")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # One write, so that lines from several ranks do not interleave.
        sys.stderr.write(f"paceline: {level}{self.format(record)}\n")


logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
