from langchain.agents import create_agent


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


agent = create_agent("openai:policy", tools=[double], system_prompt="Use your tool.")


def solve(prompt):
    state = agent.invoke({"messages": [{"role": "user", "content": prompt}]})
    return int(state["messages"][-1].text)
