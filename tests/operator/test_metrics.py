from prometheus_client.parser import text_string_to_metric_families

from tests.operator.cluster import until


def test_the_operator_counts_jobs_and_passes_and_names_those_that_are_held_up(apply, site):
    def value(name, **labels):
        families = text_string_to_metric_families(site.operator.metrics())
        samples = (sample for family in families for sample in family.samples)
        wanted = f"rljob_operator_{name}", labels
        return next((each.value for each in samples if (each.name, each.labels) == wanted), None)

    def stalled(job):
        return value("job_stalled", namespace=job.namespace, rljob=job.name)

    passes, errors = (value("reconciles_total", result=result) for result in ("success", "error"))
    well, stuck = apply("well"), apply("stuck", trainer={"resources": {"limits": {"a.b/c": 1}}})
    well.running()
    stuck.wait_for("Progressing", "False", "Unschedulable")
    until(lambda: (stalled(well), stalled(stuck)) == (0, 1))
    until(lambda: [value("jobs", phase=p) for p in ("Running", "Pending", "Failed")] == [1, 1, 0])
    assert value("reconcile_duration_seconds_count") > passes
    assert value("reconciles_total", result="success") > passes
    assert (value("leader"), value("dead_watches")) == (1, 0)
    until(lambda: value("queue_depth") == 0)

    site.proxy.reroute = lambda path: path.replace("/status", "/nowhere")
    stuck.edit(suspend=True)
    until(lambda: value("reconciles_total", result="error") > errors)
    assert stalled(stuck) is None
