apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tokenyard.metadata" . | nindent 2 }}
{{- range .Values.namespaces | uniq | default (list "") }}
{{- include "tokenyard.grant" (dict "root" $ "name" "operator" "namespace" . "rules" (include "tokenyard.rules" $)) }}
{{- end }}
{{- if and .Values.namespaces .Values.pullSecret.name }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (list .Values.pullSecret.name) "verbs" (list "get") }}
{{- include "tokenyard.grant" (dict "root" $ "name" "pull-secret" "namespace" .Release.Namespace "rules" (list $rule | toYaml)) }}
{{- end }}
{{- $lease := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $create := merge (dict "verbs" (list "create")) $lease }}
{{- $hold := merge (dict "verbs" (list "get" "patch") "resourceNames" (list (print .Release.Name "-operator"))) $lease }}
{{- include "tokenyard.grant" (dict "root" $ "name" "lease" "namespace" .Release.Namespace "rules" (list $create $hold | toYaml)) }}
