{{- if gt (int .Values.daemons) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "offramp.name" . }}
  labels: {{- include "offramp.labels" . | nindent 4 }}
spec:
  minAvailable: 1
  selector:
    matchLabels: {{- include "offramp.selector" . | nindent 6 }}
{{- end }}
