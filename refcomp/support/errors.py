"""Every error that refcomp raises."""


class Error(Exception):
    """The base of refcomp's errors. Raised itself for bad arguments, such as an array of the wrong shape."""


class InvalidProgram(Error):
    """A program or model breaks a validity rule, cannot be read, or provably faults."""


class ScheduleError(Error):
    """A schedule step was refused, or was given a bad argument. `rule` names the condition that failed."""

    def __init__(self, message: str, rule: str = "argument") -> None:
        super().__init__(message)
        self.rule = rule


class Trap(Error):
    """A running program did something that has no meaning. `kind` names what, such as "bounds" or "race"."""

    def __init__(self, message: str, kind: str = "assert") -> None:
        super().__init__(message)
        self.kind = kind

    @staticmethod
    def asserted(func: str, message: str) -> "Trap":
        """The error for an assertion, or the guard of an access, that failed in a compiled func."""
        return Trap(f"{func}: {message}", "bounds" if "out of bounds" in message else "assert")

    @staticmethod
    def size(name: str, value: int, least: int, bound: int | None) -> "Trap":
        """The error for a size from the data that is out of its range."""
        return Trap(f"the size {name} is {value}, outside its range of {least} to {bound}", "size")


class TargetError(Error):
    """A target is unknown or absent, or lacks an instruction, dtype or resource that the program needs."""


class CompilerBug(Error):
    """One of refcomp's own checks caught refcomp out. The message says how to reproduce it."""
