# Prefect's Kubernetes worker, which starts a pod for each job of the pool `gpus`, from
# kubernetes-job-template.json. Set the image.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: infocensor-launcher
  namespace: infocensor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: infocensor-launcher
  namespace: infocensor
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [pods, pods/log]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: infocensor-launcher
  namespace: infocensor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: infocensor-launcher}
subjects:
  - {kind: ServiceAccount, name: infocensor-launcher, namespace: infocensor}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: infocensor-launcher
  namespace: infocensor
spec:
  replicas: 1
  selector:
    matchLabels: {app: infocensor-launcher}
  template:
    metadata:
      labels: {app: infocensor-launcher}
    spec:
      serviceAccountName: infocensor-launcher
      securityContext: {runAsNonRoot: true}
      containers:
        - name: launcher
          image: infocensor:cu130
          args: [prefect, worker, start, --pool, gpus, --type, kubernetes, --install-policy, never, --no-create-pool-if-not-found]
          env:
            - name: PREFECT_API_URL
              valueFrom:
                secretKeyRef: {name: infocensor, key: PREFECT_API_URL}
            - name: PREFECT_API_AUTH_STRING
              valueFrom:
                secretKeyRef: {name: infocensor, key: PREFECT_API_AUTH_STRING}
            # With any job template, these keep the password out of the Jobs' manifests.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: infocensor}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY, value: PREFECT_API_AUTH_STRING}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: infocensor}
            # Without this, a cancelled sweep would leave its Pending Jobs.
            - {name: PREFECT_WORKER_ENABLE_CANCELLATION, value: "true"}
            - {name: PREFECT_WORKER_QUERY_SECONDS, value: "2"}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
