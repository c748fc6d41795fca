{{- if eq (empty .Values.rules) (empty .Values.settings.fleet) }}
{{- fail "set either rules, as in --set-file rules=rules.toml, or settings.fleet" }}
{{- end }}
{{- $rules := trimPrefix "\ufeff" .Values.rules }}
{{- if and $rules (not (regexMatch `^(\s*(#.*)?\n)*\s*["']?version["']?\s*=` $rules)) }}
{{- fail "start the rules with `version = N`, and raise it at each change: only a higher version undoes a bad change" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "namegate.labels" . | nindent 4 }}
data:
  {{- with $rules }}
  rules.toml: {{ toJson . }}
  {{- end }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
