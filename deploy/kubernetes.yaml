# Replicas of one model, which share a folder of adapters. See docs/guides/deployment.md.
# It needs the Secret `graft` (api-key, and hf-token for gated models) and the claim `graft-adapters`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: graft
data:
  graft.yaml: |
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: base
    quantization: int8
    lora-dir: /adapters
    shutdown-timeout: 50
    disable-uvicorn-access-log: true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graft
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: graft}
  template:
    metadata:
      labels: {app: graft}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # More than the pause before stopping and shutdown-timeout together.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: graft
          image: graft:0.1.0  # as you tagged and pushed it
          args: [--config, /config/graft.yaml]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: graft, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: graft, key: hf-token, optional: true}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 3
          lifecycle:
            preStop:  # so that the pod has left the Service before it stops listening
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: adapters, mountPath: /adapters, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: graft}
        - name: adapters
          persistentVolumeClaim: {claimName: graft-adapters, readOnly: true}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: graft
spec:
  selector: {app: graft}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: graft
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: graft}
