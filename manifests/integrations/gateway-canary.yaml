# One request in ten goes to chat-next. Give both deployments the same servedName.
# They need apiKeys, or the gateway's namespace in frontend.allowFrom.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: chat}
spec:
  parentRefs: [{name: gateway}]
  hostnames: [chat.example.com]
  rules:
    - backendRefs:
        - {name: chat, port: 8000, weight: 90}
        - {name: chat-next, port: 8000, weight: 10}
      # Many gateways would cut a stream off after 15 seconds.
      timeouts: {request: 30m}
