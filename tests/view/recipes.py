"""The files of runs with a warm start, a teacher or a mix."""

from rljob.view.run import Run
from tests.view.runs import lines, sample, steps

PACE = {"tokensPerSecond": 1200, "stepSeconds": 2.0, "secondsRemaining": 20}


def supervised(count, began=0.0):
    """Lines of warmstart.jsonl. The second step's rows were all skipped."""
    pace = {"tokensPerSecond": 900.0, "stepSeconds": 0.5}
    return [
        {"step": step, "time": began + step, **pace}
        | ({} if step == 2 else {"loss": 3 / step, "gradNorm": 1 / step})
        for step in range(1, count + 1)
    ]


def result(step, **figures):
    counts = {"prompts": 10, "passPrompts": 10 * ("reward" in figures), "totalPrompts": 10}
    return {"name": "test", "step": step} | counts | figures


def load(status, *, warm_start=(), metrics=(), results=(), samples=(), spec=None):
    status = {"phase": "Running", "policy": {"version": len(metrics)}} | status
    files = {
        "status.json": [status | ({"evaluation": [results[-1]]} if results else {})],
        "spec.json": [spec or {}],
        "warmstart.jsonl": warm_start,
        "metrics.jsonl": metrics,
        "samples.jsonl": samples,
    } | {f"evaluation/step-{one['step']:06}.json": [[one]] for one in results}
    return Run.load("job", {path: lines(rows) for path, rows in files.items()})


def warming(done=12):
    warm = {"step": done, "steps": 50, "loss": 3 / done, "secondsRemaining": 19}
    status = {"progress": f"warm start {done}/50", "warmStart": warm, "checkpoint": {"step": 0}}
    return load(status, warm_start=supervised(done), spec={"training": {"steps": 8}})


def warmed():
    """Two steps after a warm start."""
    warm = {"step": 50, "steps": 50, "loss": 0.06, "secondsRemaining": 0}
    status = {"step": 2, "progress": "2/8", "warmStart": warm, "throughput": PACE}
    return load(status, warm_start=supervised(50), metrics=steps([0.5, 0.75]))


def only_warm_start():
    warm = {"step": 50, "steps": 50, "loss": 0.06}
    status = {"phase": "Succeeded", "progress": "0/0", "warmStart": warm, "checkpoint": {"step": 0}}
    return load(status, warm_start=supervised(50), results=[result(0, reward=0.9, passAtK=0.8)])


def only_evaluation():
    status = {"phase": "Succeeded", "progress": "0/0"}
    return load(status, results=[result(0, reward=0.4, passAtK=0.3)])


def distilling(reward=None):
    scores = {} if reward is None else {"reward": reward, "passAtK": reward}
    teacher = {"kl": 0.1, "ready": 2}
    return load(
        {"step": 10, "progress": "10/20", "teacher": teacher, "throughput": PACE},
        metrics=[line | {"teacherKL": 1 / line["step"]} for line in steps([reward] * 10)],
        results=[result(0, teacherKL=1.2, **scores), result(10, teacherKL=0.2, **scores)],
        samples=[sample(10, reward, completion="taught")],
    )


def mixing():
    """`code` has a part only in every other step, and only `math` has two rewards."""

    def datasets(step):
        math = {"reward": step / 10, "rewards": {"correct": step / 20, "format": 1.0}}
        code = {"reward": 0.25, "rewards": {"tests": 0.25}}
        return {"math": math} | ({"code": code} if step % 2 else {})

    metrics = [
        line | {"datasets": datasets(line["step"]), "entropy": 2 / line["step"]}
        for line in steps(step / 14 for step in range(1, 11))
    ]
    samples = [sample(10, 1.0, dataset="math"), sample(9, 0.0, dataset="code")]
    status = {"step": 10, "progress": "10/20", "throughput": PACE}
    return load(status, metrics=metrics, samples=samples)
