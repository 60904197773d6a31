# On top of compose.yaml: no GPU.
services:
  roiserve:
    image: roiserve:cpu
    build:
      dockerfile: deploy/Dockerfile.cpu
    deploy:
      resources: !reset {}
