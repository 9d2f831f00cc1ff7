# Two gateways and a Redis, in front of vLLM pods that have the label `app: vllm-smol`.
# NOT RUN: this file is valid against Kubernetes' schemas, but no cluster has applied it.
#
#   kubectl create secret generic gateway-keys --from-literal=admin="$(openssl rand -hex 24)"
#   kubectl apply --filename deploy/kubernetes/gateway.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gateway
data:
  config.yaml: |
    server:
      shutdown_delay: 10s  # The Service sends requests for a moment after SIGTERM.
    redis:
      url: redis://gateway-redis:6379
    keys:
      - name: admin
        key_file: /run/secrets/gateway/admin
        admin: true
    models:
      smol:
        backends: [http://vllm-smol:8000]
        balance: adaptive
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      terminationGracePeriodSeconds: 140  # More than shutdown_delay and shutdown_grace together.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: gateway
          image: inference-gateway:0.1.0  # Build the Dockerfile, and push it to your registry.
          ports:
            - {name: http, containerPort: 4000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          volumeMounts:  # Whole folders: a mount with `subPath` never shows an edit.
            - {name: config, mountPath: /etc/gateway, readOnly: true}
            - {name: keys, mountPath: /run/secrets/gateway, readOnly: true}
      volumes:
        - name: config
          configMap: {name: gateway}
        - name: keys
          secret: {secretName: gateway-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {port: 4000, targetPort: http}
---
# Headless, so that the name gives every pod's address, and the gateway balances among them.
apiVersion: v1
kind: Service
metadata:
  name: vllm-smol
spec:
  clusterIP: None
  selector: {app: vllm-smol}
  ports:
    - {port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway-redis
spec:
  selector:
    matchLabels: {app: gateway-redis}
  template:
    metadata:
      labels: {app: gateway-redis}
    spec:
      containers:
        - name: redis  # It has no password. In a shared cluster, add one or a NetworkPolicy.
          image: redis:8-alpine
          args: [--save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
          readinessProbe:
            tcpSocket: {port: 6379}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway-redis
spec:
  selector: {app: gateway-redis}
  ports:
    - {port: 6379}
