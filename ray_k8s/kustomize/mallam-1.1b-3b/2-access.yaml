# Written by `mallam k8s render`, which overwrites this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mallam-small
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
spec:
  podSelector:
    matchLabels:
      mallam/cluster: mallam-small
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          mallam/cluster: mallam-small
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mallam-small-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mallam-small-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
rules:
- apiGroups:
  - apps
  resources:
  - statefulsets/scale
  verbs:
  - get
  - patch
  resourceNames:
  - mallam-small-worker
  - mallam-small-data-worker
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - list
  - patch
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - delete
- apiGroups:
  - ""
  resources:
  - pods/status
  verbs:
  - patch
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - get
  resourceNames:
  - mallam-small-worker-made-by-keeper
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - get
  - patch
  resourceNames:
  - mallam-small-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mallam-small-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
subjects:
- kind: ServiceAccount
  name: mallam-small-keeper
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mallam-small-keeper
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mallam-small-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mallam-small-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
rules:
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - list
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mallam-small-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-small
subjects:
- kind: ServiceAccount
  name: mallam-small-driver
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mallam-small-driver
