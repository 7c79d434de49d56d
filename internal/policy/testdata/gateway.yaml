extends: simple
gateway:
  trusted_proxies: [10.0.0.0/8, "2001:db8::1"]
  address_header: CF-Connecting-IP
  on_unreachable: closed
  cors_origins: ["https://App.example:443/"]
  jwt:
    jwks: https://id.example/jwks.json
    issuer: https://id.example
    claims: {tenant: org_id}
  routes:
    - {path: "post  /datasets/{id}/classify", resource: classify, cost: 5, upstream: "App:3000/v1/",
       fields: {User: Header.x-user, attrs.set: path.id}, count: {Served: [2XX, 304]}}
    - {path: /events, stream: true}
    - {path: /mcp, mcp: true, tools: {Search: {operation: read}}}
    - {path: /static/, disabled: true}
