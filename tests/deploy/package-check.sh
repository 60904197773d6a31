#!/usr/bin/env bash
# Installs the last commit as users would, away from the checkout, and has each install do its job.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT
cd "$work"
for name in server client; do "${PYTHON:-python3}" -m venv $name; done

echo "== The client alone"
client/bin/pip install --quiet "git+file://$repository#subdirectory=clients/python"
if client/bin/pip show --quiet torch 2>/dev/null; then exit 1; fi
client/bin/python -c 'from PIL import Image; Image.linear_gradient("L").save("photo.jpg")'

serves() {
  coproc SERVER { exec server/bin/roiserve serve --port 0 --metrics-port 0; }
  read -r _ _ address _ <&"${SERVER[0]}"
  for command in server/bin/roiserve client/bin/roiserve-client; do
    $command detect photo.jpg --server "${address%,}" --json | grep '"model": "rfcn-voc"'
  done
  kill "$SERVER_PID"
  wait "$SERVER_PID"
}

echo "== A wheel, built from the sdist"
git clone --quiet "$repository" clone
server/bin/pip install --quiet build
server/bin/python -m build --outdir dist clone >/dev/null
rm -rf clone
server/bin/pip install --quiet dist/*.whl
serves

echo "== A git URL"
server/bin/pip uninstall --quiet --yes roiserve
server/bin/pip install --quiet "git+file://$repository"
serves

echo "== The start of the client's command, up to its first look at a file"
for _ in 1 2 3 4 5; do
  TIMEFORMAT='%R seconds'
  time client/bin/roiserve-client detect absent.jpg 2>said || true
  grep -q 'does not exist' said
done
echo "Every package passed."
