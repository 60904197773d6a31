openapi: 3.1.0
info:
  title: roiserve
  description: Finds objects in images. Boxes are in pixels of the upright image.
security:
  - {}
  - token: []

paths:
  /v1/detect:
    post:
      operationId: detect
      summary: Finds the objects in one image
      description: The parameters may also be fields of a multipart form, or of a JSON body.
      parameters:
        - name: model
          in: query
          description: Without it, the server's default model answers, if it has one.
          schema: { type: string }
        - name: min_score
          in: query
          description: >-
            A number, by default 0.5, or LABEL:NUMBER for one class. It may be repeated, and may not
            be below the model's own `min_score`.
          schema: { type: array, items: { type: string } }
        - name: max_boxes
          in: query
          description: The model's own `max_boxes` is the default, and the most. With tiles, it is 10,000.
          schema: { type: integer, minimum: 1 }
        - name: label
          in: query
          description: Keeps only these classes, before the cap on boxes. By default, all are kept.
          schema: { type: array, items: { type: string } }
        - name: boxes_only
          in: query
          description: Leaves out the masks and keypoints of a model that has them.
          schema: { type: boolean, default: false }
        - name: polygons
          in: query
          description: Adds the outlines of each object that has a mask.
          schema: { type: boolean, default: false }
        - name: tile
          in: query
          description: >-
            Cuts a large image into tiles whose longer side spans this many pixels, at least 32.
            0 runs it whole. The model's own `tile` is the default.
          schema: { type: integer, minimum: 0 }
        - name: page
          in: query
          description: Which page of a TIFF to read. A file of several pages is refused without it.
          schema: { type: integer, minimum: 1 }
        - name: bands
          in: query
          description: >-
            The bands to show as red, green and blue, such as 3,2,1, or one to show as grey.
            The model's own `bands` is the default, or else the image's colours.
          schema: { type: string }
        - name: range
          in: query
          description: >-
            The sample values of black and white, such as 0,3000. Float and signed samples need
            them. The model's own `range` is the default.
          schema: { type: string }
        - name: timeout
          in: query
          description: The call's deadline in seconds. By default there is none.
          schema: { type: number, exclusiveMinimum: 0 }
      requestBody:
        required: true
        description: A JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF or TIFF file of up to 64 MiB.
        content:
          application/octet-stream: {}
          image/*: {}
          multipart/form-data:
            schema:
              type: object
              required: [image]
              properties:
                image: { type: string, format: binary }
          application/json:
            schema:
              type: object
              description: Every parameter may be a field, with `labels` in place of `label`.
              required: [image]
              properties:
                image: { type: string, contentEncoding: base64, description: A file of up to 48 MiB. }
                labels: { type: array, items: { type: string } }
                min_score:
                  type: [number, object]
                  description: An object gives one for each label, and `*` for the others.
                  additionalProperties: { type: number }
      responses:
        "200":
          description: The objects, best first.
          headers:
            x-request-id:
              description: The call's id in the server's log. A plain one of the caller's is kept.
              schema: { type: string }
            server-timing:
              description: The milliseconds spent in each stage.
              schema: { type: string }
          content:
            application/json:
              schema: { $ref: "#/components/schemas/Result" }
        default: &error { $ref: "#/components/responses/Error" }

  /v1/models:
    get:
      operationId: listModels
      summary: Lists the models
      responses:
        "200":
          description: The default model comes first, if there is one.
          content:
            application/json:
              schema:
                type: object
                required: [models]
                properties:
                  models: { type: array, items: { $ref: "#/components/schemas/Model" } }
        default: *error

  /v2:
    get:
      operationId: serverMetadata
      tags: &protocol [Open Inference Protocol]
      summary: Gives the server's name, version and extensions
      responses: &as_in_the_protocol
        "200":
          description: The JSON object that the Open Inference Protocol defines.
          content:
            application/json:
              schema: { type: object }
        default: *error

  /v2/health/live:
    get:
      operationId: serverLive
      tags: *protocol
      summary: Says whether the server works
      security: []
      responses: &probe
        "200": { description: It does. }
        "503": { description: It does not. }

  /v2/health/ready:
    get:
      operationId: serverReady
      tags: *protocol
      summary: Says whether the server takes requests
      security: []
      responses: *probe

  /v2/repository/index:
    post:
      operationId: repositoryIndex
      tags: *protocol
      summary: Lists the models and their states, as Triton does
      responses:
        "200":
          description: Each entry has a name, a version, a state, and perhaps a reason.
          content:
            application/json:
              schema: { type: array, items: { type: object } }
        default: *error

  /v2/models/{model}:
    description: Here and below, `/versions/1` may follow the model's name.
    parameters: &model
      - { name: model, in: path, required: true, schema: { type: string } }
    get:
      operationId: modelMetadata
      tags: *protocol
      summary: Describes a model's input and outputs
      responses: *as_in_the_protocol

  /v2/models/{model}/config:
    parameters: *model
    get:
      operationId: modelConfig
      tags: *protocol
      summary: Describes a model in the form of Triton's configuration
      responses: *as_in_the_protocol

  /v2/models/{model}/ready:
    parameters: *model
    get:
      operationId: modelReady
      tags: *protocol
      summary: Says whether a model takes requests
      responses: *as_in_the_protocol

  /v2/models/{model}/infer:
    parameters: *model
    post:
      operationId: modelInfer
      tags: *protocol
      summary: Finds the objects in one image
      description: >-
        The outputs are `boxes`, `scores` and `labels`, and any `masks` and `keypoints`.
        Triton's binary extension works for the
        input and for the outputs. With `Inference-Header-Content-Length: 0`, the body is the image
        file alone, and every output is binary.
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/InferRequest" }
          application/octet-stream: {}
      responses: *as_in_the_protocol

components:
  securitySchemes:
    token:
      type: http
      scheme: bearer
      description: Needed if the server was started with `--token-file`.

  responses:
    Error:
      description: |
        | Status | When |
        | --- | --- |
        | 400 | The image or a parameter cannot be used |
        | 401 | The token is missing or wrong |
        | 403 | The `Origin` or the `Host` is foreign |
        | 404 | No model has that name, or none was named and there is no default |
        | 413 | The body is over the byte limit |
        | 429 | The queue is full, or the upload was shed |
        | 500 | The model failed on this image |
        | 503 | The server is stopping or has failed, or the device has no memory |
        | 504 | The deadline has passed, or would pass in the queue |
      content:
        application/json:
          schema: { $ref: "#/components/schemas/Error" }

  schemas:
    Error:
      type: object
      required: [error, code]
      properties:
        error: { type: string, description: The cause. }
        code: { type: string, description: The name of the gRPC status., examples: [NOT_FOUND] }

    Result:
      type: object
      required: [width, height, detections, model, batch_size, model_digest, model_version, request_id, timings]
      properties:
        width: { type: integer, description: Of the upright image. }
        height: { type: integer, description: Of the upright image. }
        detections: { type: array, items: { $ref: "#/components/schemas/Detection" } }
        model: { type: string }
        batch_size: { type: integer, description: How many images were in this one's batch. }
        model_digest: { type: string, description: Identifies the weights that answered. }
        model_version: { type: string, description: Identifies those weights and the model's settings. }
        request_id: { type: string, description: The id in the server's log. }
        timings:
          type: object
          description: The seconds in each stage.
          additionalProperties: { type: number }

    Detection:
      type: object
      required: [label, score, box, class_id, mask, keypoints]
      properties:
        label: { type: string }
        score: { type: number, minimum: 0, maximum: 1 }
        box:
          type: array
          description: x1, y1, x2 and y2, clipped to the image.
          items: { type: number }
          minItems: 4
          maxItems: 4
        class_id: { type: integer, description: The position of the label in the model's labels. }
        mask:
          type: [object, "null"]
          description: The object's pixels, as COCO's compressed RLE.
          required: [size, counts]
          properties:
            size: { type: array, description: The image's height and width., items: { type: integer } }
            counts: { type: string }
        polygons:
          type: array
          description: >-
            Only if asked for. Each polygon is a list of rings, the outer one and then its holes.
            Each ring is a list of x and y, at the corners of pixels.
          items: { type: array, items: { type: array, items: { type: array, items: { type: integer } } } }
        keypoints:
          type: [array, "null"]
          description: Each is x, y and a score.
          items: { type: array, items: { type: number }, minItems: 3, maxItems: 3 }

    Model:
      type: object
      required: [name, family, labels, min_score, max_boxes, digest, version, plan, input_width, input_height]
      properties:
        name: { type: string }
        family: { type: string }
        labels: { type: array, items: { type: string } }
        min_score: { type: number, description: The lowest that a request may ask for. }
        max_boxes: { type: integer, description: The most that a request may ask for. }
        digest: { type: string, description: Identifies the weights. }
        version: { type: string, description: Identifies the weights with their settings and precision. }
        plan: { type: string, description: How the model runs. }
        input_width: { type: integer, description: The most that it sees of a landscape image. }
        input_height: { type: integer }
        extra_outputs: { type: array, items: { enum: [masks, keypoints] } }
        category_ids: { type: array, description: Each label's id in COCO results., items: { type: integer } }
        tile: { type: integer, description: The tile of a request that sets none. }
        bands: { type: array, description: The bands of a request that sets none., items: { type: integer } }
        range: { type: array, description: The range of a request that sets none., items: { type: number } }
        is_default: { type: boolean, description: Whether it answers requests that name no model. }
        is_tuned: { type: boolean, description: Whether it has traded some accuracy for speed. }

    InferRequest:
      type: object
      required: [inputs]
      properties:
        id: { type: string, maxLength: 1024 }
        parameters:
          type: object
          properties:
            min_score: { type: [number, string], description: "As text, it may be cat:0.3,dog:0.6,0.5." }
            max_boxes: { type: integer }
            boxes_only: { type: boolean }
            tile: { type: integer }
            page: { type: integer }
            bands: { type: string, description: "Such as 3,2,1." }
            range: { type: string, description: "Such as 0,3000." }
            labels: { type: string, description: "Names, with commas between." }
            timeout: { type: integer, description: Microseconds that it may wait in the queue. }
        inputs:
          type: array
          minItems: 1
          maxItems: 1
          items:
            type: object
            required: [name, datatype, shape, data]
            properties:
              name: { const: image }
              datatype: { const: BYTES }
              shape: { const: [1] }
              data:
                type: array
                description: One image file.
                items: { type: string, contentEncoding: base64 }
        outputs:
          type: array
          description: By default, all.
          items:
            type: object
            required: [name]
            properties:
              name: { type: string }
