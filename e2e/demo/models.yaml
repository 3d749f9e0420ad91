# The claim `models`: a hub cache that every node has at the same path.
# NAMESPACE and FOLDER are filled in.
apiVersion: v1
kind: PersistentVolume
metadata: {name: models-NAMESPACE}
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  hostPath: {path: "FOLDER"}
  claimRef: {namespace: NAMESPACE, name: models}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: models, namespace: NAMESPACE}
spec:
  storageClassName: ""
  accessModes: [ReadWriteMany]
  volumeName: models-NAMESPACE
  resources: {requests: {storage: 1Gi}}
