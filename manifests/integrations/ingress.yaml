# The deployment needs apiKeys, or the controller's namespace in frontend.allowFrom.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: chat
  # For ingress-nginx. Other controllers have their own names for these limits.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 60m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "1800"
spec:
  tls: [{hosts: [chat.example.com], secretName: chat-tls}]
  rules:
    - host: chat.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: chat, port: {number: 8000}}}
