# Written by `mallam k8s render`, which overwrites this file.
apiVersion: v1
kind: Service
metadata:
  name: mallam-5b-head
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  clusterIP: None
  selector:
    mallam/cluster: mallam-5b
    mallam/role: head
  ports:
  - name: ray
    port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mallam-5b-head
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  replicas: 1
  serviceName: mallam-5b-head
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      mallam/cluster: mallam-5b
      mallam/role: head
  template:
    metadata:
      labels:
        mallam/cluster: mallam-5b
        mallam/role: head
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: mallam
        image: mallam:latest
        command:
        - mallam
        - k8s
        args:
        - node
        - --head-port=6379
        - --port=6380
        env:
        - name: HOME
          value: /home/mallam
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef:
              name: mallam-5b-token
              key: auth_token
        - name: RAY_AUTH_MODE
          value: token
        - name: RAY_USAGE_STATS_ENABLED
          value: "0"
        - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
          value: "295"
        - name: RAY_gcs_rpc_server_reconnect_timeout_s
          value: "30"
        - name: RAY_raylet_liveness_self_check_interval_ms
          value: "5000"
        resources:
          requests:
            cpu: "2"
            memory: "8Gi"
            ephemeral-storage: "2Gi"
          limits:
            memory: "8Gi"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: home
          mountPath: /home/mallam
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /mnt/mallam
        - name: shm
          mountPath: /dev/shm
        ports:
        - name: raylet
          containerPort: 6380
        - name: gcs
          containerPort: 6379
        startupProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 2
          failureThreshold: 150
        readinessProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 5
        livenessProbe:
          tcpSocket:
            port: 6379
          periodSeconds: 10
          failureThreshold: 6
      volumes:
      - name: home
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: data
        persistentVolumeClaim:
          claimName: mallam-data
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: "8Gi"
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 30
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: cloud.google.com/gke-spot
                operator: NotIn
                values:
                - "true"
              - key: eks.amazonaws.com/capacityType
                operator: NotIn
                values:
                - SPOT
              - key: karpenter.sh/capacity-type
                operator: NotIn
                values:
                - spot
              - key: kubernetes.azure.com/scalesetpriority
                operator: NotIn
                values:
                - spot
              - key: mallam/spot
                operator: NotIn
                values:
                - "true"
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions:
              - key: nvidia.com/gpu.present
                operator: NotIn
                values:
                - "true"
      tolerations:
      - key: node.kubernetes.io/not-ready
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: node.kubernetes.io/unreachable
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
---
apiVersion: v1
kind: Service
metadata:
  name: mallam-5b-worker
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  clusterIP: None
  selector:
    mallam/cluster: mallam-5b
    mallam/role: worker
  ports:
  - name: ray
    port: 6380
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mallam-5b-worker
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  serviceName: mallam-5b-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      mallam/cluster: mallam-5b
      mallam/role: worker
  template:
    metadata:
      labels:
        mallam/cluster: mallam-5b
        mallam/role: worker
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: mallam
        image: mallam:latest
        command:
        - mallam
        - k8s
        args:
        - node
        - --address=mallam-5b-head:6379
        - --port=6380
        - --cpus=32
        - --gpus=8
        env:
        - name: HOME
          value: /home/mallam
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef:
              name: mallam-5b-token
              key: auth_token
        - name: RAY_AUTH_MODE
          value: token
        - name: RAY_USAGE_STATS_ENABLED
          value: "0"
        - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
          value: "295"
        - name: RAY_gcs_rpc_server_reconnect_timeout_s
          value: "30"
        - name: RAY_raylet_liveness_self_check_interval_ms
          value: "5000"
        - name: NCCL_DEBUG
          value: WARN
        resources:
          requests:
            cpu: "32"
            memory: "512Gi"
            ephemeral-storage: "80Gi"
            nvidia.com/gpu: "8"
            rdma/ib: "8"
          limits:
            memory: "512Gi"
            nvidia.com/gpu: "8"
            rdma/ib: "8"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: home
          mountPath: /home/mallam
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /mnt/mallam
        - name: shm
          mountPath: /dev/shm
        ports:
        - name: raylet
          containerPort: 6380
        envFrom:
        - secretRef:
            name: mallam-secrets
            optional: true
        livenessProbe:
          tcpSocket:
            port: 6380
          initialDelaySeconds: 180
          periodSeconds: 10
          failureThreshold: 6
        readinessProbe:
          periodSeconds: 20
          exec:
            command:
            - mallam
            - k8s
            - check-gpus
            - --gpus=8
            - --timeout=20
          timeoutSeconds: 30
          failureThreshold: 2
      volumes:
      - name: home
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      - name: data
        persistentVolumeClaim:
          claimName: mallam-data
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: "512Gi"
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 300
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.azure.com/scalesetpriority
                operator: In
                values:
                - spot
      tolerations:
      - key: node.kubernetes.io/not-ready
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: node.kubernetes.io/unreachable
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      - key: kubernetes.azure.com/scalesetpriority
        operator: Exists
        effect: NoSchedule
      serviceAccountName: mallam-5b-worker-made-by-keeper
      initContainers:
      - name: check-node
        args:
        - check-node
        - --gpus=8
        - --rdma
        terminationMessagePolicy: FallbackToLogsOnError
        image: mallam:latest
        command:
        - mallam
        - k8s
        env:
        - name: HOME
          value: /home/mallam
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef:
              name: mallam-5b-token
              key: auth_token
        - name: RAY_AUTH_MODE
          value: token
        - name: RAY_USAGE_STATS_ENABLED
          value: "0"
        - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
          value: "295"
        - name: RAY_gcs_rpc_server_reconnect_timeout_s
          value: "30"
        - name: RAY_raylet_liveness_self_check_interval_ms
          value: "5000"
        - name: NCCL_DEBUG
          value: WARN
        resources:
          requests:
            cpu: "32"
            memory: "512Gi"
            ephemeral-storage: "80Gi"
            nvidia.com/gpu: "8"
            rdma/ib: "8"
          limits:
            memory: "512Gi"
            nvidia.com/gpu: "8"
            rdma/ib: "8"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: home
          mountPath: /home/mallam
        - name: tmp
          mountPath: /tmp
        - name: data
          mountPath: /mnt/mallam
        - name: shm
          mountPath: /dev/shm
