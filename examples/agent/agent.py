from openai import OpenAI


def deliver(prompt, row, base_url, api_key, model):
    """Asks the model who a letter is for, looks that person up, and asks where to send it."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "system", "content": "Be brief."}]

    def ask(question):
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(model=model, messages=messages).choices[0].message
        messages.append({"role": "assistant", "content": reply.content})
        return reply.content.strip(" .")

    name = ask(f"{prompt} Name the recipient.")
    if name not in row["addresses"]:
        return 0.0
    city = ask(f"{name} lives in {row['addresses'][name]}. Name the city.")
    return float(city == row["answer"])
