{{- $image := .Values.image -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "specdecode.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specdecode.labels" . | nindent 4 }}
spec:
  # There is no leader election, so the old pod ends before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "specdecode.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "specdecode.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "specdecode.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- with $image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "specdecode.image" (list . "operator" $image.operatorTag) }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args:
            - run
            - --cpu-image={{ include "specdecode.image" (list . "runtime-cpu" $image.cpuTag) }}
            - --cuda-image={{ include "specdecode.image" (list . "runtime-cuda" $image.cudaTag) }}
            - --signing-key=/etc/specdecode/key.pem
            - --scrape-interval={{ .Values.operator.scrapeIntervalSeconds }}
            {{- range $namespace, $claim := .Values.runtime.cacheClaims }}
            - {{ printf "--cache-claim=%s=%v" $namespace $claim | quote }}
            {{- end }}
            {{- range $name, $value := .Values.runtime.env }}
            - {{ printf "--runtime-env=%s=%v" $name $value | quote }}
            {{- end }}
          env:
            # Without it kopf looks up the user's name, which an arbitrary UID does not have.
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: health, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          # Fails when reconciling stalls, not only when the process does.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: signing-key, mountPath: /etc/specdecode, readOnly: true}
      volumes:
        - name: signing-key
          secret: {secretName: {{ include "specdecode.signingSecret" . }}, defaultMode: 0440}
