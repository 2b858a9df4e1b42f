# Written by `mallam k8s render`, which overwrites this file.
apiVersion: v1
kind: Namespace
metadata:
  name: mallam
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mallam-data
  namespace: mallam
  finalizers:
  - mallam/keeps-your-checkpoints
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: "1536Gi"
  storageClassName: azurefile-csi-premium
