"""One task, as an agent and as an environment: three replies, with a one-second tool between."""

import asyncio
import time

TURNS = 3


async def tool(number):
    await asyncio.sleep(1)
    return f"Result {number}: 42. Go on."


def result(text, began):
    """The times let the benchmark count the episodes that ran at once."""
    return {"score": len(text) % 7, "began": began, "ended": time.time()}


async def agent(row, endpoint):
    import openai  # here, so that the environment's processes do not load it

    began, messages = time.time(), [{"role": "user", "content": row["prompt"]}]
    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for number in range(1, TURNS + 1):
            response = await client.chat.completions.create(model=endpoint.model, messages=messages)
            text = response.choices[0].message.content or ""
            if number < TURNS:
                reply = {"role": "assistant", "content": text}
                messages += [reply, {"role": "user", "content": await tool(number)}]
    return result(text, began)


class Env:
    def reset(self, row):
        self.began, self.turns = time.time(), 0

    async def step(self, message):
        self.turns += 1
        if self.turns < TURNS:
            return await tool(self.turns), 0, False
        return [], result(message["content"], self.began), True
