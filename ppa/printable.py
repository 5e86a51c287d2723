"""The base class that makes `print()` of a result readable."""


class Printable:
    """A result whose `str` is the text that its command prints in the terminal."""

    def __str__(self) -> str:
        from ppa.reporting.plain_text import describe_result

        return describe_result(self)
