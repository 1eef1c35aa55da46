apiVersion: apps/v1
kind: Deployment
metadata:
  name: statehouse-cpu-worker
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: cpu-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: cpu-worker }
    spec:
      # A service named statehouse would otherwise add STATEHOUSE_* variables of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than --shutdown-timeout.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: statehouse
          args: [worker, --device=cpu, --threads=2]
          resources:
            requests: { cpu: "2", memory: 512Mi }
            limits: { memory: 2Gi }
          envFrom:
            - secretRef: { name: statehouse }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spool, mountPath: /data }
      volumes:
        - { name: spool, emptyDir: {} }
---
# Set `replicas` to the number of GPUs to use.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: statehouse-gpu-worker
spec:
  replicas: 0
  selector:
    matchLabels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: gpu-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: gpu-worker }
    spec:
      # A service named statehouse would otherwise add STATEHOUSE_* variables of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than --shutdown-timeout.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: statehouse-worker
          args: [worker, "--device=cuda:0", --threads=4]
          resources:
            requests: { cpu: "4", memory: 4Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
          envFrom:
            - secretRef: { name: statehouse }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spool, mountPath: /data }
      volumes:
        - { name: spool, emptyDir: {} }
