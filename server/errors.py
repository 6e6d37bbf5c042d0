"""Faults in OpenAI's error form."""

from typing import Any

from recipec.schema.errors import RequestError


class HttpError(RequestError):
    """A fault whose status is not a plain RequestError's 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def unavailable(reason: str) -> HttpError:
    return HttpError(503, reason, code="engine_unavailable")


def status_of(error: RequestError) -> int:
    return error.status if isinstance(error, HttpError) else 400


def error_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
