"""The measurements behind the documented figures."""

import os

# Some benchmarks load these libraries before roiserve, which would otherwise see to this.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
