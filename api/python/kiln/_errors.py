"""The exceptions that Kiln raises."""

import enum


class ErrorCode(enum.IntEnum):
    """Why a call failed. The numbers are those of the C interface."""

    INVALID_GRAPH = 1
    INVALID_ARGUMENT = 2
    UNSUPPORTED = 3
    NOT_CACHED = 4
    COMPILER = 5
    DEVICE = 6
    STORAGE = 7
    INTERNAL = 8


class Error(RuntimeError):
    """A failure that the library reports."""

    code: ErrorCode


class InputError(Error, ValueError):
    """A graph, tensor or option that breaks a rule."""


def from_native(code: int, message: bytes) -> Error:
    bad_input = code in (ErrorCode.INVALID_GRAPH, ErrorCode.INVALID_ARGUMENT)
    error = (InputError if bad_input else Error)(message.decode(errors="replace"))
    error.code = ErrorCode(code)
    return error
