{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "offramp.name" . }}
  labels:
    {{- include "offramp.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "offramp.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if not .Values.insecure }}
      scheme: https
      tlsConfig:
        serverName: {{ .Values.serviceMonitor.serverName | default (printf "%s-0" (include "offramp.name" .)) | quote }}
        ca:
          secret: { name: {{ include "offramp.secret" (list . "tls") }}, key: ca.crt }
      authorization:
        credentials: { name: {{ include "offramp.secret" (list . "metrics") }}, key: token }
      {{- end }}
      # The labels that the rules and dashboards expect. A pod's name outlasts its address.
      relabelings:
        - { action: replace, targetLabel: job, replacement: offramp }
        - { action: replace, targetLabel: site, replacement: {{ .Values.site | default .Release.Name | quote }} }
        - { action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name] }
        # The operator's own `service` label would push aside the one on Offramp's metrics.
        - { action: labeldrop, regex: service|node }
{{- end }}
