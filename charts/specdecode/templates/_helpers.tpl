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

{{- define "specdecode.tlsSecret" -}}
{{ .Values.customMetrics.existingSecret | default (printf "%s-metrics-api" .Release.Name) }}
{{- end }}

{{/*
Grants the operator's account some rules. Takes (list ROOT NAME NAMESPACE RULES), where no
namespace means the whole cluster.
*/}}
{{- define "specdecode.grant" -}}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- $namespace := index . 2 }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "specdecode.metadata" (list $root $name $namespace) }}
rules: {{- index . 3 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "specdecode.metadata" (list $root $name $namespace) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "specdecode.name" $root }}
    namespace: {{ $root.Release.Namespace | quote }}
{{- end }}

{{/* Takes (list ROOT NAME NAMESPACE). Further labels may follow it. */}}
{{- define "specdecode.metadata" -}}
metadata:
  name: {{ index . 1 }}
  {{- with index . 2 }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "specdecode.labels" (index . 0) | nindent 4 }}
{{- end }}
