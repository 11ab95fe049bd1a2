# Flower, which serves the quota page and the metrics.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenpace-flower
spec:
  # The metrics are the whole fleet's, so a second replica would count everything twice.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tokenpace-flower}
  template:
    metadata:
      labels: {app: tokenpace-flower}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: flower
          image: tokenpace:local
          command: [tokenpace, flower, --port, "5555", --address, 0.0.0.0]
          env:
            - name: TOKENPACE_REDIS_URL
              valueFrom: {secretKeyRef: {name: tokenpace, key: TOKENPACE_REDIS_URL}}
            - name: FLOWER_BASIC_AUTH
              valueFrom: {secretKeyRef: {name: tokenpace, key: FLOWER_BASIC_AUTH}}
          ports:
            - {name: http, containerPort: 5555}
          resources:
            requests: {cpu: 100m, memory: 300Mi}
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: settings, mountPath: /project, readOnly: true}
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            initialDelaySeconds: 20
            timeoutSeconds: 5
      volumes:
        - {name: settings, configMap: {name: tokenpace}}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenpace-flower
spec:
  selector: {app: tokenpace-flower}
  ports:
    - {name: http, port: 5555, targetPort: http}
