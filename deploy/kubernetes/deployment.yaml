apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvindex
spec:
  replicas: 2
  strategy:
    # A new replica starts from the snapshot of one that is ready.
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: kvindex}
  template:
    metadata:
      labels: {app.kubernetes.io/name: kvindex}
    spec:
      serviceAccountName: kvindex
      # The Service would add KVINDEX_PORT=tcp://..., which kvindex reads as a setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: tokenizer
          image: kvindex:0.1.0
          restartPolicy: Always
          args:
            - tokenizer-server
            - --socket=/run/kvindex/tokenizer.sock
            - --log-format=json
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: kvindex, key: hf-token, optional: true}
          startupProbe:
            exec:
              command:
                - python
                - -c
                - import socket; socket.socket(socket.AF_UNIX).connect('/run/kvindex/tokenizer.sock')
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvindex}
            - {name: tokenizers, mountPath: /var/lib/kvindex}
            - {name: tmp, mountPath: /tmp, subPath: tokenizer}
      containers:
        - name: kvindex
          image: kvindex:0.1.0
          args:
            - serve
            - --host=0.0.0.0
            - --port=8080
            - --k8s-selector=kvindex/engine=true
            - --replay-port=5657
            - --tokenizer-socket=/run/kvindex/tokenizer.sock
            # What fits in the 4 GiB below. It is given, since a sandboxed runtime may hide that limit.
            - --max-blocks=25000000
            - --drain-seconds=10
            - --snapshot=/var/lib/kvindex/snapshot
            - --snapshot-peer=http://kvindex:8080
            - --log-format=json
          env:
            - name: KVINDEX_API_KEY
              valueFrom:
                secretKeyRef: {name: kvindex, key: api-key}
            - name: KVINDEX_ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: kvindex, key: engine-key, optional: true}
          ports:
            - {name: http, containerPort: 8080}
          # HTTP does not answer while a snapshot loads.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/kvindex}
            - {name: snapshot, mountPath: /var/lib/kvindex}
            - {name: tmp, mountPath: /tmp, subPath: kvindex}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: tokenizers, emptyDir: {}}
        - {name: snapshot, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        # Mounted by hand, to keep the token from the sidecar, which runs downloaded chat templates.
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
