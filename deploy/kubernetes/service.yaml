apiVersion: v1
kind: Service
metadata:
  name: kvindex
spec:
  selector: {app.kubernetes.io/name: kvindex}
  ports:
    - {name: http, port: 8080, targetPort: http}
