{{- define "specdecode.name" -}}
{{ printf "%s-operator" .Release.Name }}
{{- end }}

{{- define "specdecode.selector" -}}
app.kubernetes.io/name: specdecode-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "specdecode.labels" -}}
{{ include "specdecode.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list ROOT TARGET TAG). */}}
{{- define "specdecode.image" -}}
{{- $root := index . 0 -}}
{{ $root.Values.image.registry }}/specdecode-{{ index . 1 }}:{{ index . 2 | default $root.Chart.AppVersion }}
{{- end }}

{{- define "specdecode.signingSecret" -}}
{{ .Values.signingKey.existingSecret | default (printf "%s-signing-key" .Release.Name) }}
{{- end }}
