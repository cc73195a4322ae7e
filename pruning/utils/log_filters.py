"""Drops libraries' log lines that report no fault, and that users cannot act on."""

import contextlib
import logging
from collections.abc import Iterator

import absl.logging


@contextlib.contextmanager
def hushed(text: str) -> Iterator[None]:
    """Within it, the root logger and absl's drop the lines with this text."""

    def is_shown(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    loggers = logging.getLogger(), absl.logging.get_absl_logger()
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)
