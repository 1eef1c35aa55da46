# Two replicas and a CPU worker, on a Postgres database and a bucket of your own. See docs/operations.md.
# The secret `statehouse` holds STATEHOUSE_DATABASE_URL, STATEHOUSE_STORE_URL and the store's keys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - workers.yaml
images:
  - name: statehouse
    newName: registry.example/statehouse
    newTag: 0.1.0
  - name: statehouse-worker
    newName: registry.example/statehouse-worker
    newTag: 0.1.0
