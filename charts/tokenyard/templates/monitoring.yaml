{{- define "tokenyard.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "tokenyard.labels" . | nindent 2 }}
  {{- range $name, $value := .Values.monitoring.labels }}
  {{ quote $name }}: {{ quote $value }}
  {{- end }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
{{- if not .Values.monitoring.namespaces }}
{{- fail "monitoring.podMonitor needs monitoring.namespaces, or the NetworkPolicies would keep Prometheus out" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-operator
  {{- include "tokenyard.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tokenyard.selector" . | nindent 6 }}
  # Its `namespace` label is that of the deployment which a series describes.
  podMetricsEndpoints: [{port: status, honorLabels: true}]
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-deployments
  {{- include "tokenyard.monitoringMetadata" . | nindent 2 }}
spec:
  namespaceSelector: {{ empty .Values.namespaces | ternary (dict "any" true) (dict "matchNames" .Values.namespaces) | toJson }}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: tokenyard}
  podMetricsEndpoints:
    - port: status
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_tokenyard_dev_deployment], targetLabel: deployment}
        - {sourceLabels: [__meta_kubernetes_pod_label_tokenyard_dev_role], targetLabel: role}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  {{- include "tokenyard.monitoringMetadata" . | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  {{- include "tokenyard.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  tokenyard.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
