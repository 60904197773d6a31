{{- define "roiserve.name" -}}
{{- $name := contains "roiserve" .Release.Name | ternary .Release.Name (printf "%s-roiserve" .Release.Name) -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "roiserve.selector" -}}
app.kubernetes.io/name: roiserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "roiserve.labels" -}}
{{ include "roiserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}
