"""What makes a completion good. The model learns to do more of whatever scores higher."""


def correct(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    """One score for each completion.

    Each argument is a list with an entry for each sample: `prompts`, `completions`, and every
    other column of the dataset, such as `answer`. A completion has the form of its row's prompt,
    whatever `dataset.format` is. Here that is text. If your rows hold lists of messages, it is
    such a list too, and its text is `completion[-1]["content"]`.
    """
    return [
        1.0 if completion.strip() == wanted else 0.0
        for completion, wanted in zip(completions, answer, strict=True)
    ]
