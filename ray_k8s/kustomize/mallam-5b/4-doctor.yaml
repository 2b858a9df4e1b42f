# Written by `mallam k8s render`, which overwrites this file.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mallam-5b-doctor
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mallam-5b-doctor
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
rules:
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mallam-5b-doctor
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
subjects:
- kind: ServiceAccount
  name: mallam-5b-doctor
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mallam-5b-doctor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: mallam:mallam-5b-doctor
  labels:
    mallam/cluster: mallam-5b
rules:
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - pods/eviction
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: mallam:mallam-5b-doctor
  labels:
    mallam/cluster: mallam-5b
subjects:
- kind: ServiceAccount
  name: mallam-5b-doctor
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: mallam:mallam-5b-doctor
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mallam-5b-doctor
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
      mallam/role: doctor
  template:
    metadata:
      labels:
        mallam/cluster: mallam-5b
        mallam/role: doctor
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
        - doctor
        - --cluster=mallam-5b
        - --act
        - --watch
        - --patience=180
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
      serviceAccountName: mallam-5b-doctor
