"""An agent that owns its loop: it asks for an order in JSON, and has a wrong answer corrected."""

import json
from typing import Any

from openai import AsyncOpenAI

TRIES = 2


async def clerk(client: AsyncOpenAI, row: dict[str, Any]) -> dict[str, float]:
    """`row` is one of orders.py's. The episode's reward is the sum of what this returns."""
    messages = [{"role": "user", "content": row["prompt"]}]
    for attempt in range(TRIES):
        response = await client.chat.completions.create(
            model="policy", messages=messages, max_tokens=32
        )
        answer = response.choices[0].message.content.strip()
        complaint = _complaint(answer, row["order"])
        if complaint is None:
            return {"accepted": 1 - attempt / TRIES, "fields": 1.0}
        messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": complaint})
    fields = [f'"{name}": {json.dumps(value)}' in answer for name, value in row["order"].items()]
    return {"accepted": 0.0, "fields": sum(fields) / len(fields)}


def _complaint(answer: str, order: dict[str, Any]) -> str | None:
    try:
        return None if json.loads(answer) == order else "That is another order. Try again."
    except ValueError:
        return "That is not JSON. Write only the JSON."
