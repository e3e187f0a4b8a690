apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "offramp.name" . }}
  labels: {{- include "offramp.labels" . | nindent 4 }}
data:
  offramp.toml: {{ .Values.config | toJson }}
