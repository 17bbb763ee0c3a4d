# shellcheck shell=bash
# What quickstart, test and CI share: installing what is missing, and building. Source it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
conda_prefix=$root/build/conda
torch_python=$root/build/torch/bin/python
python_linters=$root/build/lint/bin
llvm=22
# The folders in build/ then share what they compile alike.
export CCACHE_BASEDIR=$root

# launch/environment.yml names the same for conda-forge.
build_packages=(
  g++ cmake ninja-build openmpi-bin libopenmpi-dev libhwy-dev libfmt-dev libcli11-dev
  libtomlplusplus-dev nlohmann-json3-dev libxxhash-dev
)
# shellcheck disable=SC2034  # For the scripts that run tests.
test_packages=(
  libgtest-dev libgmock-dev libboost-context-dev zlib1g-dev dataset-fashion-mnist dpkg-dev file
  iproute2 libbenchmark-dev python3-pip
)
cudnn_frontend=nvidia-cudnn-frontend==1.19.1

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 2
}

have() { command -v "$1" >/dev/null; }

missing_of() {
  local package
  for package; do
    # shellcheck disable=SC2016  # dpkg expands it.
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      echo "$package"
  done
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# sudo may ask for a password only where somebody can type it.
can_use_apt() {
  have apt-get || return 1
  ((EUID == 0)) || { have sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; }
}

apt_update() {
  # One broken source of the user's should not stop what the others can supply.
  as_root apt-get update -qq || say "some package lists could not be updated"
}

apt_install() {
  say "installing with apt: $*"
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

apt_highway_is_recent() {
  local version
  version=$(LC_ALL=C apt-cache policy libhwy-dev | awk '$1 == "Candidate:" { print $2 }')
  [[ $version == [0-9]* ]] && dpkg --compare-versions "$version" ge 1.0
}

conda_install() {
  local tool
  for tool in micromamba mamba conda; do
    have "$tool" || continue
    say "installing with $tool, into $conda_prefix, what launch/environment.yml lists"
    "$tool" env create --yes --quiet --prefix "$conda_prefix" \
      --file "$root/launch/environment.yml" >/dev/null || die "$tool failed"
    touch "$conda_prefix/.complete"
    return 0
  done
  return 1
}

install_missing() {
  local missing
  mapfile -t missing < <(missing_of "$@")
  if ((${#missing[@]} == 0)); then return; fi
  say "missing: ${missing[*]}"

  local cure="have an administrator run 'apt-get install ${missing[*]}'"
  if can_use_apt; then
    apt_update
    if apt_highway_is_recent; then
      apt_install "${missing[@]}" ccache
      return
    fi
    cure="move to Debian 12 or Ubuntu 24.04, whose Highway is recent enough"
  fi
  conda_install || die "cannot install these. Put micromamba, mamba or conda on PATH, or $cure"
}

# pip_install FOLDER REQUIREMENT...
pip_install() {
  say "installing with pip, into $1: ${*:2}"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check \
    --retries 1 --no-deps --only-binary :all: --target "$@"
}

# Fused attention needs these headers, which NVIDIA ships on PyPI. Without them the build goes on.
fetch_cudnn_frontend() {
  local folder=$root/build/cudnn-frontend
  if [[ -e $folder/include/cudnn_frontend.h ]]; then return; fi
  have nvcc || [[ -x /usr/local/cuda/bin/nvcc ]] || return 0
  pip_install "$folder" "$cudnn_frontend" ||
    say "that failed, so attention on GPUs will take the slower path"
}

# For the tests of lockstep-tokenize, which are skipped without them.
fetch_tokenizers() {
  [[ -e $root/build/python/tokenizers ]] || pip_install "$root/build/python" tokenizers tqdm ||
    say "that failed, so lockstep-tokenize will not be tested"
}

# PyTorch, and what builds and tests the Python package. conda-forge's PyTorch for the CPU is a
# tenth of the size of PyPI's.
make_torch_environment() {
  local folder=${torch_python%/bin/python}
  if [[ -e $folder/.complete ]]; then return; fi
  say "installing PyTorch into $folder"
  if [[ ! -x $torch_python ]] && have micromamba; then
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge \
      python=3.12 pip pytorch-cpu=2.13 transformers=5 >/dev/null
  elif [[ ! -x $torch_python ]]; then
    install_tools python3-venv python3-dev
    python3 -m venv "$folder"
  fi
  "$torch_python" -m pip install --quiet --root-user-action ignore -r "$root/tests/python/requirements.txt"
  touch "$folder/.complete"
}

# install_dependencies [MORE APT PACKAGES]
install_dependencies() {
  [[ -e $conda_prefix/.complete ]] || install_missing "${build_packages[@]}" "$@"
  if [[ -e $conda_prefix/.complete ]]; then
    export PATH=$conda_prefix/bin:$PATH CMAKE_PREFIX_PATH=$conda_prefix
  fi
  fetch_cudnn_frontend
}

# install_tools APT_PACKAGE...: for what only the project's developers need, and conda is not asked.
install_tools() {
  local missing
  mapfile -t missing < <(missing_of "$@")
  if ((${#missing[@]} == 0)); then return; fi
  apt_update
  apt_install "${missing[@]}"
}

install_linters() {
  install_tools "clang-format-$llvm" "clang-tidy-$llvm" "libomp-$llvm-dev" "libclang-rt-$llvm-dev" \
    shellcheck git python3-venv
  make_torch_environment
  [[ -x $python_linters/pip ]] || python3 -m venv "${python_linters%/bin}"
  "$python_linters/pip" install --quiet --disable-pip-version-check -r "$root/tools/lint-requirements.txt"
}

install_disassembler() {
  if have cuobjdump && have nvdisasm; then return; fi
  [[ -d $root/build/cuda-tools ]] ||
    pip_install "$root/build/cuda-tools" nvidia-cuda-{cuobjdump,nvdisasm}==13.2.86
  PATH=$root/build/cuda-tools/nvidia/cu13/bin:$PATH
}

# build PRESET [OPTIONS OF cmake --build]
build() {
  say "building in build/$1"
  (cd "$root" && cmake --preset "$1" --log-level=NOTICE >/dev/null && cmake --build --preset "$@")
}
