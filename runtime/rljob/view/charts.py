"""Which charts a run has. The terminal and the page each draw them their own way."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from operator import mul

from rljob.api.agent import AGENT_COUNTS, Outcome
from rljob.api.status import EvaluationStatus
from rljob.core.text import plain
from rljob.view.curves import Chart, Column, ColumnCache, Curve
from rljob.view.run import Run

AGENT_FIGURES = {f"agent/{name}" for name in (*AGENT_COUNTS, *Outcome)}


def overview(run: Run) -> Iterator[Chart]:
    """The charts that say most about the run as it is now, the most telling first.

    Each is made only when it is asked for.
    """

    def charts() -> Iterator[Chart]:
        loss, _, speed = _warm_start(run)
        if not run.steps:
            yield loss
        yield _reward(run)
        yield _teacher_kl(run)
        yield from _by_dataset(run)
        yield Chart("Entropy", _curves(run.metrics, nats="entropy"))
        yield Chart("Completion length", _lengths(run.metrics, "mean", "95th percentile"))
        yield from (_tokens_a_second(run), loss) if run.steps else (speed,)

    return filter(None, charts())


def everything(run: Run) -> dict[str, list[Chart]]:
    """All the charts that have something to show, by topic. A topic may have none."""
    metrics = run.metrics
    entropy = _curves(metrics, trainer="entropy", sampler="sampledEntropy")
    length = [*_curves(metrics, training="completionLength"), *_held_out(run, "completion_length")]
    topics = {
        "Overview": [
            _reward(run),
            _teacher_kl(run),
            Chart("Entropy", entropy),
            Chart("Completion length", length),
        ],
        "Rewards": _rewards(run),
        "Completions": _completions(run),
        "Updates": _updates(metrics),
        "Speed": [
            _tokens_a_second(run),
            _seconds(run),
            Chart("Peak GPU memory", _curves(metrics, GiB="peakMemoryGiB")),
        ],
        "Warm start": _warm_start(run),
    }
    return {topic: list(filter(None, charts)) for topic, charts in topics.items()}


def _reward(run: Run) -> Chart:
    curves = _curves(run.metrics, training="reward")
    for name, results in _results(run).items():
        if scored := [one for one in results if one.reward is not None]:
            steps, values = [one.step for one in scored], [one.reward or 0 for one in scored]
            errors = [one.standard_error for one in scored]
            curves.append(Curve(name, steps, values, True, errors, _prompts(scored)))
    return Chart("Reward", curves)


def _teacher_kl(run: Run) -> Chart:
    training = _curves(run.metrics, training="teacherKL")
    return Chart("Teacher KL", [*training, *_held_out(run, "teacher_kl")])


def _by_dataset(run: Run) -> Iterator[Chart]:
    for title, field in (("Reward", "reward"), ("Teacher KL", "teacherKL")):
        curves = [one for name, own in _mix(run).items() for one in _curves(own, **{name: field})]
        yield Chart(f"{title} by dataset", curves)


def _rewards(run: Run) -> list[Chart]:
    metrics, figures = run.metrics, AGENT_FIGURES if "agent" in run.spec else set()
    parts = {"Each reward": _parts(metrics["rewards"], figures)}
    for name, own in _mix(run).items():
        parts[f"Each reward on {name}"] = _parts(own["rewards"], AGENT_FIGURES)
    for name, results in _results(run).items():
        evaluated = _column(results, "rewards")
        parts[f"Each reward on held-out {name}"] = _parts(evaluated, AGENT_FIGURES, held_out=True)
    return [
        *_by_dataset(run),
        *(Chart(title, curves) for title, curves in parts.items() if len(curves) > 1),
        Chart("pass@k", _held_out(run, "pass_at_k")),
        Chart("Standard deviation", _curves(metrics, reward="rewardStd", advantage="advantageStd")),
        Chart("Range of rewards", _curves(metrics, least="minReward", most="maxReward")),
        Chart("Groups with a signal", _curves(metrics, groups="groupsWithSignal")),
    ]


def _completions(run: Run) -> list[Chart]:
    def of_agent(*names: str) -> list[Curve]:
        fields = {name: f"agent/{name}" for name in names if "agent" in run.spec}
        return [one for one in _curves(run.metrics["rewards"], **fields) if any(one.values)]

    lengths = _lengths(run.metrics, "least", "95th percentile", "most")
    cut_off = [*_curves(run.metrics, training="truncated"), *_held_out(run, "truncated")]
    return [
        Chart("Range of lengths", lengths),
        Chart("Longest held-out completion", _held_out(run, "max_completion_length")),
        Chart("Share cut off at the token limit", cut_off),
        Chart("Share of episodes by outcome", of_agent(*Outcome)),
        Chart("In an episode", of_agent(*AGENT_COUNTS)),
    ]


def _updates(metrics: Column) -> list[Chart]:
    mismatch = {"all samples": "mismatchKL", "sampler alone": "samplerKL"}
    sides = _curves(metrics, low="clippedLowFraction", high="clippedHighFraction")
    return [
        Chart("Gradient norm", _curves(metrics, norm="gradNorm")),
        Chart("Mismatch KL", _curves(metrics, **mismatch)),
        Chart("Share of tokens clipped", [*_curves(metrics, all="clippedFraction"), *sides]),
        Chart("Largest ratio", _curves(metrics, ratio="maxRatio")),
        Chart("KL from the base model", _curves(metrics, KL="kl")),
        Chart("Staleness", _curves(metrics, mean="staleness", largest="maxStaleness")),
        Chart("Loss", _curves(metrics, loss="loss")),
        Chart("Learning rate", _curves(metrics, rate="learningRate")),
        Chart("Routing agreement", _curves(metrics, share="routingAgreement")),
    ]


def _warm_start(run: Run) -> list[Chart]:
    curves = {
        "loss": _curves(run.warm_start_metrics, loss="loss"),
        "gradient norm": _curves(run.warm_start_metrics, norm="gradNorm"),
        "tokens a second": _curves(run.warm_start_metrics, trained="tokensPerSecond"),
    }
    return [Chart(f"Warm start {title}", own, supervised=True) for title, own in curves.items()]


def _tokens_a_second(run: Run) -> Chart:
    """The pace over as many steps as are generated at once, since those may all end together."""
    rates, seconds = run.metrics["tokensPerSecond"], run.metrics["stepSeconds"]
    values, cycle = rates.values, run.max_staleness + 1
    if cycle > 1 and rates.steps == seconds.steps:
        tokens = [*[0] * cycle, *accumulate(map(mul, rates.values, seconds.values))]
        clock = [*[0] * cycle, *accumulate(seconds.values)]
        spans = zip(tokens, tokens[cycle:], clock, clock[cycle:], strict=False)
        values = [(last - first) / (end - start or 1) for first, last, start, end in spans]
    curves = [Curve("generated", rates.steps, values)] if values else []
    return Chart("Tokens a second", _before_the_burst(run, curves))


def _seconds(run: Run) -> Chart:
    fields = {
        "step": "stepSeconds",
        "waiting for inference": "inferenceWaitSeconds",
        "waiting for rewards": "rewardWaitSeconds",
        **({"waiting for the agent": "agentWaitSeconds"} if "agent" in run.spec else {}),
        "sync": "syncSeconds",
    }
    return Chart("Seconds", _before_the_burst(run, _curves(run.metrics, **fields)))


def _before_the_burst(run: Run, curves: list[Curve]) -> list[Curve]:
    """Leave out a run's last steps, which are quick only because nothing new is begun for later."""
    if not run.total_steps:
        return curves
    last = run.total_steps - run.max_staleness
    return [curve.until(max(last, curve.steps[0])) for curve in curves]


