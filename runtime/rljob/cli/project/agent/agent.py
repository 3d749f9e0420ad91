"""An ordinary program that calls an OpenAI API. The model is trained on the calls that it makes."""

from typing import Any

from openai import OpenAI


def book_call(
    prompt: str, row: dict[str, Any], base_url: str, api_key: str, model: str
) -> dict[str, float]:
    """One episode: the model names a ticket's owner, hears their calendar, and picks the day.

    `row` has the dataset's columns. In the result, `score` is the reward and the rest are metrics.
    """
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "system", "content": "Be brief."}]

    def ask(question: str) -> str:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        return (reply.content or "").strip(" .")

    person, day = ask(f"{prompt} Name the new owner."), None
    if free := row["calendar"].get(person):  # your agent would call its real tools here
        day = ask(f"{person} is free on {free}. Name the day.")
    found = person == row["answer"]
    booked = found and day == free
    return {"score": (found + booked) / 2, "found": float(found), "booked": float(booked)}
