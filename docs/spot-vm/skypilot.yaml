# sky jobs launch skypilot.yaml, in a folder with run.yaml and this repository as mallam/.
# List the sources and runs/ in .skyignore: the machine fetches the shards from the run's `backup`.
name: mallam
workdir: .

resources:
  accelerators: A100-80GB:8
  use_spot: true
  disk_size: 512
  # The image needs an NVIDIA driver for CUDA 13, which is 580 or later. If the default is older, set image_id.

envs:
  MALLAM_WEBHOOK_URL: ""

setup: |
  set -e
  python3 -m pip install uv
  python3 -m uv venv --seed --python 3.12 ~/venv
  make -C mallam install VENV=~/venv

run: |
  export PATH=~/venv/bin:$PATH
  export CLOUD=$(python -c 'import json, os; print(json.loads(os.environ["SKYPILOT_CLUSTER_INFO"])["cloud"].lower())')
  unset RAY_ADDRESS  # SkyPilot's own Ray is not for training
  LINGER_SECONDS=300 mallam/docs/spot-vm/run.sh -c run.yaml
