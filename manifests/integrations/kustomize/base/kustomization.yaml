resources: [chat.yaml]
