"""The errors and warnings that users are meant to read."""


class KernelpoolError(Exception):
    """A failure whose message names the place and the cause; the command line prints it alone."""


class ManifestError(KernelpoolError):
    """A kernel's description is malformed, or disagrees with its binary."""


class BuildError(KernelpoolError):
    """A kernel's source did not compile."""


class DriverError(KernelpoolError):
    """The GPU driver refused a call."""


class KernelpoolWarning(UserWarning):
    """Something was skipped or set aside, and the call went on without it."""
