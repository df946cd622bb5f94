"""Where the package's log goes: to the console, and to a run's `train.log`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)  # above a progress bar, not through it
        sys.stdout.flush()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the console has the same line, and the next save reports the cause."""


@contextmanager
def logging_to(file: Path | None = None, is_main_rank: bool = True) -> Iterator[None]:
    """Within the block, the main rank logs to the console and to `file`. Other ranks are silent."""
    logger = logging.getLogger("localformer")
    before = logger.handlers, logger.level, logger.propagate
    handlers: list[logging.Handler] = [_Console(logging.INFO) if is_main_rank else logging.NullHandler()]
    if file is not None and is_main_rank:
        handlers.append(_LogFile(file, encoding="utf-8", errors="backslashreplace"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.handlers, logger.propagate = handlers, False
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        for handler in handlers:
            with suppress(OSError):
                handler.close()
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
