"""Sending the judge's requests, and checking its server before a run."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx

from headrace.checks.check import Check
from headrace.core import clock
from headrace.diagnose.failure import Cause, shorten
from headrace.diagnose.redact import redact
from headrace.llm.limits import parse_json, valid_text
from headrace.llm.rewards.judge import Judge, Question
from headrace.llm.rewards.sample import Sample, Score
from headrace.llm.rewards.transient import Transient, failure_of
from headrace.llm.rewards.verdicts import read_verdicts
from headrace.llm.types import RewardResult
from headrace.log import ignoring

_PATH = "/chat/completions"
_CONNECT_S = 5
_EXCERPT = 300
_CHECK_TIMEOUT_S, _CHECK_ATTEMPTS, _CHECK_PAUSE_S = 10, 3, 0.3
_CHECK_THE_URL = "check llm.judge.base_url, which usually ends in /v1"
_CHECK_THE_KEY = "set llm.judge.api_key to this server's key, as env-var:NAME"
_FIXES = {
    400: "check llm.judge.model and llm.judge.extra_body, and that the request fits its context",
    401: _CHECK_THE_KEY,
    403: _CHECK_THE_KEY,
    404: f"check llm.judge.model, and {_CHECK_THE_URL}",
    429: "check the account's limits",
}


class JudgeError(Exception):
    """The judge's server refused a request, or answered as no such server would."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message)
        self.response = response


class VerdictError(Exception):
    """The judge replied, and its reply gives no usable score."""


class JudgeClient:
    """The connections to the judge's server. Use it from one event loop."""

    def __init__(self, judge: Judge, timeout_s: float) -> None:
        self.judge, self._timeout_s = judge, timeout_s
        url = httpx.URL(judge.base_url)
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH)
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {judge.api_key}"} if judge.api_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_S),
            limits=httpx.Limits(max_connections=None),
        )

    async def ask(self, question: Question, times: list[tuple[float, float]]) -> list[Score]:
        """Send one request, append its seconds to `times`, and return a score for each sample."""
        began = clock.now()
        try:
            async with asyncio.timeout(self._timeout_s):
                response = await self._post(question)
            results = self._results(response, question)
        except TimeoutError:
            cause = Cause("TimeoutError", f"the judge did not reply in {self._timeout_s:g} s")
        except (JudgeError, VerdictError, httpx.HTTPError) as error:
            cause = replace(failure_of(error), traceback=None)
            if isinstance(error, httpx.HTTPError):
                message = f"no reply from {self._url}: {cause}; {_CHECK_THE_URL}"
                cause = replace(cause, type=JudgeError.__name__, message=self._safe(message))
        else:
            return [results[place] for place in question.places]
        finally:
            times.append((clock.now() - began, 0.0))
        return [cause] * len(question.places)

    async def close(self) -> None:
        await self._http.aclose()

    async def _post(self, question: Question) -> httpx.Response:
        body = self.judge.extra_body | {"model": self.judge.model, "messages": question.messages}
        response = await self._http.post(self._url, json=body)
        if not response.is_success:
            status = response.status_code
            fix = _FIXES.get(status, "check the server" if status >= 500 else _CHECK_THE_URL)
            raise self._refusal(response, f"answered {status}", fix)
        return response

    def _results(self, response: httpx.Response, question: Question) -> Sequence[RewardResult]:
        choice = None
        with ignoring(ValueError, LookupError, TypeError, because="the reply is quoted below"):
            choice = parse_json(response.text)["choices"][0]
        if not (isinstance(choice, dict) and isinstance(message := choice.get("message"), dict)):
            raise self._refusal(response, "did not answer with a chat completion", _CHECK_THE_URL)
        reply = message.get("content") or message.get("refusal") or ""
        if isinstance(reply, list):  # Mistral's reasoning models answer in parts
            reply = "".join(str(part.get("text", "")) for part in reply if isinstance(part, dict))
        try:
            if choice.get("finish_reason") == "length":
                raise ValueError("was cut off (raise max_tokens in llm.judge.extra_body)")
            shown = question.messages[-1]["content"]
            results = read_verdicts(str(reply), len(set(question.places)), shown)
        except ValueError as problem:
            raise VerdictError(f"the judge's reply {problem}: {self._excerpt(reply)!r}") from None
        return [replace(r, reason=r.reason and self._safe(r.reason)) for r in results]

    def _refusal(self, response: httpx.Response, what: str, fix: str) -> JudgeError:
        said = self._excerpt(" ".join(response.text.split()))
        return JudgeError(f"{self._safe(str(self._url))} {what}: {said}; {fix}", response)

    def _excerpt(self, text: object) -> str:
        return shorten(self._safe(str(text)), _EXCERPT)

    def _safe(self, text: str) -> str:
        return redact(valid_text(text))


def try_judge(judge: Judge, sample: Sample) -> Check:
    """Have the judge grade a made-up completion. Only what waiting cannot cure fails the check."""
    with ThreadPoolExecutor(1) as thread:  # this thread may be running a loop, as in Jupyter
        score = thread.submit(asyncio.run, _first_score(judge, sample)).result()
    if isinstance(score, RewardResult):
        return Check("reward", "ok", f"the judge gave {score.score:g} for a made-up completion")
    assert isinstance(score, Cause)
    if score.type == "TimeoutError":
        return Check("reward", "warn", score.message, "if it is meant to be that slow, ignore this")
    if score.type == VerdictError.__name__:
        fix = "use a stronger llm.judge.model, or a rubric that asks for no other form of reply"
        return Check("reward", "warn", score.message, fix)
    found, _, fix = score.message.rpartition("; ")
    is_busy = isinstance(score, Transient) and score.status is not None
    return Check("reward", "warn" if is_busy else "fail", f"the judge: {found}", fix)


async def _first_score(judge: Judge, sample: Sample) -> Score:
    client = JudgeClient(judge, _CHECK_TIMEOUT_S)
    try:
        for _ in range(_CHECK_ATTEMPTS):
            (score,) = await client.ask(judge.question([sample]), [])
            if not isinstance(score, Transient) or score.retry_after_s:
                break
            await asyncio.sleep(_CHECK_PAUSE_S)
        return score
    finally:
        await client.close()
