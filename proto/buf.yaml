version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  ignore:
    - inference  # a standard fixes its names
breaking:
  use:
    - FILE
