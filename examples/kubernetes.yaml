# Trains on two pods of four GPUs. A pod that is pre-empted saves, and its replacement goes on from there.
# NOT RUN ON A REAL CLUSTER: it is checked against Kubernetes' documentation and schemas. It needs 1.31 or later.
#
# Put in your image and your volume claim, then: kubectl apply -f examples/kubernetes.yaml

# Gives each pod a name, such as onward-0.onward.
apiVersion: v1
kind: Service
metadata:
  name: onward
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: onward
---
apiVersion: batch/v1
kind: Job
metadata:
  name: onward
spec:
  completionMode: Indexed
  completions: 2 # the same as parallelism and --nnodes
  parallelism: 2
  podReplacementPolicy: Failed # a pod is replaced only once it has saved and ended
  # A pre-empted pod is not counted. The others are if they end with it: when it is pod 0, which hosts
  # torchrun's store, or when they have used up --max-restarts.
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    spec:
      subdomain: onward
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # for one step and a save; more than the time-out below
      containers:
        - name: train
          image: your-image # with Onward installed
          # No shell in between: only the main process gets SIGTERM.
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=4
            - --node-rank=$(NODE_RANK)
            - --master-addr=onward-0.onward
            - --master-port=29500
            - --max-restarts=10
            - -m
            - onward
            - train
            - /shared/config.yaml
            - dir=/shared/runs/a # or s3://BUCKET/runs/a, with the keys in env
            - slices=16
          env:
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # torch 2.11 ignores it, and allows 30 s
              value: "280"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: memory
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: your-claim # must be ReadWriteMany
        - name: memory # loader workers and NCCL need more shared memory than a container gets
          emptyDir:
            medium: Memory
