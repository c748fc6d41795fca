{{- define "namegate.labels" -}}
app.kubernetes.io/name: namegate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "namegate.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- $_ := set $settings "state_dir" "/var/lib/namegate" }}
{{- if not $settings.fleet }}
{{- $_ = set $settings "rules" "rules.toml" }}
{{- $_ = set $settings "watch" true }}
{{- end }}
{{- toPrettyJson $settings }}
{{- end }}

{{/* Where the kubelet finds the metrics port. A wildcard is reached at the node's address. */}}
{{- define "namegate.probeTarget" -}}
{{- $address := .Values.settings.metrics.address }}
{{- $host := regexReplaceAll ":[0-9]+$" $address "" | trimAll "[]" -}}
port: {{ splitList ":" $address | last }}
{{- if not (has $host (list "0.0.0.0" "::")) }}, host: {{ quote $host }}{{ end }}
{{- end }}
