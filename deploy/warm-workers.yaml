# Workers that stay up and take job after job. Each pod holds one GPU. Half of its workers, and
# at most four, share that GPU, and the others take the jobs that need only a processor.
# Set the image and the number of replicas. With no GPUs, delete the nvidia.com/gpu limit, and
# change `cuda` to `cpu`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: infocensor-workers
  namespace: infocensor
spec:
  replicas: 1
  # A new pod could not start while the old one holds the GPU.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: infocensor-workers}
  template:
    metadata:
      labels: {app: infocensor-workers}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: workers
          image: infocensor:cu130
          args: [infocensor, worker, --pool, infocensor, --device, cuda]
          envFrom:
            - secretRef: {name: infocensor}
          resources:
            # The pod starts one worker for each core of its limit.
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
