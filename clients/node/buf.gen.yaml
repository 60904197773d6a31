version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/roiserve]
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: src/generated
    opt:
      - outputServices=grpc-js
      - env=node
      - outputJsonMethods=false
      - useExactTypes=false
      - unrecognizedEnum=false
      - annotateFilesWithVersion=false
