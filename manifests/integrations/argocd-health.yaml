# Merge this entry into Argo CD's own ConfigMap.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
  labels: {app.kubernetes.io/part-of: argocd}
data:
  resource.customizations.health.tokenyard.dev_InferenceDeployment: |
    local health = {status = "Progressing", message = "Waiting for the operator"}
    if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
      return health
    end
    local found = {}
    for _, condition in ipairs(obj.status.conditions or {}) do
      found[condition.type] = condition
    end
    if found.Ready == nil then
      return health
    end
    health.message = found.Ready.message
    if found.Stalled.status == "True" then
      health.status = "Degraded"
    elseif found.Ready.status == "True" then
      health.status = "Healthy"
    elseif found.Reconciling.status ~= "True" then
      health.status = "Suspended"
    end
    return health
