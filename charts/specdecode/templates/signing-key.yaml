{{- if not .Values.signingKey.existingSecret }}
{{- $name := include "specdecode.signingSecret" . }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "key.pem" "" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specdecode.labels" . | nindent 4 }}
data:
  key.pem: {{ $kept | default (genPrivateKey "ed25519" | b64enc) }}
{{- end }}
