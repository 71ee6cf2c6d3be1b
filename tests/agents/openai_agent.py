"""Usage: openai_agent.py URL TASK"""

import asyncio
import sys
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI


@function_tool
def note(name: str, text: str) -> str:
    """Writes a note."""
    Path(name).write_text(text)
    return "Written."


async def main():
    # A retry would hide a broken stream.
    client = AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", max_retries=0)
    agent = Agent(name="clerk", tools=[note], model=OpenAIChatCompletionsModel("m", client))
    run = Runner.run_streamed(agent, sys.argv[2])
    async for _ in run.stream_events():
        pass
    print(run.final_output)


set_tracing_disabled(True)
asyncio.run(main())
