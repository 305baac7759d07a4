# The built-in roles view, edit and admin treat the resource as they treat a Deployment.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels:
    {{- include "specdecode.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [specdecode.dev]
    resources: [specdecodedeployments, specdecodedeployments/scale, specdecodedeployments/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels:
    {{- include "specdecode.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [specdecode.dev]
    resources: [specdecodedeployments, specdecodedeployments/scale]
    verbs: [create, update, patch, delete, deletecollection]
