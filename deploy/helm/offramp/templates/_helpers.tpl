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

{{/*
Fails an upgrade that would stop the only daemons that are up. A StatefulSet with Parallel pods
replaces its last pod whether or not the others are ready, and asks no disruption budget.
Each later step waits for the pod before it, so only the first can do harm. A lone daemon is exempt.
*/}}
{{- define "offramp.keepOneUp" -}}
{{- $name := include "offramp.name" . -}}
{{- $spared := max 1 (sub .Values.daemons 1) -}}
{{- $up := list -}}
{{- $oneStays := false -}}
{{- range $index := until (int (dig "spec" "replicas" 0 (lookup "apps/v1" "StatefulSet" .Release.Namespace $name))) -}}
{{- $pod := lookup "v1" "Pod" $.Release.Namespace (printf "%s-%d" $name $index) -}}
{{- range dig "status" "conditions" list $pod -}}
{{- if and (eq .type "Ready") (eq .status "True") (not $pod.metadata.deletionTimestamp) -}}
{{- $up = append $up $pod.metadata.name -}}
{{- $oneStays = or $oneStays (lt $index $spared) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and $up (not $oneStays) -}}
{{- fail (printf "this upgrade would stop %s, and no other daemon is ready. Bring %s-0 back first, or add --set allowOutage=true" (join " and " $up) $name) -}}
{{- end -}}
{{- end }}