---
apiVersion: v1
kind: Secret
metadata:
  name: mallam-5b-token
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
type: Opaque
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mallam-5b-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      mallam/cluster: mallam-5b
      mallam/role: keeper
  template:
    metadata:
      labels:
        mallam/cluster: mallam-5b
        mallam/role: keeper
    spec:
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: mallam
        image: mallam:latest
        command:
        - mallam
        - k8s
        args:
        - keeper
        - --cluster=mallam-5b
        - --ranks-per-pod=8
        - --max-pods=5
        - --make-token
        env:
        - name: HOME
          value: /home/mallam
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        resources:
          requests:
            cpu: "50m"
            memory: "512Mi"
            ephemeral-storage: "1Gi"
          limits:
            memory: "512Mi"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: home
          mountPath: /home/mallam
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: home
        emptyDir: {}
      - name: tmp
        emptyDir: {}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: cloud.google.com/gke-spot
                operator: NotIn
                values:
                - "true"
              - key: eks.amazonaws.com/capacityType
                operator: NotIn
                values:
                - SPOT
              - key: karpenter.sh/capacity-type
                operator: NotIn
                values:
                - spot
              - key: kubernetes.azure.com/scalesetpriority
                operator: NotIn
                values:
                - spot
              - key: mallam/spot
                operator: NotIn
                values:
                - "true"
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions:
              - key: nvidia.com/gpu.present
                operator: NotIn
                values:
                - "true"
      tolerations:
      - key: node.kubernetes.io/not-ready
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: node.kubernetes.io/unreachable
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      serviceAccountName: mallam-5b-keeper