def _lengths(metrics: Column, *names: str) -> list[Curve]:
    fields = {
        "least": "minCompletionLength",
        "mean": "completionLength",
        "95th percentile": "p95CompletionLength",
        "most": "maxCompletionLength",
    }
    return _curves(metrics, **{name: fields[name] for name in names})


def _mix(run: Run) -> dict[str, Column]:
    """Each dataset's own metrics, in the steps that it had a part in."""
    datasets = run.metrics["datasets"]
    return {plain(name): datasets[name] for name in sorted(datasets.names())}


def _parts(rewards: Column, left_out: set[str], *, held_out: bool = False) -> list[Curve]:
    parts = {plain(name): rewards[name] for name in rewards.names() if name not in left_out}
    return [
        Curve(name, one.steps, one.values, held_out) for name, one in parts.items() if one.steps
    ]


def _results(run: Run) -> dict[str, list[EvaluationStatus]]:
    """Each held-out set's results. A run of no steps has one each, which makes no curve."""
    results = defaultdict(list)
    for result in run.evaluations if run.total_steps != 0 else ():
        results[result.name].append(result)
    return {plain(name): own for name, own in results.items()}


def _held_out(run: Run, figure: str) -> list[Curve]:
    """A curve of one figure of the evaluations, for each held-out set that has it."""
    columns = {name: _column(results, figure) for name, results in _results(run).items()}
    return [Curve(name, one.steps, one.values, True) for name, one in columns.items() if one.steps]


def _column(results: list[EvaluationStatus], figure: str) -> Column:
    return ColumnCache().of([vars(result) for result in results])[figure]


def _prompts(results: list[EvaluationStatus]) -> str:
    """How many prompts the rewards rest on."""
    if not (known := [result.prompts for result in results if result.prompts is not None]):
        return ""
    low, high = min(known), max(known)
    return f"n={low}" if low == high else f"n={low}-{high}"


def _curves(metrics: Column, /, **fields: str) -> list[Curve]:
    """A curve for each of these fields that has values, by the name that it is given."""
    columns = {name: metrics[field] for name, field in fields.items()}
    return [Curve(name, one.steps, one.values) for name, one in columns.items() if one.steps]
