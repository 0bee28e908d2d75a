# Sourced by the scripts that fetch packages from conda-forge. $conda is empty where there is no client.
conda=$(type -P micromamba mamba conda | head -n 1) || true
conda_platform=linux-$(uname -m | sed s/x86_64/64/)
cuda_packages=(cuda-version=13.0 cuda-nvrtc-dev cuda-cudart-dev "cuda-crt-dev_$conda_platform")

# create_environment PREFIX PACKAGE...
create_environment() {
  rm -rf "$1"
  "$conda" create --yes --prefix "$1" --override-channels -c conda-forge "${@:2}"
}

# Without the library, which Kiln opens at run time.
add_cudnn_headers() {
  "$conda" install --yes --prefix "$1" --override-channels -c conda-forge --no-deps libcudnn-dev=9
}
