apiVersion: apps/v1
kind: Deployment
metadata:
  name: statehouse
spec:
  replicas: 2
  # An old pod goes only when its replacement has been ready for a while.
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: server }
  template:
    metadata:
      labels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: server }
    spec:
      # A service named statehouse would otherwise add STATEHOUSE_* variables of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than the pre-stop pause, --drain and --shutdown-timeout together.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: server }
      containers:
        - name: server
          image: statehouse
          # The spool's limit is below its volume's, so that a large upload gets a 507 and the pod is not evicted.
          args: [serve, --auth, --workers=0, --drain=10s, --memory=1GiB, --max-spool=80GiB]
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "2", memory: 2Gi, ephemeral-storage: 100Gi }
            limits: { memory: 4Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
            # Longer than --store-wait: a store that throttles every replica must not take them all out of the service.
            periodSeconds: 5
            failureThreshold: 24
          lifecycle:
            # The service stops sending new connections here. Then, in --drain, clients close those that they have.
            preStop:
              exec: { command: [sleep, "5"] }
          envFrom:
            - secretRef: { name: statehouse }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spool, mountPath: /data }
      volumes:
        - name: spool
          emptyDir: { sizeLimit: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: statehouse
spec:
  selector: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: server }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: statehouse
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: statehouse, app.kubernetes.io/component: server }
