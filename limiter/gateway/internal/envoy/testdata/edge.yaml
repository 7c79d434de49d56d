domain: edge
descriptors:
  - key: path
    rate_limit: {unit: minute, requests_per_unit: 10}
  - key: path
    value: /api/*
    rate_limit: &api
      unit: MINUTE
      requests_per_unit: 20
  - key: path
    value: /api/v2/*
    rate_limit: *api
  - key: path
    value: /api/login
    rate_limit: {name: Login, unit: hour, requests_per_unit: 30}
    descriptors:
      - key: user
        rate_limit: {unit: second, requests_per_unit: 2}
  - key: path
    value: /files/*
    share_threshold: true
    rate_limit: {unit: week, requests_per_unit: 5}
  - key: path
    value: /health
    rate_limit: {unlimited: true}
  - key: generic_key
    value: 007
    descriptors:
      - key: generic_key
        value: true
        rate_limit: {unit: day, requests_per_unit: 7}
  - key: remote_address
    value: 10.1.*
    rate_limit: {unit: second, requests_per_unit: 0}
  - key: remote_address
    shadow_mode: true
    rate_limit: {unit: minute, requests_per_unit: 1}
  - key: plan
    descriptors:
      - key: page
        rate_limit: {unit: minute, requests_per_unit: 4}
      - {key: page, value: free}
  - {key: plan, value: gold}
