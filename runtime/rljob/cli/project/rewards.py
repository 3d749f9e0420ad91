"""What makes a completion good. The model learns to do more of whatever scores higher."""


def correct(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """One score for each completion.

    Each argument is a list with an entry for each sample: `prompts`, `completions`, and every
    other column of the dataset, such as `answer`. With `format: Chat`, a completion is a list of
    messages, and its text is `completion[-1]["content"]`.
    """
    return [
        1.0 if completion.strip() == wanted else 0.0
        for completion, wanted in zip(completions, answer, strict=True)
    ]
