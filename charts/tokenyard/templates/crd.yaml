{{- /* A template, because Helm never upgrades what is in crds/. Its annotations keep it from being deleted. */}}
{{- if .Values.installCrd }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
