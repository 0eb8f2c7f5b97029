name: aforge

x-aforge: &aforge
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_DB: aforge
      POSTGRES_USER: owner
      POSTGRES_PASSWORD: ${OWNER_PASSWORD:?see README.md}
      APP_PASSWORD: ${APP_PASSWORD:?see README.md}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./compose/role.sql:/docker-entrypoint-initdb.d/role.sql:ro
    networks: [database]
    healthcheck:
      # Over TCP, since the socket already answers while role.sql runs.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, owner, -d, aforge]
      interval: 2s
      retries: 30

  nats:
    image: nats:2.11-alpine
    restart: unless-stopped
    command: [nats-server, --config, /etc/nats/aforge.conf]
    environment:
      # Without the inner quotes NATS would take leading digits for a number.
      NATS_TOKEN: '"${NATS_PASSWORD:?see README.md}"'
    volumes:
      - nats:/data
      - ./compose/nats.conf:/etc/nats/aforge.conf:ro
    networks: [work]

  setup:
    <<: *aforge
    entrypoint: [bash, /setup]
    environment:
      AFORGE_DATABASE_URL: postgres://owner:${OWNER_PASSWORD}@postgres/aforge?sslmode=disable
    volumes:
      - ./compose/setup:/setup:ro
      - server:/var/lib/aforge
      - worker-key:/keys/worker
      - prometheus-key:/keys/prometheus
    networks: [database]
    depends_on:
      postgres: {condition: service_healthy}

  server:
    <<: *aforge
    restart: unless-stopped
    command: >-
      serve --role judge --log --host 0.0.0.0 --name localhost --name server
      --tls-cert /var/lib/aforge/tls.pem --tls-key /var/lib/aforge/tls.key
    # PostgreSQL and NATS go without TLS because their traffic never leaves this machine.
    environment:
      AFORGE_DATABASE_URL: postgres://app:${APP_PASSWORD}@postgres/aforge?sslmode=disable
      AFORGE_NATS_URL: nats://${NATS_PASSWORD}@nats:4222
      AFORGE_NATS_TLS: "off"
    read_only: true
    tmpfs: [/tmp]
    volumes: ["server:/var/lib/aforge"]
    networks: [database, work, monitoring]
    ports: ["127.0.0.1:7071:7071"]
    stop_grace_period: 35s
    healthcheck:
      test: [CMD, curl, -fsS, --cacert, /var/lib/aforge/tls.pem, "https://127.0.0.1:7071/health"]
      interval: 5s
      retries: 12
    depends_on:
      setup: {condition: service_completed_successfully}
      nats: {condition: service_started}

  worker:
    <<: *aforge
    restart: unless-stopped
    entrypoint:
      - sh
      - -c
      - >-
        aforge join https://server:7071 --token - --ca /run/secrets/server.pem < /run/secrets/token
        && exec aforge worker --label default --cwd /project
    environment:
      AFORGE_NATS_URL: nats://${NATS_PASSWORD}@nats:4222
      AFORGE_NATS_TLS: "off"
      # bubblewrap would need Docker's own confinement switched off. Naming the tier rules out running with none.
      AFORGE_SANDBOX: landlock
    # Docker's seccomp profile allows pidfd_getfd only with this. Not being root, the worker never holds it.
    cap_add: [SYS_PTRACE]
    volumes:
      - worker:/var/lib/aforge
      - project:/project
      # aforge hides this folder from commands.
      - worker-key:/run/secrets:ro
    networks: [work]
    stop_grace_period: 15m
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - prometheus:/prometheus
      - ./prometheus:/etc/prometheus:ro
      - prometheus-key:/run/secrets:ro
    networks: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    depends_on:
      server: {condition: service_healthy}

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?see README.md}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/aforge.json
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/aforge.json:ro
    networks: [monitoring]
    ports: ["127.0.0.1:3000:3000"]

# The worker runs others' commands, so it shares a network with neither the database nor Prometheus.
networks:
  database: {internal: true}
  work:
  monitoring:

volumes:
  postgres:
  nats:
  server:
  worker:
  worker-key:
  project:
  prometheus:
  prometheus-key:
  grafana:
