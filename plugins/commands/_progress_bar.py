"""Shows progress as a bar, if standard error is a terminal."""

import logging
from typing import Any

lazy from tqdm import tqdm

from harness import ConsoleHandler


class ProgressBarHandler(ConsoleHandler):
    _bar: Any = None

    def show_progress(self, record: logging.LogRecord) -> None:
        if not self.stream.isatty():
            super().show_progress(record)
        elif progress := getattr(record, "progress", None):
            task, completed, total = progress
            if self._bar is None or self._bar.desc != task:
                self.erase_progress()
                self._bar = tqdm(desc=task, total=total, initial=completed, leave=False)
            self._bar.update(completed - self._bar.n)

    def erase_progress(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
