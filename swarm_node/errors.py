"""Errors that every layer may raise."""


class UserError(Exception):
    """Something the user can fix. The message names the cause and the remedy, and is shown with no traceback."""


class BadData(Exception):
    """Bytes from a peer or a disk that are not what they claim to be."""
