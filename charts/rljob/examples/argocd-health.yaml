# A health check for Argo CD:
#   kubectl patch configmap argocd-cm -n argocd --patch-file argocd-health.yaml
data:
  resource.customizations.health.rljob.dev_RLJob: |
    local status = obj.status
    if status == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for the operator"}
    end
    local holds = {}
    for _, condition in ipairs(status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
    end
    local health = "Progressing"
    if holds.Failed then
      health = "Degraded"
    elseif holds.Suspended then
      health = "Suspended"
    elseif holds.Complete or (holds.Ready and holds.SettingsApplied) then
      health = "Healthy"
    end
    return {status = health, message = status.message}
