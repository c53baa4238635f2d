"""Exceptions that are reported to the user as a message, without a traceback."""


class JobError(Exception):
    """The job was rejected or cannot continue. The message names the cause and the fix.

    `traceback_text` holds the tracebacks of the worker processes that failed, if any. It is also attached as a note,
    so Python prints it for an uncaught exception.
    """

    def __init__(self, message: str = "", traceback_text: str | None = None) -> None:
        super().__init__(message)
        self.traceback_text = traceback_text
        if traceback_text:
            self.add_note(traceback_text)


class DeviceOutOfMemoryError(JobError):
    """A rank ran out of GPU memory while loading weights or running a step."""


class RowError(Exception):
    """One input row cannot be processed. It becomes an error record, and the job continues."""
