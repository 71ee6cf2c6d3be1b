# The conditions follow kstatus, so `wait` is all that Flux needs.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: models}
spec:
  sourceRef: {kind: GitRepository, name: models}
  path: ./production
  interval: 10m
  prune: true
  wait: true
  # As long as engine.startupTimeout.
  timeout: 30m
