"""Which errors are retried, and how calls are spaced."""

import asyncio
import email.utils
import time
import urllib.request

import aiohttp
import httpx
import pytest
import requests

from headrace import InputError
from headrace.config.judge import RateLimitConfig
from headrace.diagnose.failure import Cause
from headrace.llm.rewards.rate_limit import divide
from headrace.llm.rewards.throttle import Throttle
from headrace.llm.rewards.transient import Transient, failure_of
from headrace.llm.types import RewardResult
from mock_judge import KEY, MockJudge

HEADERS, BODY = {"Authorization": f"Bearer {KEY}"}, '{"model": "m"}'


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.post(url, data=BODY, headers=HEADERS)


@pytest.mark.parametrize(
    "post",
    [
        lambda url: httpx.post(url, content=BODY, headers=HEADERS).raise_for_status(),
        lambda url: requests.post(url, data=BODY, headers=HEADERS).raise_for_status(),
        lambda url: urllib.request.urlopen(urllib.request.Request(url, BODY.encode(), HEADERS)),
        lambda url: asyncio.run(with_aiohttp(url)),
    ],
)
def test_each_clients_errors_are_understood(post):
    def failure(url):
        try:
            post(url)
        except Exception as error:
            return failure_of(error)

    with MockJudge(per_second=0) as server:
        url = f"{server.base_url}/chat/completions"
        assert (failure(url).status, failure(url).retry_after_s) == (429, 1)
        assert type(failure(server.base_url)) is Cause
    assert failure(url).status is None


def refusal(status, retry_after="", message=""):
    response = httpx.Response(status, headers={"retry-after": retry_after})
    return httpx.HTTPStatusError(message, request=None, response=response)


def test_retry_after_is_seconds_or_a_date_and_is_bounded():
    def seconds(header):
        return failure_of(refusal(503, header)).retry_after_s

    past, future = (email.utils.formatdate(time.time() + s, usegmt=True) for s in (-99, 9999))
    headers = ["2.5", "86400", "-1", "nan", "soon", past, future]
    assert list(map(seconds, headers)) == [2.5, 60, 0, 0, 0, 0, 60]


def test_only_what_waiting_may_cure_is_transient():
    wrapped = RuntimeError()
    wrapped.__cause__ = refusal(408)
    assert isinstance(failure_of(wrapped), Transient)
    lasting = refusal(400), refusal(429, message="insufficient_quota"), BrokenPipeError()
    assert {type(failure_of(error)) for error in (*lasting, TimeoutError())} == {Cause}


def run(throttle, calls, answer):
    """Return the calls' scores, and when each attempt began."""
    starts = []

    async def attempt():
        starts.append(time.monotonic())
        return [await answer(len(starts))]

    async def main():
        work = [throttle.retrying(lambda: throttle.admit(attempt)) for _ in range(calls)]
        return [score for (score,) in await asyncio.gather(*work)]

    return asyncio.run(main()), starts


def test_calls_keep_to_the_rate_and_the_concurrency():
    running, counts = set(), []

    async def answer(number):
        running.add(number)
        counts.append(len(running))
        await asyncio.sleep(0.05)
        running.remove(number)
        return RewardResult(1)

    run(Throttle(None, 3, 0), 7, answer)
    assert max(counts) == 3
    began = time.monotonic()
    _, starts = run(Throttle(100, 64, 0), 7, answer)
    assert all(start - began >= number / 100 for number, start in enumerate(starts))


def test_a_429_holds_back_the_other_calls_and_only_its_own_is_repeated():
    async def answer(number):
        return Transient("E", "", None, 429, 0.2) if number == 1 else RewardResult(1)

    scores, starts = run(Throttle(None, 1, 60), 3, answer)
    assert (scores, len(starts)) == ([RewardResult(1)] * 3, 4)
    assert starts[1] - starts[0] >= 0.2


@pytest.mark.parametrize("status", [429, 500])
def test_retries_end(status):
    async def answer(_):
        return Transient("E", "down", None, status)

    scores, _ = run(Throttle(None, 1, 0.01), 2, answer)
    assert set(scores) == {Cause("E", "down (given up after llm.rate_limit.retry_s, 0.01 s)")}
    assert len(run(Throttle(None, 1, 0), 2, answer)[1]) == 2


def test_the_limits_are_divided_among_workers():
    def share(workers, **limit):
        return divide(RateLimitConfig(**limit), workers, ["a", "b", "format"], ["a", "b"])

    limit = share(2, per_second=5, max_concurrency=9)
    assert (limit.rewards, limit.per_second, limit.concurrency) == ({"a", "b"}, 2, 4)
    assert share(4, per_second=2, rewards=["file.py:b"]).rewards == {"b"}
    assert share(4, per_second=2).per_second == 0.5
    with pytest.raises(InputError, match=r"each of the 3 .* needs at least 1"):
        share(3, max_concurrency=2)
    with pytest.raises(InputError, match="has no 'c'"):
        share(1, per_second=1, rewards="c")
