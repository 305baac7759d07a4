{{- define "specdecode.reviewRules" -}}
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- end }}

{{- define "specdecode.frontProxyRules" -}}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [extension-apiserver-authentication]
  verbs: [get]
{{- end }}

{{- $values := .Values.customMetrics }}
{{- if $values.enabled }}
{{- $name := printf "%s-metrics-api" .Release.Name }}
{{- $authority := b64enc $values.caBundle }}
{{- if $values.existingSecret }}
{{- if not (or $values.caBundle $values.annotations) }}
{{- fail "customMetrics.existingSecret needs customMetrics.caBundle, or customMetrics.annotations that inject one" }}
{{- end }}
{{- else }}
{{- if $values.caBundle }}
{{- fail "customMetrics.caBundle needs customMetrics.existingSecret" }}
{{- end }}
{{- $data := lookup "v1" "Secret" .Release.Namespace $name | dig "data" dict }}
{{- if not $data }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA "specdecode-metrics-api-ca" 3650 }}
{{- $tls := genSignedCert "specdecode-metrics-api" nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $tls.Cert) "tls.key" (b64enc $tls.Key) }}
{{- end }}
{{- $authority = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
{{ include "specdecode.metadata" (list . $name .Release.Namespace) }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "specdecode.metadata" (list . $name .Release.Namespace) }}
spec:
  selector: {{- include "specdecode.selector" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: metrics-api, protocol: TCP}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
{{ include "specdecode.metadata" (list . "v1beta2.custom.metrics.k8s.io" "") }}
  {{- with $values.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  group: custom.metrics.k8s.io
  version: v1beta2
  groupPriorityMinimum: 100
  versionPriority: 200
  service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, port: 443}
  {{- with $authority }}
  caBundle: {{ . }}
  {{- end }}
{{- include "specdecode.grant" (list . $name "" (include "specdecode.reviewRules" .)) }}
{{- include "specdecode.grant" (list . $name "kube-system" (include "specdecode.frontProxyRules" .)) }}
{{- end }}
