# Written by `mallam k8s render`, which overwrites this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: mallam-5b-run-mallam-5b-c0fb05
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
    mallam/run: mallam-5b-c0fb05
data:
  run.yaml: |
    run_dir: /mnt/mallam/runs/mallam-5b
    data_dir: /mnt/mallam/runs/mallam-data
    sources:
      lowyat:
        license: "The posters' copyright; see the site's terms"
        recipe: lowyat
      cari:
        license: "The posters' copyright; see the site's terms"
        recipe: cari
      carigold:
        license: "The posters' copyright; see the site's terms"
        recipe: carigold
      news:
        pages:
        - url: "https://www.utusan.com.my/page/{n}/"
        - url: "https://www.kosmo.com.my/page/{n}/"
        license: "The publishers' copyright"
        recipe: wordpress
      code:
        text_field: content
        id_field: hexsha
        dataset: bigcode/the-stack-dedup
        license: "Each file's own permissive licence, under the terms of use of The Stack"
        credit: BigCode
        profile: code
        folders:
        - data/python
        - data/julia
        - data/c
        - data/cpp
        - data/html
        - data/css
        - data/javascript
        - data/go
        - data/rust
        - data/java
        - data/sql
        - data/markdown
        - data/r
        - data/dockerfile
        - data/ruby
        - data/typescript
        - data/yaml
        cap: 10000000000
      madlad:
        escaped_newlines: true
        dataset: allenai/MADLAD-400
        license: "See the dataset's card"
        credit: "The authors of MADLAD-400"
        files:
        - "data/ms/ms_clean_*.jsonl.gz"
      instructions:
        prompt_field: inputs
        answer_field: targets
        dataset: CohereLabs/aya_dataset
        license: "See the dataset's card"
        credit: "The contributors to Aya"
        where:
          language:
          - "Standard Malay"
      papers:
        crossref:
          keywords:
          - malay
          - malaysia
          - melayu
        license: "Each paper's own; the licence that Crossref gives is kept with the document"
    dedup:
      threshold: 0.95
      scope: source
    tokenizer:
      vocab_size: 32000
    pack:
      context: 4096
    model:
      preset: mallam-5b
    train:
      optimizer: adamw
      lr: 0.0001
      schedule: warmup_decay
      warmup_steps: 2000
      weight_decay: 0.1
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      clip: 1.0
      precision: bf16
      price_per_gpu_hour: 0.885
      steps: 23000
      global_batch: 960
      workers:
        min: 8
        max: 40
      device: gpu
    checkpoint:
      every_steps: 50
      keep_last: 5
    plan:
      tokens:
        lowyat: 12000000000
        cari: 10000000000
        carigold: 4700000000
        news: 5000000000
        code: 41000000000
        madlad: 15000000000
        instructions: 1600000000
        papers: 1100000000
      gpu: a100-80gb
      link_gbps: 1600.0
    eval:
      heldout_tokens: 1000000
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mallam-5b-c0fb05-b4d7a7
  namespace: mallam
  labels:
    mallam/cluster: mallam-5b
    mallam/run: mallam-5b-c0fb05
spec:
  backoffLimit: 6
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: "True"
    - action: Ignore
      onExitCodes:
        containerName: mallam
        operator: In
        values:
        - 143
    - action: FailJob
      onExitCodes:
        containerName: mallam
        operator: In
        values:
        - 2
        - 3
  template:
    metadata:
      labels:
        mallam/cluster: mallam-5b
        mallam/role: driver
        mallam/run: mallam-5b-c0fb05
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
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
        - driver
        - --config=/etc/mallam/run.yaml
        - --address=mallam-5b-head:6379
        - --port=6380
        - --cpus=4
        - --data-pods=0
        - --grace=300
        - --doctor-wait=780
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
        - name: JOB_NAME
          valueFrom:
            fieldRef:
              fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: LOKY_MAX_CPU_COUNT
          value: "4"
        resources:
          requests:
            cpu: "4"
            memory: "32Gi"
            ephemeral-storage: "30Gi"
          limits:
            memory: "32Gi"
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
        - name: config
          mountPath: /etc/mallam
        ports:
        - name: raylet
          containerPort: 6380
        envFrom:
        - secretRef:
            name: mallam-secrets
            optional: true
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
          sizeLimit: "32Gi"
      - name: config
        configMap:
          name: mallam-5b-run-mallam-5b-c0fb05
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 300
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
      serviceAccountName: mallam-5b-driver
      restartPolicy: Never
