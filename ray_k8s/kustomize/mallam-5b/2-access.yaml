# Written by `mallam k8s render`, which overwrites this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mallam-5b
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
spec:
  podSelector:
    matchLabels:
      mallam/cluster: mallam-5b
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          mallam/cluster: mallam-5b
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mallam-5b-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mallam-5b-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
rules:
- apiGroups:
  - apps
  resources:
  - statefulsets/scale
  verbs:
  - get
  - patch
  resourceNames:
  - mallam-5b-worker
  - mallam-5b-data-worker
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
  - mallam-5b-worker-made-by-keeper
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
  - mallam-5b-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: mallam-5b-keeper
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
subjects:
- kind: ServiceAccount
  name: mallam-5b-keeper
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mallam-5b-keeper
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: mallam-5b-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: mallam-5b-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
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
  name: mallam-5b-driver
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
subjects:
- kind: ServiceAccount
  name: mallam-5b-driver
  namespace: mallam
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: mallam-5b-driver
