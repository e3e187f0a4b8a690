{{/* It leaves room for the suffixes that a StatefulSet adds. */}}
{{- define "offramp.name" -}}
{{- $name := ternary .Release.Name (printf "offramp-%s" .Release.Name) (hasPrefix "offramp" .Release.Name) -}}
{{- if or (gt (len $name) 52) (contains "." $name) -}}
{{- fail (printf "the release's name gives %q, which must have no dot and at most 52 characters" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "offramp.selector" -}}
app.kubernetes.io/name: offramp
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "offramp.labels" -}}
{{ include "offramp.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{/* Takes the root and a key of `secrets`. */}}
{{- define "offramp.secret" -}}
{{- $root := first . -}}
{{- get $root.Values.secrets (last .) | default (printf "%s-%s" (include "offramp.name" $root) (last .)) | quote -}}
{{- end }}

{{/* Takes the root and a daemon's index, and gives the settings of its Service as JSON. */}}
{{- define "offramp.service" -}}
{{- $service := (first .).Values.service -}}
{{- $own := dict -}}
{{- if lt (last .) (len $service.perDaemon) -}}
{{- $own = index $service.perDaemon (last .) -}}
{{- end -}}
{{- merge (deepCopy $own) (dict "port" $service.port "gatewayPort" (first .).Values.gateway.port) | toJson -}}
{{- end }}
