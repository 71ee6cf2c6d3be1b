"""Usage: anthropic_agent.py URL TASK"""

import sys
from pathlib import Path

from anthropic import Anthropic, beta_tool


@beta_tool
def note(name: str, text: str) -> str:
    """Writes a note."""
    Path(name).write_text(text)
    return "Written."


# A retry would hide a broken stream.
client = Anthropic(base_url=sys.argv[1], api_key="none", max_retries=0)
task = [{"role": "user", "content": sys.argv[2]}]
runner = client.beta.messages.tool_runner(
    model="m", max_tokens=2000, tools=[note], messages=task, stream=True
)
print(runner.until_done().content[-1].text)
