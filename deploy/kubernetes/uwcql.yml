# It needs the image, a volume claim `uwcql-models` with policy.onnx in it, and two secrets: see docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: uwcql
spec:
  selector:
    matchLabels: {app: uwcql}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      # A Prometheus that finds pods by these annotations copies their labels, and the alerts select job="uwcql".
      labels: {app: uwcql, job: uwcql}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      terminationGracePeriodSeconds: 45  # the pause below, and then UWCQL_GRACE
      automountServiceAccountToken: false
      enableServiceLinks: false  # they would set UWCQL_PORT to the Service's URL
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: uwcql}
      containers:
        - name: uwcql
          image: uwcql:0.1.0
          env:
            - {name: UWCQL_GRACE, value: "30"}
            - {name: UWCQL_TLS_CERT, value: /tls/tls.crt}
            - {name: UWCQL_TLS_KEY, value: /tls/tls.key}
            - name: UWCQL_TOKEN
              valueFrom:
                secretKeyRef: {name: uwcql-token, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Service has stopped sending new connections
          resources:
            requests: {cpu: "1", memory: 192Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: uwcql-models, readOnly: true}
        - name: tls
          secret: {secretName: uwcql-tls}
---
apiVersion: v1
kind: Service
metadata:
  name: uwcql
spec:
  selector: {app: uwcql}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: uwcql
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: uwcql}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: uwcql
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: uwcql}
