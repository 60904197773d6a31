#!/usr/bin/env bash
# Installs roiserve as users would, away from the checkout, and has each install do its job.
#   package-check.sh [wheel] [git]      PHOTO names a photo to detect.
# `wheel` takes the wheels that `make wheel` left in dist/, and `git` takes the last commit.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
photo=$(realpath "${PHOTO:-$work/photo.jpg}")
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
cd "$work"
for name in server client; do "${PYTHON:-python3}" -m venv $name; done

# PATH then has no program but the environment's own.
without_compiler() { PATH=$work/server/bin "$@"; }

install_wheel() {
  local server=("$repository"/dist/roiserve-*manylinux*.whl)
  [[ -f ${server[0]} ]] || { echo "There is no wheel in dist/. Run: make wheel" >&2; exit 1; }
  without_compiler client/bin/pip install --quiet "$repository"/dist/roiserve_client-*.whl
  without_compiler server/bin/pip install --quiet "${server[@]}"
  server/bin/python -c 'from roiserve_ops._native import kernels; assert kernels.HAS_CUDA'
}

install_git() {
  client/bin/pip install --quiet "git+file://$repository#subdirectory=clients/python"
  CUDACXX=false server/bin/pip install --quiet "git+file://$repository"
}

serves() {
  if client/bin/pip show --quiet torch 2>/dev/null; then exit 1; fi
  client/bin/python -c 'from PIL import Image; Image.linear_gradient("L").save("photo.jpg")'
  coproc SERVER { PATH=$work/server/bin exec roiserve serve --port 0 --metrics-port 0; }
  read -r _ _ address _ <&"${SERVER[0]}"
  for command in server/bin/roiserve client/bin/roiserve-client; do
    $command detect "$photo" --server "${address%,}" --json >answer.json
    grep -E '"(model|label)":' answer.json
    grep -q '"model": "rfcn-voc"' answer.json
  done
  kill "$SERVER_PID"
  wait "$SERVER_PID"
}

(($#)) || set -- wheel git
for kind; do
  echo "== The server and the client alone, from: $kind"
  server/bin/pip uninstall --quiet --yes roiserve 2>/dev/null
  client/bin/pip uninstall --quiet --yes roiserve-client 2>/dev/null
  "install_$kind"
  serves
done

echo "== The start of the client's command, up to its first look at a file"
for _ in 1 2 3 4 5; do
  TIMEFORMAT='%R seconds'
  time client/bin/roiserve-client detect absent.jpg 2>said || true
  grep -q 'does not exist' said
done
echo "Every package passed."
