{{- if hasPrefix "unset.invalid/" .Values.images.light }}
{{- fail "No images are published. Build them with `make images`, and set images.light and images.worker." }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tokenyard.metadata" . | nindent 2 }}
data:
  settings.json: | {{- include "tokenyard.settings" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenyard.metadata" . | nindent 2 }}
spec:
  # Never two at once. Models go on serving while there is none.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tokenyard.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenyard.labels" . | nindent 8 }}
      annotations:
        tokenyard.dev/settings: {{ include "tokenyard.settings" . | sha256sum | quote }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      {{- with .Values.pullSecret.name }}
      imagePullSecrets: [{name: {{ quote . }}}]
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- with .Values.runAsUser }}
        runAsUser: {{ int64 . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ toJson .Values.operator.tolerations }}
      containers:
        - name: operator
          image: {{ quote .Values.images.light }}
          command: [python3, -m, tokenyard_operator, --settings=/etc/tokenyard/settings.json, --host=$(POD_IP)]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # kopf asks for the user's name, and this UID has none.
            - {name: USER, value: tokenyard}
          ports: [{name: live, containerPort: 8080}, {name: status, containerPort: 8081}]
          startupProbe:
            httpGet: {path: /live, port: live}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /live, port: live}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: settings, mountPath: /etc/tokenyard, readOnly: true}]
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}-operator}
