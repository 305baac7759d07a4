{{- /* No value is accepted and ignored. */}}
{{- with .Values.customMetrics }}
{{- if and (not .enabled) (or .existingSecret .caBundle .annotations) }}
{{- fail "customMetrics.existingSecret, caBundle and annotations need customMetrics.enabled" }}
{{- end }}
{{- end }}

{{- if and .Values.networkPolicy.namespaces (not .Values.networkPolicy.enabled) }}
{{- fail "networkPolicy.namespaces needs networkPolicy.enabled" }}
{{- end }}

{{- with .Values.monitoring }}
{{- if and .labels (not (or .podMonitor.enabled .alerts.enabled)) }}
{{- fail "monitoring.labels needs monitoring.podMonitor.enabled or monitoring.alerts.enabled" }}
{{- end }}
{{- if and (not .podMonitor.enabled) (ne .podMonitor.interval "15s") }}
{{- fail "monitoring.podMonitor.interval needs monitoring.podMonitor.enabled" }}
{{- end }}
{{- if and (not .dashboard.enabled) (not (deepEqual .dashboard.labels (dict "grafana_dashboard" "1"))) }}
{{- fail "monitoring.dashboard.labels needs monitoring.dashboard.enabled" }}
{{- end }}
{{- end }}

{{- range $namespace, $_ := .Values.runtime.cacheClaims }}
{{- if and $.Values.watchNamespaces (not (has $namespace $.Values.watchNamespaces)) }}
{{- fail (printf "runtime.cacheClaims names %s, which is not in watchNamespaces" $namespace) }}
{{- end }}
{{- end }}
