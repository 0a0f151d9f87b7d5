"""Errors whose message is for the user."""


class UsageError(Exception):
    """Bad usage or input, or a backend that did not start: exit status 2."""


class BusyError(UsageError):
    """The backend did not start, because something else has its devices."""


class HarnessError(Exception):
    """The harness itself failed, so nothing was proved: exit status 3."""


class ResetError(Exception):
    """The devices, or another host, could not be brought back, so the run ends: exit status 3."""


class UnprovedError(Exception):
    """An assertion found nothing wrong, but could not judge all that it had to."""
