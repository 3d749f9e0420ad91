"""Folders of runs to report on."""

from rljob.cli.look.report import report
from rljob.cli.sources import RunSource
from tests.view.runs import lines, sample, steps

WARNING = {"reason": "EntropyCollapsed", "step": 10, "message": "It fell to 0.01. Lower the rate."}


def write(folder, files):
    """`files` has a list of JSON lines for each path."""
    for path, rows in ({"status.json": [{"phase": "Succeeded"}]} | files).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(lines(rows))
    return folder


def write_report(folders, file):
    report([RunSource(folder.name, str(folder)) for folder in folders], file)
    return file.read_text()


def group(step, row, rewards, **more):
    """Its completions are named `STEP-ROW-INDEX`."""
    mean = sum(rewards) / len(rewards)
    return [
        sample(step, reward, row=row, prompt=f"Question {row}", completion=f"{step}-{row}-{index}")
        | {"advantage": reward - mean, "length": 10 + index, "answer": f"Answer {row}"}
        | {"rewards": {"correct": reward, "format": index}}
        | more
        for index, reward in enumerate(rewards)
    ]


def learning(folder, rate=0.001, warnings=(), source="test.jsonl"):
    """Twenty steps whose reward is the step times 50 times `rate`, and in even steps 0.1 more.

    Steps 1, 10 and 20 have groups of two datasets, and row 7 of `test` is right from step 10 on.
    """
    rewards = [50 * rate * step + 0.1 * (step % 2 == 0) for step in range(1, 21)]
    evaluation = {"datasets": [{"name": "test", "source": source}]}
    files = {
        "status.json": [{"phase": "Succeeded", "progress": "20/20", "warnings": list(warnings)}],
        "spec.json": [{"training": {"learningRate": rate}, "evaluation": evaluation}],
        "metrics.jsonl": [line | {"entropy": 1 / line["step"]} for line in steps(rewards)],
    }
    for step in (1, 10, 20):
        math = group(step, step, [0, 1], dataset="math")
        files[f"groups/step-{step:06}.jsonl"] = math + group(step, step, [0.5, 0], dataset="code")
    for step in (0, 10, 20):
        result = {"name": "test", "step": step, "reward": 40 * rate * step, "standardError": 0.05}
        files[f"evaluation/step-{step:06}.json"] = [[result | {"completionLength": 11.5}]]
        held_out = group(step, 7, [min(step, 1)]) + group(step, 8, [0])
        files[f"evaluation/step-{step:06}-test.jsonl"] = held_out
    return write(folder, files)
