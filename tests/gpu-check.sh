#!/usr/bin/env bash
# Everything that needs a real GPU, with no network. It uses the PyTorch that PYTHON already has,
# and any wheels that `make gpu-wheels` left in build/wheels. DEVICE=cpu rehearses it without one.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${DEVICE:-cuda} work=$PWD/build/gpu-check
export PYTHONPATH=$work/site PYTHONUNBUFFERED=1

if [[ $device == cuda ]]; then
  export CUDAARCHS=$($python -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())')
  [[ $CUDAARCHS ]] || { echo "gpu-check needs a GPU that PyTorch can use" >&2; exit 1; }
fi

rm -rf "$work"
if ! $python -m pip show --quiet roiserve 2>/dev/null; then
  echo "== Build"
  shopt -s nullglob
  $python -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$work/site" \
    --config-settings "build-dir=$work/cmake" . build/wheels/*.whl
fi

# One failure should not hide the rest, since a GPU may be hard to get again.
failed=()
step() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

seeded=$work/seeded
$python -m tests.server.seeded "$seeded"

serving_benchmark() (
  export HF_HUB_CACHE=$seeded/hub
  coproc SERVER { exec $python -m roiserve serve "$seeded/${model:-rfcn}" --device "$device" --port 0 --metrics-port 0 "$@"; }
  trap 'kill $SERVER_PID' EXIT
  read -r _ _ address _ <&"${SERVER[0]}" || exit
  for callers in 1 8 64; do
    $python -m roiserve bench "$seeded/photos" --server "${address%,}" \
      --concurrency $callers --requests "${REQUESTS:-1000}" || exit
  done
)

# Without PyTorch's memory pool, each tensor has bounds of its own.
sanitizers() {
  printf '%s\n' memcheck racecheck synccheck | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -P 3 -I TOOL \
    compute-sanitizer --tool TOOL --error-exitcode 1 --kernel-name kns=roiserve \
    $python -m pytest -q -m gpu tests/ops/test_{pooling,odd_boxes,selection,grids,parts}.py
}

step "GPU tests" env OMP_NUM_THREADS=2 $python -m pytest -q --numprocesses auto --maxprocesses 8 -m gpu
step "End to end" $python -m pytest -q tests/server/test_{service,frozen}.py
step "Kernel benchmark" $python -m benchmarks.kernels --device "$device"
step "YOLO's post-processing" $python -m benchmarks.yolo_grids --device "$device"
model=yolo step "Serving a small YOLO, with graphs" serving_benchmark --cuda-graphs
model=dpm step "Serving a DPM" serving_benchmark
step "Serving benchmark, on seeded weights" serving_benchmark
step "With fusion" serving_benchmark --cuda-fusion
step "With graphs too" serving_benchmark --cuda-fusion --cuda-graphs
step "With nvJPEG too" serving_benchmark --cuda-fusion --cuda-graphs --cuda-jpeg
step "Soak, with all three" env HF_HUB_CACHE="$seeded/hub" ROISERVE_MAX_BATCH_SIZE=4 ROISERVE_CUDA_{FUSION,GRAPHS,JPEG}=1 \
  $python -m benchmarks.soak "$seeded/photos" --first "$seeded/rfcn" --second "$seeded/faster-rcnn" --minutes 0.5
if [[ $device == cuda ]]; then
  step "compute-sanitizer" sanitizers
fi

((${#failed[@]} == 0)) || { printf 'FAILED: %s\n' "${failed[@]}" >&2; exit 1; }
echo "All steps passed on $device."
