"""The arguments, logging and error handling that the workflow's scripts share."""

import argparse
import errno
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lossjump.errors import LossjumpError
from lossjump.io.files import make_write_error
from lossjump.workflow.events import Event, EventLogHandler, emit_event

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with `description` and the options `--log`, `--runs` and `--out`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--runs", type=Path, nargs="*", default=[], help="run directories to read")
    parser.add_argument("--out", type=Path, nargs="*", default=[], help="files to write")
    return parser


@contextmanager
def configure_job_logging(log_path: Path, label: str) -> Iterator[None]:
    """Log to `log_path`, and under `label` to the terminal and the event stream.

    An exception in the block is logged, and the process exits with status 1.
    """
    logger, terminal_handler = logging.getLogger("lossjump"), logging.StreamHandler()
    terminal_handler.setFormatter(logging.Formatter(f"[{label.replace('%', '%%')}] %(message)s"))
    terminal_handler.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [terminal_handler, EventLogHandler(label)], False
    logging.raiseExceptions = False  # on a full disk, logging errors would hide the real one
    logger.setLevel(logging.DEBUG)
    try:
        file_handler = logging.FileHandler(log_path, encoding="utf-8")
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        file_handler.setLevel(logging.INFO)
        logger.addHandler(file_handler)
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _WRITE_ERRNOS:
            error = make_write_error(Path(error.filename or "results"), error)
        if isinstance(error, LossjumpError):
            logger.error("Error: %s", error)
        else:
            logger.exception("Unexpected failure")
        sys.exit(1)
    finally:
        emit_event(Event("ended", "", label))
