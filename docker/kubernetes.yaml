# Two collectors, each with a journal that outlives its pod. Push the image and name it below, then:
#   kubectl create configmap millpond --from-file=flume.conf --from-file=core-site.xml --from-file=hdfs-site.xml
#   kubectl apply -f docker/kubernetes.yaml
# Keep dataDirs under /var/lib/millpond. Give senders a load_balance sink group of millpond-0.millpond and
# millpond-1.millpond. Before you scale down, see "Take a machine away" in docs/guides/on-call.md.
apiVersion: v1
kind: Service
metadata:
  name: millpond
spec:
  clusterIP: None
  selector:
    app: millpond
  ports:
    - {name: avro, port: 4141}
    - {name: monitor, port: 41414}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: millpond
spec:
  serviceName: millpond
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: millpond
  template:
    metadata:
      labels:
        app: millpond
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "41414"
    spec:
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: millpond
          image: millpond:0.2.0
          env:
            - {name: MILLPOND_LOG_FORMAT, value: json}
            - {name: MILLPOND_RUNTIME_DIR, value: /run/millpond}
          ports:
            - {name: avro, containerPort: 4141}
            - {name: monitor, containerPort: 41414}
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: monitor}
            periodSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: journal, mountPath: /var/lib/millpond}
            - {name: configuration, mountPath: /etc/millpond, readOnly: true}
            - {name: reply-marks, mountPath: /run/millpond}
      volumes:
        # It outlives a killed container, so the next start knows which batches were never answered.
        - name: reply-marks
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: configuration
          configMap: {name: millpond}
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
