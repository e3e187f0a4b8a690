{{- $name := include "offramp.name" . -}}
{{- if not .Values.allowOutage }}{{ include "offramp.keepOneUp" . }}{{ end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "offramp.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-pods
  replicas: {{ .Values.daemons }}
  podManagementPolicy: Parallel # or a standby would not start while the first daemon is down
  minReadySeconds: 10 # for nodes to register with a new daemon, before the next one stops
  selector:
    matchLabels: {{- include "offramp.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "offramp.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ .Values.config | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set OFFRAMP_* variables, which the daemon reads
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "offramp.selector" . | nindent 20 }}
        {{- end }}
      containers:
        - name: controller
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/offramp/config/offramp.toml
            - --listen=0.0.0.0:50051
            - --metrics=0.0.0.0:9464
            - --state-dir=/var/cache/offramp/state
            - --gateway={{ ternary "0.0.0.0:8080" "off" .Values.gateway.enabled }}
            {{- if .Values.insecure }}
            - --insecure
            {{- else }}
            - --tls-cert=/etc/offramp/tls/tls.crt
            - --tls-key=/etc/offramp/tls/tls.key
            - --access-file=/etc/offramp/access/access.toml
            {{- end }}
          env: {{ toJson .Values.extraEnv }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
            {{- if .Values.gateway.enabled }}
            - { name: gateway, containerPort: 8080 }
            {{- end }}
          # The kubelet's own gRPC probe cannot speak TLS. The port opens only once the policy
          # has answered, so an open port is a ready daemon. The gateway's opens after it.
          startupProbe:
            tcpSocket: { port: {{ ternary "gateway" "grpc" .Values.gateway.enabled }} }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            tcpSocket: { port: grpc }
            periodSeconds: 5
          # A frozen process keeps its ports open, so this wants an answer. Any will do, even 401:
          # with no token and no check of the certificate, neither can expire and kill the pod.
          livenessProbe:
            exec:
              command:
                - python
                - -ISc
                - |
                  import http.client, ssl
                  {{- if .Values.insecure }}
                  daemon = http.client.HTTPConnection("127.0.0.1:9464")
                  {{- else }}
                  tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                  tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
                  daemon = http.client.HTTPSConnection("127.0.0.1:9464", context=tls)
                  {{- end }}
                  daemon.request("GET", "/metrics")
                  daemon.getresponse().read()
            periodSeconds: 15
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # Whole folders, never subPath, so that a changed Secret reaches the running pod.
          volumeMounts:
            - { name: config, mountPath: /etc/offramp/config, readOnly: true }
            - { name: cache, mountPath: /var/cache/offramp }
            - { name: tmp, mountPath: /tmp }
            {{- if not .Values.insecure }}
            - { name: tls, mountPath: /etc/offramp/tls, readOnly: true }
            - { name: access, mountPath: /etc/offramp/access, readOnly: true }
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - { name: config, configMap: { name: {{ $name }} } }
        - { name: tmp, emptyDir: {} }
        {{- if not .Values.persistence.enabled }}
        - { name: cache, emptyDir: {} }
        {{- end }}
        {{- if not .Values.insecure }}
        {{- range list "tls" "access" }}
        - name: {{ . }}
          secret:
            secretName: {{ include "offramp.secret" (list $ .) }}
            defaultMode: 288 # 0440
        {{- end }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ quote .Values.persistence.size }} }
  {{- end }}
