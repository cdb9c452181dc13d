"""Turns SIGTERM and Ctrl-C into a request that the loop answers between steps."""

import signal
import threading
from types import FrameType
from typing import Any


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal_number = number

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
