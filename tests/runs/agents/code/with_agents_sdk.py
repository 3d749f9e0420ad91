from agents import Agent, Runner, function_tool
from openai.types.responses import ResponseTextDeltaEvent


@function_tool
def double(n: int) -> int:
    """Double a number."""
    return 2 * n


agent = Agent(name="Assistant", instructions="Use your tool.", tools=[double])


def solve(prompt):
    return int(Runner.run_sync(agent, prompt).final_output)


async def solve_streamed(prompt):
    text = ""
    async for event in Runner.run_streamed(agent, prompt).stream_events():
        if event.type == "raw_response_event" and isinstance(event.data, ResponseTextDeltaEvent):
            text += event.data.delta
    return int(text)
