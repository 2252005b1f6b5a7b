# Gives each pod a name, before it is ready.
apiVersion: v1
kind: Service
metadata: {name: rollcall}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: rollcall}
  ports:
    - {name: grpc, port: 7650}
    - {name: http, port: 7651}
