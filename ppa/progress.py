"""The interface through which long work reports its progress."""


class Progress:
    """A receiver of progress reports that shows nothing. The terminal's subclass draws a bar."""

    def begin(self, task: str, total: float | None = None, *, timed: bool = False) -> None:
        """Start a task in place of the last. A `timed` one counts seconds, and advances itself."""

    def describe(self, task: str) -> None:
        """Change the current task's label."""

    def advance(self, amount: float) -> None:
        """Count that much more of the task's total as done."""

    def note(self, message: str) -> None:
        """Tell the user something that needs no answer."""
