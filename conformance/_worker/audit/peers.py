"""Messages between the audits of a script's ranks. None of them waits for ever."""

import io
from typing import Any

from conformance._core.controls import RankControls
from conformance._worker.channel import read_message, write_message

_SECONDS = 120


class Peers:
    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count = rank, count
        self.controls: RankControls | None = None
        self.lost = ""
        """Why nothing more can be shared."""

    def gather(self, subject: str, message: Any) -> list[Any] | None:
        """Each rank's message, or None if they cannot be had."""
        if self.count == 1:
            return [message]
        if self.lost or not self.controls:
            return None
        write_message(data := io.BytesIO(), [subject, message])
        try:
            found = self.controls.gather(data.getvalue(), _SECONDS)
        except RuntimeError:
            self.lost = f"a rank had ended or did not answer within {_SECONDS} s, at {subject}"
            return None
        if found is None:
            return None
        subjects, messages = zip(*(read_message(io.BytesIO(x)) for x in found), strict=True)
        for rank, theirs in enumerate(subjects):
            if theirs != subjects[0]:
                self.lost = f"rank 0 was at {subjects[0]} when rank {rank} was at {theirs}"
                return None
        return list(messages)
