{{- $name := include "offramp.name" . -}}
# For the StatefulSet and for scrapes. Callers use the Services below, since a terminal
# that was balanced between daemons would have them book the same room twice.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  labels:
    {{- include "offramp.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "offramp.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
{{- range $index := until (int .Values.daemons) }}
{{- $service := include "offramp.service" (list $ $index) | fromJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $index }}
  labels: {{- include "offramp.labels" $ | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $.Values.service.type }}
  selector:
    {{- include "offramp.selector" $ | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $name }}-{{ $index }}
  ports:
    - name: grpc
      port: {{ int $service.port }}
      targetPort: grpc
      {{- with $service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
    {{- if $.Values.gateway.enabled }}
    - name: gateway
      port: {{ int $service.gatewayPort }}
      targetPort: gateway
      {{- with $service.gatewayNodePort }}
      nodePort: {{ int . }}
      {{- end }}
    {{- end }}
{{- end }}
