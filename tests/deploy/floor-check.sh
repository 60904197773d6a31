#!/usr/bin/env bash
# Installs the lowest versions that our packages allow, and runs the main job's tests on them.
set -euo pipefail
cd "$(dirname "$0")/../.."
floors=$PWD/build/floors
export PATH=$floors/bin:$PATH
unset PYTHONDONTWRITEBYTECODE  # uv compiles none, so each server would compile PyTorch anew

test -x "$floors/bin/pip" || python3.12 -m venv "$floors"
pip install --quiet uv
# Exact pins, so that a floor fails if it lies below what another dependency needs.
python tests/deploy/floors.py | uv pip install --quiet --python "$floors" -r - httpx ninja pytest
CUDACXX=false pip install --quiet --no-deps --no-build-isolation \
  --config-settings "build-dir=$floors/cmake" .

main_job=(
  tests/server/cli/test_commands.py
  tests/server/cli/test_help_and_arguments.py
  tests/client/test_drawing.py
  tests/server/scheduler/test_model_directory.py
  tests/server/engines/test_onnx_runtime.py
  tests/server/system/test_telemetry.py
  tests/client/test_video.py
)
pytest "${@:-${main_job[@]}}"
