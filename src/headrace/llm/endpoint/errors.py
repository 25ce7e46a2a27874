"""Errors in each API's own shape and wording, which SDKs and frameworks match on."""

from starlette.responses import Response

from headrace.llm.endpoint.types import ContextLengthError, RequestError
from headrace.llm.endpoint.wire import Json, json_response, new_id

NO_THREADS = "thread_unsupported_request"
"""With this code, Anthropic's tool runner goes on without a thread on the server."""
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_TEMPORARY_STATUSES = (429, 503)


def error_response(error: RequestError, path: str, *, is_anthropic: bool) -> Response:
    body = _anthropic(error) if is_anthropic else _openai(error, "/responses" in path)
    # Without this header, the SDKs retry a 408, a 409 and every 5xx.
    headers = {"x-should-retry": "true" if error.status in _TEMPORARY_STATUSES else "false"}
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return json_response(body, error.status, headers)


def _openai(error: RequestError, is_responses: bool) -> Json:
    message = str(error)
    param = "input" if is_responses and error.param == "messages" else error.param
    if isinstance(error, ContextLengthError):
        opening = "Your input exceeds the context window of this model. " if is_responses else ""
        # LangChain looks for the code in the exception's text, where the SDK puts only the message.
        message = (
            f"{opening}This model's maximum context length is {error.limit} tokens. However, your "
            f"messages resulted in {error.tokens} tokens. Please reduce the length of the "
            f"messages. ({error.code}: {error})"
        )
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}


def _anthropic(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, ContextLengthError):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum ({error})"
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    body: Json = {"type": _ANTHROPIC_TYPES.get(error.status, usual), "message": message}
    if error.code == NO_THREADS:
        body["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": body, "request_id": new_id("req_")}
